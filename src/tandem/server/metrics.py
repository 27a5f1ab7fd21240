"""Prometheus metrics. Those that vLLM has keep its names, so that its dashboards work."""

import itertools
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from msgspec.structs import replace
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from tandem.api import metrics
from tandem.api.choice import ChoiceState
from tandem.api.generation import Generation
from tandem.distributed.routing.dispatcher import Dispatcher
from tandem.logs import DroppingHandler
from tandem.server.capacity import Capacity
from tandem.server.models import ModelPool, ServedModel
from tandem.server.placement import describe_links, describe_workers

_SECONDS = [
    round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 1.5, 2.5, 5, 7.5)
]
_TOKENS = [float(step * 10**power) for power in range(6) for step in (1, 2, 5)]


class _Histogram:
    """The library's takes a lock and scans its buckets, which is too slow for every token."""

    def __init__(self, name: str, description: str, bounds: list[float]) -> None:
        self._name, self._description, self._bounds = name, description, bounds
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self._sum += value

    def family(self, model_name: str) -> Metric:
        edges = [*map(str, self._bounds), "+Inf"]
        buckets = list(zip(edges, itertools.accumulate(self._counts), strict=True))
        family = HistogramMetricFamily(self._name, self._description, labels=["model_name"])
        family.add_metric([model_name], buckets, self._sum)
        return family


class Metrics:
    """Of the whole server. What is no one model's has an empty name, if there are several."""

    def __init__(self, models: ModelPool, capacity: Capacity) -> None:
        self._models, self._capacity = models, capacity
        self._each: dict[ServedModel, ModelMetrics] = {}
        self.responses: Counter[str] = Counter()
        """By HTTP status."""
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def of(self, model: ServedModel) -> "ModelMetrics":
        if model not in self._each:
            self._each[model] = ModelMetrics(model)
        return self._each[model]

    def exposition(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterable[Metric]:
        merged: dict[str, Metric] = {}
        each = (self.of(model).collect() for model in self._models)
        for family in itertools.chain(*each, self._shared_families()):
            if (first := merged.setdefault(family.name, family)) is not family:
                first.samples += family.samples
        return merged.values()

    def _shared_families(self) -> Iterator[Metric]:
        family = partial(_family, "" if self._models.several else self._models.find(None).name)
        dropped = DroppingHandler.dropped
        yield family("tandem:client_memory_bytes", "Of open requests", self._capacity.held_bytes)
        yield family("tandem:dropped_log_lines_total", "Standard error was full", dropped)
        yield family("tandem:http_responses_total", "Logged responses", self.responses, "status")
        if budget := self._models.budget:
            yield family("tandem:model_memory_limit_bytes", "For all", budget.limits, "memory")


class ModelMetrics:
    """An engine's own are there while the model is loaded, and start again at each load."""

    def __init__(self, model: ServedModel) -> None:
        self._model = model
        self._family = partial(_family, model.name)
        self._prompt_tokens = 0
        self._finished = Counter({"stop": 0, "length": 0, "abort": 0})
        self._failed = 0

        self._histograms: list[_Histogram] = []
        new = self._new_histogram
        self._first_token = new("time_to_first_token_seconds", "From queueing to the first token")
        self._gap = new("inter_token_latency_seconds", "Between one sequence's steps")
        self._latency = new("e2e_request_latency_seconds", "From queueing to the last token")
        self._queue = new("request_queue_time_seconds", "From queueing to the first step")
        self._prefill = new(
            "request_prefill_time_seconds", "From the first step to the first token"
        )
        self._decode = new("request_decode_time_seconds", "From the first token to the last")
        self._per_token = new("request_time_per_output_token_seconds", "The same, for each token")
        self._prompt_length = new("request_prompt_tokens", "Prompt length", _TOKENS)
        self._output_length = new("request_generation_tokens", "Answer length", _TOKENS)
        self.token_gap = self._gap.observe

    def first_update(self, choice: ChoiceState, seconds: float) -> None:
        if choice.admission:
            self._first_token.observe(seconds)
            self._queue.observe(choice.admission.queued_seconds)
            self._prefill.observe(max(seconds - choice.admission.queued_seconds, 0))
            self._prompt_tokens += choice.request.prompt_len if choice.index == 0 else 0

    def last_update(self, choice: ChoiceState, seconds: float) -> None:
        self._decode.observe(seconds)
        if len(choice.token_ids) > 1:
            self._per_token.observe(seconds / (len(choice.token_ids) - 1))

    def ended(self, generation: Generation) -> None:
        for choice in generation.choices:
            if generation.error:
                self._failed += 1
                continue
            self._finished[choice.finish_reason or "abort"] += 1
            if choice.finish_reason:
                self._latency.observe(generation.last_update_at - generation.submitted_at)
                self._prompt_length.observe(choice.request.prompt_len)
                self._output_length.observe(len(choice.token_ids))

    def collect(self) -> Iterator[Metric]:
        model, family = self._model, self._family
        loads = {"loaded": model.loads, "failed": model.failed_loads}
        yield family("tandem:model_loaded", "1 while it is in memory", bool(model.service))
        yield family("tandem:model_waiting", "Requests that wait for it", len(model.waiters))
        yield family("tandem:model_loads_total", "By outcome", loads, "outcome")
        yield family("tandem:model_memory_bytes", "Set aside for it", model.sizes, "memory")
        if model.service:
            yield from self._engine_families(model.service.dispatcher)
            yield from self._placement_families(model.service.dispatcher)
        if model.loads:
            prompts, ended = self._prompt_tokens, self._finished
            yield family("vllm:prompt_tokens_total", "Prompt tokens, cached or not", prompts)
            yield family("vllm:request_success_total", "Sequences ended", ended, "finished_reason")
            yield family("tandem:request_failures_total", "Sequences that failed", self._failed)
            for histogram in self._histograms:
                yield histogram.family(model.name)

    def _engine_families(self, dispatcher: Dispatcher) -> Iterator[Metric]:
        stats, info = dispatcher.stats, dispatcher.info
        # The engine has not yet seen requests that wait for a grammar or a restart.
        waiting = max(stats.waiting, len(dispatcher) - stats.running)
        pages = {
            "in_use": stats.pages_in_use,
            "cached": stats.pages_cached,
            "free": stats.pages_free,
        }
        family, workers = self._family, dispatcher.fleet.workers
        restarts = sum(max(worker.restarts, 0) for worker in workers)
        yield family("tandem:kv_pages", "KV pages by state", pages, "state")
        yield family("tandem:engine_up", "1 while the engine can serve", dispatcher.ready)
        yield family("tandem:engine_info", "The engine's backend", {info.backend: 1}, "backend")
        yield family("tandem:engine_restarts_total", "Restarts of any worker", restarts)
        for metric in metrics.engine_metrics(replace(stats, waiting=waiting)):
            name = f"{metric.name}_total" if isinstance(metric, metrics.Counter) else metric.name
            yield family(name, metric.description, metric.value)

    def _placement_families(self, dispatcher: Dispatcher) -> Iterator[Metric]:
        workers, links = describe_workers(dispatcher), describe_links(dispatcher)
        for name, description, rows, key, labels in (
            ("worker_up", "1 while it can serve", workers, "up", "worker role device host"),
            ("worker_queued_tokens", "Prompts to prefill", workers, "queued_tokens", "worker"),
            ("worker_tokens_total", "Tokens computed on, in any role", workers, "tokens", "worker"),
            ("worker_restarts_total", "Restarts", workers, "restarts", "worker"),
            ("worker_requests", "Sequences running or waiting", workers, "requests", "worker"),
            ("worker_kv_usage", "Share of KV pages in use", workers, "kv_usage", "worker"),
            ("link_bytes_total", "Bytes moved, both ways", links, "bytes", "worker peer"),
            ("link_latency_seconds", "Measured, one way", links, "latency", "worker peer"),
            ("link_bandwidth_bytes", "Measured, a second", links, "bandwidth", "worker peer"),
        ):
            values = {tuple(row[label] for label in labels.split()): row[key] for row in rows}
            yield self._family(f"tandem:{name}", description, values, labels)
        sizes = Counter[tuple[str, str]]()
        for row in workers:
            for part in row["weights"]:
                sizes[row["worker"], part["device"]] += part["bytes"]
        yield self._family("tandem:weight_bytes", "Of a spread model", sizes, "worker device")
        routed = dispatcher.routed
        yield self._family("tandem:routed_total", "Sequences sent there", routed, "worker reason")

    def _new_histogram(
        self, name: str, description: str, bounds: list[float] = _SECONDS
    ) -> _Histogram:
        self._histograms.append(_Histogram(f"vllm:{name}", description, bounds))
        return self._histograms[-1]


def _family(
    model: str, name: str, description: str, value: float | Mapping[Any, float], labels: str = ""
) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(name, description, labels=["model_name", *labels.split()])
    for key, number in (value if isinstance(value, Mapping) else {(): value}).items():
        family.add_metric([model, *([key] if isinstance(key, str) else key)], number)
    return family
