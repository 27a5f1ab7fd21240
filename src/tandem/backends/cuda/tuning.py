"""Measures which tile is fastest for each matmul and row count, and where cuBLAS takes over.

Each candidate is timed inside whole layers, since neighbouring kernels overlap and share
processors.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
import triton

from tandem.backends.backend import Batch, Limits
from tandem.backends.cuda.attention import Mix
from tandem.backends.cuda.backend import CudaBackend
from tandem.backends.cuda.candidates import candidates
from tandem.backends.cuda.launch import capture_graph, time_replays
from tandem.backends.cuda.program import CudaProgram
from tandem.backends.cuda.tiles import ROW_CLASSES, MatmulShape, Table, Tile, TileChoice
from tandem.messages import Sampling
from tandem.scheduling.plan import Joined, PageRun

_FINALISTS = 2


def tune(
    backend: CudaBackend, program: CudaProgram, limits: Limits, done: Callable[[], None]
) -> Table:
    """Needs a pool with pages for all of every row's tables. Calls `done` after each row class."""
    table, stream = backend.kernels.matmuls.tiles.in_use, torch.cuda.Stream()
    with torch.cuda.stream(stream):
        program.warm_up()
    torch.cuda.synchronize()
    _fill_rows(backend, limits)

    with backend.launch.compile_only():
        for rows in ROW_CLASSES:
            for shape, run in _runs(backend, program, limits, rows, Mix.TOKENS):
                start = backend.kernels.matmuls.tiles.choose(shape, rows)
                for tile in candidates(backend.launch.gpu, shape, rows):
                    table[shape][rows] = choice_of(tile, start.tile)
                    run()
                table[shape][rows] = start

    for rows in ROW_CLASSES:
        mix = _begin_step(program, limits, rows)
        for shape, run in _runs(backend, program, limits, rows, mix):

            def seconds(
                choice: TileChoice, choices: dict = table[shape], run: Callable = run
            ) -> float:
                choices[rows] = choice  # noqa: B023
                return time_graph(run, stream)

            so_far = backend.kernels.matmuls.tiles.choose(shape, rows)
            tiles = [*candidates(backend.launch.gpu, shape, rows), *filter(None, [so_far.split])]
            table[shape][rows] = _fastest(tiles, so_far.tile, seconds)
        done()
    return table


def time_graph(run: Callable[[], None], stream: torch.cuda.Stream) -> float:
    return time_replays(capture_graph(run, stream))


def _fastest(tiles: list[Tile], start: Tile, seconds: Callable[[TileChoice], float]) -> TileChoice:
    times = {}
    for tile in dict.fromkeys([start, *tiles]):
        try:
            times[tile] = seconds(choice_of(tile, start))
        except triton.OutOfResources:
            continue
    ranked = sorted(times, key=times.__getitem__)
    best = [tile for tile in ranked if tile.in_order][:_FINALISTS]
    best += [tile for tile in ranked if not tile.in_order][:_FINALISTS]
    finalists = [choice_of(replace(t, early=early), start) for t in best for early in (True, False)]
    finalists.append(TileChoice(start, cublas=True))
    # In turns, because the GPU's clock drifts as it warms.
    medians = np.median([[seconds(choice) for choice in finalists] for _ in range(3)], axis=0)
    choices = [finalists[index] for index in np.argsort(medians)]
    in_order = next(choice for choice in choices if not (choice.cublas or choice.split))
    return replace(choices[0], tile=in_order.tile)


def choice_of(tile: Tile, in_order: Tile) -> TileChoice:
    return TileChoice(tile, False) if tile.in_order else TileChoice(in_order, False, tile)


def _runs(
    backend: CudaBackend, program: CudaProgram, limits: Limits, rows: int, mix: Mix
) -> Iterator[tuple[MatmulShape, Callable[[], None]]]:
    for shape in backend.kernels.matmuls.tiles.in_use:
        if shape.epilogue != "store":
            yield shape, partial(program.run_layers, rows, mix)
        elif rows <= limits.rows:
            yield shape, partial(program.run_head, rows)


def _fill_rows(backend: CudaBackend, limits: Limits) -> None:
    rng, free = np.random.default_rng(0), itertools.count()
    lengths = backend.layout.table_lengths(backend.kv_dtype, limits.context)
    for row in range(limits.rows):
        token_ids = rng.integers(limits.sampled_vocab, size=limits.context).tolist()
        tables = [
            PageRun(row, 0, list(itertools.islice(free, length)), table)
            for table, length in enumerate(lengths)
        ]
        backend.write_rows([Joined(row, token_ids, limits.context, Sampling())], tables)


def _begin_step(program: CudaProgram, limits: Limits, tokens: int) -> Mix:
    count = triton.cdiv(tokens, limits.rows)
    rows = np.arange(tokens // count, dtype=np.int32)
    program.forward(Batch(rows, np.zeros_like(rows), np.full_like(rows, count)))
    return Mix.CHUNKS if count > 1 else Mix.TOKENS
