"""The kernels of recurrent layers, large heads and split prompts on a GPU: tests, times and sweeps.

    python benchmarks/cuda_hybrids.py [test] [recurrence] [attention]

Run it from the repository's root. Times are for one layer, at the sizes of Qwen3.5-9B, Gemma 4 and
Llama 3.1 8B. Each table's first line has the sizes that ship, in `recurrence.py` and `blocking.py`.
"""

import argparse
import subprocess
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import torch
import triton

from tandem.backends.backend import Batch, Limits
from tandem.backends.cuda import attention
from tandem.backends.cuda.backend import CudaBackend
from tandem.backends.cuda.blocking import Blocking, Blockings
from tandem.backends.cuda.launch import Gpu
from tandem.backends.cuda.recurrence import Sizes
from tandem.backends.cuda.tuning import time_graph
from tandem.checkpoints.types import ArrayTensor
from tandem.graph import nodes
from tandem.graph.graph import Graph
from tandem.kvcache.groups import blocks_for
from tandem.messages import PAGE_SIZE
from tandem.options import EngineOptions
from tandem.scheduling.plan import PageRun

LAYERS = 4
LIMITS = Limits(rows=64, logit_rows=1, step_tokens=8192, context=32768, sampled_vocab=1)
STEPS = {  # requests, tokens behind each, tokens of each
    "b1": (1, 300, 1),
    "b1 long": (1, 30000, 1),
    "b64": (64, 300, 1),
    "drafts": (1, 300, 5),
    "32 tokens": (1, 300, 32),
    "turn": (1, 30000, 200),
    "64 prompts": (64, 0, 128),
    "prefill": (1, 0, 8192),
}
TESTS = [
    "tests/backends/cuda/test_recurrence.py",
    "tests/backends/cuda/test_attention.py",
    "tests/backends/test_nodes.py::test_against_the_portable_backend",
    *("-q", "-k", "cuda and not experts", "-n", "12"),
]
RECURRENCE_TRIALS = {
    "convolved_tokens": 16,
    "convolved_columns": 1024,
    "state_per_warp": 1024,
    "delta_registers": None,
    "heads_ahead": 0,
    "chunk": 32,
    "least_chunked": 33,
    "scan_lines": 32,
    "scan_stages": 2,
}
HEADS = {  # heads, KV heads and head size: other blockings for narrow, and for wide items
    (16, 4, 256): [
        (Blocking(16, 64, 8, 5), Blocking(128, 32, 8, 5)),
        (Blocking(16, 32, 8, 5), Blocking(64, 64, 4, 3)),
        (Blocking(16, 32, 4, 3), Blocking(64, 32, 4, 3, per_processor=2)),
    ],
    (16, 2, 512): [
        (Blocking(16, 16, 4, 5), Blocking(64, 16, 8, 5)),
        (Blocking(16, 32, 8, 3), Blocking(32, 32, 8, 5)),
    ],
    (32, 8, 128): [
        (Blocking(16, 64, 4, 3), Blocking(256, 64, 16, 5)),
        (Blocking(16, 128, 4, 5), Blocking(128, 64, 8, 5)),
    ],
}


def vector(*shape: int, mean: float = 0.0) -> ArrayTensor:
    return ArrayTensor("t", np.random.default_rng(0).normal(mean, 0.3, shape).astype(np.float32))


def delta_net() -> Graph:
    spec = nodes.DeltaSpec(key_heads=16, value_heads=32, key_dim=128, value_dim=128, norm_eps=1e-6)
    qkv, *others = map(nodes.Input, ("qkv", "gate", "a", "b"), (8192, 4096, 32, 32))
    vectors = vector(32, mean=-2), vector(32), vector(128)
    convolved = (nodes.ShortConv(qkv, vector(8192, 4), activation="silu") for _ in range(LAYERS))
    rules = (nodes.DeltaRule(x, *others, spec, *vectors) for x in convolved)
    return Graph({str(index): rule for index, rule in enumerate(rules)})


def attention_alone(heads: int, kv_heads: int, head_dim: int) -> Graph:
    spec = nodes.AttentionSpec(
        heads=heads, kv_heads=kv_heads, head_dim=head_dim, rope=nodes.Rope(())
    )
    q, k = nodes.Input("q", heads * head_dim), nodes.Input("k", kv_heads * head_dim)
    return Graph({str(index): nodes.Attention(q, k, k, spec) for index in range(LAYERS)})


def measure(label: str, graph: Graph, deterministic: bool = False) -> None:
    """Prints a line of microseconds."""
    options = EngineOptions(model="", enforce_eager=True, deterministic=deterministic)
    backend, stream = CudaBackend("cuda", [graph], LIMITS, options), torch.cuda.Stream()
    layout, kernels = backend.layout, backend.kernels
    own = layout.groups(backend.kv_dtype).state_pages or 512 // PAGE_SIZE
    try:
        [program] = backend.compile(LIMITS.rows * own + blocks_for(LIMITS.context))
    except triton.OutOfResources:
        print(f"does not fit: {label}")
        return
    tables = (layout.state_source, layout.state_target) if graph.recurrent else (0,)
    for row in range(LIMITS.rows):
        # The first row's pages go on past the others'.
        count = blocks_for(LIMITS.context) if row == 0 and graph.attention else own
        pages = list(range((LIMITS.rows - 1 - row) * own, (LIMITS.rows - 1 - row) * own + count))
        backend.write_rows([], [PageRun(row, 0, pages, table) for table in tables])
    buffers = program._lowered.buffers
    for values in (kernels.pool.values, *buffers.values()):
        values.normal_()

    def attend(tokens: int, mix: attention.Mix) -> None:
        for node in graph.attention:
            kernels.attention.run(node, buffers[node.q], None, buffers[node], tokens, mix)

    run: Callable = attend if graph.attention else program.run_layers
    for requests, start, count in STEPS.values():
        rows = np.arange(requests, dtype=np.int32)
        step = program._begin_step(Batch(rows, rows * 0 + start, rows * 0 + count))
        print(f"{time_graph(partial(run, *step), stream) / LAYERS * 1e6:11.1f}", end="")
    print(f"  {label}", flush=True)


def heading(title: str) -> None:
    print(f"\n{title}, in µs\n" + "".join(f"{name:>11}" for name in STEPS))


def sweep_recurrence() -> None:
    heading("Convolution and delta rule")
    measure("shipped", delta_net())
    measure("deterministic", delta_net(), deterministic=True)
    shipped = Sizes.of(Gpu.open("cuda").hopper)
    for name, value in RECURRENCE_TRIALS.items():
        with mock.patch.object(Sizes, "of", return_value=replace(shipped, **{name: value})):
            measure(f"{name} = {value}", delta_net())


def sweep_attention() -> None:
    for sizes, trials in HEADS.items():
        heading("{} heads, {} KV heads, {} dimensions".format(*sizes))
        measure("shipped", attention_alone(*sizes))
        with mock.patch.object(attention, "LEAST_SPLIT_CONTEXT", LIMITS.context):
            measure("with no run split", attention_alone(*sizes))
        for narrow, wide in trials:
            with mock.patch.object(Blockings, "of", return_value=Blockings(narrow, wide, wide)):
                measure(f"{brief(narrow)} and {brief(wide)}", attention_alone(*sizes))


def brief(blocking: Blocking) -> str:
    return f"{blocking.rows}x{blocking.tile}, {blocking.warps} warps, {blocking.stages} stages"


if __name__ == "__main__":
    parts = {
        "test": lambda: subprocess.run([sys.executable, "-m", "pytest", *TESTS], check=True),
        "recurrence": sweep_recurrence,
        "attention": sweep_attention,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), metavar="|".join(parts))
    for part in parser.parse_args().parts:
        parts[part]()
