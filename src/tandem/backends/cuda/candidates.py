"""Which tiles are worth timing for a matmul and a row count, by a rough model of their cost."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import triton

from tandem.backends.cuda.launch import Gpu
from tandem.backends.cuda.tiles import MOST_BANDS, MatmulShape, Tile, packed_height

# An H100's, a microsecond. They only rank candidates, so other GPUs need no figures of their own.
_MEMORY_BYTES = 3e6
_L2_BYTES_PER_PROCESSOR = 85e3
_FLOPS_PER_PROCESSOR = 5.3e6
_PACKED = {
    32: ((64, 256, 4, 3), (64, 256, 4, 4), (128, 256, 4, 3), (64, 128, 4, 4)),
    64: ((64, 128, 4, 3), (64, 256, 4, 3), (128, 128, 8, 4)),
    128: ((64, 128, 4, 3), (128, 64, 4, 4), (64, 64, 4, 4)),
    256: ((64, 64, 4, 3), (128, 128, 8, 3), (128, 64, 8, 4)),
}
"""By the most rows of a tile: the outputs, inputs, warps and stages that won a wider search."""
_WIDENED = (64, 128, 4, 3), (64, 128, 4, 4), (64, 256, 4, 3), (128, 128, 4, 3)
"""The same for FP8 weights, whose blocks must be as many to a processor."""


class _Cut(NamedTuple):
    m: int
    n: int
    splits: int = 1

    def blocks(self, shape: MatmulShape, rows: int) -> int:
        return triton.cdiv(rows, self.m) * triton.cdiv(shape.outputs, self.n) * self.splits


def candidates(gpu: Gpu, shape: MatmulShape, rows: int) -> Iterator[Tile]:
    # Tiles of one row read the weights again for each, which only a small matrix can afford.
    few = rows == 1 or rows * shape.outputs * shape.inputs <= 2**23
    if rows == 1 and shape.layout:
        for n, warps in itertools.product((4, 8, 16), (1, 2, 4, 8)):
            steps = triton.cdiv(shape.inputs, 1024 * warps)  # 32 inputs a thread.
            if shape.inputs % 32 == 0 and n * steps <= 16 and 512 * warps <= shape.inputs:
                yield Tile(1, n, 1024 * warps, warps, steps)
    elif few and not shape.layout:
        for n, warps in itertools.product((2, 4, 8), (2, 4, 8)):
            # Sixteen bytes a thread, and at most 128 registers of them.
            k = (512 if shape.fp8 else 256) * warps
            yield Tile(1, n, k, warps, min(triton.cdiv(shape.inputs, k), 32 // n))
    if shape.layout:
        yield from _widening_tiles(gpu, shape, rows)
        return
    if shape.fp8 and gpu.fp8 and rows > 48 and shape.inputs % 16 == 0:
        yield from _narrow_tiles(gpu, shape, rows)
    elif shape.fp8 and 1 < rows <= 64:
        yield from _widening_tiles(gpu, shape, rows)
    for m, n, splits in _cuts(gpu, shape, max(rows, 8)):
        # Hopper's fastest instructions need 64 on the left, and widened FP8 must be on the left.
        transposed = (shape.fp8 and n >= 64) or m < 64 or m.bit_count() > 1
        warps = 8 if m * n >= 128 * 128 else 2 if m * n <= 512 and n < 64 else 4
        line = 2 * m + (1 if shape.fp8 else 2) * n
        for memory in (110, 200) if rows > 16 else (50, 100, 200):
            memory = min(memory, 200 if gpu.hopper else 96) * 1024
            k = next((k for k in (512, 256, 128) if 4 * k * line <= memory), 64)
            stages = min(memory // (k * line), 8)
            for bulk in {gpu.hopper, gpu.hopper and rows > 16} if stages >= 3 else ():
                yield Tile(m, n, k, warps, stages, transposed, bulk, splits=splits)


def _widening_tiles(gpu: Gpu, shape: MatmulShape, rows: int) -> Iterator[Tile]:
    """Widened weights are on the left. Splits need no kernel of their own, so many are tried."""
    for m in (packed_height(rows), 256) if rows > 256 else (packed_height(rows),):
        packed = next(kinds for most, kinds in _PACKED.items() if m <= most)
        for n, k, warps, stages in packed if shape.layout else _WIDENED:
            blocks, bulk = _Cut(m, n).blocks(shape, rows), m > 32 or (n, stages) != (64, 3)
            few = blocks < 1.5 * gpu.processors and shape.epilogue != "store" and rows <= 512
            for splits in (1, 2, 3, 4, 6, 8) if few else (1,):
                if splits == 1 or blocks * splits <= 4 * gpu.processors:
                    yield Tile(m, n, k, warps, stages, True, gpu.hopper and bulk, splits=splits)


def _narrow_tiles(gpu: Gpu, shape: MatmulShape, rows: int) -> Iterator[Tile]:
    for m, n, splits in _cuts(gpu, shape, rows):
        stages = min((200 if gpu.hopper else 96) * 1024 // (128 * (m + n)), 5)
        warps, transposed = 8 if m * n >= 128 * 128 else 4, m < 64 or m.bit_count() > 1
        if stages >= 3:
            yield Tile(m, n, 128, warps, stages, transposed, gpu.hopper, splits=splits, narrow=True)


def _cuts(gpu: Gpu, shape: MatmulShape, rows: int) -> list[_Cut]:
    if rows > 512:
        return [_Cut(128, 128), _Cut(128, 256), _Cut(256, 128)]
    if rows <= 16:
        cuts = [_Cut(rows, n) for n in (16, 32, 64, 128)]
        blocks = 1.2 * gpu.processors
        return sorted(cuts, key=lambda cut: abs(math.log(cut.blocks(shape, rows) / blocks)))[:3]

    heights = {triton.cdiv(rows, 16 * pieces) * 16 for pieces in (1, 2, 3, 4)}
    heights |= set(map(triton.next_power_of_2, heights))
    splits = (1,) if shape.epilogue == "store" else (1, 2, 3, 4, 6, 8)
    cuts = [
        cut
        for cut in itertools.starmap(
            _Cut, itertools.product(sorted(heights), (16, 32, 64, 128, 256), splits)
        )
        if cut.m <= 256 and cut.m.bit_count() <= MOST_BANDS and cut.m * cut.n <= 160 * 256
        if cut.n >= 64 or cut.m.bit_count() == 1
    ]
    cuts.sort(key=lambda cut: _microseconds(gpu, shape, rows, cut))
    return [cut for cut in cuts if cut.splits == 1][:4] + [c for c in cuts if c.splits > 1][:3]


def _microseconds(gpu: Gpu, shape: MatmulShape, rows: int, cut: _Cut) -> float:
    """Three limits that overlap, if imperfectly, and a cost for each block's start and epilogue."""
    turns = triton.cdiv(cut.blocks(shape, rows), gpu.processors)
    inputs, weight_bytes = turns * shape.inputs / cut.splits, 1 if shape.fp8 else 2
    limits = (
        shape.outputs * shape.inputs * weight_bytes / _MEMORY_BYTES,
        inputs * (2 * cut.m + weight_bytes * cut.n) / _L2_BYTES_PER_PROCESSOR,
        inputs * 2 * cut.m * cut.n / _FLOPS_PER_PROCESSOR,
    )
    epilogues = turns * (0.3 + 8 * cut.m * cut.n / _L2_BYTES_PER_PROCESSOR)
    return sum(limit**4 for limit in limits) ** 0.25 + epilogues
