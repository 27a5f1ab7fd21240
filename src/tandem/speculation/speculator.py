"""Adds drafts to planned steps, and learns from how they fare."""

from tandem.scheduling.plan import StepPlan, StepResult
from tandem.scheduling.scheduler import Scheduler
from tandem.scheduling.state import RequestState
from tandem.speculation.controller import Controller
from tandem.speculation.drafter import Drafter

_LONGEST_REST = 64


class Speculator:
    def __init__(self, drafter: Drafter, most_picks: int, fixed_length: int | None = None) -> None:
        self.drafter = drafter
        self._most_picks = most_picks
        self.fixed_length = fixed_length
        self._controller = Controller(drafter.step_seconds)
        self._round: dict[int, tuple[RequestState, int]] = {}
        self._idle_turns = self._rest = 0

    def wants_turn(self) -> bool:
        """Drafting needs every earlier token on the host, which stops steps from overlapping.

        So the more turns go by without a right draft, the rarer they get.
        """
        self._rest -= 1
        return self._rest < 0

    def extend(self, scheduler: Scheduler, plan: StepPlan) -> None:
        """No other step may be in flight."""
        room = min(scheduler.spare_tokens(plan), self._most_picks - len(plan.sampled))
        states, offers = {}, {}
        for entry, state in scheduler.draftable(plan) if room > 0 else ():
            if offer := self.drafter.offer(state):
                states[state.request.id] = entry, state
                most = min(offer.most, state.final_length - state.length)
                offers[state.request.id] = offer._replace(most=most)

        lengths = {}
        if self.fixed_length:
            for request_id, offer in list(offers.items())[:room]:
                lengths[request_id] = min(self.fixed_length, offer.most, room // len(offers) or 1)
        elif offers:
            lengths = self._controller.lengths(offers, sum(plan.counts), len(plan.sampled), room)
        proposals = self.drafter.propose([(states[i][1], count) for i, count in lengths.items()])
        for request_id, token_ids in zip(lengths, proposals, strict=True):
            entry, state = states[request_id]
            if token_ids and scheduler.add_drafts(plan, entry, token_ids):
                self._round[entry] = state, offers[request_id].kind

        self._idle_turns += 1
        self._rest = 0 if self.fixed_length else min(self._idle_turns**2 // 4, _LONGEST_REST)

    def observe(self, plan: StepPlan, result: StepResult, seconds: float) -> None:
        self._controller.record_step(sum(plan.counts), seconds, bool(plan.drafts))
        for entry, token_ids in zip(plan.sampled, result.token_ids, strict=True):
            if entry in plan.drafts:
                state, kind = self._round.pop(entry)
                accepted, drafted = len(token_ids) - 1, len(plan.drafts[entry])
                self._controller.record_round(state.request.id, kind, accepted, drafted)
                self.drafter.accept(state, accepted)
                if accepted:
                    self._idle_turns = self._rest = 0

    def forget(self, request_id: int) -> None:
        self._controller.forget(request_id)
        self.drafter.forget(request_id)
