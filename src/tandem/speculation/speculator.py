"""Adds drafts to planned steps, and learns from how they fare.

In a turn, the host waits for every earlier token and then drafts. While drafts pay, a drafter that
needs no host goes ahead instead: its rounds are planned blank, beside the step in flight.
"""

import time
from collections import defaultdict, deque

from tandem.scheduling.plan import StepPlan, StepResult
from tandem.scheduling.scheduler import Scheduler
from tandem.scheduling.state import RequestState
from tandem.speculation.controller import DraftController, Replayed
from tandem.speculation.drafter import Drafter, Offer
from tandem.timing.estimator import ReadBytes, dense

LOGIT_ROWS = 128
"""Each draft token that a step verifies needs logits of its own."""
_LONGEST_REST = 64
_LONGEST_RUN_AHEAD = 64
"""In rounds. Only a turn can time the drafter by itself."""


class Speculator:
    def __init__(
        self,
        drafter: Drafter,
        logit_rows: int,
        fixed_length: int | None = None,
        read_bytes: ReadBytes = dense,
    ) -> None:
        self.drafter = drafter
        self._logit_rows = logit_rows
        self.fixed_length = fixed_length
        self._controller = DraftController(drafter.step_seconds, read_bytes)
        self._kinds: dict[int, deque[int]] = defaultdict(deque)
        """Of the offers whose drafts are in flight, by request id."""
        self._rest = self._last_rest = 0
        self._ahead = self._last_ahead = 0
        self._overlaps = False
        self._observed_at = 0.0
        self._turn_seconds: float | None = None
        """Of the oldest step in flight, if it was a turn: how long the device waited for it."""

    @property
    def goes_ahead(self) -> bool:
        return self._ahead > 0

    def wants_turn(self) -> bool:
        """A turn stops steps from overlapping.

        So the more turns go by in which drafts would not pay, the rarer they get.
        """
        self._overlaps = True
        self._rest -= 1
        return self._rest < 0 and not self._idles

    @property
    def _idles(self) -> bool:
        return self.drafter.steady and self._controller.resting and not self.fixed_length

    def extend(self, scheduler: Scheduler, plan: StepPlan) -> None:
        """Unless the plan is blank, no other step may be in flight."""
        rounds_ahead, self._ahead = self._ahead, 0
        if self._idles:
            return
        room = min(scheduler.spare_tokens(plan), self._logit_rows - len(plan.sampled))
        draftable = list(scheduler.draftable(plan))
        states = {state.request.id: (entry, state) for entry, state in draftable if room > 0}
        offers = {i: offer for i, (_, state) in states.items() if (offer := self._offer(state))}
        if plan.blank and not offers:  # As before a snapshot. That says nothing of what pays.
            self._ahead = rounds_ahead - 1
            return
        if self.fixed_length:
            most = min(self.fixed_length, room // max(len(offers), 1) or 1)
            lengths = {i: min(most, offer.most) for i, offer in list(offers.items())[:room]}
        else:
            # Tokens that are computed again were charged to the round that drafted them.
            tokens = sum(plan.counts) - sum(plan.counts[entry] - 1 for entry, _ in draftable)
            replayed: Replayed = "none" if not plan.replays else "all" if plan.blank else "right"
            lengths = self._controller.lengths(offers, tokens, len(plan.sampled), room, replayed)

        if plan.blank:
            ready = (i for i in lengths if self._can_go_ahead(states[i][1]))
            proposals = {i: [0] * lengths[i] for i in ready}
        else:
            self._turn_seconds = time.monotonic() - self._observed_at if draftable else 0.0
            wanted = [(states[i][1], count) for i, count in lengths.items()]
            proposals = dict(zip(lengths, self.drafter.propose(wanted), strict=True))
        for request_id, token_ids in proposals.items():
            if token_ids and scheduler.add_drafts(plan, states[request_id][0], token_ids):
                self._kinds[request_id].append(offers[request_id].kind)

        if not (self.fixed_length or self._controller.paying):
            if draftable:
                self._rest = self._last_rest = min(2 * self._last_rest + 1, _LONGEST_REST)
            return
        self._rest = self._last_rest = 0
        # Whoever cannot go ahead gets a turn.
        if plan.drafts and all(self.drafter.can_go_ahead(states[i][1]) for i in lengths):
            if not plan.blank:
                self._last_ahead = min(2 * self._last_ahead + 1, _LONGEST_RUN_AHEAD)
            self._ahead = rounds_ahead - 1 if plan.blank else self._last_ahead

    def observe(self, plan: StepPlan, result: StepResult, seconds: float) -> None:
        held_up = bool(plan.drafts) or (self._overlaps and self._turn_seconds is not None)
        drafted = list(map(len, plan.drafts.values())) if plan.blank else []
        seconds += self._turn_seconds or 0
        self._controller.record_step(sum(plan.counts), seconds, held_up, drafted)
        self._turn_seconds, self._observed_at = None, time.monotonic()
        for entry, token_ids in zip(plan.sampled, result.token_ids, strict=True):
            if entry in plan.drafts and (kinds := self._kinds.get(plan.ids[entry])):
                accepted, count = len(token_ids) - 1, len(plan.drafts[entry])
                self._controller.record_round(plan.ids[entry], kinds.popleft(), accepted, count)

    def forget(self, request_id: int) -> None:
        self._kinds.pop(request_id, None)
        self._controller.forget(request_id)
        self.drafter.forget(request_id)

    def _offer(self, state: RequestState) -> Offer | None:
        left = state.final_length - state.length - state.unverified
        most = min(left, state.cache.most_drafts(state.computed, state.unverified))
        offer = self.drafter.offer(state)
        return offer._replace(most=min(most, offer.most)) if offer and most > 0 else None

    def _can_go_ahead(self, state: RequestState) -> bool:
        """It must be in the step before, or its row may not be on the device yet."""
        return state.in_two_steps and self.drafter.can_go_ahead(state)
