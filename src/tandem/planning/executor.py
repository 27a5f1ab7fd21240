"""The simulated executor: how long a planned step takes on a worker and its companion."""

from dataclasses import replace
from typing import NamedTuple

from tandem.distributed.splits.micro_batches import least_tokens_to_cut
from tandem.messages import MAX_DRAFT_TOKENS
from tandem.planning.devices import DeviceProfile
from tandem.planning.holdings import Role, Setup
from tandem.planning.servers import ServerLayout
from tandem.scheduling.plan import StepPlan
from tandem.speculation.controller import WORTHWHILE_GAIN
from tandem.timing.costs import StepCost, StepShape

_DRAFT_LENGTHS = (0, 1, 2, 3, 4, 6, 8)
_PAIRS_LIKE_A_TOKEN = 64
"""A CPU's attention takes as long to rotate, store and merge one token as for this many pairs."""
_QUERIES_AT_ONCE = 2**15
"""Tokens times heads that fill a GPU's attention kernel. Fewer take as long over a context."""


class Pace(NamedTuple):
    seconds: float
    tokens: float = 1.0
    """That each stream gains, on average."""
    drafts: int = 0


class SimulatedExecutor:
    def __init__(self, setup: Setup, server: ServerLayout, device: DeviceProfile, role: Role):
        def costs(device: DeviceProfile, role: Role) -> list[StepCost]:
            return list(
                map(server.share_of(device).step_cost, setup.held(device.kind, role).models)
            )

        self._setup, self._device, self._split = setup, device, role == "weights"
        self._companion = there = server.attention or server.draft or device
        self._link, self.limits = (
            server.link_between(device, there),
            setup.held(device.kind, role).limits,
        )
        self.cost, *self.drafts = costs(device, role)
        self.drafts += costs(there, "draft") if server.draft else []
        if self._split:
            [remote] = costs(there, "attention")
            self.cost = replace(self.cost, per_context=remote.per_context, per_pair=remote.per_pair)
        self._overflow, self._model = server.overflow, setup.held(device.kind, role).models[0]
        if server.overflow and server.kind == "layers":
            self.limits = setup.held(server.overflow.devices[-1].kind, role).limits
        self.overlaps = device.kind.name == "cuda" and not self._split and server.kind != "layers"
        """Whether the next step is planned while this one runs."""
        self.drafts_overlap = self.overlaps and not server.draft
        layers = setup.graph.attention
        self._heads, self._layers = layers[0].spec.heads, len(layers)
        self._crossing_bytes = 4 * sum(x.width for n in layers for x in (n, *n.inputs.values()))

    def shape_of(self, plan: StepPlan) -> StepShape:
        shape = StepShape.of(plan.starts, plan.counts)
        if not (self.overlaps and shape.pairs):
            return shape
        # Shorter runs go token by token, with their context split among the processors.
        runs = zip(plan.starts, plan.counts, strict=True)
        context = max((start for start, n in runs if n > 1 + MAX_DRAFT_TOKENS), default=0)
        return shape._replace(pairs=max(shape.pairs, context * _QUERIES_AT_ONCE / self._heads))

    def pace(self, shape: StepShape, streams: int) -> Pace:
        """`streams` of the step's requests have had a token, and so can take drafts."""
        if not (self.drafts and streams):
            return Pace(self._seconds(shape))
        room = max(self.limits.logit_rows // int(shape.requests) - 1, 0)
        # Whether drafts pay is a matter of the steps that hold no prompt.
        decoding = StepShape(streams, streams, shape.context * streams / shape.requests)

        def price(length: int) -> float:
            pace = self._with_drafts(decoding, streams, min(length, room))
            return pace.seconds / pace.tokens * (WORTHWHILE_GAIN if length else 1)

        length = self._setup.options.draft_tokens or min(_DRAFT_LENGTHS, key=price)
        return self._with_drafts(shape, streams, min(length, room))

    def causes(self, shape: StepShape, pace: Pace) -> list[tuple[str, float]]:
        """Shares a step's time out by what it waits for."""
        name, cost = self._device.name, self.cost
        reader = self._companion.name if self._split else name
        own = cost.seconds(StepShape(shape.tokens, shape.requests, 0)) - cost.fixed
        arithmetic = shape.tokens * cost.per_token + shape.requests * cost.per_request
        other = self._overflow and self._overflow.devices[-1].name
        computing = 2 * arithmetic**cost.overlap > own**cost.overlap
        return [
            (f"{name} compute" if computing else f"{name} reading weights", own),
            (f"{name} overhead", cost.fixed),
            (f"{reader} reading KV", shape.context * cost.per_context),
            (f"{reader} compute", shape.pairs * cost.per_pair),
            ("link round trips", self._crossing(shape.tokens) if self._split else 0),
            (f"{other} and its link", self._seconds(shape) - cost.seconds(shape) if other else 0),
            ("drafting", pace.seconds - self._seconds(shape) if pace.drafts else 0),
        ]

    def _seconds(self, shape: StepShape) -> float:
        if self._overflow:
            return self._overflow.seconds(self._device, self._model, shape)
        if not self._split:
            return self.cost.seconds(shape)
        # A CPU's `flops` include that work, so with the weights on one too it is counted already.
        extra = _PAIRS_LIKE_A_TOKEN * (self._companion.backend == "cpu" != self._device.backend)
        pairs = shape.pairs + extra * shape.tokens
        remote = shape.context * self.cost.per_context + pairs * self.cost.per_pair
        # Two micro-batches let both sides work at once, but read the weights twice.
        sides = self._device.kind.name, self._companion.kind.name
        parts = 1 + (shape.tokens >= least_tokens_to_cut(*sides))
        crossing = self._crossing(shape.tokens / parts)
        own = self.cost.seconds(StepShape(shape.tokens / parts, shape.requests / parts, 0))
        return max(parts * (own + crossing), remote + crossing + own * (parts == 1))

    def _crossing(self, tokens: float) -> float:
        """A micro-batch's trips to the attention worker and back."""
        sides, size = (self._device, self._companion), tokens * self._crossing_bytes
        overhead = max(side.split_overhead for side in sides) + 2 * self._link.latency
        # A CPU's own reads and writes of that memory come after a GPU's copies, not beside them.
        cpus = [side for side in sides if side.backend == "cpu"]
        handling = size / cpus[0].copy_bandwidth if len(cpus) == 1 else 0
        return self._layers * overhead + size / self._link.bandwidth + handling

    def _with_drafts(self, shape: StepShape, streams: int, length: int) -> Pace:
        (tokens, requests, seen, pairs), extra = shape, streams * length
        context = seen * streams / requests
        seconds = self._seconds(
            StepShape(tokens + extra, requests + extra, seen, pairs + length * context)
        )
        seconds += length * self.drafts[0].seconds(StepShape(streams, streams, context))
        if length and not self.drafts_overlap:  # A GPU waits for the host once a round.
            seconds += max(self._device.launch_overhead, self._companion.launch_overhead)
        return Pace(seconds, sum(self._setup.acceptance**n for n in range(length + 1)), length)
