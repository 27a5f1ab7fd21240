"""The one generation loop."""

import logging
import time
from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tandem.backends.host_experts import Residency
from tandem.backends.pages import PageStore
from tandem.backends.sampling import NOT_FINITE
from tandem.engine.host_tier import HostTier
from tandem.engine.masks import Masks
from tandem.errors import RequestError
from tandem.messages import MAX_DRAFT_TOKENS, EngineInfo, EngineStats, Request, Update
from tandem.scheduling.plan import Executor, StepPlan
from tandem.scheduling.scheduler import Scheduler
from tandem.speculation.speculator import Speculator

log = logging.getLogger(__name__)

_NOT_FINITE = "the model's logits are not finite: a weight is damaged, or a sum overflows its type"


@dataclass(slots=True)
class _Launched:
    plan: StepPlan
    started: float
    step: Any
    counted: dict[int, int] = field(default_factory=dict)
    """See `Masks.for_step`."""


class Engine:
    """Not thread-safe: one thread adds, aborts and steps."""

    takes_images = False
    answer_tokens = 1
    """What a prompt must leave of the context."""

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
        self.before_prefill: Callable[[], object] | None = None
        """Told before a step that computes a prompt and blocks, which may be for seconds."""
        self.scheduler = scheduler
        self.executor = executor
        self.masks = Masks(scheduler, sampled_vocab)
        self.speculator = speculator
        self.tier: HostTier | None = None
        self.residency: Residency | None = None
        self._last_finish = 0.0
        self._in_flight: _Launched | None = None

    @property
    def busy(self) -> bool:
        """False also while every request waits for pages that are in transit."""
        can_plan = (len(self.scheduler) > 0 and not self.scheduler.stalled) or self.masks.holding
        return can_plan or self._in_flight is not None or bool(self.tier and self.tier.behind)

    @property
    def store(self) -> PageStore:
        store: PageStore = self.executor.kv
        return store

    def stats(self) -> EngineStats:
        stats = self.scheduler.stats()
        if self.tier:
            stats.pages_on_host, stats.restored_tokens = self.tier.pages, self.tier.restored_tokens
        if self.residency:
            stats.expert_picks, stats.host_expert_picks = self.residency.picks.sum((0, 2)).tolist()
        return stats

    def add(self, request: Request) -> None:
        self._check(request)
        self.masks.add(request)
        self.scheduler.add(request)

    def abort(self, request_id: int) -> None:
        self.scheduler.abort(request_id)
        self._forget(request_id)

    def step(self) -> list[Update]:
        """Launches a step and finishes one: the same one, or the one before if they overlap."""
        updates: list[Update] = []
        previous, self._in_flight = self._in_flight, None
        speculator = self.speculator
        # Masks are made on the host, for drafts and positions that it knows.
        ahead = bool(speculator and speculator.goes_ahead and not self.masks)
        if previous and speculator and not ahead:
            if speculator.wants_turn() or previous.plan.drafts:
                updates += self._finish(previous)
                previous = None
            # A first token must not wait while the draft model reads its prompt.
            if any(update.admission for update in updates):
                return updates
        launched = None
        plan = self.scheduler.plan()
        if plan and speculator and (ahead or not previous):
            plan.blank = previous is not None
            speculator.extend(self.scheduler, plan)
        if self.tier:
            self.tier.exchange()
        if plan and plan.drafts and speculator:
            speculator.drafter.complete(plan)
        # A grammar's mask depends on the previous token, and is built while the device runs.
        if plan and not previous:
            self.masks.ask(plan)
        if plan:
            blocks = self.executor.steps_in_flight == 1
            if self.before_prefill and blocks and max(plan.counts) > MAX_DRAFT_TOKENS + 1:
                self.before_prefill()
            launched = _Launched(plan, time.monotonic(), self.executor.launch(plan))
        idle = not plan and not previous
        if previous and self.masks.need_tokens:
            updates += self._finish(previous)
            previous = None
            if plan:
                self.masks.ask(plan)
        for request_id, reason in self.masks.collect(idle).items():
            updates.append(self._fail(request_id, f"the grammar failed: {reason}"))
        if launched:
            masks, launched.counted = self.masks.for_step(launched.plan)
            self.executor.sample(launched.step, masks)
        if self.tier:
            self.tier.save_ahead(sum(plan.counts) if plan else 0)
        if previous:
            updates += self._finish(previous)
        if launched and self.executor.steps_in_flight == 1:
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
        for place, count in launched.counted.items():
            del result.token_ids[place][count:]
        failures = []
        for entry, token_ids in zip(launched.plan.sampled, result.token_ids, strict=True):
            if NOT_FINITE in token_ids and (id_ := launched.plan.ids[entry]) in self.scheduler:
                log.error("Request %d failed: %s", id_, _NOT_FINITE)
                failures.append(self._fail(id_, _NOT_FINITE, engine_fault=True))
        updates = self.scheduler.commit(launched.plan, result)
        for update in updates if self.masks or self.speculator else ():
            if update.finish_reason:
                self._forget(update.id)
            else:
                self.masks.advance(update.id, update.token_ids)
        if self.tier:
            self.tier.observe(launched.plan, seconds)
        if self.observer:
            self.observer(launched.plan, launched.started, now)
        return updates + failures

    def _forget(self, request_id: int) -> None:
        self.masks.forget(request_id)
        if self.speculator:
            self.speculator.forget(request_id)

    def _fail(self, request_id: int, error: str, engine_fault: bool = False) -> Update:
        self.abort(request_id)
        return Update(request_id, [], "error", error=error, engine_fault=engine_fault)

    def _check(self, request: Request) -> None:
        """The front end gives better messages; this keeps its mistakes away from the kernels."""
        length, most = len(request.token_ids), self.info.max_model_len - self.answer_tokens
        if request.id in self.scheduler:
            raise RequestError(f"request {request.id} is already running")
        if request.tiles and not self.takes_images:
            raise RequestError("this engine takes no images")
        if not 0 < request.prompt_len <= length <= most:
            raise RequestError(f"a request must hold 1 to {most} tokens, not {length}")
        if length >= request.prompt_len + max(request.max_tokens, 1):
            raise RequestError("the request already has all its tokens")
        others = [*request.sampling.logit_bias, *request.stop_token_ids]
        if not _all_below(self.info.vocab_size, request.token_ids, others):
            raise RequestError(f"token ids must be from 0 to {self.info.vocab_size - 1}")


def _all_below(limit: int, ids: Iterable[int], others: Iterable[int]) -> bool:
    """For a long conversation, `min` and `max` would take longer than all of its scheduling."""
    try:
        return bool(np.frombuffer(array("I", ids) + array("I", others), np.uint32).max() < limit)
    except OverflowError:
        return False
