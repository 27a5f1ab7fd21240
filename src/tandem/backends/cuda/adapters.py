"""Adapters' slots on the GPU, and the two launches that give a matmul its delta."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import triton

from tandem.backends.cuda.kernels.low_rank import expand_kernel, shrink_kernel
from tandem.backends.cuda.launch import Launcher
from tandem.backends.cuda.weights import Arrange
from tandem.graph.nodes import Factors, LowRank

Part = tuple[LowRank | None, int]
"""Of one of a matmul's matrices: its adapters, if it has any, and its number of outputs."""


@dataclass(frozen=True)
class Tile:
    m: int
    k: int
    n: int
    most_spans: int
    """Of the inputs, each a block of its own: a few tokens would otherwise be a few blocks."""
    warps: int


TILES = {
    16: Tile(16, 256, 256, 16, 4),
    256: Tile(64, 128, 128, 8, 4),
    math.inf: Tile(32, 128, 512, 1, 8),
}
"""By the most rows. For a row's bits not to depend on the batch, all take the second."""


@dataclass(frozen=True)
class Slots:
    nodes: Sequence[LowRank | None]
    down: torch.Tensor
    """[slots, parts, rank, inputs]"""
    up: torch.Tensor
    """[slots, outputs, rank]"""
    parts: torch.Tensor
    places: Sequence[torch.Tensor]
    """For each part, where its outputs lie among the matmul's."""


class Adapters:
    def __init__(self, launch: Launcher, in_order: bool) -> None:
        self._launch, self._device, self._in_order = launch, launch.gpu.device, in_order
        self._all: list[Slots] = []
        self._sums = torch.empty(0, device=self._device)
        self.deltas = torch.empty(0, dtype=torch.bfloat16, device=self._device)
        """[rows, outputs] of the last `run`. It grows in place, until kernels are compiled."""

    def add(self, parts: Sequence[Part], arrange: Arrange, rows: int) -> Slots:
        """For a matmul of up to so many rows, whose weights were put in order by `arrange`."""
        nodes, sizes = zip(*parts, strict=True)
        given = [node for node in nodes if node]
        rank = triton.cdiv(max(node.rank for node in given), 16) * 16
        count, inputs = given[0].count, given[0].x.width
        owners = [torch.full([size], part, device=self._device) for part, size in enumerate(sizes)]
        order = arrange(list(torch.arange(sum(sizes), device=self._device).split(sizes)))
        slots = Slots(
            nodes,
            self.deltas.new_zeros(count, len(nodes), rank, inputs),
            self.deltas.new_zeros(count, len(order), rank),
            arrange(owners).to(torch.int8),
            order.argsort().split(sizes),
        )
        self._all.append(slots)
        sums = max(min(rows, most) * tile.most_spans for most, tile in TILES.items())
        sums = int(rows * TILES[256].most_spans if self._in_order else sums)
        for buffer, size in (
            (self.deltas, rows * len(order)),
            (self._sums, sums * len(nodes) * rank),
        ):
            buffer.resize_(max(size, len(buffer)))
        self._write(slots, 1, {node: node.fixed for node in given if node.fixed})
        return slots

    def write(self, slot: int, factors: Mapping[LowRank, Factors]) -> None:
        for slots in self._all:
            self._write(slots, slot, factors)

    def run(
        self, slots: Slots, x: torch.Tensor, row_slots: torch.Tensor | None, rows: int, first: bool
    ) -> None:
        """`first` if a kernel of this stage writes `row_slots`, which are read before a wait."""
        tile = next(t for most, t in TILES.items() if (256 if self._in_order else rows) <= most)
        count, parts, rank, inputs = slots.down.shape
        span = triton.cdiv(inputs, tile.most_spans * tile.k) * tile.k
        spans, outputs, row_tiles = triton.cdiv(inputs, span), len(slots.parts), -(-rows // tile.m)
        piece = min(rank & -rank, 32)
        shared: dict[str, Any] = {"M": tile.m, "R": piece, "num_warps": tile.warps}
        self._launch(
            shrink_kernel,
            (row_tiles, spans * parts * rank // piece, count),
            *(x, row_slots, slots.down, self._sums, rows),
            INPUTS=inputs,
            RANKS=parts * rank,
            SPAN=span,
            K=tile.k,
            first=first,
            **shared,
        )
        self._launch(
            expand_kernel,
            (row_tiles, triton.cdiv(outputs, tile.n)),
            *(self._sums, row_slots, slots.up, slots.parts, self.deltas, rows),
            OUTPUTS=outputs,
            RANK=rank,
            PARTS=parts,
            SPANS=spans,
            N=tile.n,
            **shared,
        )

    def _write(self, slots: Slots, slot: int, factors: Mapping[LowRank, Factors]) -> None:
        """In the stream's order, so steps in flight still see what the slot held."""
        down, up = slots.down[slot - 1].zero_(), slots.up[slot - 1].zero_()
        for part, node in enumerate(slots.nodes):
            if own := node and factors.get(node):
                rank = len(own.down)
                down[part, :rank] = self._upload(own.down)
                up[:, :rank].index_copy_(0, slots.places[part], self._upload(own.up))

    def _upload(self, factor: np.ndarray) -> torch.Tensor:
        return self._launch.gpu.upload(np.ascontiguousarray(factor)).to(torch.bfloat16)
