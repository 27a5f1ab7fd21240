"""A simulated worker: the real scheduler, with a clock in place of a device."""

import heapq
import itertools
import random
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from tandem.distributed.routing.router import Replica
from tandem.messages import PAGE_SIZE, Update
from tandem.planning.devices import DeviceProfile
from tandem.planning.executor import Pace, SimulatedExecutor
from tandem.planning.holdings import Role, Setup
from tandem.planning.servers import ServerLayout
from tandem.scheduling.plan import StepPlan, StepResult
from tandem.scheduling.policies import policy_named
from tandem.scheduling.scheduler import Scheduler
from tandem.scheduling.state import RequestState
from tandem.scheduling.transfers import PendingTransfer
from tandem.timing.costs import StepShape

Action = Callable[[], object]
_LONGEST_LEAP = 128


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Action]] = []
        self._order = itertools.count()

    def at(self, seconds: float, action: Action) -> None:
        heapq.heappush(self._events, (seconds, next(self._order), action))

    def run(self, until: Callable[[], bool] = lambda: False) -> None:
        while self._events and not until():
            self.now, _, action = heapq.heappop(self._events)
            action()


@dataclass(slots=True)
class _Leap:
    """A step, or several alike. To the scheduler, the later ones are drafts that were right."""

    plan: StepPlan
    shape: StepShape
    pace: Pace
    started: float
    steps: int

    @property
    def end(self) -> float:
        return self.started + self.steps * self.pace.seconds


class SimulatedWorker:
    def __init__(
        self,
        name: str,
        setup: Setup,
        server: ServerLayout,
        device: DeviceProfile,
        role: Role,
        clock: Clock,
        report: Callable[["SimulatedWorker", StepPlan, list[Update]], None],
    ) -> None:
        options, pages = setup.options, server.kv_pages(setup, device, role)
        self.device, self.clock, self._report = device, clock, report
        self.executor = SimulatedExecutor(setup, server, device, role)
        self.replica = replica = Replica(
            name=name,
            rows=self.executor.limits.rows,
            step_tokens=self.executor.limits.step_tokens,
            kv_pages=pages,
            page_bytes=setup.page_bytes,
            more_pages=setup.groups.more_pages(setup.context),
            prefill_only=role == "prefill",
            cost=self.executor.cost,
        )
        self.scheduler = Scheduler(
            pages=pages,
            rows=replica.rows,
            step_tokens=replica.step_tokens,
            context=setup.groups.longest_context(pages, setup.context),
            policy=policy_named(options.scheduling_policy),
            prefix_caching=options.enable_prefix_caching,
            groups=setup.groups,
            clock=lambda: clock.now,
        )
        self.scheduler.replays_drafts = False  # They stand for whole steps; see `_Leap`.
        self.launches = 0.0
        """The host's work before the next step, in units of launching one."""
        self._inbox: list[Action] = []
        self._leap: _Leap | None = None
        self._awake = self._drafted = False
        self._unread = self._copied_at = 0.0
        self._chance = random.Random(0)
        self.reset_counts()

    def reset_counts(self) -> None:
        self.spent, self.spent_copying = (
            defaultdict[str, float](float),
            defaultdict[str, float](float),
        )
        self.tokens = self.helped_tokens = 0
        """That it has computed, and that were drafted for it or came from its host tier."""

    def copy(self, pages: int, bandwidth: float) -> float:
        """When they will have moved. Copies run beside the steps, one at a time."""
        seconds = pages * self.replica.page_bytes / bandwidth
        self.spent_copying["link" if self.replica.prefill_only else "host tier"] += seconds
        self._copied_at = max(self._copied_at, self.clock.now) + seconds
        return self._copied_at

    def deliver(self, pending: PendingTransfer, moment: float) -> None:
        def receive() -> None:
            if pending.open:
                self.scheduler.seats.receive(pending, len(pending.missing))
            self.scheduler.seats.finish(pending)

        self.clock.at(moment, lambda: self.post(receive))

    def post(self, action: Action) -> None:
        """Runs it between steps, as a real worker reads its messages."""
        self._inbox.append(action)
        if not self._awake:
            self._awake = True
            self.clock.at(self.clock.now, self._launch)
        elif leap := self._leap:
            begun = max(int((self.clock.now - leap.started) / leap.pace.seconds), 0) + 1
            if begun < leap.steps:
                leap.steps = begun
                self.clock.at(leap.end, lambda: self._finish(leap))

    def _launch(self, head_start: float = 0.0) -> None:
        """A GPU's host has a `head_start`: it plans and launches a step while the last one runs."""
        plan, started = self.scheduler.plan() if head_start else None, self.clock.now
        news, waking = bool(plan and self._inbox), not (plan or self._drafted)
        while self._inbox:
            self._inbox.pop(0)()
        while not plan and len(self.scheduler) and not self.scheduler.stalled:
            plan = self.scheduler.plan()
        if not plan:
            self._awake = self._drafted = False
            return
        if self.executor.overlaps:  # It always hides its host's part in a plain step.
            launches, self.launches = self.launches + bool(waking or plan.joined), 0.0
            host = sum(len(join.token_ids) for join in plan.joined) * self.device.admission_overhead
            host += launches * self.device.launch_overhead
            started += max(host - head_start * (not waking), 0)
        streams, shape = [state for _, state in self._streams(plan)], self.executor.shape_of(plan)
        pace, steps = self.executor.pace(shape, len(streams)), 1
        if len(streams) == len(plan.ids) and not (news or plan.joined):
            pool, width = self.scheduler.pool, self.scheduler.groups.state_table
            tokens = min(state.final_length - state.length for state in streams) + 1
            tokens = min(tokens, (pool.available // width // len(streams) - 1) * PAGE_SIZE)
            if (steps := max(min(int(tokens / pace.tokens), _LONGEST_LEAP), 1)) > 1:
                shape = shape._replace(context=shape.context + len(streams) * (steps - 1) / 2)
                pace = self.executor.pace(shape, len(streams))
        # A draft model must read the prompts before its next guess, if it makes one.
        if streams:
            started, self._unread = started + self._unread * bool(pace.drafts), 0.0
        if self.executor.drafts and (prompts := shape.tokens - len(streams)):
            self._unread += self.executor.drafts[0].seconds(StepShape(prompts, 0, 0, shape.pairs))
        leap = self._leap = _Leap(plan, shape, pace, started, steps)
        self.clock.at(leap.end, lambda: self._finish(leap))

    def _streams(self, plan: StepPlan) -> list[tuple[int, RequestState]]:
        draftable = self.scheduler.draftable(plan)
        return [
            (n, state) for n, state in draftable if len(state.tokens) > state.request.prompt_len
        ]

    def _finish(self, leap: _Leap) -> None:
        if leap is not self._leap:  # It was cut short.
            return
        plan, scheduler, self._leap = leap.plan, self.scheduler, None
        more = int(leap.steps * leap.pace.tokens + self._chance.random()) - 1
        for entry, state in self._streams(plan) if more else ():
            scheduler.add_drafts(plan, entry, [0] * min(more, state.final_length - state.length))
        tokens = [[0, *plan.drafts.get(entry, ())] for entry in plan.sampled]
        self.tokens += sum(plan.counts)
        self.helped_tokens += bool(leap.pace.drafts) * leap.steps * len(plan.sampled)
        for cause, seconds in self.executor.causes(leap.shape, leap.pace):
            self.spent[cause] += leap.steps * seconds
        self._report(self, plan, scheduler.commit(plan, StepResult(tokens)))
        self._drafted = bool(leap.pace.drafts) and not self.executor.drafts_overlap
        self._launch(leap.pace.seconds * (self.executor.overlaps and not self._drafted))
