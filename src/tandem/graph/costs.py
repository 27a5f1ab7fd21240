"""The bytes and operations of a step, read off the graph."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from tandem.checkpoints.types import Tensor
from tandem.graph.fusion import Fused, schedule
from tandem.graph.graph import ADAPTERS, Graph
from tandem.graph.nodes import DeltaRule, Embed, Experts, GatedLinear, Node, Role


@dataclass(frozen=True, kw_only=True)
class Costs:
    stored_bytes: float
    """Of all the weights, as a backend holds them."""
    dense_bytes: float
    """Of those that every step reads."""
    expert_bytes: tuple[tuple[float, float], ...]
    """Each share of its experts that one token picks, with the bytes of all experts so picked."""
    token_flops: int
    logit_flops: int
    """More for each position whose logits are wanted."""
    pair_flops: int
    """Attention's, for one query and one key in every layer."""
    token_values: int
    """In a step's buffers, for each token."""
    scratch_values: int
    """The most that one operation needs beside those, for each token."""
    width: int
    """The residual's."""

    @classmethod
    def of(cls, graph: Graph, packed_bytes: Callable[[Tensor, Role], float]) -> "Costs":
        sizes = {tensor: packed_bytes(tensor, role) for tensor, role in graph.weights.items()}
        read, routed = 0.0, Counter[float]()
        for node in graph.nodes:
            if not isinstance(node, Embed):
                read += sum(sizes[tensor] for tensor, _ in node.weights)
            if isinstance(node, Experts):
                size = sum(sizes[tensor] for tensor in node.gate + node.up + node.down)
                routed[node.routing.top_k / len(node.up)] += int(size)
        plan = schedule(graph)
        adapters = sum(2 * n.count * n.rank * (n.x.width + n.width) for n in graph.low_rank)
        deltas = [2 * node.width for node in graph.low_rank[:-1]]
        return cls(
            stored_bytes=sum(sizes.values()) + adapters,
            dense_bytes=read - routed.total(),
            expert_bytes=tuple(routed.items()),
            token_flops=_flops(plan.body.ops),
            logit_flops=_flops(plan.tail.ops),
            pair_flops=4 * sum(node.width for node in graph.attention),
            token_values=sum(slot.width for slot in set(plan.body.slots.values()))
            + max(deltas, default=0),
            scratch_values=max(_scratch(op.node) for op in plan.body.ops),
            width=next(n for n in graph.nodes if n is not graph.inputs.get(ADAPTERS)).width,
        )

    def read_bytes(self, tokens: float) -> float:
        """Of the weights, in a step of so many tokens that pick their experts evenly."""
        touched = (size * (1 - (1 - share) ** tokens) for share, size in self.expert_bytes)
        return self.dense_bytes + sum(touched)


def _flops(ops: Iterable[Fused]) -> int:
    total = 0.0
    for node in (node for op in ops for node in (*op.projections, op.node)):
        share = node.routing.top_k / len(node.up) if isinstance(node, Experts) else 1
        for tensor, role in [] if isinstance(node, Embed) else node.weights:
            if role != "vector":
                total += 2 * math.prod(tensor.shape) * (share if role == "matrix" else 1)
        if isinstance(node, DeltaRule):
            total += 7 * math.prod(node.state_shape)
    return round(total)


def _scratch(node: Node) -> int:
    if isinstance(node, Experts):
        return node.routing.top_k * (node.up[0].shape[0] + node.width)
    return 2 * node.width if isinstance(node, GatedLinear) else node.width
