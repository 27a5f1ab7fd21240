"""Lists a step's runs for the recurrent layers, and launches their kernels."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from tandem.backends.backend import Limits
from tandem.backends.cuda.attention import Mix
from tandem.backends.cuda.kernels.delta_chunks import (
    FACTORS,
    answers_kernel,
    chunk_kernel,
    scan_kernel,
)
from tandem.backends.cuda.kernels.recurrence import Rule, States, convolution_kernel, delta_kernel
from tandem.backends.cuda.launch import Launcher
from tandem.backends.cuda.pool import Pool
from tandem.backends.cuda.rows import Rows
from tandem.backends.cuda.step import Step, count_within, pieces
from tandem.backends.cuda.weights import PackedWeights
from tandem.backends.cuda.workspace import Workspace
from tandem.graph import nodes
from tandem.graph.nodes import Node

_LARGEST_CHUNKED_HEAD = 128
"""A larger one's chunks would not fit in shared memory."""


@dataclass(frozen=True)
class Sizes:
    """`benchmarks/cuda_hybrids.py` times others."""

    convolved_tokens: int = 8
    convolved_columns: int = 512
    state_per_warp: int = 2048
    delta_registers: int | None = 128
    """Few enough for two blocks a processor, so that one loads while the other stores."""
    heads_ahead: int = 128
    """How far ahead states are fetched into L2: about a head for each processor."""
    chunk: int = 64
    least_chunked: int = 16
    """A shorter run goes token by token."""
    scan_lines: int = 64
    """Of a head's state. One long prompt has fewer heads than the GPU has processors."""
    scan_stages: int = 3

    @classmethod
    def of(cls, hopper: bool) -> "Sizes":
        return cls() if hopper else cls(delta_registers=None, chunk=32, scan_stages=2)


class Recurrence:
    def __init__(
        self,
        launch: Launcher,
        step: Step,
        rows: Rows,
        pool: Pool,
        workspace: Workspace,
        limits: Limits,
        exact: bool,
    ) -> None:
        """Chunks round otherwise than single tokens do, so an `exact` backend uses none."""
        self._launch, self._step, self._rows, self._pool = launch, step, rows, pool
        self._sizes = sizes = Sizes.of(launch.gpu.hopper)
        self._places = pool.layout.state_places(pool.kv_dtype)
        reaches = [
            node.state_shape[0] for node in self._places if isinstance(node, nodes.ShortConv)
        ]
        self._convolved = triton.next_power_of_2(max([sizes.convolved_tokens, *reaches]))
        shapes = [node.state_shape for node in self._places if isinstance(node, nodes.DeltaRule)]
        fits = all(max(shape[1:]) <= _LARGEST_CHUNKED_HEAD for shape in shapes)
        self._chunked = bool(shapes) and fits and not exact

        self._conv_items, self._short_runs, self._long_runs, self._chunks = (
            step.add_list(limits.step_tokens if self._places else 0) for _ in range(4)
        )
        heads = max(shape[0] for shape in shapes) if self._chunked else 0
        shape = self._most_chunks(limits.step_tokens), heads
        self._scratch = workspace.take(
            (torch.bfloat16, *shape, 2, sizes.chunk, sizes.chunk),
            (torch.float32, *shape, FACTORS.value, sizes.chunk),
        )

    def describe(
        self, runs: np.ndarray, drafts: np.ndarray | None
    ) -> tuple[dict[int, np.ndarray], Mix]:
        """Its lists, and the mix that they need."""
        if not self._places:
            return {}, Mix.TOKENS
        runs, counts = runs.copy(), runs[:, 1]
        runs[:, 4] = counts if drafts is None else counts - drafts
        if counts.max() == 1:
            return {self._conv_items: runs, self._short_runs: runs}, Mix.TOKENS
        blocks = -(-counts // self._convolved)
        convolved = runs.repeat(blocks, axis=0)
        convolved[:, 5] = count_within(blocks) * self._convolved
        is_long = (counts >= self._sizes.least_chunked) & (runs[:, 4] == counts) & self._chunked
        long = runs[is_long]
        chunks = -(-long[:, 1] // self._sizes.chunk)
        long[:, 5] = chunks.cumsum() - chunks
        lists = {self._conv_items: convolved, self._short_runs: runs[~is_long]}
        lists |= {self._long_runs: long, self._chunks: pieces(long, self._sizes.chunk)}
        return lists, Mix.CHUNKS if len(long) else Mix.TOKENS

    def convolution(
        self, node: nodes.ShortConv, weights: PackedWeights, buffers: Mapping[Node, torch.Tensor]
    ) -> Callable[[int, Mix], None]:
        taps, bias = (
            weights.vector(node.weight).T.contiguous(),
            node.bias and weights.vector(node.bias),
        )
        arguments = self._states(node), buffers[node.x], taps, bias, buffers[node]
        columns = self._sizes.convolved_columns

        def run(tokens: int, mix: Mix) -> None:
            items = min(tokens, tokens // self._convolved + len(self._rows.data))
            self._launch(
                convolution_kernel,
                (items, triton.cdiv(node.width, columns)),
                self._step.words,
                self._conv_items,
                *arguments,
                WIDTH=node.width,
                TAPS=len(taps),
                ACTIVATION=node.activation,
                TOKENS=self._convolved,
                COLUMNS=columns,
            )

        return run

    def delta_rule(
        self, node: nodes.DeltaRule, weights: PackedWeights, buffers: Mapping[Node, torch.Tensor]
    ) -> Callable[[int, Mix], None]:
        spec, launch, step, sizes = node.spec, self._launch, self._step, self._sizes
        shape = spec.key_heads, spec.value_heads, spec.key_dim, spec.value_dim, spec.tiled
        values = [buffers[x] for x in (node.qkv, node.gate, node.a, node.b, node)]
        values += map(weights.vector, (node.decay, node.a_bias, node.norm))
        rule = Rule._make([*values, float(spec.norm_eps), *map(tl.constexpr, shape)])
        states, lines = self._states(node), triton.next_power_of_2(spec.value_dim)
        floats = lines * triton.next_power_of_2(spec.key_dim)
        warps = min(max(floats // sizes.state_per_warp, 1), 16)
        scanned = min(max(lines, 16), sizes.scan_lines)
        own: dict[str, Any] = {"num_warps": warps, "maxnreg": sizes.delta_registers}
        own["AHEAD"] = sizes.heads_ahead // spec.value_heads

        def run(tokens: int, mix: Mix) -> None:
            most_runs = min(tokens, len(self._rows.data))
            grid = spec.value_heads, most_runs
            launch(delta_kernel, grid, step.words, self._short_runs, states, rule, **own)
            if mix < Mix.CHUNKS or not self._chunked or tokens < sizes.least_chunked:
                return
            grid = spec.value_heads, self._most_chunks(tokens)
            arguments = rule, *self._scratch
            launch(chunk_kernel, grid, step.words, self._chunks, *arguments, CHUNK=sizes.chunk)
            launch(
                scan_kernel,
                (
                    triton.cdiv(spec.value_dim, scanned),
                    spec.value_heads,
                    min(most_runs, tokens // sizes.least_chunked),
                ),
                step.words,
                self._long_runs,
                states,
                *arguments,
                CHUNK=sizes.chunk,
                LINES=scanned,
                STAGES=sizes.scan_stages,
                num_warps=scanned // 16,
            )
            launch(answers_kernel, grid, step.words, self._chunks, rule, sizes.chunk, num_warps=8)

        return run

    def _most_chunks(self, tokens: int) -> int:
        """At worst each run's last chunk holds one token."""
        runs = min(tokens // self._sizes.least_chunked, len(self._rows.data))
        return (tokens + runs * (self._sizes.chunk - 1)) // self._sizes.chunk

    def _states(self, node: nodes.Recurrent) -> States:
        rows, pool, layout = self._rows, self._pool, self._pool.layout
        places = torch.from_numpy(self._places[node].copy()).to(pool.floats.device)
        tables = rows.tables_at[layout.state_source], rows.tables_at[layout.state_target]
        sizes = map(tl.constexpr, (*tables, layout.page_bytes(pool.kv_dtype) // 4))
        return States(rows.data, rows.stride, pool.floats, places, *sizes)
