"""The GPU's side of experts on the host: the CPU's layouts, and the wait for its answer."""

import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from tandem.backends.capabilities import CPU
from tandem.backends.cpu.device import native
from tandem.backends.cpu.packing import pack
from tandem.backends.host_experts import HOST_ROWS, Panels
from tandem.checkpoints.types import ArrayTensor
from tandem.errors import EngineError
from tandem.graph.graph import LOGITS, Graph
from tandem.graph.nodes import Input
from tandem.options import EngineOptions
from tests.backends.test_host_experts import in_a_row, run
from tests.backends.test_nodes import VOCAB, WIDTH, Parts
from tests.support.driver import Driver
from tests.support.oracle import rms
from tests.support.quantized import KINDS, any_matrix, awkward_inputs

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

from tandem.backends.cuda import hosted  # noqa: E402
from tandem.backends.cuda.kernels.mailbox import PACE  # noqa: E402
from tandem.backends.cuda.kernels.panels import panel_tile  # noqa: E402
from tandem.backends.cuda.launch import Gpu, Launcher  # noqa: E402


@triton.jit
def _unpack_kernel(expert, out, P: tl.constexpr, CHAINED: tl.constexpr):
    first_n, first_k = tl.program_id(0) * 64, tl.program_id(1) * 128
    places = (first_k + tl.arange(0, 128))[:, None] * 128 + first_n + tl.arange(0, 64)[None, :]
    tl.store(out + places, panel_tile(expert, first_n, first_k, 64, 128, P))


@pytest.mark.parametrize("kind", ["BF16", *(kind for kind in KINDS if kind != "gptq-ordered")])
def test_cuda_reads_every_layout_of_the_cpu(gpu, tmp_path, kind):
    launch, options = Launcher(Gpu.open(gpu)), EngineOptions(model="none", dtype="bfloat16")
    if kind == "BF16":
        tensor = ArrayTensor("t", np.random.default_rng(0).normal(size=(72, 344)))
    else:
        tensor = any_matrix(kind, tmp_path, 72, awkward_inputs(kind))
    expected = np.zeros((512, 128), np.float32)
    expected[: tensor.shape[1], :72] = tensor.floats().T
    for instruction_set in native.instruction_sets():
        device = native.Device(instruction_set, 1)
        memory = device.start_chunk(1 << 20)
        packed = CPU.packed_type(tensor, "matrix", options)
        matrix = pack(device, tensor, packed, np.empty(0, np.float32))
        weights = torch.from_numpy(memory).to(launch.gpu.device)
        out = torch.ones(expected.shape, dtype=torch.bfloat16, device=launch.gpu.device)
        launch(_unpack_kernel, (2, 4), weights, out, Panels(*matrix.describe(memory.ctypes.data)))
        found = out.float().cpu().numpy()
        assert np.isfinite(found).all()  # Past the last input, they meet zeros.
        inside = slice(tensor.shape[1])
        np.testing.assert_allclose(found[inside], expected[inside], 2**-8 + 2**-15, 1e-6)


def test_cuda_gives_the_same_sums_whenever_the_host_answers(gpu):
    """The pauses leave the host's thread spinning, napping or asleep."""
    driver = Driver(Graph(in_a_row(Parts())), gpu, gpu_experts=0.4, deterministic=True)
    expected, rng = run(driver, 4), np.random.default_rng(0)
    for rows in rng.integers(1, 5, 2000 if torch.cuda.is_available() else 3).tolist():
        time.sleep(rng.choice([0, 0, 10 ** rng.uniform(-5, -2)]))
        assert np.array_equal(run(driver, rows), expected[:rows])


def test_cuda_pulls_more_experts_the_slower_the_cores_have_been(gpu):
    graph = Graph({"y": Parts().experts(Input("x", WIDTH), top_k=6)})
    driver, expected = Driver(graph, gpu, gpu_experts=0), run(Driver(graph, "portable"), 8)
    host, hosted = driver.backend.host, driver.backend.kernels.hosted
    for slower, left in (1e-3, 6), (1, 3), (3, 2), (1e3, 1):
        host.runner.mailbox()[7, PACE.value] = slower * hosted.pull_seconds
        run(driver, 8)  # The GPU learns it.
        before = host.residency.picks[0, 1].copy()
        assert rms(run(driver, 8) - expected) < 0.02 * rms(expected)
        assert np.count_nonzero(host.residency.picks[0, 1] - before) == left


@pytest.mark.parametrize("layers", [1, 2])
def test_cuda_does_not_pull_over_what_has_streamed(gpu, layers):
    """The last layer's experts run only at logit positions, so one step may do both."""
    p, many = Parts(), HOST_ROWS + 1
    # Pulled experts lie in a row, so the second would land where the first has streamed.
    x, bias = p.embed(), ArrayTensor("bias", np.float32([-50, 0, 0, 0, -50, -50]))
    for _ in range(layers):
        x += p.linear(p.projected(p.norm(x)))
        x += p.routed(p.norm(x), bias=bias) * 2
    driver = Driver(Graph({LOGITS: p.head(p.norm(x))}), gpu, rows=many, gpu_experts=0)
    driver.backend.kernels.hosted.pulled.fill_(1)
    driver.join(0, [token % VOCAB for token in range(many)])
    places = driver.forward([(0, 0, many)])
    streamed = driver.logits(places)
    pulled = driver.logits(places[-2:])
    assert rms(pulled - streamed[-2:]) < 0.02 * rms(streamed)
    assert np.array_equal(driver.logits(places), streamed)


def test_cuda_stops_waiting_for_a_dead_host(gpu, monkeypatch):
    monkeypatch.setattr(hosted, "PATIENCE", 0.2)
    driver = Driver(Graph(in_a_row(Parts(), 2)), gpu, gpu_experts=0.4)
    driver.backend.host.runner.stop()
    for _ in range(2):
        with pytest.raises(EngineError, match="gave up waiting"):
            run(driver, 1)


@pytest.mark.slow
def test_moves_and_the_timeout_in_tritons_interpreter():
    """In a process of its own, since Triton chooses once whether to interpret."""
    files = "tests/backends/cuda/test_hosted.py", "tests/backends/test_host_experts.py"
    chosen = "dead_host or slower or streamed or (they_are_used and cuda) or Q4_K or Q6_K or MXFP4"
    command = [sys.executable, "-m", "pytest", "-p", "tests.support.interpreter", *files, "-k"]
    root = Path(__file__).parents[3]
    done = subprocess.run([*command, chosen], cwd=root, capture_output=True, text=True)
    assert "9 passed" in done.stdout, done.stdout + done.stderr
