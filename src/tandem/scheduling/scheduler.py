"""Continuous batching: shares one token budget and one page pool among the requests.

The executor runs steps in the order in which they were planned. A row or page that is released
here can therefore be handed out at once: its next user runs after its last. Copies of pages into
and out of the pool keep that order too.
"""

import heapq
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter

from msgspec.structs import replace

from tandem.kvcache.cache import Cache
from tandem.kvcache.groups import CacheGroups
from tandem.messages import PAGE_SIZE, Admission, EngineStats, Request, Tile, Update
from tandem.scheduling.plan import Joined, PageRun, Scoring, StepPlan, StepResult, TokenRun
from tandem.scheduling.policies import Policy
from tandem.scheduling.queue import WaitingQueue
from tandem.scheduling.scores import PromptScores
from tandem.scheduling.seats import Seats
from tandem.scheduling.state import RequestState
from tandem.scheduling.transfers import PageSource, Pin

_SHORTER = 4
"""A prompt may pass one that has this many times as much left, so like prompts keep their order."""


def _outside(tiles: Sequence[Tile], start: int, end: int) -> int:
    """Where a chunk must end instead, if `end` is within a tile that must be computed whole."""
    within = (t.start for t in tiles if t.whole and t.start < end < t.start + t.count)
    return max(next(within, end), start)


class Scheduler:
    """It and its seats alone write request state. Plans are committed in the order of planning."""

    def __init__(
        self,
        *,
        pages: int,
        rows: int,
        step_tokens: int,
        context: int,
        policy: Policy,
        prefix_caching: bool = True,
        groups: CacheGroups | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.cache = Cache(pages, groups, keep_released=prefix_caching)
        self.pool, self.groups = self.cache.pool, self.cache.groups
        assert self.groups.pages_to_run(context - 1) <= pages, "a request alone must always fit"
        self.replays_drafts = bool(self.groups.state_pages)
        """A state cannot be rolled back, so it takes in drafts only once they are found right."""
        self._step_tokens = step_tokens
        self._context = context
        self._policy = policy
        self._prefix_caching = prefix_caching
        self.clock = clock
        self.turns: dict[int, int] = {}
        """See `turns.py`."""

        self._scores, self._totals = PromptScores(), EngineStats()
        self.seats = Seats(self.cache, rows, self._scores, self._totals)
        self._states: dict[int, RequestState] = {}
        self._running, self._waiting = self.seats.running, WaitingQueue()
        self._short_of_room = False
        """In the last plan, for a tile that must be computed whole."""
        self._turned_away: RequestState | None = None
        self._arrivals, self._rests = itertools.count(), itertools.count(1)

    def __len__(self) -> int:
        return len(self._states)

    def __contains__(self, request_id: int) -> bool:
        return request_id in self._states

    @property
    def stalled(self) -> bool:
        """Planning again is of no use until something else is called."""
        return self.seats.stalled

    def request(self, request_id: int) -> Request:
        return self._states[request_id].request

    def stats(self) -> EngineStats:
        return replace(
            self._totals,
            running=len(self._running),
            waiting=len(self._states) - len(self._running),
            pages_in_use=self.pool.in_use,
            pages_cached=self.pool.cached,
            pages_free=self.pool.free,
        )

    def add(self, request: Request) -> None:
        arrival = next(self._arrivals), self._totals.computed_tokens, self.clock()
        state = RequestState(request, self._context, self._prefix_caching, self.groups, *arrival)
        self._states[request.id] = state
        self._waiting.push(state, self._policy.rank(state))
        self.seats.stalled = False

    def abort(self, request_id: int) -> None:
        if state := self._states.get(request_id):
            self._remove(state)

    def hold(self, request_id: int) -> None:
        """Takes back its draw in the last plan, for which `commit` must be given no tokens."""
        state = self._states[request_id]
        state.length -= 1
        state.computed = state.cache.undo(state.computed)
        state.held = True

    def release(self, request_id: int) -> None:
        """A held request computes its last positions again, and draws."""
        self._states[request_id].held = self.seats.stalled = False

    def expect(self, request_id: int, source: PageSource) -> None:
        """Names one more source, for the next admission of a request that waits."""
        if request_id in self._states:
            self.seats.expected[request_id] = source

    def pin(self, request_id: int) -> Pin:
        """For a request that waits. It ends at once if the cache has all that the pin is for."""
        state = self._states[request_id]
        pin = Pin(state, end := state.skippable_pages)
        if self.cache.furthest(state.page_keys, 0, end) == end:
            pin.kept = self.pool.match(self.cache.keys_to_resume(state.page_keys, end))
            state.admission = Admission(end * PAGE_SIZE, 0.0)
            self._remove(state)
        else:
            self.seats.pins[request_id] = pin
        return pin

    def unpin(self, pin: Pin) -> None:
        """After its request has ended."""
        self.pool.release(pin.kept or ())
        pin.kept, self.seats.stalled = [], False

    def plan(self) -> StepPlan | None:
        """The next step, or None if nothing can run until an earlier one is committed."""
        plan = StepPlan(replays=self.replays_drafts)
        before = self._totals.preemptions, self._turned_away
        self._running.sort(key=self._policy.rank)
        self._make_room()
        preemptions, self._short_of_room = self._totals.preemptions, False
        behind = self._plan_next_tokens(plan)
        # Admitting right after a preemption would take back the pages that it freed.
        self._plan_chunks(plan, behind, admitting=self._totals.preemptions == preemptions)
        if self._short_of_room and not plan.ids and len(self._running) > 1:
            self._preempt(max(self._running, key=self._policy.rank))
        # Whoever was turned away for the first time may displace another in the next plan.
        changed = before != (self._totals.preemptions, self._turned_away)
        self.seats.stalled = not plan.ids and not changed
        if not plan.ids:
            return None
        self._totals.steps += 1
        self._totals.computed_tokens += sum(plan.counts)
        return plan

    def spare_tokens(self, plan: StepPlan) -> int:
        return self._step_tokens - sum(plan.counts)

    def draftable(self, plan: StepPlan) -> Iterator[tuple[int, RequestState]]:
        """The entries of streams that have more than one token still to draw."""
        for entry in plan.sampled:
            state = self._states[plan.ids[entry]]
            is_stream = plan.counts[entry] <= 1 + state.replayed + state.unverified
            if is_stream and state.length < state.final_length:
                yield entry, state

    def add_drafts(self, plan: StepPlan, entry: int, token_ids: list[int]) -> bool:
        """Never preempts for them. Only a device that verifies them can take another plan before
        this one is committed."""
        state, row = self._states[plan.ids[entry]], plan.rows[entry]
        end = state.computed + state.unverified + len(token_ids)
        if state.cache.grow(end) < end:
            return False
        plan.pages += (PageRun(row, *change) for change in state.cache.changes())
        if not plan.blank:
            plan.tokens.append(TokenRun(row, state.computed, token_ids))
        state.unverified += len(token_ids)
        plan.drafts[entry] = token_ids
        plan.counts[entry] += len(token_ids)
        self._totals.computed_tokens += len(token_ids)
        return True

    def commit(self, plan: StepPlan, result: StepResult) -> list[Update]:
        """Takes in a step's tokens. Those of requests that ended meanwhile are dropped."""
        self.seats.stalled = False
        for scores in result.prompt_scores:
            self._scores.commit(scores)

        updates = []
        for entry, token_ids in zip(plan.sampled, result.token_ids, strict=True):
            if (state := self._states.get(plan.ids[entry])) is None:
                continue
            if drafts := plan.drafts.get(entry):
                state.unverified -= len(drafts)
            if not token_ids:
                continue
            update = Update(state.request.id, token_ids, None, result.scores.get(entry))
            if drafts:
                accepted = state.accept_drafts(update, len(drafts), self.replays_drafts)
                self._totals.draft_tokens += len(drafts)
                self._totals.accepted_draft_tokens += accepted
            update = state.take_in(update)
            if update.finish_reason:
                self._remove(state)
            self._totals.generated_tokens += len(update.token_ids)
            updates.append(update)
        return updates

    def _plan_next_tokens(self, plan: StepPlan) -> list[RequestState]:
        """Serves the requests that need one token, so that no prompt ever stalls a stream.

        Returns those that need more.
        """
        behind, budget, resting = [], self._step_tokens, self._sit_out()
        for state in self._running:  # A preemption shortens this list from its end.
            if state.length >= state.final_length or state.held or state in resting:
                continue
            if state.computed >= state.cache.ready and not self._grow(plan, state):
                continue
            if state.unverified:
                budget -= self._give_with_slack(plan, state, budget)
            elif (left := state.length - state.computed) > 1 + state.replayed:
                behind.append(state)
            elif left > 1 and budget:
                budget -= self._give_chunk(plan, state, budget)
            elif budget:
                self._give(plan, state, 1)
                budget -= 1
        return behind

    def _sit_out(self) -> set[RequestState]:
        """Who skips this step, if it would hold only streams, and a few too many for its tiles."""
        if not self.turns or len(self._states) > len(self._running):
            return set()
        streams = [s for s in self._running if s.length < s.final_length and not s.held]
        size = self.turns.get(len(streams))
        if not size or any(state.length - state.computed > 1 for state in streams):
            return set()
        resting = sorted(streams, key=attrgetter("sat_out"))[: len(streams) - size]
        for state in resting:
            state.sat_out = next(self._rests)
        return set(resting)

    def _give_with_slack(self, plan: StepPlan, state: RequestState, budget: int) -> int:
        """It sits the step out if its drafts in flight may end it, or would leave it no room."""
        slack, entry = state.unverified, len(plan.ids)
        count, end = 1 + slack * plan.replays, state.computed + 1 + slack
        if count > budget or end >= state.final_length or state.cache.grow(end) < end:
            return 0
        self._give(plan, state, 1)
        plan.slack[entry], plan.counts[entry] = slack, count
        return count

    def _plan_chunks(self, plan: StepPlan, behind: list[RequestState], admitting: bool) -> None:
        """Spends the rest of the budget on running and waiting requests, in order of rank.

        A long prompt that would take all that is left shares up to half of it with short ones.
        """
        if self._policy.whole_batches:
            if admitting and not self._running:
                while state := self._admit():
                    behind.append(state)
            admitting = False

        budget = self.spare_tokens(plan)
        behind.reverse()
        while budget:
            state = None
            if admitting and (not behind or self._waiting.outranks(self._policy.rank(behind[-1]))):
                state = self._admit()
                admitting = state is not None
            if state is None:
                if not behind:
                    break
                state = behind.pop()
                self.seats.catch_up(state)
            if self._awaits_snapshot(state):
                continue
            if self._tokens_left(state) >= max(budget, self._step_tokens // 2):
                budget -= self._let_short_ones_pass(plan, state, behind, budget // 2, admitting)
            budget -= self._give_chunk(plan, state, budget)

    def _let_short_ones_pass(
        self,
        plan: StepPlan,
        long: RequestState,
        behind: list[RequestState],
        budget: int,
        admitting: bool,
    ) -> int:
        """Spends up to `budget` on the shortest prompts of `long`'s class, and says how much."""
        waiting = self._waiting.smallest(self._size) if admitting and self.seats.free_rows else ()
        spent, most = 0, (self._policy.rank(long)[0], self._tokens_left(long) // _SHORTER)
        for state in heapq.merge(sorted(behind, key=self._size), waiting, key=self._size):
            if spent == budget or self._size(state)[:2] > most:
                break
            if state.row is not None:
                behind.remove(state)
                self.seats.catch_up(state)
            elif state.in_flight or not self._seat(state) or not self.seats.start(state):
                continue
            if not self._awaits_snapshot(state):
                spent += self._give_chunk(plan, state, budget - spent)
        return spent

    def _size(self, state: RequestState) -> tuple[int, int, int]:
        return self._policy.rank(state)[0], self._tokens_left(state), state.arrival

    def _tokens_left(self, state: RequestState) -> int:
        """For a request that waits, by what the cache held when this was first asked."""
        if state.row is not None:
            return state.length - state.computed
        if state.cached_pages is None:
            state.cached_pages = self.cache.furthest(state.page_keys, 0, state.skippable_pages)
        return state.length - state.cached_pages * PAGE_SIZE

    def _awaits_snapshot(self, state: RequestState) -> bool:
        promised = bool(self.cache.promises)
        return promised and state.cache.should_wait(state.computed, state.skippable_pages)

    def _give_chunk(self, plan: StepPlan, state: RequestState, budget: int) -> int:
        start, cache = state.computed, state.cache
        end = cache.chunk_end(start, min(start + budget, state.length), state.length)
        if tiles := state.request.tiles:
            if (end := _outside(tiles, start, end)) == start:
                return 0
            room = _outside(tiles, start, cache.extend(start, end))
            self._short_of_room |= room == start
        else:
            room = cache.extend(start, end)
        if count := room - start:
            self._give(plan, state, count)
            # Published before they are computed, so that an equal prompt in this very step hits.
            cache.publish(min(state.computed, len(state.tokens)))
        return count

    def _give(self, plan: StepPlan, state: RequestState, count: int) -> None:
        request, row, start, entry = state.request, state.row, state.computed, len(plan.ids)
        assert row is not None
        plan.ids.append(request.id)
        plan.rows.append(row)
        plan.starts.append(start)
        plan.counts.append(count)
        state.computed = end = start + count
        state.last_served = self._totals.computed_tokens + 1

        if state.cache.changed:
            if not state.joined:
                state.joined, tokens = True, state.tokens[:]
                plan.joined.append(Joined(row, tokens, request.prompt_len, request.sampling))
            plan.pages += (PageRun(row, *change) for change in state.cache.changes())
        if request.prompt_logprobs is not None:
            scored = min(end, request.prompt_len - 1)
            if state.scored < scored:
                plan.scorings.append(Scoring(entry, state.scored, scored, request.prompt_logprobs))
                self._scores.plan(state, scored)
        if end == state.length:
            plan.sampled.append(entry)
            state.length += 1
            if request.logprobs is not None:
                plan.top_logprobs[entry] = request.logprobs

    def _grow(self, plan: StepPlan, state: RequestState) -> bool:
        """Makes room for one more token, preempting from the worst rank up. False if that reached
        this request."""
        start, trimmed = state.computed, self.cache.is_dense
        while state.cache.extend(start, start + 1) == start:
            if not trimmed:  # Those that are not in this step may still hold their last chunk.
                trimmed, planned = True, set(plan.ids)
                for other in self._running:
                    if other.request.id not in planned:
                        other.cache.trim(other.computed)
                continue
            victim = max([self._running[-1], *self.seats.pending], key=self._policy.rank)
            self._preempt(victim)
            if victim is state:
                return False
        return True

    def _make_room(self) -> None:
        waiting, displaces = self._waiting.first(), self._policy.displaces
        if waiting and displaces and waiting is self._turned_away:
            victims = [s for s in (*self._running, *self.seats.pending) if displaces(waiting, s)]
            if victims and not self._has_room_for(waiting):
                self._preempt(max(victims, key=self._policy.rank))

    def _has_room_for(self, state: RequestState) -> bool:
        pages = self.groups.pages_to_run(state.length)
        return bool(self.seats.free_rows) and pages <= self.pool.available

    def _preempt(self, state: RequestState) -> None:
        self.seats.vacate(state)
        self._waiting.push(state, self._policy.rank(state))
        self._totals.preemptions += 1

    def _admit(self) -> RequestState | None:
        """Starts the first waiting request that need not wait for pages."""
        while (state := self._waiting.first()) and not state.in_flight:
            if not self._seat(state):
                self._turned_away = state
                break
            self._turned_away = None
            if self.seats.start(state):
                return state
        return None

    def _seat(self, state: RequestState) -> bool:
        if seated := self.seats.take(state, self._waiting.leaders(), self.clock()):
            self._waiting.remove(state)
        return seated

    def _remove(self, state: RequestState) -> None:
        del self._states[state.request.id]
        self.seats.expected.pop(state.request.id, None)
        self.seats.stalled = False
        if pin := self.seats.pins.pop(state.request.id, None):
            seated = state.row is not None
            pin.kept = self.pool.hold(state.cache.pinned_pages(state.computed)) if seated else []
        if state.row is not None:
            self.seats.vacate(state)
        else:
            self._waiting.remove(state)
