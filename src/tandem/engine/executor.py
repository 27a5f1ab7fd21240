"""Runs step plans on one backend. Owns the KV memory, and knows requests only as rows."""

import copy
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tandem.backends.backend import Backend, Batch, ImageBatch, Limits, LogitPositions, Sampled
from tandem.backends.pages import PageStore
from tandem.engine.scores import Asked, ScoreReader, backend_top
from tandem.graph.graph import ADAPTERS
from tandem.graph.nodes import Factors, LowRank
from tandem.messages import TokenScore
from tandem.scheduling.plan import Joined, Scoring, StepPlan, StepResult


@dataclass(slots=True)
class ModelStep:
    plan: StepPlan
    wanted: LogitPositions
    prompt_scores: list[list[Callable[[], list[TokenScore]]]]
    sampled: Callable[[], Sampled] | None = None
    reader: ScoreReader | None = None
    accepted: Callable[[], np.ndarray] | None = None


class ModelExecutor:
    def __init__(self, backend: Backend, limits: Limits, pages: int) -> None:
        self.steps_in_flight = backend.steps_in_flight
        self.pages = pages
        self.kv: PageStore = backend
        self.drafts = backend.drafts
        self._backend = backend
        self._limits = limits
        self._programs = backend.compile(pages)
        self._program = self._programs[-1]
        self._joined: dict[int, Joined] = {}
        self.last_plan = StepPlan()
        self.adapter_slots: dict[int, int] | None = None
        """By request id, if the graph has slots."""
        self.images: Callable[[StepPlan], ImageBatch | None] | None = None

    def for_program(self, index: int) -> "ModelExecutor":
        """Runs another of the backend's graphs, on the same rows and pages."""
        other = copy.copy(self)
        other._program = self._programs[index]
        return other

    def step_seconds(self) -> dict[int, float]:
        return self._program.step_seconds()

    def feed(self, source: "ModelExecutor", indices: np.ndarray) -> None:
        self._program.feed(source._program, indices)

    def write_adapter(self, slot: int, factors: Mapping[LowRank, Factors]) -> None:
        self._backend.write_adapter(slot, factors)

    def launch(self, plan: StepPlan) -> ModelStep:
        self.last_plan = plan
        for joined in plan.joined:
            self._joined[joined.row] = joined
        if plan.joined or plan.pages or plan.tokens:
            self._backend.write_rows(plan.joined, plan.pages, plan.tokens)
        rows, starts, counts = np.array([plan.rows, plan.starts, plan.counts], np.int32)
        drafts = _by_entry(plan, {entry: len(ids) for entry, ids in plan.drafts.items()})
        slack = _by_entry(plan, plan.slack)
        padding = slack if plan.replays else None
        unkept = drafts if padding is None else padding if drafts is None else padding + drafts
        images = self.images(plan) if self.images else None
        self._forward(plan, Batch(rows, starts, counts, unkept, images, slack, plan.replays))

        last_indices = counts.cumsum(dtype=np.int32) - 1
        wanted = np.array([last_indices, rows, starts + counts - 1])
        if padding is not None:
            wanted[::2] -= padding
        if len(plan.sampled) < len(plan.ids):
            wanted = wanted.take(plan.sampled, axis=1)
        if drafts is not None:
            draws = drafts[plan.sampled] + 1
            wanted = wanted.repeat(draws, axis=1)
            wanted[::2] -= draws.cumsum().repeat(draws) - np.arange(1, draws.sum() + 1)
        prompt_scores = [self._score_prompt(plan, scoring) for scoring in plan.scorings]
        return ModelStep(plan, LogitPositions(*wanted), prompt_scores)

    def sample(self, step: ModelStep, masks: Mapping[int, np.ndarray]) -> None:
        self._draw(step, masks)
        if self.drafts and (plan := step.plan).drafts:
            firsts = zip(plan.sampled, _first_draws(plan), strict=True)
            spans = [(plan.rows[e], n, len(plan.drafts.get(e, ())), 0) for e, n in firsts]
            step.accepted = self.drafts.verify(np.array(spans, np.int32))

    def _draw(self, step: ModelStep, masks: Mapping[int, np.ndarray]) -> None:
        plan, asked = step.plan, dict[int, Asked]()
        if not plan.top_logprobs:
            step.sampled = self._program.sample(step.wanted, masks, None)
            return
        tops = {plan.rows[entry]: top for entry, top in plan.top_logprobs.items()}
        for number, row in enumerate(step.wanted.rows.tolist()):
            if row in tops:
                own = self._joined[row].sampling
                asked[number] = Asked(tops[row], own.logprobs_mode, own.logprob_token_ids)
        processed = [number for number, one in asked.items() if one.mode.startswith("processed")]
        step.sampled = self._program.sample(step.wanted, masks, backend_top(asked), processed)
        step.reader = ScoreReader(self._program, asked, self._limits.sampled_vocab)

    def collect(self, step: ModelStep) -> StepResult:
        assert step.sampled
        plan, sampled = step.plan, step.sampled()
        result = StepResult(sampled.token_ids[:, None].tolist())
        firsts: Sequence[int] = range(len(plan.sampled))
        if plan.drafts:
            firsts, drawn = _first_draws(plan), sampled.token_ids.tolist()
            if step.accepted:
                accepted = step.accepted()[plan.rows][plan.sampled].tolist()
            else:
                accepted = _verify(plan, drawn)
            kept = zip(firsts, accepted, strict=True)
            result.token_ids = [drawn[first : first + right + 1] for first, right in kept]
        if (scores := sampled.scores) and (reader := step.reader):
            for entry, first, ids in zip(plan.sampled, firsts, result.token_ids, strict=True):
                if entry in plan.top_logprobs:
                    result.scores[entry] = [
                        reader.read(scores, *at) for at in enumerate(ids, first)
                    ]
        for waits in step.prompt_scores:
            result.prompt_scores.append([score for wait in waits for score in wait()])
        return result

    def _forward(self, plan: StepPlan, batch: Batch) -> None:
        inputs = {}
        if self.adapter_slots is not None:
            slots = np.array([self.adapter_slots.get(id_, 0) for id_ in plan.ids], np.float32)
            inputs[ADAPTERS] = slots.repeat(batch.counts)[:, None]
        self._program.forward(batch, inputs)

    def _score_prompt(
        self, plan: StepPlan, scoring: Scoring
    ) -> list[Callable[[], list[TokenScore]]]:
        """In slices, so that logits never take more memory than those of a full batch."""
        index_of_zero = sum(plan.counts[: scoring.entry]) - plan.starts[scoring.entry]
        waits = []
        for start in range(scoring.start, scoring.end, self._limits.logit_rows):
            end = min(start + self._limits.logit_rows, scoring.end)
            positions = np.arange(start, end, dtype=np.int32)
            rows = np.full_like(positions, plan.rows[scoring.entry])
            wanted = LogitPositions(positions + index_of_zero, rows, positions)
            waits.append(self._score_slice(wanted, scoring.top))
        return waits

    def _score_slice(self, wanted: LogitPositions, top: int) -> Callable[[], list[TokenScore]]:
        joined = self._joined[wanted.rows[0]]
        following = joined.token_ids[wanted.positions[0] + 1 : wanted.positions[-1] + 2]
        asked = dict.fromkeys(range(len(following)), Asked(top, joined.sampling.logprobs_mode))
        wait = self._program.score(wanted, backend_top(asked) or 0)
        reader = ScoreReader(self._program, asked, self._limits.sampled_vocab)

        def read() -> list[TokenScore]:
            scores = wait()
            return [reader.read(scores, *at) for at in enumerate(following)]

        if not asked[0].needs_logits:
            return read
        done = read()  # At once, or the logits of a whole prompt would pile up on the host.
        return lambda: done


def _by_entry(plan: StepPlan, values: dict[int, int]) -> np.ndarray | None:
    if not values:
        return None
    found = np.zeros(len(plan.ids), np.int32)
    found[list(values)] = list(values.values())
    return found


def _first_draws(plan: StepPlan) -> list[int]:
    draws = (1 + len(plan.drafts.get(entry, ())) for entry in plan.sampled[:-1])
    return list(itertools.accumulate(draws, initial=0))


def _verify(plan: StepPlan, drawn: list[int]) -> list[int]:
    """How many of each sampled entry's drafts equal its draws, up to the first that does not.

    Those and the next were drawn after the right tokens, as plain decoding would have drawn them.
    """
    accepted = []
    for entry, first in zip(plan.sampled, _first_draws(plan), strict=True):
        drafts, right = plan.drafts.get(entry, ()), 0
        while right < len(drafts) and drafts[right] == drawn[first + right]:
            right += 1
        accepted.append(right)
    return accepted
