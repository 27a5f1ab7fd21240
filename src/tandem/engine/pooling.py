"""Running a model that embeds or scores. Its requests keep no token, and end with a vector."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from tandem.backends.backend import Backend, Batch, Limits
from tandem.backends.encoder import Encoder
from tandem.backends.sampling import NOT_FINITE
from tandem.engine.engine import Engine
from tandem.engine.executor import ModelExecutor
from tandem.graph.encoder_nodes import POOLED
from tandem.messages import Request, Update
from tandem.scheduling.plan import StepPlan, StepResult

Waits = list[Callable[[], np.ndarray]]
"""Between them, a row for each of a plan's sampled entries."""


class PoolingExecutor:
    steps_in_flight = 1
    kv: Any = None

    def __init__(self) -> None:
        self.requests: dict[int, Request] = {}
        self.vectors: dict[int, bytes] = {}
        """By request, for the engine to take."""

    def launch(self, plan: StepPlan) -> tuple[StepPlan, Waits]:
        return plan, self._compute(plan)

    def sample(self, step: tuple[StepPlan, Waits], masks: Mapping[int, np.ndarray]) -> None:
        pass

    def collect(self, step: tuple[StepPlan, Waits]) -> StepResult:
        plan, parts = step[0], [wait() for wait in step[1]]
        rows = (row for part in parts for row in part)
        for entry, row in zip(plan.sampled, rows, strict=True):
            self.vectors[plan.ids[entry]] = row.tobytes()
        finite = (each for part in parts for each in np.all(np.isfinite(part), axis=1))
        return StepResult([[0 if each else NOT_FINITE] for each in finite])

    def _compute(self, plan: StepPlan) -> Waits:
        raise NotImplementedError


class EncoderExecutor(PoolingExecutor):
    """An encoder cannot compute a chunk, so it computes each input whole, with its last chunk."""

    def __init__(self, encoder: Encoder, rows: int) -> None:
        super().__init__()
        self._encoder, self._rows, self.steps_in_flight = encoder, rows, encoder.steps_in_flight

    def _compute(self, plan: StepPlan) -> Waits:
        batches, room = list[list[Request]](), 0
        for request in (self.requests[plan.ids[entry]] for entry in plan.sampled):
            if request.prompt_len > room:
                batches.append([])
                room = self._rows
            batches[-1].append(request)
            room -= request.prompt_len
        return list(map(self._run, batches))

    def _run(self, requests: list[Request]) -> Callable[[], np.ndarray]:
        lengths = np.array([request.prompt_len for request in requests], np.int32)
        seconds = np.array([request.second_text or request.prompt_len for request in requests])
        positions = np.arange(lengths.sum()) - (lengths.cumsum() - lengths).repeat(lengths)
        inputs = {
            "tokens": np.fromiter(chain.from_iterable(r.token_ids for r in requests), np.int64),
            "positions": positions,
            "types": (positions >= seconds.repeat(lengths)).astype(np.int64),
        }
        return self._encoder.run(lengths, inputs)


class LastTokenExecutor(PoolingExecutor):
    """A decoder's vector is that of its last token, so chunks and cached prefixes serve it too."""

    def __init__(self, backend: Backend, limits: Limits, pages: int, width: int) -> None:
        super().__init__()
        self._model = _HiddenRows(backend, limits, pages)
        self._model.rows = np.empty((limits.step_tokens, width), np.float32)
        self.kv = self._model.kv

    def _compute(self, plan: StepPlan) -> Waits:
        self._model.launch(plan)
        last = self._model.rows[np.cumsum(plan.counts)[plan.sampled] - 1]
        return [lambda: last]


class _HiddenRows(ModelExecutor):
    rows: np.ndarray

    def _forward(self, plan: StepPlan, batch: Batch) -> None:
        self._program.forward(batch, outputs={POOLED: self.rows[: batch.counts.sum()]})


class PoolingEngine(Engine):
    executor: PoolingExecutor
    answer_tokens = 0

    def add(self, request: Request) -> None:
        request = replace(request, max_tokens=0) if request.max_tokens else request
        super().add(request)
        self.executor.requests[request.id] = request

    def abort(self, request_id: int) -> None:
        super().abort(request_id)
        self.executor.requests.pop(request_id, None)

    def step(self) -> list[Update]:
        updates, executor = super().step(), self.executor
        for update in updates:
            update.vector = executor.vectors.get(update.id)
            executor.requests.pop(update.id, None)
        executor.vectors.clear()
        return updates
