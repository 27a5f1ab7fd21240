"""Drafting with the checkpoint's own prediction head. `models/head.py` has its graphs."""

import itertools
import logging
import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tandem.engine.executor import ModelExecutor
from tandem.engine.memory import MemoryPlan, Resident
from tandem.errors import CheckpointError, OptionError
from tandem.messages import MAX_DRAFT_TOKENS
from tandem.models.head import Headed
from tandem.models.model import Model
from tandem.scheduling.plan import StepPlan
from tandem.scheduling.state import RequestState
from tandem.speculation.drafter import Drafter, Offer
from tandem.speculation.speculator import LOGIT_ROWS
from tandem.timing.estimator import CostEstimator

log = logging.getLogger(__name__)

_AMPLE_CONTEXT = 32768
"""Unless one of the two was asked for, a head may shorten the context, but not below this."""


def find_head(model: Model, resident: Resident) -> tuple[Headed | None, Resident]:
    """The head, if there is one and the options allow it, and what the model then takes."""
    options, limits = resident.options, resident.limits
    if options.draft_model not in (None, "mtp") or not (headed := model.with_head()):
        return None, resident
    if options.hosts_experts:
        raise OptionError("some of the model's experts are on the host")
    limits = replace(limits, logit_rows=max(limits.rows, LOGIT_ROWS))
    return headed, replace(resident, graph=headed.joined, limits=limits)


def fit_head(model: Model, plan: MemoryPlan) -> tuple[Headed | None, MemoryPlan]:
    """The head and a plan with it, or else the plan as it was."""
    first, *others = plan.residents
    options, reason = first.options, f"{first.options.model} has none"
    if plan.pages:
        model.graph()  # Only its tensors tell, but one that does not fit is not downloaded.
    try:
        headed, resident = find_head(model, first)
        if headed:
            larger = MemoryPlan.of([resident, *others], plan.kind, plan.memory)
            ample = 0 if options.draft_model else options.max_model_len or _AMPLE_CONTEXT
            without, left = (each.with_workspaces.longest_context for each in (plan, larger))
            if left >= max(min(without, ample), 1):
                return headed, larger
            raise OptionError("it would leave too little memory for the KV cache")
    except (CheckpointError, OptionError) as error:
        log.info("Not drafting with the prediction head: %s", reason := str(error))
    options.without_head(reason)
    return None, plan


class HeadDrafter(Drafter):
    """It starts from the hidden states of the last step, which are still in the model's buffers."""

    steady = True

    def __init__(self, model: ModelExecutor) -> None:
        self._model, self._head = model, model.for_program(0)
        self._costs = CostEstimator()
        self._step = StepPlan()
        self._runs: dict[int, tuple[int, int, int]] = {}
        """Of that step, by request id: its start, its count, and the tokens before it."""

    def offer(self, state: RequestState) -> Offer | None:
        if self._step is not (last := self._model.last_plan):
            before = itertools.accumulate(last.counts, initial=0)
            runs = zip(last.starts, last.counts, before, strict=False)
            self._step, self._runs = last, dict(zip(last.ids, runs, strict=True))
        start, count, _ = self._runs.get(state.request.id, (0, 0, 0))
        # Its length counts the token that the next step draws.
        return Offer(MAX_DRAFT_TOKENS) if 0 <= state.length - 3 - start < count else None

    def step_seconds(self, tokens: int) -> float:
        return self._costs.seconds(tokens)

    def propose(self, wanted: Sequence[tuple[RequestState, int]]) -> list[list[int]]:
        return [[0] * count for _, count in wanted]

    def can_go_ahead(self, state: RequestState) -> bool:
        return self._model.drafts is not None

    def complete(self, plan: StepPlan) -> None:
        """Each step finds the last one's tokens and states on the device, so none waits."""
        started, head, drafts, steps = time.perf_counter(), self._head, plan.drafts, []
        head.images = self._model.images  # Text after one is turned otherwise.
        # The longest first, so that a step's entries are the first of the step before.
        entries = sorted(drafts, key=lambda entry: -len(drafts[entry]))
        last = [plan.first_draft(entry) - 1 for entry in entries]
        runs = (self._runs[plan.ids[entry]] for entry in entries)
        places = [
            at - 1 - start + before for at, (start, _, before) in zip(last, runs, strict=True)
        ]
        for depth in range(len(drafts[entries[0]])):
            live = [entry for entry in entries if len(drafts[entry]) > depth]
            own = StepPlan(
                ids=[plan.ids[entry] for entry in live],
                rows=[plan.rows[entry] for entry in live],
                starts=[at + depth for at in last[: len(live)]],
                counts=[1] * len(live),
                sampled=list(range(len(live))),
                slack={n: plan.slack[e] for n, e in enumerate(live) if e in plan.slack},
            )
            if not depth:
                own.joined, own.pages = plan.joined, plan.pages
            head.feed(head if depth else self._model, np.array(own.sampled if depth else places))
            steps.append(step := head.launch(own))
            head.sample(step, {})
        if plan.blank:
            return
        for depth, step in enumerate(steps):
            for entry, [token] in zip(entries, head.collect(step).token_ids, strict=False):
                drafts[entry][depth] = max(token, 0)  # Or NOT_FINITE.
        mean_tokens = round(sum(map(len, drafts.values())) / len(steps))
        self._costs.record(mean_tokens, (time.perf_counter() - started) / len(steps))

    def forget(self, request_id: int) -> None:
        self._runs.pop(request_id, None)
