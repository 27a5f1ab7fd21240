"""Runs a matmul and its epilogue, in our kernel or in cuBLAS."""

from collections.abc import Callable
from dataclasses import astuple, dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from tandem.backends.cuda.kernels import copies, epilogues, matmul, packed
from tandem.backends.cuda.launch import Launcher
from tandem.backends.cuda.packing import Packed
from tandem.backends.cuda.tiles import MOST_BANDS, MatmulShape, Tile, Tiles
from tandem.backends.cuda.weights import Matrix, Parts
from tandem.graph.nodes import Glu

_EPILOGUES = {
    "store": (epilogues.read_nothing, epilogues.store),
    "route": (epilogues.read_nothing, epilogues.store),
    "linear": (epilogues.read_nothing, epilogues.plain),
    "spread": (epilogues.read_nothing, epilogues.spread),
    "rotate": (epilogues.read_rotation, epilogues.rotate),
    "gated": (epilogues.read_nothing, epilogues.gate),
    "add": (epilogues.read_residual, epilogues.add),
}
_TUNED_AS = {"linear": "add", "spread": "gated"}
_REPRODUCIBLE_TILE = Tile(m=16, n=64, k=256, warps=4, stages=4, transposed=True)
_UNPACKED_AT_ONCE = 1 << 25
"""The weights of a quantized matrix that cuBLAS gets in one call."""


class Unfinished(NamedTuple):
    """What is left of an input's RMSNorm; see `kernels/norm.py`."""

    squares: torch.Tensor | None = None
    eps: float = 0.0


@dataclass(frozen=True)
class Epilogue:
    """See `kernels/epilogues.py`."""

    name: str
    args: tuple
    norm: Unfinished | None = None
    width: int | None = None
    """Set if the epilogue needs exactly this many outputs in a tile."""
    factor: float | None = None
    deltas: torch.Tensor | None = None
    """[rows, outputs], from adapters."""

    def arguments(self, matrix: Matrix) -> dict[str, Any]:
        """For the kernel that finishes a matmul with this matrix."""
        read, finish = _EPILOGUES[self.name]
        squares, eps = self.norm or Unfinished()
        linear = matrix.scales, matrix.bias, squares, matrix.values.shape[1], eps, self.factor
        return {
            "linear": (*linear, self.deltas),
            "epilogue": self.args,
            "READ": read,
            "FINISH": finish,
        }


def store_in(out: torch.Tensor) -> Epilogue:
    return Epilogue("store", (out, out.stride(0)))


def gating(glu: Glu) -> tuple:
    """The arguments of `epilogues.glu`."""
    return tuple(map(tl.constexpr, astuple(glu)))


def operand(matrix: Matrix) -> tuple[Any, dict[str, Any]]:
    """What a kernel takes as its weights, and the constants that it needs with them."""
    if isinstance(matrix.values, Packed):
        return matrix.values.operand, {"PACKED": matrix.values.layout}
    return matrix.values, {}


class Matmuls:
    def __init__(self, launch: Launcher, scratch: torch.Tensor, in_order: bool) -> None:
        """Reproducible bits need sums `in_order`, which rules out split inputs and cuBLAS."""
        self.tiles = Tiles(launch.gpu)
        self._launch = launch
        self._scratch = scratch
        self.in_order = in_order
        self._rooms: dict[str, list[torch.Tensor]] = {}
        self._ones = cache(lambda count: scratch.new_ones(1, count, dtype=torch.float32))

    def prepare(self, matrix: Matrix) -> None:
        """Takes the memory that widening it needs, before the KV cache takes the rest."""
        outputs, inputs = matrix.values.shape
        if isinstance(matrix.values, Parts):
            for part in matrix.values.matrices:
                self.prepare(part)
        elif isinstance(matrix.values, Packed) and not self.in_order:
            self._room("weights", torch.bfloat16, _lines_at_once(outputs, inputs), inputs)
        elif matrix.scales is not None and not self.in_order and not self._narrows(matrix):
            self._room("weights", torch.bfloat16, outputs, inputs)

    def run(self, x: torch.Tensor, rows: int, matrix: Matrix, epilogue: Epilogue) -> None:
        tuned_as = _TUNED_AS.get(epilogue.name, epilogue.name)
        if not isinstance(matrix.values, Parts):
            self._multiply(x, rows, matrix, tuned_as, epilogue)
            return
        parts = matrix.values.matrices
        columns = self.scratch_of(len(matrix.values)).split([len(p.values) for p in parts], 1)
        for part, out in zip(parts, columns, strict=True):
            self._multiply(x, rows, part, tuned_as, store_in(out))
        self._launch_epilogue(self._scratch, rows, matrix, epilogue)

    def finish(self, values: torch.Tensor, rows: int, epilogue: Epilogue) -> None:
        """The epilogue alone, of values that no matmul of ours has made."""
        self._launch_epilogue(values, rows, Matrix(values.new_empty(values.shape[1], 0)), epilogue)

    def _multiply(
        self, x: torch.Tensor, rows: int, matrix: Matrix, tuned_as: str, epilogue: Epilogue
    ) -> None:
        outputs, inputs = matrix.values.shape
        layout = matrix.values.layout.name if isinstance(matrix.values, Packed) else ""
        shape = MatmulShape(tuned_as, outputs, inputs, matrix.scales is not None, layout)
        if matrix.order is not None:
            x, given = self._room("inputs", x.dtype, *x.shape), x
            grid = rows, triton.cdiv(inputs, 1024)
            self._launch(packed.reorder_kernel, grid, given, matrix.order, x, inputs, K=1024)
        choice = self.tiles.choose(shape, rows)
        tile = choice.split or (None if choice.cublas else choice.tile)
        if self.in_order:
            # Widened weights reach the two kinds of tensor-core instruction in different orders.
            unlike = (shape.fp8 or layout) and not choice.tile.by_warp_group
            tile = _REPRODUCIBLE_TILE if unlike else choice.tile
        # Aligned rows are read past the L1 cache, which might hold the last layer's.
        beside = epilogue.deltas is not None and matrix.order is None and inputs % 16 == 0
        multiply: Callable[..., None] = partial(self._launch_tiles, beside_adapters=beside)
        if tile and tile.m == 1:
            multiply = self._launch_one_row
        if tile and tile.splits > 1:
            splits = triton.cdiv(inputs, tile.span(inputs))
            sums = self._room("sums", torch.float32, splits * rows, outputs)
            multiply(x, rows, matrix, tile, store_in(sums))
            self._launch_epilogue(sums, rows, matrix, epilogue, splits)
        elif tile and epilogue.width:
            multiply(x, rows, matrix, tile, store_in(self.scratch_of(outputs)))
            self._launch_epilogue(self._scratch, rows, matrix, epilogue)
        elif tile:
            multiply(x, rows, matrix, tile, epilogue)
        elif epilogue.name in ("store", "route"):
            self._cublas(x, rows, matrix, epilogue.args[0])
        else:
            self._cublas(x, rows, matrix, self.scratch_of(outputs))
            self._launch_epilogue(self._scratch, rows, matrix, epilogue)

    def _room(self, name: str, dtype: torch.dtype, rows: int, width: int) -> torch.Tensor:
        """Grows while kernels compile. Outgrown buffers stay, as a graph may write to them."""
        size, rooms = rows * width, self._rooms.setdefault(name, [self._scratch[:0]])
        if len(rooms[-1]) < size:
            least = 2 * len(rooms[-1]) if name == "sums" else 0
            rooms.append(self._scratch.new_empty(max(size, least), dtype=dtype))
        return rooms[-1][:size].view(rows, width)

    def scratch_of(self, outputs: int) -> torch.Tensor:
        return self._scratch[: len(self._scratch) // outputs * outputs].view(-1, outputs)

    def _narrows(self, matrix: Matrix) -> bool:
        """Whether torch can multiply it on FP8 tensor cores."""
        aligned = not any(size % 16 for size in matrix.values.shape)
        return self._launch.gpu.scaled_mm and matrix.scales is not None and aligned

    def _narrow(self, x: torch.Tensor, rows: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Its rows in FP8, and their scales."""
        out = self._room("narrowed", torch.uint8, *x.shape)
        scales = self._room("scales", torch.float32, len(x), 1)
        warps = 4 if x.shape[1] <= 4096 else 16
        self._launch(
            matmul.narrow_rows_kernel, (rows,), x, out, scales, x.shape[1], num_warps=warps
        )
        return out.view(torch.float8_e4m3fn), scales

    def _cublas(self, x: torch.Tensor, rows: int, matrix: Matrix, out: torch.Tensor) -> None:
        weights, (outputs, inputs) = matrix.values, matrix.values.shape
        if isinstance(weights, Packed):
            lines = _lines_at_once(outputs, inputs)
            for first in range(0, outputs, lines):
                room = self._room("weights", x.dtype, min(lines, outputs - first), inputs)
                grid = triton.cdiv(inputs, 256), triton.cdiv(len(room), 16)
                operands = weights.operand, first, len(room), room, inputs, weights.layout
                self._launch(packed.unpack_kernel, grid, *operands, N=16, K=256)
                self._call_cublas(x, rows, room, out[:, first:])
            return
        assert isinstance(weights, torch.Tensor)
        if self._narrows(matrix) and out.dtype == x.dtype and out.stride(0) == outputs:
            x, scales = self._narrow(x, rows)
            ones = self._ones(outputs)  # The epilogue applies the weights' scales.
            if self._launch.runs:
                factors = x[:rows], weights.view(x.dtype).T, scales[:rows], ones
                torch._scaled_mm(*factors, out_dtype=out.dtype, use_fast_accum=True, out=out[:rows])
            return
        if matrix.scales is not None:
            room, block = self._room("weights", x.dtype, outputs, inputs), 4096
            grid = (triton.cdiv(room.numel(), block), 1)
            self._launch(copies.widen_kernel, grid, weights, room, room.numel(), BLOCK=block)
            weights = room
        self._call_cublas(x, rows, weights, out)

    def _call_cublas(
        self, x: torch.Tensor, rows: int, weights: torch.Tensor, out: torch.Tensor
    ) -> None:
        if not self._launch.runs:
            return
        # To column-major cuBLAS the row-major weights are already transposed: nothing is copied.
        x, out = x[:rows], out[:rows, : len(weights)]
        if out.dtype == x.dtype:
            torch.mm(x, weights.T, out=out)
        else:
            torch.mm(x, weights.T, out_dtype=out.dtype, out=out)

    def _launch_tiles(
        self,
        x: torch.Tensor,
        rows: int,
        matrix: Matrix,
        tile: Tile,
        epilogue: Epilogue,
        beside_adapters: bool,
    ) -> None:
        outputs, inputs = matrix.values.shape
        bulk, (weights, more) = tile.bulk and inputs % 16 == 0, operand(matrix)
        if tile.narrow:
            x, more["x_scales"] = self._narrow(x, rows)
            weights = weights.view(x.dtype)
        elif beside_adapters:
            more["BESIDE_ADAPTERS"] = True

        def source(values: torch.Tensor, height: int) -> Any:
            if not bulk or isinstance(values, tuple):
                return values
            # Rows past the step's are never stored, and reading them is faster than filling zeros.
            return TensorDescriptor(values, [len(values), inputs], [inputs, 1], [height, tile.k])

        bands = [source(x, height) for height in tile.bands]
        row_tiles, sweep = triton.cdiv(rows, tile.m), matmul.ROW_TILES_PER_SWEEP.value
        grid = min(row_tiles, sweep) * triton.cdiv(outputs, tile.n), triton.cdiv(row_tiles, sweep)
        self._launch(
            matmul.matmul_kernel,
            (*grid, triton.cdiv(inputs, tile.span(inputs))),
            *bands,
            *[None] * (MOST_BANDS - len(bands)),
            source(weights, tile.n),
            rows,
            outputs,
            inputs,
            tile.span(inputs),
            int(tile.early),
            **epilogue.arguments(matrix),
            M=tile.m,
            N=tile.n,
            K=tile.k,
            WHOLE_K=inputs % tile.k == 0,
            TRANSPOSED=tile.transposed,
            BULK=bulk,
            **more,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )

    def _launch_one_row(
        self, x: torch.Tensor, rows: int, matrix: Matrix, tile: Tile, epilogue: Epilogue
    ) -> None:
        outputs, inputs = matrix.values.shape
        weights, layout = operand(matrix)
        self._launch(
            packed.packed_row_kernel if layout else matmul.one_row_kernel,
            (rows * triton.cdiv(outputs, tile.n),),
            x,
            weights,
            rows,
            outputs,
            int(tile.early),
            **epilogue.arguments(matrix),
            **({"L": layout["PACKED"]} if layout else {"INPUTS": inputs}),
            N=tile.n,
            K=tile.k,
            STAGES=tile.stages,
            num_warps=tile.warps,
        )

    def _launch_epilogue(
        self, sums: torch.Tensor, rows: int, matrix: Matrix, epilogue: Epilogue, splits: int = 1
    ) -> None:
        outputs, height = len(matrix.values), 8 if splits == 1 else 2
        width = epilogue.width or 256
        self._launch(
            matmul.epilogue_kernel,
            (triton.cdiv(rows, height), triton.cdiv(outputs, width)),
            sums,
            rows,
            outputs,
            **epilogue.arguments(matrix),
            M=height,
            N=width,
            SPLITS=splits,
        )


def _lines_at_once(outputs: int, inputs: int) -> int:
    """In pieces of even size, and whole tiles."""
    pieces = triton.cdiv(outputs * inputs, _UNPACKED_AT_ONCE)
    return min(triton.cdiv(outputs, 256 * pieces) * 256, outputs)
