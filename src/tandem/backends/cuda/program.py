"""A model as CUDA graphs: one for the layers, then one for the head and the sampler.

They are two so that the host can build grammar masks while the layers run, and so that the graphs
for each token count need not be captured again for each number of logit positions.
"""

import sys
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import TypeVar

import numpy as np
import torch

from tandem.backends.backend import NONE, Arrays, Batch, Limits, LogitPositions, Sampled, Scores
from tandem.backends.cuda.attention import Mix
from tandem.backends.cuda.launch import capture_graph, download, time_replays
from tandem.backends.cuda.lowering import Kernels, Lowered
from tandem.backends.cuda.sampler import read_scores
from tandem.backends.cuda.step import runs_of
from tandem.backends.cuda.tiles import ROW_CLASSES
from tandem.graph.graph import ADAPTERS, HIDDEN, LOGITS, PREVIOUS
from tandem.graph.nodes import Experts

_GRAPH_SIZES = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, 1024, 64))
_GRAPH_SIZES += tuple(range(1024, 2049, 128))
"""Steps are padded to these. A larger one takes the GPU longer than the host takes to launch it."""
_PIECE_SIZES = (8, 16, 32, 64, 128, 256)
"""For the pieces of a model that is cut, of which there are dozens."""
_LEAST_TILE = 16
_NO_IMAGES = nullcontext(False)
Result = TypeVar("Result")


class CudaProgram:
    def __init__(self, kernels: Kernels, lowered: Lowered, limits: Limits) -> None:
        self._launch, self._step, self._images = kernels.launch, kernels.step, kernels.images
        self._attention, self._recurrence = kernels.attention, kernels.recurrence
        self._sampler, self._lowered, self._limits = kernels.sampler, lowered, limits
        self._pool, graph = kernels.pool, lowered.graph
        sizes = _GRAPH_SIZES if lowered.tail and graph.inputs.keys() <= {ADAPTERS} else _PIECE_SIZES
        self._hosted, self._drafts = kernels.hosted, kernels.drafts
        self._fed: tuple[CudaProgram, np.ndarray] | None = None
        self._replayed: Batch | None = None
        """The last batch, if its draws must be moved."""
        most = self._hosted.most_rows if self._hosted else sys.maxsize
        self._token_counts = _sizes_up_to(sizes, min(limits.step_tokens, sizes[-1], most))
        self._position_counts = (
            _sizes_up_to(_GRAPH_SIZES, min(limits.logit_rows, most)) if lowered.tail else []
        )
        self._layer_graphs: dict[tuple[int, Mix], torch.cuda.CUDAGraph] = {}
        self._sample_graphs: dict[int, torch.cuda.CUDAGraph] = {}

    def run_layers(self, tokens: int, mix: Mix) -> None:
        for launch in self._lowered.body:
            launch(tokens, mix)

    def run_head(self, count: int) -> None:
        for launch in self._lowered.tail:
            launch(count, Mix.TOKENS)

    def compile(self) -> None:
        """Under `compile_only`: every kernel variant that a step can need, so that none waits."""
        for tokens in _sizes_up_to(ROW_CLASSES, self._limits.step_tokens):
            self.run_layers(tokens, Mix.CHUNKS)
        if self._attention.split_steps:
            self.run_layers(1, Mix.SPLIT_CHUNKS)
        if self._lowered.tail:
            for count in _sizes_up_to(ROW_CLASSES, self._limits.logit_rows):
                self._head_and_draw(count)
            self._sampler.process(1, [0])
            self._sampler.score(1, 0)

    def capture(self, stream: torch.cuda.Stream) -> None:
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):  # cuBLAS sets itself up for a stream on first use.
            self.warm_up()
        torch.cuda.current_stream().wait_stream(stream)
        for tokens in self._token_counts:
            for mix in self._mixes(tokens):
                run = partial(self.run_layers, tokens, mix)
                self._layer_graphs[tokens, mix] = capture_graph(run, stream)
        for count in self._position_counts:
            self._sample_graphs[count] = capture_graph(partial(self._head_and_draw, count), stream)

    def _mixes(self, size: int) -> list[Mix]:
        """Those that get a graph of this size."""
        mixes, split = [Mix.CHUNKS], self._attention.split_steps
        if self._lowered.graph.attention:
            if size <= padded(self._token_counts, self._limits.rows):
                mixes += [Mix.TOKENS, Mix.SPLIT_TOKENS]
            if split and split[0] <= size <= padded(self._token_counts, split[-1]):
                mixes.append(Mix.SPLIT_CHUNKS)
        return mixes

    def warm_up(self) -> None:
        """A full step, all of it padding."""
        self.run_layers(self._limits.step_tokens, Mix.CHUNKS)
        if self._lowered.tail:
            self._head_and_draw(self._limits.logit_rows)

    def step_seconds(self) -> dict[int, float]:
        if any(isinstance(node, Experts) for node in self._lowered.graph.nodes):
            return {}  # Padding picks no experts.
        return {
            size: time_replays(layers, head)
            for size, head in self._sample_graphs.items()
            if size >= _LEAST_TILE and (layers := self._layer_graphs.get((size, Mix.TOKENS)))
        }

    def feed(self, source: "CudaProgram", indices: np.ndarray) -> None:
        self._fed = source, indices

    def forward(self, batch: Batch, inputs: Arrays = NONE, outputs: Arrays = NONE) -> None:
        device, graph, buffers = self._launch.gpu.device, self._lowered.graph, self._lowered.buffers
        torch.cuda.set_device(device)
        if self._hosted:
            self._hosted.before_step()
        if self._fed:
            self._gather_previous(*self._fed, batch)
            self._fed = None
        tokens, mix = self._begin_step(batch)
        for name, values in inputs.items():
            if name == ADAPTERS:  # From a copy, so that nothing waits for the step.
                uploaded = self._launch.gpu.upload(values)
            else:
                uploaded = torch.from_numpy(values).to(device, non_blocking=True)
            buffers[graph.inputs[name]][:tokens].copy_(uploaded)
        size = padded(self._token_counts, tokens)
        graphs, images = self._layer_graphs, self._images.of(batch) if batch.images else _NO_IMAGES
        captured = graphs.get((size, mix)) or graphs.get((size, max(mix, Mix.CHUNKS)))
        with torch.cuda.nvtx.range(f"layers: {tokens} tokens"), images as has_image:
            if captured and not has_image:
                captured.replay()
            else:
                self.run_layers(tokens, mix)
        for name, values in outputs.items():
            computed = buffers[graph.outputs[name]][:tokens].float()
            torch.from_numpy(values).copy_(computed, non_blocking=True)
        if outputs or inputs.keys() - {ADAPTERS}:
            torch.cuda.current_stream().synchronize()
            self._checked(lambda: None)()

    def sample(
        self,
        positions: LogitPositions,
        masks: Mapping[int, np.ndarray],
        top: int | None,
        processed: Sequence[int] = (),
    ) -> Callable[[], Sampled]:
        count = len(positions.indices)
        if count:
            size = padded(self._position_counts, count)
            self._sampler.begin(positions, size, masks)
            if self._replayed:
                self._drafts.move(*self._sampler.to_move(count), positions.rows, self._replayed)
            with torch.cuda.nvtx.range(f"sample: {count} positions"):
                if graph := self._sample_graphs.get(size):
                    graph.replay()
                else:
                    self._head_and_draw(size)
        token_ids = self._checked(download(self._sampler.token_ids[:count]))
        if top is None or not count:
            return lambda: Sampled(token_ids(), None)
        if processed:
            self._sampler.process(count, processed)
        scores = download(self._sampler.score(count, top))
        return lambda: Sampled(token_ids(), read_scores(scores()))

    def score(self, positions: LogitPositions, top: int) -> Callable[[], Scores]:
        scores = download(self._sampler.score(self._head_only(positions), top))
        return lambda: read_scores(scores())

    def scored_logits(self, numbers: list[int]) -> Callable[[], np.ndarray]:
        places = self._launch.gpu.upload(np.array(numbers))
        return download(self._sampler.logits.index_select(0, places))

    def logits(self, positions: LogitPositions) -> np.ndarray:
        count = self._head_only(positions)
        return (
            self._sampler.logits[:count, : self._lowered.graph.outputs[LOGITS].width].cpu().numpy()
        )

    def _checked(self, result: Callable[[], Result]) -> Callable[[], Result]:
        """Whoever waits for it also learns if an FP8 cache has saturated, or the host is stuck."""
        saturated = download(self._pool.saturated) if self._pool.watched else None

        def wait() -> Result:
            found = result()
            if saturated:
                self._pool.report(bool(saturated()[0]))
            if self._hosted:
                self._hosted.check()
            return found

        return wait

    def _begin_step(self, batch: Batch) -> tuple[int, Mix]:
        """Sends the step's description to the device. Returns its token count and its mix."""
        runs = runs_of(batch)
        lists, mix = self._attention.describe(runs, None if batch.replays else batch.slack)
        recurrent, least = self._recurrence.describe(runs, batch.drafts)
        tokens = self._step.send(runs, lists | recurrent)
        self._replayed = batch if batch.replays and batch.slack is not None else None
        if batch.slack is not None:
            self._drafts.move_step(batch, recurrent if batch.replays else lists)
        return tokens, max(mix, least)

    def _gather_previous(self, source: "CudaProgram", indices: np.ndarray, batch: Batch) -> None:
        ours, theirs = self._lowered, source._lowered
        places = self._launch.gpu.upload(indices.astype(np.int32))
        if source is not self and batch.slack is not None:
            self._drafts.move(places, np.arange(len(indices)), batch.rows, batch)
        rows = theirs.buffers[theirs.graph.outputs[HIDDEN]].index_select(0, places)
        ours.buffers[ours.graph.inputs[PREVIOUS]][: len(rows)].copy_(rows)

    def _head_only(self, positions: LogitPositions) -> int:
        count = len(positions.indices)
        self._sampler.begin(positions, count, {})
        self.run_head(count)
        return count

    def _head_and_draw(self, count: int) -> None:
        self.run_head(count)
        self._sampler.draw(count)


def _sizes_up_to(sizes: Sequence[int], most: int) -> list[int]:
    return [size for size in sizes if size < most] + [most]


def padded(sizes: list[int], count: int) -> int:
    index = bisect_left(sizes, count)
    return sizes[index] if index < len(sizes) else count
