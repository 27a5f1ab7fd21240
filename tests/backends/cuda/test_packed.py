"""Quantized weights in every kernel that reads them, against the same weights in float64."""

from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from tandem.backends.cuda.attention import Mix
from tandem.backends.cuda.launch import Gpu, Launcher
from tandem.backends.cuda.matmuls import Epilogue, Matmuls
from tandem.backends.cuda.tiles import _SHIPPED, Tile, TileChoice, read_table
from tandem.backends.cuda.weights import PackedWeights, pair_rotated_dims
from tandem.backends.weight_types import CPU_BLOCK_TYPES
from tandem.checkpoints.types import ArrayTensor
from tandem.graph import nodes
from tests.backends.cuda.test_other_gpus import SHARED_MEMORY, compile_offline
from tests.support.driver import Driver
from tests.support.quantized import KINDS, SCHEMES, any_matrix, awkward_inputs

PACKED = [kind for kind in KINDS if kind != "fp8"]
WIDE = Tile(16, 64, 128, 4, 3, transposed=True)
CHOICES = {
    "one row": (1, TileChoice(WIDE, False, Tile(1, 8, 1024, 1, 1))),
    "warp group": (5, TileChoice(WIDE, False)),
    "warp": (3, TileChoice(Tile(8, 32, 256, 2, 3, transposed=True), False)),
    "split bands": (70, TileChoice(WIDE, False, Tile(96, 128, 64, 4, 3, True, splits=2))),
    "cublas": (9, TileChoice(WIDE, True)),
}


class Bench:
    def __init__(self, gpu, quantization=None, in_order=False):
        self.launch = Launcher(Gpu.open(gpu))
        self.device = self.launch.gpu.device
        self.weights = PackedWeights(self.device, quantization)
        scratch = torch.zeros(2**20, dtype=torch.bfloat16, device=self.device)
        self.matmuls = Matmuls(self.launch, scratch, in_order)

    def linear(self, tensor):
        return self.weights.linear(nodes.Matrix(tensor), "matrix")

    def multiply(self, x, matrix, choice=None):
        if choice:
            self.matmuls.tiles.choose = lambda *args: choice
        out = x.new_zeros(len(x), len(matrix.values))
        self.matmuls.run(x, len(x), matrix, Epilogue("linear", (out, out.stride(0))))
        return out

    def inputs(self, rows, width):
        x = torch.randn(rows, width, generator=torch.Generator().manual_seed(0))
        return x.bfloat16().to(self.device)

    def check(self, matrix, weights, rows, choice=None, bound=0.005):
        x = self.inputs(rows, weights.shape[1])
        expected = x.double().cpu() @ torch.as_tensor(weights).double().T
        error = self.multiply(x, matrix, choice).cpu() - expected
        assert error.norm() < bound * expected.norm()
        assert error.abs().max() < 8 * bound * expected.square().mean().sqrt()


@pytest.mark.parametrize("kind", PACKED)
def test_every_format_in_every_kernel(gpu, tmp_path, kind):
    bench, tensor = Bench(gpu), any_matrix(kind, tmp_path, 72, awkward_inputs(kind))
    matrix = bench.linear(tensor)
    for rows, choice in CHOICES.values():
        if rows > 1 or tensor.shape[1] % 32 == 0:
            bench.check(matrix, tensor.floats(), rows, choice)


@pytest.mark.parametrize("kind", ["Q4_K", "Q6_K", "Q8_0", "w4a16-zeros", "fp8"])
def test_every_tile_that_ships(gpu, tmp_path, kind):
    bench, tensor = Bench(gpu), any_matrix(kind, tmp_path, 136, 8192)
    if not bench.launch.gpu.hopper:
        pytest.skip("they are Hopper's")
    matrix, shipped = bench.linear(tensor), read_table(_SHIPPED)
    wanted = (True, "") if kind == "fp8" else (False, matrix.values.layout.name)
    ours = [shipped[shape] for shape in shipped if (shape.fp8, shape.layout) == wanted]
    tiles = {tile for own in ours for each in own.values() for tile in (each.tile, each.split)}
    assert tiles
    for tile in tiles - {None}:
        # Inputs that are rounded to FP8 are off by 2.7% on average.
        rows, bound = max(tile.m - 3, 1), 0.03 if tile.narrow else 0.005
        bench.check(matrix, tensor.floats(), rows, TileChoice(WIDE, False, tile), bound)


@pytest.mark.parametrize("kind", ["Q4_K", "Q6_K", "awq"])
def test_one_row_in_more_steps_than_stages(gpu, tmp_path, kind):
    bench, tensor = Bench(gpu), any_matrix(kind, tmp_path, 24, 3328)
    choice = TileChoice(WIDE, False, Tile(1, 16, 1024, 1, 2))
    bench.check(bench.linear(tensor), tensor.floats(), 2, choice)


def test_a_large_matrix_is_packed_and_unpacked_in_pieces(gpu, tmp_path, monkeypatch):
    monkeypatch.setattr("tandem.backends.cuda.packing._PIECE", 100 * 256)
    monkeypatch.setattr("tandem.backends.cuda.matmuls._UNPACKED_AT_ONCE", 256 * 256)
    bench, tensor = Bench(gpu), any_matrix("Q5_K", tmp_path, 600, 256)
    bench.check(bench.linear(tensor), tensor.floats(), *CHOICES["cublas"])


@pytest.mark.parametrize("kinds", [("Q4_K", "Q4_K", "Q6_K"), ("fp8", "gptq-ordered", "Q8_0")])
@pytest.mark.parametrize("rows", [1, 7])
def test_projections_of_unlike_types(gpu, tmp_path, kinds, rows):
    bench = Bench(gpu)
    tensors = [any_matrix(k, tmp_path / str(n), 32, 256, n) for n, k in enumerate(kinds)]
    q, k, v = (torch.tensor(tensor.floats()) for tensor in tensors)
    weights = torch.cat([pair_rotated_dims(q, 16), pair_rotated_dims(k, 16), v])
    bench.check(bench.weights.qkv(list(map(nodes.Matrix, tensors)), 16), weights, rows)


def test_a_row_has_the_same_bits_in_any_batch(gpu, tmp_path):
    bench = Bench(gpu, in_order=True)
    matrix, x = bench.linear(any_matrix("Q4_K", tmp_path, 136, 1024)), bench.inputs(600, 1024)
    together = bench.multiply(x, matrix)
    for rows in (1, 8, 20, 90):
        assert torch.equal(bench.multiply(x[:rows], matrix), together[:rows])


@pytest.mark.parametrize("name", ["Q8_0", "Q4_0"])
def test_quantizing_at_load_is_llama_cpps(gpu, name):
    values = np.random.default_rng(0).standard_normal((40, 96), np.float32)
    values[3, :32], kind = 0, gguf.GGMLQuantizationType[name]
    bench, expected = Bench(gpu, name.lower()), gguf.dequantize(gguf.quantize(values, kind), kind)
    bench.check(bench.linear(ArrayTensor("w", values)), expected, 4)


@pytest.mark.parametrize("narrow", [None, Tile(64, 64, 128, 4, 3, narrow=True)])
def test_fp8_rows_on_fp8_tensor_cores(gpu, tmp_path, narrow):
    bench, tensor = Bench(gpu), any_matrix("fp8", tmp_path, 80, 352)
    if not bench.launch.gpu.fp8:
        pytest.skip("needs FP8 tensor cores")
    x = (
        bench.inputs(70, 352)
        * 4.0 ** torch.arange(-35, 35, device=bench.device).bfloat16()[:, None]
    )
    x[5], x[6, 9] = 0, torch.nan
    found = bench.multiply(x, bench.linear(tensor), TileChoice(WIDE, not narrow, narrow)).cpu()
    assert not found[5].any() and not found[6].isfinite().any()
    x, found = x[7:].double().cpu(), found[7:]
    scales = 2 ** (x.abs().amax(1, keepdim=True) / 448).log2().ceil()
    rounded = (x / scales).to(torch.float8_e4m3fn).double() * scales
    expected = rounded @ torch.tensor(tensor.floats()).double().T
    assert ((found - expected).norm(dim=1) < 0.005 * expected.norm(dim=1)).all()


def offline_with(monkeypatch, architecture, **features):
    compiled = compile_offline(monkeypatch, architecture)
    gpu = replace(Gpu.open("cuda"), **features)
    monkeypatch.setattr(Gpu, "open", lambda *args, **kwargs: gpu)
    return compiled


@pytest.mark.parametrize("name", ["llama", "qwen3", "qwen3.5"])
def test_torch_is_given_fp8_as_it_demands(monkeypatch, tiny_model, name):
    """What ScaledBlas.cpp and RowwiseScaledMM.cu check, and the alignment that cuBLASLt needs."""
    folder, calls = tiny_model(name), []

    def scaled_mm(a, b, scale_a, scale_b, *, out_dtype, use_fast_accum, out):
        (rows, inputs), outputs = a.shape, b.shape[1]
        assert a.dtype == b.dtype == torch.float8_e4m3fn and inputs % 16 == outputs % 16 == 0
        assert len(b) == inputs and a.stride() == (inputs, 1) and b.stride() == (1, inputs)
        assert scale_a.dtype == scale_b.dtype == torch.float32
        assert (scale_a.shape, scale_b.shape) == ((rows, 1), (1, outputs))
        assert scale_a.stride(0) == scale_b.stride(1) == 1
        assert out.dtype == out_dtype == torch.bfloat16
        assert out.shape == (rows, outputs) and out.is_contiguous()
        assert not any(each.data_ptr() % 16 for each in (a, b, scale_a, scale_b, out))
        calls.append([each.data_ptr() for each in (a, b, scale_a, scale_b, out)])

    offline_with(monkeypatch, 89, fp8=True, scaled_mm=True)
    monkeypatch.setattr(Launcher, "__call__", lambda *args, **meta: None)
    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    monkeypatch.setattr(torch, "mm", lambda *args, **kwargs: None)
    program = Driver(folder, "cuda", quantization="fp8", enforce_eager=True, step_tokens=99).program
    program.run_layers(65, Mix.CHUNKS)
    first, calls = calls, []
    program.run_layers(99, Mix.CHUNKS)
    assert first and calls == first, "a captured graph keeps these addresses"


@pytest.mark.slow
def test_fp8_rows_get_our_own_tile_where_torch_may_refuse_them(monkeypatch, tmp_path):
    compiled, bench = offline_with(monkeypatch, 120, fp8=True), Bench("cuda")
    matrix = bench.linear(any_matrix("fp8", tmp_path, 256, 512))
    with bench.launch.compile_only():
        bench.multiply(bench.inputs(600, 512), matrix)
    [kernel] = [kernel for kernel in compiled if kernel.name == "matmul_kernel"]
    assert "e4m3.e4m3" in kernel.asm["ptx"] and kernel.metadata.shared <= SHARED_MEMORY[89]


@pytest.mark.parametrize("kind", [*SCHEMES, *CPU_BLOCK_TYPES])
def test_the_size_is_as_planned_and_near_the_files(tmp_path, kind):
    tensor = any_matrix(kind, tmp_path, 64, 1024)
    matrix = PackedWeights(torch.device("cpu"), None).vocabulary(tensor)
    size = sum(table.nbytes for table in matrix.values.tables)
    assert size == tensor.format.packed_bits * 64 * 1024 / 8
    parts = tensor.parts.values() if kind in SCHEMES else [tensor]
    assert size <= 1.1 * sum(part.size for part in parts)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "kind"), [(80, "Q8_0"), (89, "Q4_K"), (90, "Q4_K"), (120, "MXFP4")]
)
def test_tiles_are_unpacked_in_registers_and_fit(monkeypatch, tmp_path, architecture, kind):
    compiled = compile_offline(monkeypatch, architecture)
    bench = Bench("cuda")
    matrix = bench.linear(any_matrix(kind, tmp_path, 64, 512))
    with bench.launch.compile_only():
        for rows in (1, 64, 128, 600):
            bench.multiply(bench.inputs(rows, 512), matrix)
    assert {k.name for k in compiled} >= {"packed_row_kernel", "matmul_kernel", "unpack_kernel"}
    for kernel in compiled:
        assert kernel.metadata.shared <= SHARED_MEMORY[90 if architecture == 90 else 89]
        # That is how a tile goes from registers to shared memory.
        assert "local_alloc %" not in kernel.asm["ttgir"]
