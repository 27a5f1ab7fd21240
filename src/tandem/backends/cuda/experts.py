"""Launches a mixture of experts, from its router to its sum. See `kernels/experts.py`."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from tandem.backends.cuda.kernels import experts as kernels
from tandem.backends.cuda.kernels.packed_experts import down_row_kernel, gated_row_kernel
from tandem.backends.cuda.kernels.routing import COUNT_STRIDE, route_kernel
from tandem.backends.cuda.launch import Launcher
from tandem.backends.cuda.matmuls import Epilogue, Matmuls, Unfinished, gating, operand
from tandem.backends.cuda.packing import Packed
from tandem.backends.cuda.tiles import Tile, most_tiles, packed_row_tile, row_class
from tandem.backends.cuda.weights import Matrix
from tandem.backends.cuda.workspace import Workspace
from tandem.graph.nodes import Glu

_tile = partial(Tile, transposed=True)
# From `benchmarks/cuda_experts.py`. There are always many blocks, so the shape hardly counts.
TILES = {
    0: (_tile(8, 16, 256, 1, 4), _tile(8, 32, 256, 2, 3)),
    4: (_tile(16, 64, 128, 4, 5), _tile(16, 64, 128, 4, 3)),
    16: (_tile(32, 64, 128, 4, 4),) * 2,
    64: (_tile(64, 128, 64, 4, 3),) * 2,
    math.inf: (Tile(128, 256, 64, 8, 4),) * 2,
}
"""For the gated and the down matmul, by the most rows that an expert has on average. Those under 0
are for tokens that are not grouped."""
PACKED_TILES = {
    0: (_tile(8, 16, 256, 1, 4), _tile(8, 32, 256, 2, 4)),
    8: (_tile(16, 64, 256, 4, 3),) * 2,
    16: (_tile(32, 128, 128, 4, 3),) * 2,
    64: (_tile(64, 128, 128, 4, 3),) * 2,
    math.inf: (_tile(128, 128, 64, 4, 4),) * 2,
}
_LARGEST_ELSEWHERE = Tile(128, 128, 64, 8, 3, transposed=True)
"""Fits Ampere's shared memory, and has the weights on the left, as those that are widened need."""
_ROW_TILES_TOGETHER = 8


@dataclass(frozen=True)
class Mixture:
    """One layer. The experts' matrices lie one after another, as [experts * outputs, inputs]."""

    router: Matrix
    gated: Matrix
    down: Matrix
    renormalise: bool
    sigmoid: bool = False
    vectors: tuple[torch.Tensor | None, ...] = (None, None, None)
    """The router's bias, the bias of the choice, and the experts' scales."""
    glu: Glu = field(default_factory=Glu)
    hosted: Callable[..., tuple | None] | None = None
    """`Hosted.run` for this layer. Its matrices then have only shapes and biases."""


class Sizes(NamedTuple):
    experts: int
    top_k: int
    ffn: int
    outputs: int


class _Half(NamedTuple):
    """One of the experts' two matmuls."""

    x: torch.Tensor
    matrix: Matrix
    norm: Unfinished
    out: torch.Tensor
    gating: tuple | None = None

    @property
    def fp8(self) -> bool:
        return self.matrix.scales is not None

    @property
    def packed(self) -> bool:
        return isinstance(self.matrix.values, Packed)

    def tile(self, mean_rows: float) -> Tile:
        table = PACKED_TILES if self.packed else TILES
        return next(pair for most, pair in table.items() if mean_rows <= most)[not self.gating]

    def row_tile(self, matrices: int) -> Tile | None:
        """For so many of its matrices side by side, if `kernels/packed_experts.py` can take it."""
        inputs = self.matrix.values.shape[1]
        usable = self.packed and inputs % 32 == 0 and self.matrix.order is None
        return packed_row_tile(matrices * inputs) if usable else None

    @property
    def linear(self) -> tuple:
        return Epilogue("linear", (), self.norm).arguments(self.matrix)["linear"]


class Experts:
    """Holds the buffers, for so many rows, of all layers with these sizes."""

    def __init__(
        self, launch: Launcher, matmuls: Matmuls, workspace: Workspace, rows: int, sizes: Sizes
    ) -> None:
        def zeros(*shape: int, dtype: torch.dtype) -> torch.Tensor:
            return torch.zeros(shape, dtype=dtype, device=launch.gpu.device)

        self._launch, self._matmuls, self._sizes = launch, matmuls, sizes
        self._sums = zeros(rows, triton.next_power_of_2(sizes.experts), dtype=torch.float32)
        counts = zeros(sizes.experts, COUNT_STRIDE.value, dtype=torch.int32)
        self._groups = counts, zeros(sizes.experts, rows, dtype=torch.int32), rows
        pairs = rows * sizes.top_k
        self._pair_weights = zeros(pairs, dtype=torch.float32)
        self._gated, self._results = workspace.take(
            (torch.bfloat16, pairs, sizes.ffn), (torch.bfloat16, pairs, sizes.outputs)
        )

    def run(
        self,
        x: torch.Tensor,
        rows: int,
        marks: torch.Tensor,
        mixture: Mixture,
        epilogue: Epilogue,
        router_input: torch.Tensor | None = None,
    ) -> None:
        """A row whose mark is negative is padding: it goes to no expert, and its sum is zero."""
        (experts, top_k, _, outputs), launch, sums = self._sizes, self._launch, self._sums
        norm = epilogue.norm or Unfinished()
        routed, squares = (x, norm.squares) if router_input is None else (router_input, None)
        routing: dict[str, Any] = {
            "router": (
                marks,
                marks.stride(0),
                sums,
                squares,
                x.shape[1],
                norm.eps,
                *mixture.vectors,
            ),
            "RULE": tl.constexpr((experts, top_k, mixture.renormalise, mixture.sigmoid)),
        }
        gated = _Half(x, mixture.gated, norm, self._gated, gating(mixture.glu))
        down = _Half(self._gated, mixture.down, Unfinished(), self._results)
        last = replace(epilogue, norm=None).arguments(Matrix(down.matrix.values))
        last |= routing | {"OUTPUTS": outputs}
        self._matmuls.run(routed, rows, mixture.router, Epilogue("route", (sums, sums.stride(0))))

        # Narrow tiles give widened weights other bits than wide ones; see `matmuls.py`.
        needs_wide = self._matmuls.in_order and any(h.fp8 or h.packed for h in (gated, down))
        if (rows == 1 or 8 * rows * top_k <= experts) and not (needs_wide or mixture.hosted):
            self._gate_pairs(rows * top_k, gated, routing)
            self._down_and_combine(rows, down, last)
            return

        groups: dict[str, Any] = {"groups": self._groups, "pair_weights": self._pair_weights}
        launch(route_kernel, (rows,), **routing, **groups, num_warps=1)
        if mixture.hosted:
            last["mailbox"] = mixture.hosted(rows, (gated, down), routing | groups)
        else:
            self._multiply_groups(rows, (gated, down), routing)
        grid = rows, triton.cdiv(outputs, 256)
        launch(kernels.combine_kernel, grid, down.out, **groups, **last, N=256, num_warps=1)

    def _gate_pairs(self, pairs: int, half: _Half, routing: dict[str, Any]) -> None:
        if not (tile := half.row_tile(1)):
            self._multiply(half, half.tile(0), pairs, None, routing)
            return
        (values, layout), outputs = operand(half.matrix), 2 * self._sizes.ffn
        grid, operands = (triton.cdiv(outputs, tile.n), pairs), (half.x, values, half.linear)
        own: dict[str, Any] = routing | layout | {"OUTPUTS": outputs} | _of_row(tile)
        self._launch(gated_row_kernel, grid, *operands, half.out, half.gating, **own)

    def _down_and_combine(self, rows: int, half: _Half, last: dict[str, Any]) -> None:
        (values, layout), (_, top_k, ffn, outputs) = operand(half.matrix), self._sizes
        if tile := half.row_tile(top_k):
            grid, own = (triton.cdiv(outputs, tile.n), rows), last | layout | _of_row(tile)
            self._launch(down_row_kernel, grid, half.x, values, half.matrix.bias, **own)
            return
        tile = half.tile(0)
        each = max(tile.n // triton.next_power_of_2(top_k), 2)
        grid, own = (rows, triton.cdiv(outputs, each)), last | layout | {"INPUTS": ffn, "N": each}
        own |= {"K": tile.k, "num_warps": tile.warps, "num_stages": tile.stages}
        self._launch(kernels.down_and_combine_kernel, grid, half.x, values, half.linear, **own)

    def _multiply_groups(self, rows: int, halves: tuple[_Half, _Half], routing: dict) -> None:
        (experts, top_k, *_), launch = self._sizes, self._launch
        pairs, mean = rows * top_k, row_class(rows) * top_k / experts
        for half in halves:
            wanted = half.tile(mean)
            usable = wanted.transposed or (launch.gpu.hopper and not half.fp8)
            chosen = wanted if usable else _LARGEST_ELSEWHERE
            # At worst each expert's last tile holds one pair.
            count = most_tiles(pairs, experts, chosen.m)
            self._multiply(half, chosen, count, self._groups, routing)

    def _multiply(
        self, half: _Half, tile: Tile, row_tiles: int, groups: tuple | None, routing: dict[str, Any]
    ) -> None:
        (lines, inputs), (weights, layout) = half.matrix.values.shape, operand(half.matrix)
        outputs = lines // self._sizes.experts
        bulk = self._launch.gpu.hopper and inputs % 16 == 0 and groups is not None and not layout
        # Four such blocks then fit on a processor. Wider codes would spill.
        four_blocks = half.packed and tile.m == 16 and not layout["PACKED"].high
        together = row_tiles if groups is None else _ROW_TILES_TOGETHER
        self._launch(
            kernels.experts_kernel,
            (together, triton.cdiv(outputs, tile.n), triton.cdiv(row_tiles, together)),
            half.x,
            TensorDescriptor.from_tensor(weights, [tile.n, tile.k]) if bulk else weights,
            half.linear,
            half.out,
            groups=groups,
            gating=half.gating,
            order=half.matrix.order,
            **routing,
            OUTPUTS=outputs,
            INPUTS=inputs,
            GATED=half.out is self._gated,
            M=tile.m,
            N=tile.n,
            K=tile.k,
            TRANSPOSED=tile.transposed,
            BULK=bulk,
            **layout,
            num_warps=tile.warps,
            num_stages=tile.stages,
            maxnreg=128 if four_blocks else None,
        )


def _of_row(tile: Tile) -> dict[str, Any]:
    return {"N": tile.n, "K": tile.k, "STAGES": tile.stages, "num_warps": tile.warps}
