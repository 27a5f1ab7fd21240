"""Measures which tile is fastest for each product and row count, and where cuBLAS takes over.

Each candidate is timed inside whole layers, since neighbouring kernels overlap and share
processors.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
import triton

from tandem.backends.backend import Batch, Limits
from tandem.backends.cuda.attention import Mix
from tandem.backends.cuda.backend import CudaBackend
from tandem.backends.cuda.launch import Gpu, capture_graph
from tandem.backends.cuda.program import CudaProgram
from tandem.backends.cuda.tiles import ROW_CLASSES, Choice, Shape, Table, Tile
from tandem.messages import PAGE_SIZE, Sampling
from tandem.scheduling.plan import Joined, PageRun

_FINALISTS = 3


def tune(
    backend: CudaBackend, program: CudaProgram, limits: Limits, done: Callable[[], None]
) -> Table:
    """Needs a pool with pages for every row's whole context. Calls `done` after each row class."""
    table, stream = backend.products.tiles.in_use, torch.cuda.Stream()
    with torch.cuda.stream(stream):
        program.warm_up()
    torch.cuda.synchronize()
    _fill_rows(backend, limits)

    with backend.launch.compile_only():
        for rows in ROW_CLASSES:
            for shape, run in _runs(backend, program, limits, rows, Mix.TOKENS):
                start = backend.products.tiles.choose(shape, rows)
                for tile in candidates(backend.launch.gpu, shape, rows):
                    table[shape][rows] = Choice(tile, cublas=False)
                    run()
                table[shape][rows] = start

    for rows in ROW_CLASSES:
        mix = _begin_step(program, limits, rows)
        for shape, run in _runs(backend, program, limits, rows, mix):

            def seconds(choice: Choice, choices: dict = table[shape], run: Callable = run) -> float:
                choices[rows] = choice  # noqa: B023
                return time_graph(run, stream)

            so_far = replace(backend.products.tiles.choose(shape, rows).tile, early=True)
            tiles = [so_far, *candidates(backend.launch.gpu, shape, rows)]
            table[shape][rows] = _fastest(tiles, seconds)
        done()
    return table


def candidates(gpu: Gpu, shape: Shape, rows: int) -> Iterator[Tile]:
    widest = triton.next_power_of_2(rows)
    if rows <= 16:
        sides = [(rows, 16), (rows, 32), (rows, 64), (rows, 128)]
    elif rows <= 512:
        heights = [m for m in (16, 32, 64, 128, 256) if widest // 8 <= m <= widest]
        sides = list(itertools.product(heights, (16, 32, 64, 128, 256)))
    else:
        sides = [(128, 128), (128, 256), (256, 128)]
    sides = [(m, n) for m, n in sides if m * n <= 128 * 256]

    # Keep the shapes that come nearest to giving each processor one or two blocks.
    def misfit(side: tuple[int, int]) -> float:
        blocks = triton.cdiv(rows, side[0]) * triton.cdiv(shape.outputs, side[1])
        return abs(math.log(blocks / (1.2 * gpu.processors)))

    for m, n in sorted(sides, key=misfit)[: 3 if rows <= 16 else 7]:
        # Hopper's fastest instructions need 64 on the left, and widened FP8 must be on the left.
        transposed = (shape.fp8 and n >= 64) or m < 64
        warps = [8] if m * n >= 128 * 256 else [4, 8] if m * n >= 128 * 128 else [4]
        if m * n <= 512:
            warps = [2] if n == 16 else [2, 4]
        line = 2 * m + (1 if shape.fp8 else 2) * n
        for memory in (100, 200) if m * n > 64 * 64 else (50, 100, 200):
            memory = min(memory, 200 if gpu.hopper else 96) * 1024
            k = next((k for k in (512, 256, 128) if 4 * k * line <= memory), 64)
            stages = min(memory // (k * line), 8)
            if stages >= 3:
                copies = {gpu.hopper} if rows > 16 else {False, gpu.hopper}
                for count, bulk in itertools.product(warps, copies):
                    yield Tile(m, n, k, count, stages, transposed, bulk)


def time_graph(run: Callable[[], None], stream: torch.cuda.Stream) -> float:
    """Seconds, as the median of three replays after a first."""
    graph = capture_graph(run, stream)
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(4)]
    for mark in marks:
        graph.replay()
        mark.record()
    marks[-1].synchronize()
    return sorted(start.elapsed_time(end) for start, end in itertools.pairwise(marks))[1] / 1e3


def _fastest(tiles: list[Tile], seconds: Callable[[Choice], float]) -> Choice:
    times = {}
    for tile in dict.fromkeys(tiles):
        try:
            times[tile] = seconds(Choice(tile, cublas=False))
        except triton.OutOfResources:
            continue
    best = sorted(times, key=times.__getitem__)[:_FINALISTS]
    best += [replace(tile, early=False) for tile in best]
    finalists = [Choice(tile, cublas=False) for tile in best] + [Choice(best[0], cublas=True)]
    # In turns, because the GPU's clock drifts as it warms.
    *own, cublas = np.median([[seconds(choice) for choice in finalists] for _ in range(3)], axis=0)
    return Choice(best[int(np.argmin(own))], cublas=bool(cublas < min(own)))


def _runs(
    backend: CudaBackend, program: CudaProgram, limits: Limits, rows: int, mix: Mix
) -> Iterator[tuple[Shape, Callable[[], None]]]:
    for shape in backend.products.tiles.in_use:
        if shape.ending != "store":
            yield shape, partial(program.run_layers, rows, mix)
        elif rows <= limits.rows:
            yield shape, partial(program.run_head, rows)


def _fill_rows(backend: CudaBackend, limits: Limits) -> None:
    rng, pages = np.random.default_rng(0), limits.context // PAGE_SIZE
    for row in range(limits.rows):
        token_ids = rng.integers(limits.sampled_vocab, size=limits.context).tolist()
        table = PageRun(row, 0, list(range(row * pages, (row + 1) * pages)))
        backend.write_rows([Joined(row, token_ids, limits.context, Sampling())], [table])


def _begin_step(program: CudaProgram, limits: Limits, tokens: int) -> Mix:
    count = triton.cdiv(tokens, limits.rows)
    rows = np.arange(tokens // count, dtype=np.int32)
    program.forward(Batch(rows, np.zeros_like(rows), np.full_like(rows, count)))
    return Mix.CHUNKS if count > 1 else Mix.TOKENS
