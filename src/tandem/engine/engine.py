"""The one generation loop."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tandem.backends.pages import PageStore
from tandem.engine.host_tier import HostTier
from tandem.engine.masks import Constraint, Grammar
from tandem.errors import RequestError
from tandem.messages import EngineInfo, EngineStats, Request, Update
from tandem.scheduling.plan import Executor, StepPlan
from tandem.scheduling.scheduler import Scheduler
from tandem.speculation.speculator import Speculator


@dataclass(slots=True)
class _Launched:
    plan: StepPlan
    started: float
    step: Any


class Engine:
    """Not thread-safe: one thread adds, aborts and steps."""

    def __init__(
        self,
        scheduler: Scheduler,
        executor: Executor[Any],
        info: EngineInfo,
        sampled_vocab: int,
        speculator: Speculator | None = None,
    ) -> None:
        self.info = info
        self.observer: Callable[[StepPlan, float, float], None] | None = None
        """Told of each finished step, with its launch and collection times by `time.monotonic`."""
        self.scheduler = scheduler
        self.executor = executor
        self._sampled_vocab = sampled_vocab
        self.speculator = speculator
        self.tier: HostTier | None = None
        self._last_finish = 0.0
        self._constraints: dict[int, Constraint] = {}
        self._in_flight: _Launched | None = None

    @property
    def busy(self) -> bool:
        """False also while every request waits for pages that are in transit."""
        can_plan = len(self.scheduler) > 0 and not self.scheduler.stalled
        return can_plan or self._in_flight is not None or bool(self.tier and self.tier.behind)

    @property
    def store(self) -> PageStore:
        store: PageStore = self.executor.kv
        return store

    def stats(self) -> EngineStats:
        stats = self.scheduler.stats()
        if self.tier:
            stats.pages_on_host, stats.restored_tokens = self.tier.pages, self.tier.restored_tokens
        return stats

    def add(self, request: Request, grammar: Grammar | None = None) -> None:
        self._check(request)
        if Constraint.needed(request, grammar):
            self._constraints[request.id] = Constraint(request, grammar, self._sampled_vocab)
        self.scheduler.add(request)

    def abort(self, request_id: int) -> None:
        self.scheduler.abort(request_id)
        self._forget(request_id)

    def step(self) -> list[Update]:
        """Launches a step and finishes one: the same one, or the one before if they overlap."""
        updates: list[Update] = []
        previous, self._in_flight = self._in_flight, None
        if previous and self.speculator and self.speculator.wants_turn():
            updates += self._finish(previous)
            previous = None
            # A first token must not wait while the draft model reads its prompt.
            if any(update.admission for update in updates):
                return updates
        launched = None
        plan = self.scheduler.plan()
        if plan and self.speculator and not previous:
            self.speculator.extend(self.scheduler, plan)
        if self.tier:
            self.tier.exchange()
        if plan:
            launched = _Launched(plan, time.monotonic(), self.executor.launch(plan))

        # A grammar's mask depends on the previous token, and is built while the device runs.
        if previous and any(constraint.grammar for constraint in self._constraints.values()):
            updates += self._finish(previous)
            previous = None
        if launched:
            self.executor.sample(launched.step, self._masks(launched.plan, updates))
        if self.tier:
            self.tier.save_ahead(sum(plan.counts) if plan else 0)
        if previous:
            updates += self._finish(previous)
        if launched and (self.executor.steps_in_flight == 1 or launched.plan.drafts):
            updates += self._finish(launched)
        else:
            self._in_flight = launched
        return updates

    def _finish(self, launched: _Launched) -> list[Update]:
        result = self.executor.collect(launched.step)
        now = time.monotonic()
        seconds = now - max(launched.started, self._last_finish)
        if self.speculator:
            self.speculator.observe(launched.plan, result, seconds)
        self._last_finish = now
        updates = self.scheduler.commit(launched.plan, result)
        if self._constraints or self.speculator:
            updates = [self._advance(update) for update in updates]
        if self.tier:
            self.tier.observe(sum(launched.plan.counts), seconds)
        if self.observer:
            self.observer(launched.plan, launched.started, now)
        return updates

    def _advance(self, update: Update) -> Update:
        if update.finish_reason:
            self._forget(update.id)
        elif constraint := self._constraints.get(update.id):
            try:
                constraint.advance(update.token_ids)
            except RequestError as error:
                return self._fail(update.id, error)
        return update

    def _masks(self, plan: StepPlan, updates: list[Update]) -> dict[int, np.ndarray]:
        """A request whose grammar fails ends here, with an update of its own."""
        masks: dict[int, np.ndarray] = {}
        first_pick = 0
        for entry in plan.sampled if self._constraints else ():
            drafts = plan.drafts.get(entry, ())
            if constraint := self._constraints.get(plan.ids[entry]):
                position = plan.starts[entry] + plan.counts[entry] - len(drafts)
                try:
                    own = enumerate(constraint.masks(position, drafts), first_pick)
                    masks |= {pick: mask for pick, mask in own if mask is not None}
                except RequestError as error:
                    updates.append(self._fail(plan.ids[entry], error))
            first_pick += len(drafts) + 1
        return masks

    def _forget(self, request_id: int) -> None:
        self._constraints.pop(request_id, None)
        if self.speculator:
            self.speculator.forget(request_id)

    def _fail(self, request_id: int, error: RequestError) -> Update:
        self.abort(request_id)
        return Update(request_id, [], "error", error=str(error))

    def _check(self, request: Request) -> None:
        """The front end gives better messages; this keeps its mistakes away from the kernels."""
        length, limit = len(request.token_ids), self.info.max_model_len
        if request.id in self.scheduler:
            raise RequestError(f"request {request.id} is already running")
        if not 0 < request.prompt_len <= length < limit:
            raise RequestError(f"a request must hold 1 to {limit - 1} tokens, not {length}")
        if length >= request.prompt_len + max(request.max_tokens, 1):
            raise RequestError("the request already has all its tokens")
        for ids in (request.token_ids, request.sampling.logit_bias, request.stop_token_ids):
            if ids and not 0 <= min(ids) <= max(ids) < self.info.vocab_size:
                raise RequestError(f"token ids must be from 0 to {self.info.vocab_size - 1}")
