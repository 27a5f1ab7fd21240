"""The experts' kernels alone, against float64 on the same inputs."""

from dataclasses import replace

import gguf
import pytest
import torch

pytest.importorskip("triton")

from tandem.backends.cuda.experts import Experts, Mixture, Sizes
from tandem.backends.cuda.launch import Gpu, Launcher
from tandem.backends.cuda.matmuls import Epilogue, Matmuls, Unfinished
from tandem.backends.cuda.packing import Packed, quantize
from tandem.backends.cuda.weights import Matrix
from tandem.backends.cuda.workspace import Workspace
from tandem.checkpoints.quantized import Q4_0

EPSILON, FACTOR = 1e-5, 0.7
ROWS = 1100
SIZES = {  # hidden, ffn, experts, top k, renormalise
    "aligned": (512, 256, 64, 4, True),
    "odd": (200, 52, 5, 3, False),
}
OTHERS = {"crowded": (2048, 768, 8, 4, True), "three in steps": (96, 1440, 50, 3, False)}


class Layer:
    def __init__(self, device, sizes, *, hopper=True, fp8=False, packed=False, in_order=True):
        hidden, ffn, experts, top_k, renormalise = (SIZES | OTHERS)[sizes]
        self.launch = launch = Launcher(Gpu.open(device, hopper))
        generator, device = torch.Generator().manual_seed(0), launch.gpu.device

        def normal(*shape):
            return torch.randn(shape, generator=generator).to(device)

        self.decoded = {}

        def matrix(outputs, inputs, fp8, packed=False):
            values = normal(outputs, inputs) / inputs**0.5
            if packed:
                made = Matrix(Packed.of(quantize(values, Q4_0), Q4_0, inputs))
                kind = gguf.GGMLQuantizationType.Q4_0
                decoded = gguf.dequantize(gguf.quantize(values.cpu().numpy(), kind), kind)
                self.decoded[made] = torch.tensor(decoded, device=device)
                return made
            if not fp8:
                return Matrix(values.bfloat16())
            scales = values.abs().amax(1) / 448
            values = (values / scales[:, None]).to(torch.float8_e4m3fn)
            return Matrix(values.view(torch.uint8), scales)

        self.mixture = Mixture(
            matrix(experts, hidden, False),
            matrix(experts * 2 * ffn, hidden, fp8, packed),
            matrix(experts * hidden, ffn, fp8, packed),
            renormalise,
        )
        self.x, self.norm = (3 * normal(ROWS, hidden)).bfloat16(), normal(hidden)
        self.residual = (normal(ROWS, hidden) / 16).bfloat16()
        self.squares = self.x.double().square().sum(1)
        self.marks = torch.zeros(ROWS, 2, dtype=torch.int32, device=device)
        matmuls = Matmuls(launch, self.x.new_empty(0), in_order)
        self.sizes = Sizes(experts, top_k, ffn, hidden)
        self.workspace = Workspace(device)
        self.experts = Experts(launch, matmuls, self.workspace, ROWS, self.sizes)

    def run(self, rows):
        """The residual, the same times the next norm's weight, and its sums of squares."""
        residual, normed = self.residual.clone(), torch.zeros_like(self.residual)
        squares = torch.zeros_like(self.squares)
        unfinished = Unfinished(self.squares, EPSILON)
        add = Epilogue("add", (residual, self.norm, normed, squares), unfinished, factor=FACTOR)
        self.workspace.bytes.fill_(255)  # NaN, as another operation may leave.
        self.experts.run(self.x, rows, self.marks[:, 0], self.mixture, add)
        assert torch.equal(residual[rows:], self.residual[rows:]) and not normed[rows:].any()
        return residual[:rows], normed[:rows], squares[:rows]

    def expected(self):
        def wide(matrix):
            if matrix.scales is None:
                return self.decoded.get(matrix, matrix.values).double()
            return matrix.values.view(torch.float8_e4m3fn).double() * matrix.scales[:, None]

        mixture, x = self.mixture, self.x.double()
        x = x * (x.square().mean(1, keepdim=True) + EPSILON).rsqrt()
        shares, ids = (x @ wide(mixture.router).T).softmax(1).sort(descending=True, stable=True)
        shares, ids = shares[:, : self.sizes.top_k], ids[:, : self.sizes.top_k]
        if mixture.renormalise:
            shares = shares / shares.sum(1, keepdim=True)
        both = (x @ wide(mixture.gated).T).view(ROWS, self.sizes.experts, -1, 2)
        gated = torch.nn.functional.silu(both[..., 0]) * both[..., 1]
        down = wide(mixture.down).unflatten(0, (self.sizes.experts, -1))
        results = torch.einsum("tef,ehf->teh", gated, down).take_along_dim(ids[..., None], 1)
        return self.residual + FACTOR * (results * shares[..., None]).sum(1)

    def assert_right(self, rows):
        residual, normed, squares = self.run(rows)
        expected = self.expected()[:rows]
        assert ((residual - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.01
        assert torch.equal(normed, (residual * self.norm).bfloat16())
        torch.testing.assert_close(squares.float(), residual.float().square().sum(1))
        return residual


@pytest.mark.parametrize("fp8", [False, True], ids=["bfloat16", "fp8"])
@pytest.mark.parametrize("hopper", [True, False], ids=["hopper", "plain"])
@pytest.mark.parametrize("sizes", SIZES)
def test_every_row_count_gives_the_same_right_bits(gpu, sizes, hopper, fp8):
    layer = Layer(gpu, sizes, hopper=hopper, fp8=fp8)
    whole = layer.assert_right(ROWS)
    for rows in (1, 2, 3, 7, 16, 40, 130, 500):
        assert torch.equal(layer.assert_right(rows), whole[:rows]), rows


@pytest.mark.parametrize("sizes", SIZES)
def test_the_faster_kernels_whose_bits_may_differ(gpu, sizes):
    layer = Layer(gpu, sizes, fp8=True, in_order=False)
    for rows in (1, 2, 20):
        layer.assert_right(rows)


@pytest.mark.parametrize("sizes", ["aligned", "three in steps"])
def test_packed_weights_by_the_row_and_in_groups(gpu, sizes):
    layer = Layer(gpu, sizes, packed=True, in_order=False)
    for rows in (1, 2, 20):
        layer.assert_right(rows)
    layer.x[1], layer.marks[1, 0] = torch.nan, -1
    assert torch.equal(layer.run(2)[0], torch.cat([layer.run(1)[0], layer.residual[1:2]]))


def test_fp8_while_many_blocks_wait_for_the_tensor_cores(gpu):
    layer = Layer(gpu, "crowded", fp8=True)
    first = layer.assert_right(ROWS)
    assert all(torch.equal(layer.run(ROWS)[0], first) for _ in range(20))


@pytest.mark.parametrize("rows", [1, ROWS])
@pytest.mark.parametrize("sizes", SIZES)
def test_ties_go_to_the_lowest_ids(gpu, sizes, rows):
    """Which also gives a few experts every token."""
    layer = Layer(gpu, sizes)
    router = layer.mixture.router.values
    layer.mixture = replace(layer.mixture, router=Matrix(torch.zeros_like(router)))
    layer.assert_right(rows)


@pytest.mark.parametrize("rows", [2, 40])
@pytest.mark.parametrize("sizes", SIZES)
def test_padding_adds_nothing_and_nan_stays_in_its_row(gpu, sizes, rows):
    layer = Layer(gpu, sizes)
    clean = layer.run(rows)[0]
    layer.x[1] = torch.nan
    others = torch.arange(rows) != 1
    assert torch.equal(layer.run(rows)[0][others], clean[others])

    layer.marks[1::2, 0] = -1
    padded = layer.run(rows)[0]
    assert torch.equal(padded[::2], clean[::2])
    assert torch.equal(padded[1::2], layer.residual[1:rows:2])
