"""Cuts a step's attention into items for the kernel's blocks, and launches them."""

import math
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from typing import Any

import numpy as np
import torch
import triton

from tandem.backends.backend import Limits
from tandem.backends.cuda import layout
from tandem.backends.cuda.blocking import Blocking, Blockings, padded_dims
from tandem.backends.cuda.kernels.attention import attention_kernel, merge_kernel
from tandem.backends.cuda.launch import Launcher
from tandem.backends.cuda.pool import Pool
from tandem.backends.cuda.rows import Rows
from tandem.backends.cuda.step import NO_ITEMS, Step, count_within, pieces
from tandem.backends.cuda.workspace import Workspace
from tandem.graph import nodes
from tandem.messages import MAX_DRAFT_TOKENS

_SLOTS = layout.PARTIAL_SLOTS.value
LEAST_SPLIT_CONTEXT = 2048
"""Before a run of tokens, for its attention to be split along the context."""
_PART_COST = 512
"""What a part of a run costs beyond its context, in positions."""


class Mix(IntEnum):
    """Which kernels a step needs. Up to `CHUNKS`, each can stand in for those before it."""

    TOKENS = 0
    SPLIT_TOKENS = 1
    CHUNKS = 2
    SPLIT_CHUNKS = 3


@dataclass(frozen=True)
class _Kind:
    """Layers whose items are the same. A request with one token in the step is a narrow item, and
    longer runs are cut into wide ones."""

    heads: int
    kv_heads: int
    window: int | None
    blockings: Blockings
    processors: int
    exact: bool
    wide_items: int
    narrow_items: int
    merge_items: int

    @property
    def splits_runs(self) -> bool:
        """Exact bits need a part for each tile, and a run's would not fit."""
        return not self.exact and (self.window or math.inf) >= LEAST_SPLIT_CONTEXT

    @property
    def room(self) -> int:
        """How many blocks of split runs the GPU holds at once."""
        return self.processors * self.blockings.split.per_processor

    def tokens_in(self, blocking: Blocking) -> int:
        return blocking.rows // (self.heads // self.kv_heads)

    def gains_from_split(self, runs: np.ndarray) -> bool:
        wide = self._items(runs[self._is_long(runs)], self.blockings.split)
        return self.splits_runs and len(wide) > 0 and self._span(wide) < _tiles(wide)[0]

    def describe(self, runs: np.ndarray, split: bool) -> dict[int, np.ndarray]:
        wide, merges = NO_ITEMS, NO_ITEMS
        if runs[:, 1].max() > 1:
            long, split = self._is_long(runs), split and self.splits_runs
            wide = self._items(runs[long], self.blockings.split if split else self.blockings.wide)
            if split and len(wide):
                wide, merges = _split(wide, self._span(wide))
            runs = pieces(runs[~long], 1)
        narrow, more = self._narrow_items(runs, first_slot=int(merges[:, 5].sum()))
        merges = np.concatenate([more, merges])
        return {self.wide_items: wide, self.narrow_items: narrow, self.merge_items: merges}

    def _is_long(self, runs: np.ndarray) -> np.ndarray:
        """A few short runs, such as drafts, are too few blocks unless they go token by token. And
        only that kernel can take tiles past the end, as runs with slack have."""
        few = len(runs) * self.kv_heads < self.processors
        return (runs[:, 1] > (1 + MAX_DRAFT_TOKENS if few else 1)) & (runs[:, 5] == 0)

    def _items(self, runs: np.ndarray, blocking: Blocking) -> np.ndarray:
        return self._with_tiles(pieces(runs, self.tokens_in(blocking)), blocking.tile)

    def _with_tiles(self, items: np.ndarray, tile: int) -> np.ndarray:
        """The longest first: blocks start in order, so the short ones fill in behind the long."""
        if self.window:
            items[:, 4] = np.maximum(items[:, 3] - self.window + 1, 0) // tile
        items[:, 5], items[:, 6] = (items[:, 3] + items[:, 1] + items[:, 5] - 1) // tile + 1, -1
        return items[np.argsort(-_tiles(items))]

    def _span(self, wide: np.ndarray) -> int:
        """The tiles in a part, such that the waves of blocks end soonest."""
        tiles = _tiles(wide)
        spans = -(-tiles[0] // np.arange(1, 65))
        counts = -(-tiles // spans[:, None])
        waves = -(-counts.sum(1) * self.kv_heads // self.room)
        costs = waves * (spans * self.blockings.split.tile + _PART_COST * (spans < tiles[0]))
        fits = (counts * (counts > 1)) @ wide[:, 1] <= _SLOTS // 2
        return int(spans[fits][costs[fits].argmin()])

    def _narrow_items(self, runs: np.ndarray, first_slot: int) -> tuple[np.ndarray, np.ndarray]:
        """Splits the contexts that one block would still be reading when the others are done."""
        items = self._with_tiles(runs.copy(), self.blockings.narrow.tile)
        tiles = _tiles(items)
        fair_share = int(tiles.sum()) * self.kv_heads / self.processors
        longest_whole = 2 + fair_share * (1.25 if self.exact else 0.75)
        if not len(items) or tiles[0] <= longest_whole:
            return items, NO_ITEMS
        # Only parts of one tile fold to the same bits as a whole context, but fewer merge faster.
        span = 1 if self.exact else math.ceil(fair_share / 2)
        ends = first_slot + (-(-tiles // span)).cumsum()
        count = np.count_nonzero((tiles > longest_whole) & (ends <= _SLOTS))
        parts, merges = _parts(items[:count], span, first_slot)
        return np.concatenate([items[count:], parts]), merges


def _tiles(items: np.ndarray) -> np.ndarray:
    return items[:, 5] - items[:, 4]


def _parts(items: np.ndarray, span: int, first_slot: int) -> tuple[np.ndarray, np.ndarray]:
    """The items in parts of so many tiles, and what merges them: as yet, their first tokens."""
    counts = -(-_tiles(items) // span)
    merges, slots = items.copy(), counts * items[:, 1]
    merges[:, 6] = first_slot + slots.cumsum() - slots
    parts, index = merges.repeat(counts, axis=0), count_within(counts)
    parts[:, 4] += index * span
    parts[:, 5] = np.minimum(parts[:, 4] + span, parts[:, 5])
    parts[:, 6] += index
    merges[:, 5] = counts
    return parts, merges


def _split(wide: np.ndarray, span: int) -> tuple[np.ndarray, np.ndarray]:
    """The parts and the whole items that remain, and a merge item for each split token."""
    count = np.count_nonzero(_tiles(wide) > span)
    parts, merges = _parts(wide[:count], span, first_slot=0)
    parts[:, 6] += _SLOTS * merges[:, 5].repeat(merges[:, 5])
    tokens = pieces(merges, 1)
    tokens[:, 6] += count_within(merges[:, 1]) * tokens[:, 5]
    return np.concatenate([parts, wide[count:]]), tokens


class Attention:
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
        self._launch, self._step, self._rows, self._pool = launch, step, rows, pool
        gpu, specs = launch.gpu, [node.spec for node in pool.layers]

        @cache
        def kind(heads: int, kv_heads: int, window: int | None, blockings: Blockings) -> _Kind:
            lists = (step.add_list(limits.step_tokens + _SLOTS) for _ in range(3))
            return _Kind(heads, kv_heads, window, blockings, gpu.processors, exact, *lists)

        self._kind_of = {}
        for node in (node for node in pool.layers if not node.stores_only):
            spec, blockings = node.spec, Blockings.of(gpu, node, exact, pool)
            self._kind_of[node] = kind(spec.heads, spec.kv_heads, spec.window, blockings)
        self._kinds = list(dict.fromkeys(self._kind_of.values()))
        splitting = [
            k for k in self._kinds if k.splits_runs and limits.context > LEAST_SPLIT_CONTEXT
        ]
        most = (k.room * 3 // 4 // k.kv_heads * k.tokens_in(k.blockings.split) for k in splitting)
        self.split_steps = range(2 + MAX_DRAFT_TOKENS, max(most, default=0) + 1)
        """The token counts whose runs may be split. More would fill most of the GPU anyway."""

        floats = max((spec.heads * (padded_dims(spec.head_dim) + 8) for spec in specs), default=0)
        [self._partials] = workspace.take((torch.float32, _SLOTS * floats))

    def describe(
        self, runs: np.ndarray, slack: np.ndarray | None = None
    ) -> tuple[dict[int, np.ndarray], Mix]:
        """Its lists, and the mix that they need. A run may yet move on by its slack."""
        if slack is not None:
            runs = runs.copy()
            runs[:, 5] = slack
        split = (
            int(runs[-1, 0] + runs[-1, 1]) in self.split_steps
            and runs[runs[:, 1] > 1, 3].max(initial=0) >= LEAST_SPLIT_CONTEXT
            and any(kind.gains_from_split(runs) for kind in self._kinds)
        )
        lists: dict[int, np.ndarray] = {}
        mix = Mix.SPLIT_CHUNKS if split else Mix.TOKENS
        for kind in self._kinds:
            lists |= kind.describe(runs, split)
            if len(lists[kind.wide_items]):
                mix = max(mix, Mix.CHUNKS)
            elif len(lists[kind.merge_items]):
                mix = max(mix, Mix.SPLIT_TOKENS)
        return lists, mix

    def run(
        self,
        node: nodes.Attention,
        queries: torch.Tensor,
        sinks: torch.Tensor | None,
        out: torch.Tensor,
        tokens: int,
        mix: Mix,
    ) -> None:
        """Grids fit the usual step of this size. Blocks loop if there are more items than that."""
        spec, kind, processors = node.spec, self._kind_of[node], self._launch.gpu.processors
        singles, blockings = min(tokens, len(self._rows.data)), kind.blockings
        split = mix == Mix.SPLIT_CHUNKS and kind.splits_runs
        table = self._rows.from_table(self._pool.layout.kv[node].table)

        def launch(kernel: Any, section: int, blocks: int, blocking: Blocking, **own: Any) -> None:
            cache = self._pool.layers[node]
            self._launch(
                kernel,
                (blocks,),
                self._step.words,
                section,
                table,
                self._rows.stride,
                queries,
                blocking.source(cache, spec.head_dim) if blocking.source else cache,
                out,
                HEADS=spec.heads,
                KV_HEADS=spec.kv_heads,
                HEAD_DIM=spec.head_dim,
                WINDOW=spec.window,
                GAP=self._pool.gap(node),
                num_warps=blocking.warps,
                num_stages=blocking.stages,
                maxnreg=blocking.registers,
                **own,
            )

        def launch_plain(section: int, blocks: int, blocking: Blocking, partials: Any) -> None:
            own: dict[str, Any] = {
                "ROWS": blocking.rows,
                "TILE": blocking.tile,
                "EXACT": kind.exact,
            }
            # The kernel's scores are not yet divided by the root of the head size.
            own["SOFTCAP"] = spec.softcap and spec.softcap * spec.head_dim**0.5
            own["RUNS"], own["SKIPS_FIRST"] = section == kind.wide_items, node.skips_first
            launch(
                attention_kernel, section, blocks, blocking, partials=partials, sinks=sinks, **own
            )

        if mix >= Mix.CHUNKS:
            wide = blockings.split if split else blockings.wide
            blocks = (triton.cdiv(tokens, kind.tokens_in(wide)) + 8) * spec.kv_heads
            if wide.kernel:
                blocks = processors if split else min(blocks, processors)
                own = {"partials": self._partials, "SPLIT": split}
                launch(wide.kernel, kind.wide_items, blocks, wide, **own)
            elif split:
                launch_plain(kind.wide_items, max(blocks, 2 * kind.room), wide, self._partials)
            else:
                launch_plain(kind.wide_items, blocks, wide, None)
        blocks = singles * spec.kv_heads
        if mix == Mix.TOKENS:
            launch_plain(kind.narrow_items, blocks, blockings.narrow, self._partials)
            return
        launch_plain(
            kind.narrow_items, max(blocks, 6 * processors), blockings.narrow, self._partials
        )
        # A run's tokens are many, and each has few parts.
        blocks = min(tokens * spec.heads, 16 * processors) if split else 4 * processors
        self._launch(
            merge_kernel,
            (blocks if split else min(singles * spec.heads, blocks),),
            self._step.words,
            kind.merge_items,
            self._partials,
            sinks,
            out,
            HEADS=spec.heads,
            HEAD_DIM=spec.head_dim,
            BATCH=8 if split else 24,
            num_warps=max(padded_dims(spec.head_dim) // (128 if split else 32), 1),
        )
