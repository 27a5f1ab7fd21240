"""Ampere and Ada have none of Hopper's features, and less shared memory."""

import ast
import gc
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tandem.errors import OptionError
from tandem.graph.encoder_nodes import POOLED
from tandem.graph.graph import Graph
from tandem.models.encoders.qwen3_5 import Qwen35Vision
from tandem.models.weights import Scope
from tandem.options import EngineOptions
from tests.backends.test_nodes import Parts
from tests.support.driver import Driver
from tests.support.oracle import assert_matches_transformers, random_tokens
from tests.support.tiny import VOCAB

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402

from tandem.backends.cuda.blocking import _GLUON_IS_KNOWN  # noqa: E402
from tandem.backends.cuda.encoder import CudaEncoder  # noqa: E402
from tandem.backends.cuda.launch import Gpu, Launcher  # noqa: E402
from tandem.backends.cuda.program import CudaProgram  # noqa: E402
from tests.backends.cuda.test_experts import ROWS, Layer  # noqa: E402

SHARED_MEMORY = {80: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024}
"""Ampere's consumer cards have no more than Ada's."""


@pytest.mark.parametrize("name", ["llama3-9to3", "qwen3-moe"])
def test_parity_without_hoppers_features(gpu, tiny_model, name, monkeypatch):
    monkeypatch.setenv("TANDEM_CUDA_HOPPER", "0")
    folder, token_ids = tiny_model(name), random_tokens(600, VOCAB)
    driver = Driver(folder, gpu)
    assert not driver.backend.launch.gpu.hopper
    logits = driver.sequence_logits(token_ids, [1, 9, 30, 60, 490, *[1] * 10])
    assert_matches_transformers(logits, folder, token_ids)
    assert_matches_transformers(logits[-10:], folder, token_ids, slice(-10, None))


@pytest.mark.parametrize("name", ["mistral-wide-heads", "qwen3"])
def test_parity_when_few_processors_take_many_items_each(gpu, tiny_model, name, monkeypatch):
    small = replace(Gpu.open(gpu), processors=5)
    monkeypatch.setattr(Gpu, "open", lambda *args, **kwargs: small)
    folder, token_ids = tiny_model(name), random_tokens(1000, VOCAB)
    logits = Driver(folder, gpu).sequence_logits(token_ids, [490, 510])
    assert_matches_transformers(logits, folder, token_ids)


class NoGpu:
    def __init__(self, architecture):
        self.get_current_target = lambda: GPUTarget("cuda", architecture, 32)
        self.get_current_device = lambda: f"sm_{architecture}"
        self.get_current_stream = lambda device: 0


def compile_offline(monkeypatch, architecture):
    """Backends are then set up in host memory. Returns the list that their kernels will join."""
    gpu, compiled = Gpu(torch.device("cpu"), "offline", 108, hopper=architecture == 90), []
    monkeypatch.setattr(triton.runtime.driver, "_active", NoGpu(architecture))
    monkeypatch.setattr("tandem.backends.choose._cuda_problem", lambda name: None)
    monkeypatch.setattr(Gpu, "open", lambda *args, **kwargs: gpu)
    monkeypatch.setattr(Gpu, "upload", lambda self, array, into=None: torch.from_numpy(array))
    monkeypatch.setattr(Launcher, "_load", lambda self, kernels, pool: compiled.extend(kernels))
    monkeypatch.setattr(CudaProgram, "warm_up", lambda self: None)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (2**30, 2**30))
    for name in ("set_device", "synchronize", "Stream"):
        monkeypatch.setattr(torch.cuda, name, lambda *args, **kwargs: None)
    return compiled


def interrupt(*args):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        (80, {"quantization": "fp8", "kv_cache_dtype": "fp8"}),
        (89, {"deterministic": True, "draft_model": "ngram"}),
        pytest.param(90, {}, marks=pytest.mark.skipif(not _GLUON_IS_KNOWN, reason="needs 3.6")),
    ],
)
def test_every_kernel_compiles_and_fits(tiny_model, monkeypatch, architecture, options):
    folder = tiny_model("qwen3")  # Imports transformers, which must find torch unpatched.
    compiled = compile_offline(monkeypatch, architecture)
    hopper = architecture == 90
    step_tokens = 8 if hopper else 96  # Hopper has many more kinds of tile, and runs them too.
    sizes = {"rows": 4, "step_tokens": step_tokens}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # Then it starts anew.
        patch.setattr(CudaProgram, "run_layers", lambda *args: None)
        patch.setattr(CudaProgram, "_head_and_draw", lambda *args: None)
        patch.setattr(triton.AsyncCompileMode, "__exit__", interrupt)
        Driver(folder, "cuda", enforce_eager=True, **sizes, **options)
    Driver(folder, "cuda", enforce_eager=True, **sizes, **options)
    names = {kernel.name for kernel in compiled}
    assert {"matmul_kernel", "attention_kernel", "draw_kernel", "page_kernel"} <= names
    assert ("look_up_kernel" in names) == ("draft_model" in options)
    assert ("prompt_attention_kernel" in names) == hopper
    for kernel in compiled:
        assert f".target sm_{architecture}" in kernel.asm["ptx"]
        assert kernel.metadata.shared <= SHARED_MEMORY[architecture], kernel.name


@pytest.mark.slow
def test_the_experts_kernels_fit_without_hoppers_memory(monkeypatch):
    compiled = compile_offline(monkeypatch, 89)
    layer = Layer("cpu", "aligned")
    with layer.launch.compile_only():
        for rows in (1, 16, 130, 500, ROWS):
            layer.run(rows)
    assert sum(kernel.name == "experts_kernel" for kernel in compiled) == 9
    assert max(kernel.metadata.shared for kernel in compiled) <= SHARED_MEMORY[89]


@pytest.mark.slow
def test_recurrent_layers_and_large_heads_fit_without_hoppers_memory(monkeypatch):
    compiled, p = compile_offline(monkeypatch, 89), Parts()
    rule = p.delta(p.given, key_dim=128, value_dim=128)
    attention = p.attention(*map(p.given, (1024, 512, 512)), head_dim=512)
    summed = p.norm(p.given(512) + replace(rule, qkv=p.conv(rule.qkv)))
    Driver(Graph({"a": attention, "b": summed}), "cuda", enforce_eager=True, step_tokens=64)
    names = {kernel.name.removesuffix("_kernel") for kernel in compiled}
    assert {"convolution", "delta", "chunk", "scan", "attention", "rowwise", "mixed_page"} <= names
    assert max(kernel.metadata.shared for kernel in compiled) <= SHARED_MEMORY[89]


@pytest.mark.slow
def test_an_encoders_kernels_fit_without_hoppers_memory(monkeypatch):
    graph = Graph({POOLED: Qwen35Vision(depth=1, intermediate_size=64).forward(Scope(None, ()), 8)})
    compiled = compile_offline(monkeypatch, 89)
    monkeypatch.setattr("tandem.backends.cuda.matmuls.Matmuls.run", lambda *args, **kwargs: None)
    CudaEncoder("cuda", graph, 16, EngineOptions(model=""))
    names = {kernel.name.removesuffix("_kernel") for kernel in compiled}
    assert names == {"whole_attention", "turn", "rowwise"}
    assert max(kernel.metadata.shared for kernel in compiled) <= SHARED_MEMORY[89]


@pytest.mark.slow
@pytest.mark.parametrize(
    "test",
    [
        "tests/backends/test_nodes.py::test_against_the_portable_backend[a_recurrent_hybrid-cuda]",
        "tests/speculation/test_lossless.py::test_a_gpu_drafts_the_same_ahead_as_in_turns[ngram]",
        "tests/engine/test_memory.py::test_the_plan_knows_what_cuda_will_hold[long]",
        "tests/engine/test_memory.py::test_the_plan_knows_what_cuda_will_hold[wide]",
    ],
    ids=["hybrid", "drafts", "long plan", "wide plan"],
)
def test_in_tritons_interpreter(test):
    """In a process of its own, since Triton chooses once whether to interpret."""
    command = [sys.executable, "-m", "pytest", "-p", "tests.support.interpreter", test]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert "1 passed" in done.stdout, done.stdout + done.stderr


def test_kernels_can_be_parsed_side_by_side_while_there_is_garbage(monkeypatch):
    class Garbage:
        def __init__(self):
            self.cycle = self

        def __del__(self):
            time.sleep(0.002)

    def parse(depth):
        Garbage()
        return parse(depth - 1) if depth else ast.parse("x = f(a + b)\n" * 300)

    monkeypatch.setattr(triton.runtime.driver, "_active", NoGpu(90))
    monkeypatch.setattr(Launcher, "_load", lambda *args: None)
    launch = Launcher(Gpu(torch.device("cpu"), "offline", 108, hopper=True))
    with launch.compile_only(), ThreadPoolExecutor(4) as threads:
        trees = list(threads.map(parse, [0, 1, 2, 3] * 8))
    assert [len(tree.body) for tree in trees] == [300] * 32 and gc.isenabled()


def test_launchers_are_built_on_other_threads_and_loaded_on_this_one(monkeypatch):
    builders, loaders, driver = [], [], NoGpu(90)
    driver.launcher_cls = lambda source, metadata: builders.append(threading.current_thread())
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)

    class Compiled:
        src = metadata = module = None
        hash = property(id)
        run = property(lambda self: loaders.append(threading.current_thread()))

    launch = Launcher(Gpu(torch.device("cpu"), "offline", 108, hopper=True))
    kernel = SimpleNamespace(run=lambda *args, **meta: Compiled())
    with launch.compile_only():
        for size in [1, 2, 3, 4, 5] * 2:
            launch(kernel, (1,), size)
    assert loaders == [threading.current_thread()] * 5
    assert len(builders) == 5 and threading.current_thread() not in builders


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rows": 4096, "context": 2**23}, "buffers did not fit.*--max-num-seqs"),
        ({"dtype": "float16"}, "cuda backend has no dtype 'float16'"),
    ],
)
def test_a_start_that_cannot_work_says_why(gpu, tiny_model, options, message):
    with pytest.raises(OptionError, match=message):
        Driver(tiny_model("llama"), gpu, **options)


def test_a_pool_that_does_not_fit_names_its_flag(gpu, tiny_model):
    driver = Driver(tiny_model("llama"), gpu)
    with pytest.raises(OptionError, match=r"KV cache did not fit.*--kv-cache-memory-bytes"):
        driver.backend.compile(2**40 // driver.backend.page_bytes)
    assert np.isfinite(driver.sequence_logits([5, 6, 7])).all()


def test_adapters_slots_are_gathered_before_any_kernel_reads_them(monkeypatch, tiny_model):
    """Adapters' kernels read slots before they wait, so they must not be chained to the gather."""
    folder, launched = tiny_model("llama"), []
    compile_offline(monkeypatch, 90)

    def record(self, kernel, grid, *args, first=False, **meta):
        launched.append((kernel.__name__, first))

    monkeypatch.setattr(Launcher, "__call__", record)
    driver = Driver(folder, "cuda", enforce_eager=True, enable_lora=True)
    launched.clear()
    driver.program.run_head(1)
    assert launched[:2] == [("gather_kernel", True), ("shrink_kernel", True)]


@pytest.mark.slow
def test_unquantized_experts_on_the_host_fit_without_hoppers_memory(monkeypatch, tiny_model):
    folder, plain = tiny_model("qwen3-moe"), Launcher.__call__
    compiled = compile_offline(monkeypatch, 89)

    def only_panels(self, kernel, *args, **meta):
        if kernel.__name__ == "panels_kernel":
            plain(self, kernel, *args, **meta)

    monkeypatch.setattr(Launcher, "__call__", only_panels)
    monkeypatch.setattr("tandem.backends.cuda.hosted.pin", lambda memory: True)
    monkeypatch.setattr("tandem.backends.cuda.hosted.Hosted._time_link", lambda self: 1e9)
    sizes = '{"hidden_size": 1024, "moe_intermediate_size": 1024, "num_hidden_layers": 1}'
    options = {"load_format": "dummy", "hf_overrides": sizes, "enforce_eager": True}
    Driver(folder, "cuda", rows=1, step_tokens=1, gpu_experts=0.5, **options)
    assert compiled and max(kernel.metadata.shared for kernel in compiled) <= SHARED_MEMORY[89]
