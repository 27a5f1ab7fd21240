"""Whether a model spreads over several devices, and which layers each then takes."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import NamedTuple

from tandem.backends.capabilities import CPU, CUDA, BackendKind
from tandem.backends.choose import Memory
from tandem.engine.memory import MemoryPlan, Resident
from tandem.engine.residents import limits_for
from tandem.graph.graph import Graph
from tandem.graph.nodes import Add, Attention, Embed, Norm
from tandem.models.model import Model
from tandem.options import EngineOptions

_BLENDS = tuple(eighths / 8 for eighths in range(8, -1, -1))
"""From shares by speed alone to shares by memory alone."""
_SHARED_FULLNESS = 0.9
"""The most that weights may take of several GPUs, if none is to be left to the CPU."""


def spread_over(model: Model, options: EngineOptions, gpu: Memory, gpus: int, host: int) -> str:
    """The devices, or none if one of so many like GPUs is enough, even with experts on the host."""
    if model.pooling or CPU.refusal(options, [graph := model.outline()]):
        return ""
    plan = MemoryPlan.of([Resident(graph, limits_for(model, CUDA, options), options)], CUDA, gpu)
    if gpus == 1 or plan.fixed_bytes > _SHARED_FULLNESS * gpus * plan.allowed_bytes:
        plan = plan.fitted()
    if not plan.is_cramped and plan.residents[0].host_bytes(CUDA) <= host:
        return ""
    return "+".join([*(f"cuda:{index}" for index in range(gpus)), "cpu"])


class Site(NamedTuple):
    kind: BackendKind
    memory: Memory
    speed: float = 1
    """Beside that of the others of its sort: a GPU's bandwidth, or a CPU's threads."""

    @property
    def is_gpu(self) -> bool:
        return self.memory.total is not None


class LayerShares:
    """The first site has the embedding, the last layers and the head. The others come in order.

    Devices of one sort share by their speed, as nearly as their memory lets them. If there are
    both sorts, the GPUs take all that fits them.
    """

    def __init__(
        self, whole: Resident, sites: Sequence[Site], beside: Sequence[Resident] = ()
    ) -> None:
        """The first site also holds the models `beside` this one."""
        self._whole, self._sites, self._beside = whole, sites, beside
        nodes, self._borders = whole.graph.nodes, _borders(whole.graph)
        sizes = (sum(tensor.size for tensor, _ in node.weights) for node in nodes)
        before = [0, *accumulate(sizes)]
        self._total = sum(tensor.size for tensor in whole.graph.weights)
        self._bytes = [before[border] - before[self._borders[0]] for border in self._borders]
        steps, mixed = len(self._borders), len({site.is_gpu for site in sites}) > 1

        def fits(on_cpus: float | None, blend: float = 0) -> bool:
            plans = zip(sites, self._plans(self._ends(on_cpus, blend)), strict=True)
            judged = (plan for site, plan in plans if plan and (site.is_gpu or not mixed))
            return all(p.with_workspaces.longest_context >= whole.useful_context for p in judged)

        on_cpus = None
        if mixed:
            on_cpus = bisect_left(range(steps), True, key=lambda step: fits(step / steps)) / steps
        ends = self._ends(on_cpus, next(b for b in _BLENDS if not b or fits(on_cpus, b)))
        self.plans = self._plans(ends)
        """None for a site that is not needed."""
        self.cuts = self._cuts(ends)

    def _ends(self, on_cpus: float | None, blend: float) -> list[int]:
        """The first node of the second site's stretch, and the end of each from there on."""
        shares = []
        for site in self._sites[1:]:
            alike = [other for other in self._sites if other.is_gpu == site.is_gpu]
            by_speed = site.speed / sum(other.speed for other in alike)
            by_memory = site.memory.free / max(sum(other.memory.free for other in alike), 1)
            part = 1 if on_cpus is None else 1 - on_cpus if site.is_gpu else on_cpus
            shares.append(self._total * part * (blend * by_speed + (1 - blend) * by_memory))
        places = list(zip(self._bytes, self._borders, strict=True))
        aims = [0, *accumulate(shares)]
        return [min(places, key=lambda place: abs(place[0] - aim))[1] for aim in aims]

    def _cuts(self, ends: list[int]) -> list[int]:
        """The head is a piece of its own, since it runs once for all micro-batches."""
        return sorted({*ends, len(self._whole.graph.nodes) - 1})

    def _plans(self, ends: list[int]) -> list[MemoryPlan | None]:
        pieces = self._whole.graph.cut_at(self._cuts(ends))
        stretches = [pieces.pop(1) if first < end else None for first, end in pairwise(ends)]
        own = Graph({name: x for piece in pieces for name, x in piece.outputs.items()})
        mine = MemoryPlan.of([replace(self._whole, graph=own), *self._beside], *self._sites[0][:2])
        return [mine] + [
            MemoryPlan.of([replace(self._whole, graph=graph)], *site[:2]) if graph else None
            for graph, site in zip(stretches, self._sites[1:], strict=True)
        ]


def _borders(graph: Graph) -> list[int]:
    """Where it may be cut: after a norm of the residual, so that no fusion, and no bit, changes.

    The embeddings come before the first. Layers that share keys and values stay after the last.
    """
    nodes, borders = graph.nodes, list[int]()
    for at, (before, node) in enumerate(pairwise(nodes), 1):
        if isinstance(node, Attention) and node.shares:
            break
        if isinstance(node, Norm) and isinstance(before, Add | Embed):
            borders.append(at + 1)
    last_embed = max(at for at, node in enumerate(nodes) if isinstance(node, Embed))
    return [border for border in borders if border > last_embed]
