"""Runs a matrix product and its ending, in our kernel or in cuBLAS."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import triton
from triton.tools.tensor_descriptor import TensorDescriptor

from tandem.backends.cuda.kernels import copies, endings, product
from tandem.backends.cuda.launch import Launcher
from tandem.backends.cuda.tiles import Shape, Tile, Tiles
from tandem.backends.cuda.weights import Matrix

_ENDINGS = {
    "store": (endings.read_nothing, endings.store),
    "rotate": (endings.read_rotation, endings.rotate),
    "gated": (endings.read_nothing, endings.gate),
    "add": (endings.read_stream, endings.add),
}
_ENDING_TILE = Tile(m=8, n=256, k=16, warps=4, stages=1)
_REPRODUCIBLE_FP8_TILE = Tile(m=16, n=64, k=256, warps=4, stages=4, transposed=True)


@dataclass(frozen=True)
class Ending:
    """See `kernels/endings.py`."""

    name: str
    args: tuple
    squares: torch.Tensor | None = None
    """The stream's, if the product reads the normed stream."""
    width: int | None = None
    """Set if the ending needs exactly this many outputs in a tile."""


def store_in(out: torch.Tensor) -> Ending:
    return Ending("store", (out, out.stride(0)))


class Products:
    def __init__(
        self, launch: Launcher, scratch: torch.Tensor, norm_eps: float, own_kernels_only: bool
    ) -> None:
        """cuBLAS may split a sum in any way, so reproducible bits need `own_kernels_only`."""
        self.tiles = Tiles(launch.gpu)
        self._launch = launch
        self._scratch = scratch
        self._norm_eps = norm_eps
        self._own_kernels_only = own_kernels_only
        self._widened = scratch.new_empty(0)

    def prepare(self, matrix: Matrix) -> Matrix:
        if matrix.scales is not None and matrix.values.numel() > len(self._widened):
            self._widened = self._scratch.new_empty(matrix.values.numel())
        return matrix

    def run(self, x: torch.Tensor, rows: int, matrix: Matrix, ending: Ending) -> None:
        outputs, inputs = matrix.values.shape
        shape = Shape(ending.name, outputs, inputs, fp8=matrix.scales is not None)
        if ending.width:
            self._multiply(x, rows, matrix, shape, store_in(self._scratch_for(matrix)))
            self._launch_tiles(None, rows, matrix, replace(_ENDING_TILE, n=ending.width), ending)
        else:
            self._multiply(x, rows, matrix, shape, ending)

    def _multiply(
        self, x: torch.Tensor, rows: int, matrix: Matrix, shape: Shape, ending: Ending
    ) -> None:
        choice = self.tiles.choose(shape, rows)
        if self._own_kernels_only and shape.fp8 and not choice.tile.by_warp_group:
            # Widened bytes reach the two kinds of tensor-core instruction in different orders.
            self._launch_tiles(x, rows, matrix, _REPRODUCIBLE_FP8_TILE, ending)
        elif self._own_kernels_only or not choice.cublas:
            self._launch_tiles(x, rows, matrix, choice.tile, ending)
        elif ending.name == "store":
            self._cublas(x, rows, matrix, ending.args[0])
        else:
            self._cublas(x, rows, matrix, self._scratch_for(matrix))
            self._launch_tiles(None, rows, matrix, _ENDING_TILE, ending)

    def _scratch_for(self, matrix: Matrix) -> torch.Tensor:
        outputs = len(matrix.values)
        return self._scratch[: len(self._scratch) // outputs * outputs].view(-1, outputs)

    def _cublas(self, x: torch.Tensor, rows: int, matrix: Matrix, out: torch.Tensor) -> None:
        weights = matrix.values
        if matrix.scales is not None:
            size, block = weights.numel(), 4096
            grid = (triton.cdiv(size, block),)
            self._launch(copies.widen_kernel, grid, weights, self._widened, size, BLOCK=block)
            weights = self._widened[:size].view(weights.shape)
        if not self._launch.runs:
            return
        # To column-major cuBLAS the row-major weights are already transposed: nothing is copied.
        x, out = x[:rows], out[:rows, : len(weights)]
        if out.dtype == x.dtype:
            torch.mm(x, weights.T, out=out)
        else:
            torch.mm(x, weights.T, out_dtype=out.dtype, out=out)

    def _launch_tiles(
        self, x: torch.Tensor | None, rows: int, matrix: Matrix, tile: Tile, ending: Ending
    ) -> None:
        """Without `x`, the product is already in the scratch buffer."""
        outputs, inputs = matrix.values.shape
        bulk = tile.bulk and inputs % 16 == 0
        operands: tuple[Any, Any] = (self._scratch, None) if x is None else (x, matrix.values)
        if bulk:
            operands = (
                TensorDescriptor(x, [rows, inputs], [inputs, 1], [tile.m, tile.k]),
                TensorDescriptor(matrix.values, [outputs, inputs], [inputs, 1], [tile.n, tile.k]),
            )
        row_tiles, sweep = triton.cdiv(rows, tile.m), product.ROW_TILES_PER_SWEEP.value
        grid = min(row_tiles, sweep) * triton.cdiv(outputs, tile.n), triton.cdiv(row_tiles, sweep)
        read, end = _ENDINGS[ending.name]
        self._launch(
            product.product_kernel,
            grid,
            *operands,
            rows,
            outputs,
            inputs,
            int(tile.early),
            (matrix.scales, matrix.bias, ending.squares, inputs, self._norm_eps),
            ending.args,
            READ=read,
            END=end,
            M=tile.m,
            N=tile.n,
            K=tile.k,
            WHOLE_K=inputs % tile.k == 0,
            TRANSPOSED=tile.transposed,
            BULK=bulk,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
