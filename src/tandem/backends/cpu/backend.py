"""Memory and rows for the native programs. Every call returns when its work is done."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from tandem.backends.backend import NONE, Arrays, Batch, Limits, LogitPositions, Sampled, Scores
from tandem.backends.cpu.adapters import AdapterSlots
from tandem.backends.cpu.device import native, open_device
from tandem.backends.cpu.lowering import Lowering
from tandem.backends.cpu.packing import PackedWeights
from tandem.backends.cpu.pool import KV_DTYPE, Pool, page_bytes
from tandem.backends.pages import DONE, Copy, PageLayout
from tandem.backends.sampling import noise_key
from tandem.errors import OptionError
from tandem.graph.fusion import schedule
from tandem.graph.graph import HIDDEN, LOGITS, PREVIOUS, Graph, vocab_size
from tandem.graph.nodes import Factors, LowRank
from tandem.messages import Sampling
from tandem.options import EngineOptions
from tandem.scheduling.plan import Joined, PageRun, TokenRun


class CpuBackend:
    steps_in_flight = 1
    drafts = None
    kv_dtype = KV_DTYPE

    def __init__(
        self, device: str, graphs: Sequence[Graph], limits: Limits, options: EngineOptions
    ) -> None:
        for name, value, most in (
            ("max_num_seqs", limits.rows, 2**16),
            ("max_num_batched_tokens", limits.step_tokens, 2**20),
            ("max_model_len", limits.context, native.MAX_EXTENT),
        ):
            if value > most:
                raise OptionError(f"{name} is {value}, but the CPU backend allows at most {most}")
        self.limits, self._graphs = limits, graphs
        self.device = open_device(options.threads)
        self.layout = PageLayout.of(*graphs)
        tables = self.layout.table_lengths(KV_DTYPE, limits.context)
        self.rows = native.Rows(limits.rows, limits.context, vocab_size(graphs), tables)
        self.page_bytes = page_bytes(self.layout)
        self._weights = PackedWeights(self.device, graphs, options)
        self._adapters = AdapterSlots(graphs)

    def compile(self, pages: int) -> list["CpuProgram"]:
        self.pool: Any = Pool(self.device, self.layout, pages) if self.page_bytes else None

        def lowering(rows: int) -> Lowering:
            buffer_of = cache(lambda slot: native.Buffer(rows, slot.width))
            weights = self._weights, self._adapters
            return Lowering(self.device, *weights, self.pool, self.limits.context, buffer_of)

        body, tail = lowering(self.limits.step_tokens), lowering(self.limits.logit_rows)
        return [CpuProgram(self, graph, body, tail) for graph in self._graphs]

    def write_adapter(self, slot: int, factors: Mapping[LowRank, Factors]) -> None:
        self._adapters.write(slot, factors)

    def pin(self, memory: np.ndarray) -> None:
        pass

    def export_pages(self, pages: Sequence[int], out: np.ndarray, table: int = 0) -> Copy:
        self.pool.export_pages(pages, out, table)
        return DONE

    def import_pages(
        self, pages: Sequence[int], data: np.ndarray, dtype: str, table: int = 0
    ) -> Copy:
        self.pool.import_pages(pages, data, dtype, table)
        return DONE

    def write_rows(
        self, joined: Sequence[Joined], pages: Sequence[PageRun], tokens: Sequence[TokenRun] = ()
    ) -> None:
        for request in joined:
            token_ids = np.array(request.token_ids, np.int32)
            self.rows.join(request.row, token_ids, request.prompt_len, _settings(request.sampling))
        for run in pages:
            self.rows.set_pages(run.row, run.table, run.first, run.pages)
        for new in tokens:
            self.rows.set_tokens(new.row, new.first, list(new.token_ids))


class CpuProgram:
    def __init__(self, backend: CpuBackend, graph: Graph, body: Lowering, tail: Lowering) -> None:
        self.backend, plan = backend, schedule(graph)
        self._body, buffers = body.record(plan.body)
        self._tail, tail_buffers = tail.record(plan.tail, {x: buffers[x] for x in plan.gathered})
        self._logits: Any = tail_buffers[graph.outputs[LOGITS]] if LOGITS in graph.outputs else None
        named = graph.inputs | graph.outputs
        self._arrays = {name: buffers[x].array() for name, x in named.items() if name != LOGITS}
        self._tokens = 0

    def feed(self, source: "CpuProgram", indices: np.ndarray) -> None:
        self._arrays[PREVIOUS][: len(indices)] = source._arrays[HIDDEN][indices]

    def forward(self, batch: Batch, inputs: Arrays = NONE, outputs: Arrays = NONE) -> None:
        for name, values in inputs.items():
            self._arrays[name][: len(values)] = values
        runs = batch.rows, batch.starts, batch.counts, batch.drafts
        if images := batch.images:
            parts = *runs, images.places, images.rows, images.ends, images.rotary
            *flat, rotary = (np.empty(0, np.int32) if p is None else p.ravel() for p in parts)
            run = self._body.run_with_images
            self._tokens = run(self.backend.rows, *flat, images.windowed_only, rotary)
        else:
            self._tokens = self._body.run_batch(self.backend.rows, *runs)
        for name, values in outputs.items():
            values[:] = self._arrays[name][: self._tokens]

    def sample(
        self,
        wanted: LogitPositions,
        masks: Mapping[int, np.ndarray],
        top: int | None,
        processed: Sequence[int] = (),
    ) -> Callable[[], Sampled]:
        head = self._run_head(wanted)
        token_ids = native.sample(*head, list(masks.items()), list(processed))
        sampled = Sampled(token_ids, None if top is None else Scores(*native.score(*head, top)))
        return lambda: sampled

    def score(self, wanted: LogitPositions, top: int) -> Callable[[], Scores]:
        scores = Scores(*native.score(*self._run_head(wanted), top))
        return lambda: scores

    def step_seconds(self) -> dict[int, float]:
        return {}

    def scored_logits(self, numbers: list[int]) -> Callable[[], np.ndarray]:
        logits = self._logits.array()[numbers]
        return lambda: logits

    def logits(self, wanted: LogitPositions) -> np.ndarray:
        self._run_head(wanted)
        return self._logits.array()[: len(wanted.indices)].copy()

    def _run_head(self, wanted: LogitPositions) -> tuple[Any, ...]:
        """Computes the logits, and returns the arguments that sampling and scoring share."""
        self._tail.run_gathered(wanted.indices, self._tokens)
        backend = self.backend
        vocabulary = backend.limits.sampled_vocab
        return (
            backend.device,
            backend.rows,
            self._logits,
            vocabulary,
            wanted.rows,
            wanted.positions,
        )


def _settings(sampling: Sampling) -> Any:
    settings = native.Sampling(
        sampling.temperature,
        min(sampling.top_k, native.MAX_EXTENT),
        sampling.top_p,
        sampling.min_p,
        sampling.repetition_penalty,
        sampling.presence_penalty,
        sampling.frequency_penalty,
        list(sampling.logit_bias.items()),
        noise_key(sampling),
    )
    settings.penalty_window = sampling.penalty_window
    return settings
