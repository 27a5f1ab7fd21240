"""Experts on a GPU: how fast one layer's kernels are, and how many experts a step touches.

    python benchmarks/cuda_experts.py layer [--sweep]
    python benchmarks/cuda_experts.py touched MODEL

`layer` has Qwen3-30B-A3B's sizes by default, and `--sweep` ranks other tiles for each matmul.
`touched` needs only the model's config. Random weights can send every token to the same few
experts, so a speed measured with them counts only if this is near the figure for even routing.
They do so within one long prompt, where attention makes all tokens alike. The prefill is therefore
timed again with an embedding so large that each token stays its own.
"""

import argparse
import itertools
import statistics
import time
from functools import partial
from unittest import mock

import numpy as np
import torch

from tandem import LLM, SamplingParams
from tandem.backends.cuda import weights
from tandem.backends.cuda.experts import TILES, Experts, Mixture, Sizes
from tandem.backends.cuda.launch import Gpu, Launcher
from tandem.backends.cuda.matmuls import Epilogue, Matmuls
from tandem.backends.cuda.program import CudaProgram
from tandem.backends.cuda.tiles import Tile
from tandem.backends.cuda.tuning import time_graph
from tandem.backends.cuda.weights import Matrix
from tandem.backends.cuda.workspace import Workspace

ROWS = (1, 2, 4, 16, 64, 256, 1024, 8192)
RANDOM = np.random.default_rng(0)
LAYERS = 4
"""Enough that no layer finds its weights in L2."""


def evenly(sizes: Sizes, tokens: int) -> float:
    return sizes.experts * (1 - (1 - sizes.top_k / sizes.experts) ** tokens)


def candidates(mean_rows: float) -> list[Tile]:
    heights = [m for m in (16, 32, 64, 128) if min(mean_rows, 128) <= m <= max(4 * mean_rows, 16)]
    steps = (64, 3), (64, 4), (128, 3), (128, 5)
    return [
        Tile(m, n, k, 8 if m * n >= 128 * 128 else 4, stages, transposed=m < 128)
        for m, n, (k, stages) in itertools.product(heights, (64, 128, 256), steps)
        if 2 * (m + n) * k * stages <= 200 * 1024
    ]


def layer(sizes: Sizes, sweep: bool) -> None:
    launch, stream = Launcher(Gpu.open("cuda")), torch.cuda.Stream()
    count, top_k, ffn, hidden = sizes

    def normal(rows: int, width: int) -> torch.Tensor:
        return torch.randn(rows, width, dtype=torch.bfloat16, device="cuda") / width**0.5

    shapes = (count, hidden), (count * 2 * ffn, hidden), (count * hidden, ffn)
    mixtures = [Mixture(*(Matrix(normal(*s)) for s in shapes), True) for _ in range(LAYERS)]
    x, residual, normed = (normal(ROWS[-1], hidden) * hidden**0.5 for _ in range(3))
    marks, squares = (x.new_zeros(len(x), dtype=dtype) for dtype in (torch.int32, torch.float64))
    add = Epilogue("add", (residual, x[0].float(), normed, squares))
    experts = Experts(
        launch, Matmuls(launch, x.new_empty(0), False), Workspace(x.device), len(x), sizes
    )

    def run(rows: int) -> None:
        for mixture in mixtures:
            experts.run(x, rows, marks, mixture, add)

    def microseconds(rows: int) -> float:
        run(rows)
        return time_graph(partial(run, rows), stream) / LAYERS * 1e6

    for rows in ROWS:
        took, each = microseconds(rows), 3 * ffn * hidden
        read, flops = evenly(sizes, rows) * 2 * each, rows * top_k * 2 * each
        rates = f"{read / took / 1e6:.2f} TB/s, {flops / took / 1e6:.0f} TFLOP/s"
        print(f"{rows:5} rows: {took:7.1f} µs, {rates}")
        mean_rows = rows * top_k / count
        for half, name in enumerate(("gated", "down") if sweep and rows >= 16 else ()):
            times = {}
            for tile in candidates(mean_rows):
                trial = {
                    most: (*tiles[:half], tile, *tiles[half + 1 :]) for most, tiles in TILES.items()
                }
                with mock.patch.dict(TILES, trial):
                    times[tile] = microseconds(rows)
            for tile in sorted(times, key=times.__getitem__)[:3]:
                print(f"    {name}: {times[tile]:7.1f} µs with {tile}")


def generate(llm: LLM, requests: int, prompt: int, output: int) -> float:
    """Returns seconds. No prompt is ever repeated."""
    ids = RANDOM.integers(1000, 30000, (requests, prompt)).tolist()
    params = SamplingParams(temperature=1, max_tokens=output, ignore_eos=True, detokenize=False)
    start = time.perf_counter()
    llm.generate([{"prompt_token_ids": each} for each in ids], params, use_tqdm=False)
    return time.perf_counter() - start


def touched(llm: LLM, requests: int, prompt: int = 128, output: int = 256) -> None:
    """Runs every 32nd full step outside its graph, and reads the router's sums after each layer."""
    counts, even, steps = [], [], itertools.count()
    forward, run = CudaProgram.forward, Experts.run
    tokens = requests * (prompt if output == 1 else 1)

    def counting_run(self, x, rows, *others):
        run(self, x, rows, *others)
        chosen = self._sums[:rows, : self._sizes.experts].topk(self._sizes.top_k).indices
        counts.append(len(chosen.unique()))
        even.append(evenly(self._sizes, rows))

    def sampling_forward(self, batch, *others):
        if batch.counts.sum() != tokens or next(steps) % 32:
            return forward(self, batch, *others)
        no_graphs = mock.patch.dict(self._layer_graphs, clear=True)
        with no_graphs, mock.patch.object(Experts, "run", counting_run):
            return forward(self, batch, *others)

    with mock.patch.object(CudaProgram, "forward", sampling_forward):
        generate(llm, requests, prompt, output)
    found, expected = statistics.mean(counts), statistics.mean(even)
    print(f"{tokens:5} tokens touch {found:.1f} experts a layer; even routing gives {expected:.1f}")


def whole_model(model: str) -> None:
    embeddings, load = [], weights.load_floats

    def watch(tensor, *others):
        values = load(tensor, *others)
        if "embed" in tensor.name:
            embeddings.append(values)
        return values

    with mock.patch.object(weights, "load_floats", watch):
        llm = LLM(model, load_format="dummy", skip_tokenizer_init=True, max_model_len=16384)
    for requests in (16, 64, 256):
        touched(llm, requests)
    for factor in (1, 1000):
        embeddings[0] *= factor
        touched(llm, 1, prompt=8192, output=1)
        seconds = statistics.median(generate(llm, 1, 8192, 1) for _ in range(5))
        print(f"      and take {seconds * 1e3:.1f} ms, with the embedding times {factor}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    options = commands.add_parser("layer")
    options.add_argument("--sweep", action="store_true")
    for field, default in zip(Sizes._fields, (128, 8, 768, 2048), strict=True):
        options.add_argument(f"--{field}", type=int, default=default)
    commands.add_parser("touched").add_argument("model")
    args = parser.parse_args()
    if args.command == "layer":
        layer(Sizes(*(getattr(args, field) for field in Sizes._fields)), args.sweep)
    else:
        whole_model(args.model)
