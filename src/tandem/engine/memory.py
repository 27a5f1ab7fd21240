"""The memory plan: what a device must hold, and how much KV cache then fits, before any loading."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from tandem.backends.backend import Limits
from tandem.backends.capabilities import CPU, CUDA, BackendKind
from tandem.backends.choose import Memory
from tandem.backends.host_experts import experts_of, slot_counts
from tandem.backends.pages import PageLayout
from tandem.errors import OptionError
from tandem.graph.costs import Costs
from tandem.graph.graph import Graph, vocab_size
from tandem.graph.nodes import Experts, GatedLinear
from tandem.kvcache.groups import CacheGroups
from tandem.options import EngineOptions

_GRAPH_BYTES, _GRAPH_LAYERS = 2**29, 64
"""Left free on a GPU for graphs, kernels and cuBLAS, which come after the KV pool, and the layers
that this is enough for. A mixture of 48 layers takes 340 MB, most of it in graphs."""
_CONTEXT_BYTES = 600 * 2**20
"""The most that CUDA itself has taken for this process by the time that it plans."""
_UNSEEN_BYTES, _MOST_UNSEEN_BYTES = 415 * 2**20, 550 * 2**20
"""The kernels' own and torch's gaps between weights, which no graph shows: 231 to 522 MiB have been
measured. The KV cache gives way to them, so a context that was asked for gets the larger margin."""
_LEAST_CONTEXT, _USEFUL_CONTEXT = 4096, 16384
"""A model that leaves a GPU room for less than the first is spread, until it has the second."""
_PANEL_PADDING = 1.02


@dataclass(frozen=True)
class Resident:
    """A model that is to be on a device."""

    graph: Graph
    limits: Limits
    options: EngineOptions
    caches: bool = True
    """Whether its KV cache is there too."""

    def costs(self, kind: BackendKind) -> Costs:
        return Costs.of(self.graph, partial(kind.packed_bytes, options=self.options))

    def groups(self, kind: BackendKind) -> CacheGroups:
        return PageLayout.of(self.graph).groups(kind.kv_dtype(self.options))

    def host_bytes(self, kind: BackendKind) -> float:
        """Of its experts, if the host has them."""
        hosted = self.options.hosts_experts
        return sum(self._expert_bytes(CPU, kind.on_host(self.options))) if hosted else 0

    def weight_bytes(self, kind: BackendKind, costs: Costs | None = None) -> float:
        """On the device, with the room through which experts stream."""
        options, stored = self.options, (costs or self.costs(kind)).stored_bytes
        if not options.hosts_experts:
            return stored
        nodes, sizes = experts_of([self.graph]), self._expert_bytes(kind, options)
        shares = np.divide(slot_counts(nodes, options.gpu_experts or 0), len(nodes[0].up))
        stored -= sizes.sum()
        if kind is CUDA:
            sizes = self._expert_bytes(CPU, kind.on_host(options)) * _PANEL_PADDING
            stored += 2 * max(sizes * (1 - shares)) * (not options.deterministic)
        return float(stored + sizes @ shares)

    def _expert_bytes(self, kind: BackendKind, options: EngineOptions) -> np.ndarray:
        """By layer."""
        size = partial(kind.packed_bytes, role="matrix", options=options)
        return np.array([sum(map(size, node.matrices)) for node in experts_of([self.graph])])

    def fixed_bytes(self, kind: BackendKind) -> float:
        """Of its weights and buffers."""
        costs, limits = self.costs(kind), self.limits
        values = limits.step_tokens * costs.token_values
        scratch = limits.step_tokens * costs.scratch_values
        logits = limits.logit_rows * vocab_size([self.graph])
        if kind is CUDA:  # The sampler's copies of the logits take turns with the scratch.
            buffers = 2 * values + max(2 * scratch, 9 * logits) + self._table_bytes()
        else:
            buffers = 4 * (values + scratch + logits)
        return self.weight_bytes(kind, costs) + buffers

    def _table_bytes(self) -> int:
        """CUDA holds each row's tokens and pages, and the rotations, for the whole context."""
        layout, context = PageLayout.of(self.graph), self.limits.context
        row = context + sum(layout.table_lengths(CUDA.kv_dtype(self.options), context))
        pairs = sum(len(rope.inverse_frequencies) for rope in {n.spec.rope for n in layout.kv})
        return 4 * (self.limits.rows * row + 2 * pairs * context)

    @property
    def useful_context(self) -> int:
        return min(self.limits.context, self.options.max_model_len or _USEFUL_CONTEXT)


@dataclass(frozen=True)
class MemoryPlan:
    """The first resident's limits and options are those of the pool, in which all have a share."""

    residents: Sequence[Resident]
    kind: BackendKind
    memory: Memory
    fixed_bytes: float
    page_bytes: int
    groups: CacheGroups
    """The first resident's."""

    @classmethod
    def of(cls, residents: Sequence[Resident], kind: BackendKind, memory: Memory) -> "MemoryPlan":
        """Raises OptionError if the backend cannot run one of them at all."""
        for each in residents:
            kind.check(each.options, [each.graph])
        page_bytes = sum(
            PageLayout.of(each.graph).page_bytes(kind.kv_dtype(each.options))
            for each in residents
            if each.caches
        )
        fixed = sum(each.fixed_bytes(kind) for each in residents)
        return cls(residents, kind, memory, fixed, page_bytes, residents[0].groups(kind))

    @property
    def is_cramped(self) -> bool:
        first, loaded = self.residents[0], self.with_workspaces
        if first.options.kv_cache_memory_bytes:
            return loaded.fixed_bytes + first.options.kv_cache_memory_bytes > self.allowed_bytes
        return loaded.longest_context < min(first.limits.context, _LEAST_CONTEXT)

    @property
    def with_workspaces(self) -> "MemoryPlan":
        """As it may be after loading, for choosing how many weights a device takes."""
        unseen = _MOST_UNSEEN_BYTES if self.residents[0].options.max_model_len else _UNSEEN_BYTES
        return replace(self, fixed_bytes=self.fixed_bytes + unseen * (self.kind is CUDA))

    def fitted(self) -> "MemoryPlan":
        """If a mixture is too large for the GPU, with as many experts as leave a useful context."""
        first, *rest = self.residents

        def with_share(share: float) -> MemoryPlan:
            changed = replace(first, options=replace(first.options, gpu_experts=share))
            return MemoryPlan.of([changed, *rest], self.kind, self.memory)

        if self.kind is not CUDA or first.options.gpu_experts is not None or not self.is_cramped:
            return self
        try:
            none, most = with_share(0), with_share(0.99)
        except OptionError:  # It has no experts, or the host cannot compute them.
            return self
        cache = self.groups.pages_to_run(first.useful_context) * self.page_bytes
        room = self.allowed_bytes - (first.options.kv_cache_memory_bytes or cache)
        spare = room - none.with_workspaces.fixed_bytes
        thousandths = int(990 * spare / max(most.fixed_bytes - none.fixed_bytes, 1))
        # Experts are whole, so that may be one too many.
        plans = (with_share(each / 1000) for each in range(min(thousandths, 990), 0, -1))
        return next((plan for plan in plans if plan.with_workspaces.fixed_bytes <= room), none)

    def require_host(self, free: int) -> None:
        first = self.residents[0]
        if (size := first.host_bytes(self.kind)) > free:
            raise OptionError(
                f"{first.options.model} does not fit: its experts need {_gib(size)} of the host's "
                f"memory, which has {_gib(free)}, since the GPU has only "
                f"{_gib(self.allowed_bytes)}. Try a smaller model, or fewer bits"
            )

    def after_loading(self, memory: Memory, page_bytes: int) -> "MemoryPlan":
        """The same plan, with what the weights and a page really take."""
        taken = max(self.memory.free - memory.free, 0)
        return replace(self, fixed_bytes=taken, page_bytes=page_bytes)

    @property
    def allowed_bytes(self) -> int:
        (free, total), options = self.memory, self.residents[0].options
        if total is None:
            return free
        share = 1 if options.kv_cache_memory_bytes else options.gpu_memory_utilization
        nodes = (node for each in self.residents for node in each.graph.nodes)
        layers = sum(isinstance(node, Experts | GatedLinear) for node in nodes)
        graphs = _GRAPH_BYTES * max(layers, _GRAPH_LAYERS) // _GRAPH_LAYERS
        return min(int(total * share) - min(total - free, _CONTEXT_BYTES), free) - graphs

    @property
    def pages(self) -> int:
        """0 if the residents do not fit."""
        limits, asked = self.residents[0].limits, self.residents[0].options.kv_cache_memory_bytes
        room = max(int(self.allowed_bytes - self.fixed_bytes), 0)
        if asked and room:
            # The host's memory is taken only as pages are used.
            room = asked if asked <= room or self.memory.total is None else 0
        elif self.kind is not CUDA:
            # The prefix cache fills whatever it is given, and the machine has other uses.
            full_rows = limits.rows * self.groups.pages_to_run(limits.context) * self.page_bytes
            room = min(room // 2, max(full_rows, 2**30))
        return room // max(self.page_bytes, 1)

    @property
    def longest_context(self) -> int:
        return self.groups.longest_context(self.pages, self.residents[0].limits.context)

    def require_pages(self) -> int:
        if self._fits:
            return self.pages
        options = self.residents[0].options
        asked = options.kv_cache_memory_bytes
        if asked and asked < (least := self._least_pages * self.page_bytes):
            raise OptionError(
                f"no room for the KV cache: the shortest request takes {least:,} bytes, and "
                f"kv_cache_memory_bytes is {asked:,}"
            )
        cache = _gib(asked) if asked and self.memory.total else "more"
        raise OptionError(
            f"{options.model} does not fit: it needs {_gib(self.fixed_bytes)} for weights and "
            f"buffers and {cache} for the KV cache, and the device has {_gib(self.allowed_bytes)} "
            f"for it. Try {', or '.join(self._remedies())}"
        )

    @property
    def _least_pages(self) -> int:
        return max(self.groups.pages_to_run(1) * bool(self.page_bytes), 1)

    @property
    def _fits(self) -> bool:
        return self.pages >= self._least_pages

    def _remedies(self) -> Iterator[str]:
        """Each single change after which it would fit."""
        changes: dict[str, dict[str, Any]] = {
            "a smaller --kv-cache-memory-bytes": {"kv_cache_memory_bytes": None},
            "a higher --gpu-memory-utilization": {"gpu_memory_utilization": 1},
            "--max-num-batched-tokens 256": {"max_num_batched_tokens": 256},
            "a lower --max-model-len": {"max_model_len": _LEAST_CONTEXT},
            "a lower --gpu-experts": {"gpu_experts": 0}
            if self.residents[0].options.gpu_experts
            else {},
            **{f"--quantization {q}": {"quantization": q} for q in self.kind.quantizations},
        }
        for remedy, change in changes.items():
            changed = []
            for each in self.residents:
                tokens = change.get("max_num_batched_tokens", each.limits.step_tokens)
                context = min(change.get("max_model_len", math.inf), each.limits.context)
                limits = replace(each.limits, step_tokens=tokens, context=context)
                changed.append(
                    replace(each, limits=limits, options=replace(each.options, **change))
                )
            if any(self.kind.refusal(each.options, [each.graph]) for each in changed):
                continue
            if MemoryPlan.of(changed, self.kind, self.memory)._fits:
                yield remedy
        yield "a smaller model"


def _gib(size: float) -> str:
    return f"{max(size, 0) / 2**30:,.2f} GiB"
