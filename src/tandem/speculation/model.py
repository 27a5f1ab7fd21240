"""Drafts with a small model that has its own pages and prefix cache.

It samples with the request's own settings and noise. Where its distribution is near the target's,
the two therefore tend to draw the same token, at any temperature.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tandem.backends.backend import DeviceDrafts, Limits
from tandem.kvcache.cache import Cache, Needs, RequestCache
from tandem.messages import MAX_DRAFT_TOKENS, PAGE_SIZE
from tandem.scheduling.plan import Executor, Joined, PageRun, StepPlan, TokenRun
from tandem.scheduling.state import RequestState
from tandem.speculation.drafter import Drafter, Offer, draft_spans
from tandem.timing.estimator import CostEstimator


@dataclass(slots=True)
class _Seat:
    """A request's place in the draft model. It has the same row there as in the target."""

    state: RequestState
    row: int
    cache: RequestCache
    computed: int
    """Positions in the cache: of verified tokens, then of guesses but never the last. A recurrent
    state takes in no guesses."""
    verified: int
    """How many of the request's tokens the row holds. The guesses follow them."""
    guesses: list[int] = field(default_factory=list)
    """The last round's."""
    pending: StepPlan = field(default_factory=StepPlan)
    """Row changes that go with the seat's next step."""


class ModelDrafter(Drafter):
    def __init__(
        self,
        executor: Executor[Any],
        cache: Cache,
        limits: Limits,
        vocab: int,
        devices: tuple[DeviceDrafts, DeviceDrafts] | None = None,
    ) -> None:
        """`devices` are its own and the target's, where one can copy from the other."""
        self.cache, self._devices = cache, devices
        self._recurrent = bool(cache.groups.state_pages)
        self.computed_tokens = 0
        self._executor, self._limits, self._vocab = executor, limits, vocab
        self._seats: dict[int, _Seat] = {}
        self._in_row: dict[int, int] = {}
        self._unreadable: set[int] = set()
        self._costs = CostEstimator()

    def computed(self, request_id: int) -> int:
        """Positions that it has read, or has guessed and may have to read again."""
        return seat.computed if (seat := self._seats.get(request_id)) else 0

    def offer(self, state: RequestState) -> Offer | None:
        unseen = state.unverified and state.unverified + 1
        most = min(MAX_DRAFT_TOKENS, self._limits.context - len(state.tokens) - unseen)
        if most < 1 or state.request.id in self._unreadable:
            return None
        return Offer(most, lag=max(len(state.tokens) - self.computed(state.request.id), 1))

    def step_seconds(self, tokens: int) -> float:
        return self._costs.seconds(tokens)

    def propose(self, wanted: Sequence[tuple[RequestState, int]]) -> list[list[int]]:
        seats = [self._seat(state) for state, _ in wanted]
        # All but a last piece that fits a shared step.
        piece = max(min(self._limits.step_tokens // max(len(seats), 1), PAGE_SIZE), 1)
        counts = [
            (seat, count)
            for seat, (_, count) in zip(seats, wanted, strict=True)
            if seat and self._prepare(seat, piece, count)
        ]
        if counts:
            self._draft(counts)
        return [seat.guesses[:] if seat else [] for seat in seats]

    def can_go_ahead(self, state: RequestState) -> bool:
        """Straight after a round, when it lacks at most the last draft and the token after it."""
        has_drafted = state.unverified and state.request.id in self._seats
        return bool(self._devices and has_drafted and not self._recurrent)

    def complete(self, plan: StepPlan) -> None:
        if not (self._devices and plan.blank):
            return
        (own, target), spans = self._devices, draft_spans(plan)
        counts, slack, with_room = [], {}, []
        for entry, (row, first, count, unverified) in zip(plan.drafts, spans.tolist(), strict=True):
            seat, end = self._seats[plan.ids[entry]], first + unverified + count - 1
            seat.verified, seat.computed, seat.guesses = first - 1, first - 2, []
            with_room.append(self._extend(seat, end, end) > 0)
            if with_room[-1]:
                counts.append((seat, count))
                slack[row] = unverified
        if not counts:  # The target then verifies whatever its rows hold.
            return
        rows, firsts, _, unseen = spans[with_room].T
        own.copy(target, np.stack([rows, firsts - 1, unseen + 1, np.zeros_like(rows)], 1))
        self._launch_round(counts, slack)
        target.copy(own, spans[with_room])

    def read(self, state: RequestState, most: int) -> bool:
        """Works off part of a request's lag, and drafts nothing. False if it has no room."""
        if (seat := self._seat(state)) and seat.verified - seat.computed > 1:
            return self._read(seat, min(most, self._limits.step_tokens))
        return seat is not None

    def forget(self, request_id: int) -> None:
        self._unreadable.discard(request_id)
        if seat := self._seats.pop(request_id, None):
            del self._in_row[seat.row]
            seat.cache.release(min(seat.computed, seat.verified - 1))

    def _follow(self, seat: _Seat) -> bool:
        """Takes in the request's new tokens. False if the draft model lacks one of them."""
        new = seat.state.tokens[seat.verified :]
        if new and not self._can_read(seat.state, new):
            return False
        right = 0
        while right < min(len(new), len(seat.guesses)) and new[right] == seat.guesses[right]:
            right += 1
        if right < len(new):
            seat.pending.tokens.append(TokenRun(seat.row, seat.verified + right, new[right:]))
        seat.computed = min(seat.computed, seat.verified + right, len(seat.state.tokens) - 1)
        seat.verified, seat.guesses = len(seat.state.tokens), []
        return True

    def _can_read(self, state: RequestState, token_ids: Sequence[int]) -> bool:
        """The target's vocabulary may have more padding."""
        if max(token_ids) >= self._vocab:
            self.forget(state.request.id)
            self._unreadable.add(state.request.id)
        return state.request.id not in self._unreadable

    def _prepare(self, seat: _Seat, piece: int, count: int) -> bool:
        """Reads all but the last `piece` tokens, and makes room for the drafts."""
        while seat.verified - seat.computed > piece:
            if not self._read(seat, self._limits.step_tokens):
                return False
        return self._extend(seat, end := seat.verified + count - 1, end) > 0

    def _extend(self, seat: _Seat, end: int, least: int) -> int:
        """How far there is room. A request that does not get to `least` loses its seat, and 0."""
        if (end := seat.cache.extend(seat.computed, end)) >= least:
            return end
        self.forget(seat.state.request.id)
        return 0

    def _read(self, seat: _Seat, most: int) -> bool:
        plan, start, length = StepPlan(), seat.computed, seat.verified - 1
        end = seat.cache.chunk_end(start, min(start + most, length), length)
        if not (end := self._extend(seat, end, start + 1)):
            return False
        self._give(plan, seat, start, end)
        started = time.perf_counter()
        self._executor.collect(self._launch(plan))
        self._costs.record(end - start, time.perf_counter() - started)
        self._advance(seat, end)
        return True

    def _draft(self, counts: list[tuple[_Seat, int]]) -> None:
        started = time.perf_counter()
        steps = self._launch_round(counts, {})
        for plan, step in steps:
            tokens = self._executor.collect(step).token_ids
            for request_id, token_ids in zip(plan.ids, tokens, strict=True):
                self._seats[request_id].guesses.append(max(token_ids[0], 0))  # Or NOT_FINITE.
        mean_tokens = round(sum(sum(plan.counts) for plan, _ in steps) / len(steps))
        self._costs.record(mean_tokens, (time.perf_counter() - started) / len(steps))
        for seat, _ in counts:
            self._advance(seat, seat.verified + (len(seat.guesses) - 1) * (not self._recurrent))

    def _launch_round(
        self, counts: list[tuple[_Seat, int]], slack: dict[int, int]
    ) -> list[tuple[StepPlan, Any]]:
        """Each step finds the last one's tokens in the rows, so none waits for the host. A row with
        `slack` holds a token more than its seat has seen."""
        steps = []
        for depth in range(max(count for _, count in counts)):
            plan = StepPlan()
            for seat, count in counts:
                if depth < count:
                    end = seat.verified + bool(slack) + depth
                    if slack:
                        plan.slack[len(plan.ids)] = slack[seat.row]
                    plan.sampled.append(len(plan.ids))
                    self._give(plan, seat, end - 1 if depth else seat.computed, end, depth)
            steps.append((plan, self._launch(plan)))
        return steps

    def _seat(self, state: RequestState) -> _Seat | None:
        request, row = state.request, state.row
        assert row is not None
        if self._in_row.get(row) == request.id:
            seat = self._seats[request.id]
            # With no new token it would have to read the last one again, which a state cannot.
            if not self._recurrent or seat.computed < len(state.tokens):
                return seat if self._follow(seat) else None
        if not self._can_read(state, state.tokens):
            return None
        # Rows change hands when the target preempts.
        self.forget(self._in_row.get(row, request.id))
        self.forget(request.id)
        length, needs = len(state.tokens), Needs(request.prompt_len, guesses=True)
        limit = self.cache.groups.last_resume(length)
        if (opened := self.cache.open(state.page_keys, length, limit, needs)) is None:
            return None
        seat = _Seat(state, row, *opened, length)
        biases = {t: bias for t, bias in request.sampling.logit_bias.items() if t < self._vocab}
        sampling = replace(request.sampling, logit_bias=biases)
        seat.pending.joined.append(Joined(row, state.tokens[:], request.prompt_len, sampling))
        self._seats[request.id], self._in_row[row] = seat, request.id
        return seat

    def _give(self, plan: StepPlan, seat: _Seat, start: int, end: int, depth: int = 0) -> None:
        plan.ids.append(seat.state.request.id)
        plan.rows.append(seat.row)
        plan.starts.append(start)
        plan.counts.append(end - start)
        pending, seat.pending = seat.pending, StepPlan()
        plan.joined += pending.joined
        changes = seat.cache.changes_to_guess(depth) if depth else seat.cache.changes()
        plan.pages += (PageRun(seat.row, *change) for change in changes)
        plan.tokens += pending.tokens

    def _launch(self, plan: StepPlan) -> Any:
        self.computed_tokens += sum(plan.counts)
        step = self._executor.launch(plan)
        self._executor.sample(step, {})
        return step

    def _advance(self, seat: _Seat, computed: int) -> None:
        seat.cache.publish(min(computed, seat.verified - 1))
        seat.computed = computed
