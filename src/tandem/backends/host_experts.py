"""Experts in host memory, as a GPU's backend is handed them. `cpu/runner.py` makes them.

The host holds every expert once, packed for the CPU's kernels. The GPU has slots in each layer for
copies of the busiest, and reads the same layout, so an expert moves as plain bytes. Those that a
step picks and the GPU lacks are computed by the host's cores, or pulled by the GPU over the link.
"""

import itertools
import mmap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tandem.backends.timer import median_seconds
from tandem.graph.graph import Graph
from tandem.graph.nodes import Experts

HOST_ROWS = 256
"""A larger step picks nearly every expert, and takes the cores longer than the link takes to copy
them all. So they stream to the GPU, unless their places must be fixed."""
PULL_SPEED = 0.8
"""Of a kernel that pulls experts over the link, beside that of a long copy."""

_HALF_LIFE = 128
"""Of a pick's weight, in tokens."""
_MARGIN = 3
"""By how many standard deviations an expert must lead the one whose slot it takes. Among a hundred
experts that are alike, chance gives a lead of two seventeen times as often."""
_LAYERS_PER_MOVE = 4
"""A move costs about as much as two picks on the host, so a step makes few."""


def experts_of(graphs: Iterable[Graph]) -> list[Experts]:
    return [node for graph in graphs for node in graph.nodes if isinstance(node, Experts)]


def slot_counts(layers: Sequence[Experts], share: float) -> list[int]:
    """Layers differ by one, so that even a model with eight experts comes close to the share."""
    totals = itertools.accumulate((len(node.up) for node in layers), initial=0)
    return np.diff([int(total * share + 1e-6) for total in totals]).tolist()


@dataclass(frozen=True)
class Panels:
    """Where one of an expert's matrices lies among its bytes, and how; see `csrc/formats.h`."""

    outputs: int
    inputs: int
    start: int
    factors: int
    gap: int
    """Between its four streams, or 0 if it has one."""
    bits: int
    scales: str
    scale_bytes: int
    zero: int
    levels: tuple[int, ...] | None
    """Sixteen signed bytes, as four words."""
    words: bool
    factor_blocks: int
    """That share their factors, or their word. 0 if there are neither."""
    paired: bool
    tiled: bool


class HostLayer(NamedTuple):
    number: int
    weights: np.ndarray
    """uint8 [experts, bytes]"""
    panels: tuple[Panels, ...]
    """Gate, up and down."""
    slots: int


class Move(NamedTuple):
    layer: int
    expert: int
    slot: int
    evicted: int


class Residency:
    """Which experts the GPU holds: those picked most, of late. It begins with the first ones."""

    def __init__(self, slots: Sequence[int], experts: int, top_k: int, fixed: bool) -> None:
        ids, size = np.arange(experts), len(slots) * experts
        self.slots = np.where(ids < np.array(slots)[:, None], ids, -1)
        """[layers, experts]: each one's slot in its layer, or -1."""
        # In pages of its own, so that it can be pinned.
        self.picks = np.frombuffer(mmap.mmap(-1, 16 * size), np.int64).reshape(-1, 2, experts)
        """[layers, 2, experts]: all so far, and those that the host computed. A GPU counts them."""
        self.fixed, self._top_k = fixed, top_k
        self._scores, self._seen = np.zeros(self.slots.shape), self.picks[:, 0].copy()

    def moves(self) -> list[Move]:
        """Called between steps. The caller makes them before the next."""
        picks = self.picks[:, 0].copy()
        new, self._seen, scores = picks - self._seen, picks, self._scores
        if self.fixed or not new.any():
            return []
        scores *= 0.5 ** (new.sum(1, keepdims=True) / self._top_k / _HALF_LIFE)
        scores += new
        outside, inside = (
            np.where(self.slots < 0, scores, 0),
            np.where(self.slots < 0, 1e30, scores),
        )
        best, worst = outside.max(1), inside.min(1)
        leads, moves = best - worst - _MARGIN * np.sqrt(best + worst), []
        for layer in np.argsort(-leads)[: -(-len(leads) // _LAYERS_PER_MOVE)].tolist():
            if leads[layer] > 0:
                expert, evicted = int(outside[layer].argmax()), int(inside[layer].argmin())
                moves.append(Move(layer, expert, int(self.slots[layer, evicted]), evicted))
                self.slots[layer, [expert, evicted]] = moves[-1].slot, -1
        return moves


@dataclass(eq=False)
class HostExperts:
    runner: Any
    """See `csrc/runner.h`."""
    memory: np.ndarray
    """Of all the layers' weights."""
    layers: dict[Experts, HostLayer]
    residency: Residency
    link_bandwidth: float = 0
    """Set by a backend that can pull experts."""

    def compute_missing(
        self, node: Experts, x: np.ndarray, chosen: np.ndarray, weights: np.ndarray
    ) -> np.ndarray:
        """For a backend that waits anyway: each token's sum over its picks that have no slot."""
        layer, routes = self.layers[node].number, np.zeros((len(x), len(node.up)), np.float32)
        missing = self.residency.slots[layer] < 0
        counts = np.bincount(chosen.ravel(), minlength=len(missing))
        self.residency.picks[layer] += [counts, counts * missing]
        np.put_along_axis(routes, chosen, weights * missing[chosen], 1)
        return self._compute(layer, x, routes)

    def _compute(self, layer: int, x: np.ndarray, routes: np.ndarray) -> np.ndarray:
        """On this thread. The result lasts until the next call."""
        runner, rows = self.runner, self.runner.mailbox()[: len(x)]
        rows[:, runner.input_column :][:, : x.shape[1]] = x
        rows[:, runner.route_column :][:, : routes.shape[1]] = routes
        runner.compute(layer, len(x))
        return rows[:, runner.result_column :][:, : x.shape[1]]

    @cached_property
    def bandwidth(self) -> float:
        """Bytes of experts a second that the cores get through, for one token."""
        first, rng = next(iter(self.layers)), np.random.default_rng(0)
        x, count, top_k = np.ones((1, first.width)), len(first.up), first.routing.top_k

        def one_token() -> None:
            route = rng.permutation(count)[None] < top_k  # Other experts, which are in no cache.
            for layer in range(len(self.layers)):
                self._compute(layer, x, route)

        return self.memory.size * top_k / count / median_seconds(one_token)
