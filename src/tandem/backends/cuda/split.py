"""The two sides of a model that is cut at `attend`; see `Segments` in `backends/backend.py`."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
import triton

from tandem.backends.backend import Batch
from tandem.backends.cuda.attention import LayerCache, Mix
from tandem.backends.cuda.kernels.split import HEADS_PER_BLOCK, export_kernel, import_kernel
from tandem.backends.cuda.launch import capture_graph
from tandem.backends.cuda.ops import Buffers, CudaOps, Stream
from tandem.backends.cuda.products import store_in
from tandem.backends.cuda.program import padded, row_classes_up_to
from tandem.backends.ops import Stages

_MOST_GRAPH_TOKENS = 256


class _Crossing:
    """The device's copies of what crosses between the sides."""

    def __init__(self, ops: CudaOps) -> None:
        self._ops = ops
        config, tokens = ops.config, ops.limits.step_tokens
        heads = config.heads + 2 * config.kv_heads
        self._qkv = torch.zeros(tokens, heads * config.head_dim, device=ops.device)
        self._attended = torch.zeros(tokens, config.heads * config.head_dim, device=ops.device)
        self._blocks = triton.cdiv(heads, HEADS_PER_BLOCK.value)
        self._shape = config.heads, config.kv_heads, config.head_dim


class CudaSegments(_Crossing):
    """A graph's addresses are fixed, so a micro-batch moves into buffers of its own for its turn.

    Between turns its share of the residual stream waits in the step's buffers.
    """

    def __init__(self, ops: CudaOps, model: Stages) -> None:
        super().__init__(ops)
        self._model = model
        self._turn = Buffers(ops.config, ops.limits.step_tokens, ops.device)
        self._sums = torch.zeros_like(self._qkv, dtype=torch.bfloat16)
        self._graphs: dict[tuple[int, int], torch.cuda.CUDAGraph] = {}
        sizes, layers = row_classes_up_to(ops.limits.step_tokens), range(ops.config.layers)
        with ops.launch.compile_only():
            ops.tokens = 1
            self._streams = {0: model.embed()}
            for tokens in sizes:
                for layer in layers:
                    self._launch(layer, tokens)

        self._sizes = [size for size in sizes if size <= _MOST_GRAPH_TOKENS]
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):  # cuBLAS sets itself up for a stream on first use.
            for tokens in sizes:
                self._launch(layers[-1], tokens)
        torch.cuda.current_stream().wait_stream(stream)
        for tokens in [] if ops.options.enforce_eager else self._sizes:
            for layer in layers:
                run = partial(self._launch, layer, tokens)
                self._graphs[layer, tokens] = capture_graph(run, stream)

    def embed(self) -> Stream:
        """All that `forward` does. What follows the last attention waits for the head."""
        ops, last = self._ops, self._ops.config.layers - 1
        self._model.embed()
        ops.buffers = ops.of_picks
        return self._model.post(last, self._streams[last], ops.of_picks.attended)

    def run(
        self, layer: int, tokens: slice, attended: np.ndarray | None, qkv: np.ndarray | None
    ) -> None:
        step, turn, count = self._ops.of_tokens, self._turn, tokens.stop - tokens.start
        if attended is None:
            turn.normed[:count].copy_(step.normed[tokens])
            turn.squares[0, :count].copy_(step.squares[0, tokens])
        else:
            self._attended[:count].copy_(torch.from_numpy(attended), non_blocking=True)
        if qkv is None:
            step.attended[tokens].copy_(self._attended[:count])
            torch.cuda.current_stream().synchronize()
            return
        turn.residual[:count].copy_(step.residual[tokens])
        if graph := self._graphs.get((layer, padded(self._sizes, count))):
            graph.replay()
        else:
            self._launch(layer, count)
        step.residual[tokens].copy_(turn.residual[:count])
        torch.from_numpy(qkv).copy_(self._qkv[:count])

    def _launch(self, layer: int, tokens: int) -> None:
        ops, turn, streams = self._ops, self._turn, self._streams
        ops.buffers, ops.tokens = turn, tokens
        if layer:
            norms = streams[layer - 1].norm_index + 1
            turn.squares[norms : norms + 2, :tokens].zero_()
            turn.attended[:tokens].copy_(self._attended[:tokens])
            streams[layer] = self._model.post(layer - 1, streams[layer - 1], turn.attended)
        stream, weights = self._model.qkv(layer, streams[layer])
        ops.products.run(turn.normed, tokens, weights.matrix, store_in(self._sums))
        ops.launch(
            export_kernel,
            (tokens, self._blocks),
            self._sums,
            weights.matrix.scales,
            weights.matrix.bias,
            turn.squares[stream.norm_index],
            weights.head_norms,
            ops.config.norm_eps,
            self._qkv,
            ops.config.hidden_size,
            *self._shape,
        )


class CudaAttention(_Crossing):
    def __init__(self, ops: CudaOps, caches: Sequence[LayerCache]) -> None:
        super().__init__(ops)
        self._caches = caches
        self._batch: Batch | None = None
        with ops.launch.compile_only():
            ops.compile_writes()
            for cache in caches:
                self._launch(cache, 1, Mix.CHUNKS)

    def __call__(self, layer: int, batch: Batch, qkv: np.ndarray, attended: np.ndarray) -> None:
        ops, tokens = self._ops, len(qkv)
        self._qkv[:tokens].copy_(torch.from_numpy(qkv), non_blocking=True)
        if batch is not self._batch:
            self._batch, (_, self._mix) = batch, ops.attention.begin_step(batch)
        self._launch(self._caches[layer], tokens, self._mix)
        self._attended[:tokens].copy_(ops.of_tokens.attended[:tokens])
        torch.from_numpy(attended).copy_(self._attended[:tokens])

    def _launch(self, cache: LayerCache, tokens: int, mix: Mix) -> None:
        ops, buffers = self._ops, self._ops.of_tokens
        ops.launch(
            import_kernel,
            (tokens, self._blocks),
            self._qkv,
            ops.attention.step,
            ops.rows.data,
            ops.rows.stride,
            ops.rope,
            buffers.queries,
            cache.pages,
            *self._shape,
            first=True,
        )
        ops.attention.run(buffers.queries, cache, buffers.attended, tokens, mix)
