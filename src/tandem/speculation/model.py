"""Drafts with a small model that has its own pages and prefix cache.

It samples with the request's own settings and noise. Where its distribution is near the target's,
the two therefore tend to draw the same token, at any temperature.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tandem.backends.backend import Limits
from tandem.messages import MAX_DRAFT_TOKENS, PAGE_SIZE
from tandem.scheduling.pages import PagePool
from tandem.scheduling.plan import Executor, Joined, PageRun, StepPlan, TokenRun
from tandem.scheduling.state import RequestState
from tandem.speculation.costs import StepCosts
from tandem.speculation.drafter import Offer


@dataclass(slots=True)
class _Seat:
    """A request's place in the draft model. It has the same row there as in the target."""

    state: RequestState
    row: int
    pages: list[int]
    published: int
    computed: int
    """Positions whose keys and values are those of verified tokens."""
    drafted: int = 0
    pending: StepPlan = field(default_factory=StepPlan)
    """Row changes that go with the seat's next step."""


class ModelDrafter:
    def __init__(self, executor: Executor[Any], pool: PagePool, limits: Limits, vocab: int) -> None:
        self.pool = pool
        self._executor, self._limits, self._vocab = executor, limits, vocab
        self._seats: dict[int, _Seat] = {}
        self._in_row: dict[int, int] = {}
        self._unreadable: set[int] = set()
        self._costs = StepCosts()

    def offer(self, state: RequestState) -> Offer | None:
        most = min(MAX_DRAFT_TOKENS, self._limits.context - len(state.tokens))
        if most < 1 or state.request.id in self._unreadable:
            return None
        seat = self._seats.get(state.request.id)
        return Offer(most, lag=len(state.tokens) - (seat.computed if seat else 0))

    def step_seconds(self, tokens: int) -> float:
        return self._costs.seconds(tokens)

    def propose(self, wanted: Sequence[tuple[RequestState, int]]) -> list[list[int]]:
        seats = [self._prepare(state, count, len(wanted)) for state, count in wanted]
        drafting = [seat for seat in seats if seat]
        # Each step finds the last one's tokens in the rows, so none waits for the host.
        started, steps = time.perf_counter(), []
        for depth in range(max((seat.drafted for seat in drafting), default=0)):
            plan = StepPlan()
            for seat in drafting:
                if depth < seat.drafted:
                    end = len(seat.state.tokens) + depth
                    plan.sampled.append(len(plan.ids))
                    self._give(plan, seat, end - 1 if depth else seat.computed, end)
            steps.append((plan, self._launch(plan)))

        drafts: dict[int, list[int]] = {}
        for plan, step in steps:
            tokens = self._executor.collect(step).token_ids
            for request_id, token_ids in zip(plan.ids, tokens, strict=True):
                drafts.setdefault(request_id, []).extend(token_ids)
        if steps:
            mean_tokens = round(sum(sum(plan.counts) for plan, _ in steps) / len(steps))
            self._costs.record(mean_tokens, (time.perf_counter() - started) / len(steps))
        for seat in drafting:
            self._advance(seat, len(seat.state.tokens))
        return [drafts.get(state.request.id, []) for state, _ in wanted]

    def accept(self, state: RequestState, count: int) -> None:
        if seat := self._seats.get(state.request.id):
            seat.computed += min(count, seat.drafted - 1)  # The last draft was never read.

    def forget(self, request_id: int) -> None:
        self._unreadable.discard(request_id)
        if seat := self._seats.pop(request_id, None):
            del self._in_row[seat.row]
            self.pool.release(seat.pages)

    def _prepare(self, state: RequestState, count: int, sharing: int) -> _Seat | None:
        """Makes room for the drafts, and reads all but a last piece that fits a shared step."""
        seat, length = self._seat(state), len(state.tokens)
        unread = state.tokens[seat.computed :]
        if max(unread) >= self._vocab:  # The target's vocabulary has more padding.
            self.forget(state.request.id)
            self._unreadable.add(state.request.id)
            return None
        missing = -(-(length + count - 1) // PAGE_SIZE) - len(seat.pages)
        if missing > 0:
            if (pages := self.pool.reserve(missing)) is None:
                self.forget(state.request.id)
                return None
            seat.pending.pages.append(PageRun(seat.row, len(seat.pages), pages))
            seat.pages += pages
        if not seat.pending.joined:
            seat.pending.tokens.append(TokenRun(seat.row, seat.computed, unread))
        seat.drafted = count

        step_tokens = self._limits.step_tokens
        while length - seat.computed > min(step_tokens // sharing, PAGE_SIZE) > 0:
            plan, end = StepPlan(), min(seat.computed + step_tokens, length - 1)
            self._give(plan, seat, seat.computed, end)
            started = time.perf_counter()
            self._executor.collect(self._launch(plan))
            self._costs.record(end - seat.computed, time.perf_counter() - started)
            self._advance(seat, end)
        return seat

    def _seat(self, state: RequestState) -> _Seat:
        request, row = state.request, state.row
        assert row is not None
        if self._in_row.get(row) == request.id:
            return self._seats[request.id]
        # Rows change hands when the target preempts.
        self.forget(self._in_row.get(row, request.id))
        self.forget(request.id)
        hits = self.pool.match(state.page_keys(0, (len(state.tokens) - 1) // PAGE_SIZE))
        seat = _Seat(state, row, hits, published=len(hits), computed=len(hits) * PAGE_SIZE)
        biases = {t: bias for t, bias in request.sampling.logit_bias.items() if t < self._vocab}
        sampling = replace(request.sampling, logit_bias=biases)
        seat.pending.joined.append(Joined(row, state.tokens[:], request.prompt_len, sampling))
        seat.pending.pages.append(PageRun(row, 0, hits[:]))
        self._seats[request.id], self._in_row[row] = seat, request.id
        return seat

    def _give(self, plan: StepPlan, seat: _Seat, start: int, end: int) -> None:
        plan.ids.append(seat.state.request.id)
        plan.rows.append(seat.row)
        plan.starts.append(start)
        plan.counts.append(end - start)
        pending, seat.pending = seat.pending, StepPlan()
        plan.joined += pending.joined
        plan.pages += pending.pages
        plan.tokens += pending.tokens

    def _launch(self, plan: StepPlan) -> Any:
        step = self._executor.launch(plan)
        self._executor.sample(step, {})
        return step

    def _advance(self, seat: _Seat, computed: int) -> None:
        first, end = seat.published, computed // PAGE_SIZE
        self.pool.publish(seat.state.page_keys(first, end), seat.pages[first:end])
        seat.computed, seat.published = computed, end
