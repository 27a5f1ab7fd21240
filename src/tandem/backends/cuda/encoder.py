"""An encoder as kernel launches. Its steps are long, so they are not captured as graphs."""

import contextvars
import math
import os
from collections.abc import Callable, Iterator
from functools import cache, partial

import numpy as np
import torch
import triton
import triton.language as tl

from tandem.backends.cuda.kernels import encoder as kernels
from tandem.backends.cuda.launch import Gpu, Launcher, download
from tandem.backends.cuda.matmuls import Epilogue, Matmuls, gating
from tandem.backends.cuda.memory import explain_no_memory
from tandem.backends.cuda.rowwise import ROWWISE, rowwise
from tandem.backends.cuda.tiles import ROW_CLASSES
from tandem.backends.cuda.weights import Matrix, PackedWeights
from tandem.backends.encoder import Encoder, Launch
from tandem.graph import nodes
from tandem.graph.encoder_nodes import POOLED, Clamp, Lookup, Pool, WholeAttention
from tandem.graph.fusion import Fused, Slot, schedule
from tandem.graph.graph import Graph
from tandem.options import EngineOptions

QUERIES, KEYS = 64, 64
"""In a tile of attention's scores."""
_POOLED_COLUMNS = 128


class CudaEncoder(Encoder):
    steps_in_flight = 2

    def __init__(self, device: str, graph: Graph, rows: int, options: EngineOptions) -> None:
        self._gpu = gpu = Gpu.open(device, os.environ.get("TANDEM_CUDA_HOPPER") != "0")
        self._launch, stage = Launcher(gpu), schedule(graph).body
        self._weights = PackedWeights(gpu.device, options.quantization)
        zeros = partial(torch.zeros, triton.cdiv(rows, 16) * 16, device=gpu.device)
        self._buffer_of = cache(lambda slot: zeros(slot.width, dtype=torch.bfloat16))
        self._read = {*graph.outputs.values(), *(x for op in stage.ops for x in op.reads)}
        """A sum that only its norm reads is never stored, and so never rounded."""
        self._blocks: tuple[np.ndarray | None, torch.Tensor] = None, torch.empty(0)
        with explain_no_memory("an encoder", "lower --max-num-batched-tokens"):
            self._buffers = {node: self._buffer_of(slot) for node, slot in stage.slots.items()}
            output = graph.outputs[POOLED]
            self._output = self._buffers[output] = zeros(output.width, dtype=torch.float32)
            scratch = zeros(max(map(_raw_sums, stage.ops)), dtype=torch.bfloat16).flatten()
            self._matmuls = Matmuls(self._launch, scratch, options.deterministic)
            self.launches = [(op.node, launch) for op in stage.ops for launch in self._lower(op)]
            # Interrupted, Triton leaves a context variable set that would refuse every later start.
            contextvars.copy_context().run(self._compile, rows)

    def output(self, rows: int) -> Callable[[], np.ndarray]:
        wait = download(self._output[:rows])
        return lambda: wait().copy()  # Or a cache of them would hold pinned memory.

    def _compile(self, most: int) -> None:
        with self._launch.compile_only():
            for rows in [size for size in ROW_CLASSES if size < most] + [most]:
                self.lengths = np.array([rows], np.int32)
                for _, launch in self.launches:
                    launch(rows)

    def _lower(self, op: Fused) -> Iterator[Launch]:
        node, weights, buffers, upload = op.node, self._weights, self._buffers, self._gpu.upload
        if op.add:
            buffers[node] = self._buffer_of(Slot(node.width, -1))
        out = buffers[node]
        if parts := op.projections:
            width = tl.constexpr(node.width)
            each = ((buffers[x], tl.constexpr(i * node.width), width) for i, x in enumerate(parts))
            matrix = weights.joined([part.matrix for part in parts])
            yield self._matmul(parts[0].x, matrix, Epilogue("spread", tuple(each)))
        match node:
            case nodes.Input():
                yield self._in_torch(lambda n: out[:n].copy_(upload(self.inputs[node.name])))
            case Lookup():
                select = partial(torch.index_select, weights.table(node.table), 0)
                yield self._in_torch(lambda n: select(upload(self.inputs[node.name]), out=out[:n]))
            case Clamp():
                x = buffers[node.x]
                yield self._in_torch(lambda n: torch.clamp(x[:n], node.low, node.high, out=out[:n]))
            case Pool(mode="join"):
                x = buffers[node.x]
                yield self._in_torch(lambda n: out.view(-1, node.x.width)[:n].copy_(x[:n]))
            case Pool():
                yield partial(self._pool, node)
            case nodes.Linear():
                factor = None if node.scale == 1 else node.scale
                epilogue = Epilogue("linear", (out, out.stride(0)), factor=factor)
                yield self._matmul(node.x, weights.linear(node.matrix, node.role), epilogue)
            case nodes.GatedLinear():
                epilogue = Epilogue("gated", (out, gating(node.glu)))
                yield self._matmul(node.x, weights.gated(node.gate, node.up), epilogue)
            case WholeAttention():
                yield partial(self._attend, node)
            case _:
                assert isinstance(node, ROWWISE), node
                yield self._rowwise(node)
        if op.add and op.norm:
            yield self._rowwise(op.add, op.norm)

    def _in_torch(self, run: Launch) -> Launch:
        def launch(rows: int) -> None:
            if self._launch.runs:
                torch.cuda.set_device(self._gpu.device)
                run(rows)

        return launch

    def _rowwise(self, *run: nodes.Node) -> Launch:
        def vectors(norm: nodes.Norm) -> torch.Tensor:
            return torch.cat([self._weights.vector(each) for each, _ in norm.weights]) * norm.scale

        return rowwise(self._launch, run, self._buffers, self._read, vectors)

    def _matmul(self, x: nodes.Node, matrix: Matrix, epilogue: Epilogue) -> Launch:
        self._matmuls.prepare(matrix)
        return partial(self._matmuls.run, self._buffers[x], matrix=matrix, epilogue=epilogue)

    def _attend(self, node: WholeAttention, rows: int) -> None:
        q, k, v, out = (self._buffers[part] for part in (node.q, node.k, node.v, node))
        sizes, blocks = (node.heads, node.head_dim), self._query_blocks(self.lengths)
        if node.turns:
            for x in q, k:
                self._launch(kernels.turn_kernel, (rows,), x, self._buffers[node.turns], *sizes)
        scale = math.log2(math.e) / math.sqrt(node.head_dim)
        tile = QUERIES, KEYS if node.head_dim <= 128 else KEYS // 2
        grid, args = (len(blocks), node.heads), (q, k, v, blocks, out, scale, *sizes, *tile)
        self._launch(kernels.whole_attention_kernel, grid, *args, num_stages=2)

    def _query_blocks(self, lengths: np.ndarray) -> torch.Tensor:
        """Made once for all the layers of a run."""
        if self._blocks[0] is not lengths:
            ends, counts = lengths.cumsum(), -(-lengths // QUERIES)
            places = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
            starts = (ends - lengths).repeat(counts)
            table = np.stack([starts + places * QUERIES, starts, ends.repeat(counts)], 1)
            self._blocks = lengths, self._gpu.upload(table.astype(np.int32))
        return self._blocks[1]

    def _pool(self, node: Pool, rows: int) -> None:
        edges = self._gpu.upload(np.append(0, node.sizes(self.lengths).cumsum()).astype(np.int32))
        grid = len(edges) - 1, triton.cdiv(node.width, _POOLED_COLUMNS)
        args = self._buffers[node.x], edges, self._buffers[node], node.mode, node.width
        self._launch(kernels.pool_kernel, grid, *args, _POOLED_COLUMNS)


def _raw_sums(op: Fused) -> int:
    """For each row, where cuBLAS makes them."""
    parts = {nodes.Linear: 1, nodes.GatedLinear: 2}
    return op.node.width * parts.get(type(op.node), len(op.projections))
