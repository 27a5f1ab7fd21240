"""A model as CUDA graphs: one for the layers, then one for the head and the sampler.

They are two so that the host can build grammar masks while the layers run, and so that the graphs
for each token count need not be captured again for each number of picks.
"""

from bisect import bisect_left
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import torch

from tandem.backends.backend import Batch, Picks, Sampled, Scores
from tandem.backends.cuda.attention import Mix
from tandem.backends.cuda.launch import capture_graph
from tandem.backends.cuda.ops import CudaOps, Stream
from tandem.backends.cuda.sampler import read_scores
from tandem.backends.cuda.tiles import ROW_CLASSES

_GRAPH_SIZES = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, 1024, 64))
_GRAPH_SIZES += tuple(range(1024, 2049, 128))
"""Steps are padded to these. A larger one takes the GPU longer than the host takes to launch it."""


class CudaProgram:
    def __init__(
        self, ops: CudaOps, forward: Callable[[], Stream], head: Callable[[Stream], torch.Tensor]
    ) -> None:
        self._ops, self._forward, self._head = ops, forward, head
        self._sampler = ops.sampler
        self._limits = limits = ops.limits
        self._token_counts = _sizes_up_to(min(limits.step_tokens, _GRAPH_SIZES[-1]))
        self._pick_counts = _sizes_up_to(limits.rows)
        self._layer_graphs: dict[tuple[int, Mix], torch.cuda.CUDAGraph] = {}
        self._sample_graphs: dict[int, torch.cuda.CUDAGraph] = {}

    def run_layers(self, tokens: int, mix: Mix) -> None:
        self._ops.tokens, self._ops.mix = tokens, mix
        self._stream = self._forward()

    def run_head(self, picks: int) -> None:
        self._ops.picks = picks
        self._head(self._stream)

    def compile(self) -> None:
        """Every kernel variant that any step can need, so that no request waits for one."""
        with self._ops.launch.compile_only():
            self._ops.compile_writes()
            for tokens in row_classes_up_to(self._limits.step_tokens):
                self.run_layers(tokens, Mix.CHUNKS)
            for picks in row_classes_up_to(self._limits.rows):
                self._head_and_draw(picks)
            self._sampler.score(1, 0)

    def capture(self) -> None:
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):  # cuBLAS sets itself up for a stream on first use.
            self.warm_up()
        torch.cuda.current_stream().wait_stream(stream)
        most_singles = padded(self._token_counts, self._limits.rows)
        for tokens in self._token_counts:
            for mix in Mix if tokens <= most_singles else [Mix.CHUNKS]:
                run = partial(self.run_layers, tokens, mix)
                self._layer_graphs[tokens, mix] = capture_graph(run, stream)
        for picks in self._pick_counts:
            self._sample_graphs[picks] = capture_graph(partial(self._head_and_draw, picks), stream)

    def warm_up(self) -> None:
        """A full step, all of it padding."""
        self.run_layers(self._limits.step_tokens, Mix.CHUNKS)
        self._head_and_draw(self._limits.rows)

    def forward(self, batch: Batch) -> None:
        torch.cuda.set_device(self._ops.device)
        tokens, mix = self._ops.attention.begin_step(batch)
        with torch.cuda.nvtx.range(f"layers: {tokens} tokens"):
            if graph := self._layer_graphs.get((padded(self._token_counts, tokens), mix)):
                graph.replay()
            else:
                self.run_layers(tokens, mix)

    def sample(
        self, picks: Picks, masks: Mapping[int, np.ndarray], top: int | None
    ) -> Callable[[], Sampled]:
        count = len(picks.indices)
        if count:
            size = padded(self._pick_counts, count)
            self._sampler.begin(picks, size, masks)
            with torch.cuda.nvtx.range(f"sample: {count} picks"):
                if graph := self._sample_graphs.get(size):
                    graph.replay()
                else:
                    self._head_and_draw(size)
        token_ids = _download(self._sampler.token_ids[:count])
        if top is None or not count:
            return lambda: Sampled(token_ids(), None)
        scores = _download(self._sampler.score(count, top))
        return lambda: Sampled(token_ids(), read_scores(scores()))

    def score(self, picks: Picks, top: int) -> Callable[[], Scores]:
        scores = _download(self._sampler.score(self._head_only(picks), top))
        return lambda: read_scores(scores())

    def logits(self, picks: Picks) -> np.ndarray:
        count = self._head_only(picks)
        return self._sampler.logits[:count, : self._ops.config.vocab_size].cpu().numpy()

    def _head_only(self, picks: Picks) -> int:
        count = len(picks.indices)
        self._sampler.begin(picks, count, {})
        self.run_head(count)
        return count

    def _head_and_draw(self, picks: int) -> None:
        self.run_head(picks)
        self._sampler.draw(picks)


def _sizes_up_to(most: int) -> list[int]:
    return [size for size in _GRAPH_SIZES if size < most] + [most]


def row_classes_up_to(most: int) -> list[int]:
    return [rows for rows in ROW_CLASSES if rows < most] + [most]


def padded(sizes: list[int], count: int) -> int:
    index = bisect_left(sizes, count)
    return sizes[index] if index < len(sizes) else count


def _download(tensor: torch.Tensor) -> Callable[[], np.ndarray]:
    """Starts a copy to pinned memory, and returns the function that waits for it."""
    copy, done = tensor.to("cpu", non_blocking=True), torch.cuda.Event()
    done.record()

    def wait() -> np.ndarray:
        done.synchronize()
        return copy.numpy()

    return wait
