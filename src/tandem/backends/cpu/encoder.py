"""An encoder as one native program. Looking rows up, clamping and pooling are left to NumPy."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import numpy as np

from tandem.backends.cpu.device import instruction_set, native, open_device
from tandem.backends.cpu.lowering import Lowering, activation
from tandem.backends.cpu.packing import PackedWeights
from tandem.backends.encoder import Encoder, Launch
from tandem.graph.encoder_nodes import POOLED, Clamp, LayerNorm, Lookup, Pool, WholeAttention
from tandem.graph.fusion import Fused, schedule
from tandem.graph.graph import Graph
from tandem.graph.nodes import Elementwise, Input, Linear, Node
from tandem.options import EngineOptions

_SLOWER_THAN_I16 = dict.fromkeys(["avx2", "avx512", "vnni"], frozenset({"F32", "F16", "BF16"}))
_SLOWER_THAN_I16 |= dict.fromkeys(["bf16", "amx"], frozenset({"F32", "F16"}))
"""By instruction set. An encoder has many rows, so its matmuls are bound by arithmetic."""
_POOLS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "mean": lambda rows: rows.mean(0),
    "max": lambda rows: rows.max(0),
    "first": lambda rows: rows[0],
    "last": lambda rows: rows[-1],
    "join": np.ravel,
}


class CpuEncoder(Encoder):
    def __init__(self, device: str, graph: Graph, rows: int, options: EngineOptions) -> None:
        opened, stage = open_device(options.threads), schedule(graph).body
        # Only for text. On pictures, I16 moved the decoder's logprobs up to five times as far.
        exact = options.dtype != "auto" or graph.inputs
        slower = () if exact else _SLOWER_THAN_I16.get(instruction_set(), ())
        self._weights = PackedWeights(opened, [graph], options, slower)
        self._program = native.Encoder(opened)
        buffer_of = cache(lambda slot: native.Buffer(rows, slot.width))
        no_adapters: Any = None
        self._lowering = Lowering(opened, self._weights, no_adapters, None, rows, buffer_of)
        self._buffers: Mapping[Node, Any] = {x: buffer_of(s) for x, s in stage.slots.items()}
        self._output = self._buffers[graph.outputs[POOLED]].array()
        readers = [x for node in graph.nodes for x in node.inputs.values()]
        self._activations = {
            node.x: node
            for node, before in zip(graph.nodes[1:], graph.nodes, strict=False)
            if isinstance(node, Elementwise) and isinstance(before, Linear)
            if list(node.inputs.values()) == [before] and readers.count(before) == 1
            if stage.slots[node] != stage.slots[before.x]
        }
        """Those that run in the epilogue of the matmul before them."""
        self.launches = []
        for op in (op for op in stage.ops if op.node not in self._activations.values()):
            self.launches.append((op.node, self._lower(op)))
            if op.norm:
                self.launches.append((op.norm, self._lower(Fused(op.norm))))

    def output(self, rows: int) -> Callable[[], np.ndarray]:
        values = self._output[:rows].copy()
        return lambda: values

    def _lower(self, op: Fused) -> Launch:
        node, program, buffers, weights = op.node, self._program, self._buffers, self._weights
        first, out = program.size, buffers[op.add or node].array()
        if op.projections:
            self._matmuls(*op.projections)
        match node:
            case Input():
                return lambda rows: np.copyto(out[:rows], self.inputs[node.name])
            case Lookup():
                table = weights.vector(node.table)
                return lambda rows: np.copyto(out[:rows], table[self.inputs[node.name]])
            case Clamp():
                x = buffers[node.x].array()
                return lambda rows: np.clip(x[:rows], node.low, node.high, out=out[:rows])
            case Pool():
                return partial(self._pool, node, buffers[node.x].array(), out)
            case LayerNorm():
                weight, bias = map(weights.vector, (node.weight, node.bias))
                program.layer_norm(buffers[node.x], weight, bias, node.eps, buffers[node])
            case WholeAttention():
                parts = (buffers[part] for part in (node.q, node.k, node.v, node))
                program.attend_whole(node.heads, *parts, node.turns and buffers[node.turns])
            case Linear() if node in self._activations:
                self._matmuls(node)
            case _:
                self._lowering.record_op(program, buffers, op)
        end = program.size
        return lambda rows: program.run_whole(self.lengths, first, end)

    def _matmuls(self, *linears: Linear) -> None:
        """Of one input, which is so converted only once."""
        matmuls = []
        for node in linears:
            after = self._activations.get(node)
            matrix, out = self._weights.matrix(node.matrix.weight), self._buffers[after or node]
            function = activation(after.activation if after else "identity")
            matmuls.append(native.Matmul(matrix, None, out, function))
        self._program.matmul(self._buffers[node.x], matmuls, False, node.scale)

    def _pool(self, node: Pool, x: np.ndarray, out: np.ndarray, rows: int) -> None:
        for row, own in enumerate(np.split(x[:rows], node.sizes(self.lengths).cumsum()[:-1])):
            out[row] = _POOLS[node.mode](own)
