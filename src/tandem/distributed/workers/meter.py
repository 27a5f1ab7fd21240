"""What a worker measures of itself: its steps, for the router and the trace, and its links."""

import itertools
import random
import time
from collections.abc import Iterable

from tandem.distributed.transport import LinkStats
from tandem.distributed.workers.protocol import LinkReport, Measured, StepSpan
from tandem.engine.engine import Engine
from tandem.messages import Request
from tandem.scheduling.plan import StepPlan
from tandem.timing.costs import LinkCost, StepCost, StepShape
from tandem.timing.estimator import CostEstimator

_PROBES = ((1, 2), (1, 32), (8, 4), (1, 256), (32, 16), (1, 2048), (256, 16), (32, 1024))
"""Requests and prompt length, by rising cost."""
_ALWAYS_PROBED = 3
_PROBE_SECONDS = 1.0
_REFIT_SECONDS = 0.5
_SAMPLE_SECONDS = 0.01
"""Recording every one of a GPU's shortest steps would add a percent to them."""


class Meter:
    def __init__(self, engine: Engine, fit: CostEstimator | None, trace: bool) -> None:
        self.cost = StepCost()
        self._engine, self._fit, self._trace = engine, fit, trace
        self._spans: list[StepSpan] = []
        self._last_collected = self._fitted_at = self._sample_at = self._sample_seconds = 0.0
        self._reported: dict[str, tuple[LinkStats, int]] = {}
        if fit or trace:
            engine.observer = self._record

    def calibrate(self) -> None:
        """Runs a few batches, so that the very first request is routed by measured speed."""
        assert self._fit
        engine, info, ids = self._engine, self._engine.info, itertools.count()
        deadline = time.monotonic() + _PROBE_SECONDS
        # The first steps also pay for memory and code that are touched for the first time.
        fit, self._fit = self._fit, None
        # Random tokens would teach the controller that drafts are useless.
        speculator, engine.speculator = engine.speculator, None
        for number, (count, length) in enumerate((_PROBES[0], *_PROBES)):
            count, length = min(count, info.max_num_seqs), min(length, info.max_model_len - 1)
            seconds = count * self.cost.prefill_seconds(0, length, info.max_num_batched_tokens)
            if number > _ALWAYS_PROBED and time.monotonic() + seconds > deadline:
                break
            for request_id in itertools.islice(ids, count):
                prompt = random.choices(range(info.vocab_size), k=length)
                engine.add(
                    Request(id=request_id, token_ids=prompt, prompt_len=length, max_tokens=4)
                )
            while engine.busy:
                engine.step()
            self._fit, self.cost = fit, fit.cost()
        engine.speculator = speculator
        self._spans.clear()
        self._sample_seconds = _SAMPLE_SECONDS

    def take_spans(self) -> list[StepSpan]:
        spans, self._spans = self._spans, []
        return spans

    def report(self, links: Iterable[tuple[str, LinkStats]]) -> Measured | None:
        """None if there is nothing new."""
        news = {}
        for address, stats in links:
            known, before = self._reported.get(address, (None, 0))
            total = stats.sent_bytes + stats.received_bytes
            if known is not stats or total != before:
                moved = total - before if known is stats else total
                news[address] = LinkReport(LinkCost(stats.latency, stats.bandwidth), moved)
                self._reported[address] = stats, total
        if self._fit and self._last_collected > self._fitted_at + _REFIT_SECONDS:
            self.cost, self._fitted_at = self._fit.cost(), self._last_collected
        elif not news:
            return None
        return Measured(self.cost, news)

    def _record(self, plan: StepPlan, launched: float, collected: float) -> None:
        if self._fit and collected >= self._sample_at and not plan.includes_drafter:
            # Overlapping steps queue on the device, so each is timed from the end of the last.
            seconds = collected - max(launched, self._last_collected)
            _, *others = StepShape.of(plan.starts, plan.counts)
            self._fit.record(sum(plan.counts), seconds, others=others)
            self._sample_at = collected + self._sample_seconds
        self._last_collected = collected
        if self._trace:
            self._spans.append(StepSpan(launched, collected, len(plan.ids), sum(plan.counts)))
