"""From a graph's stages to kernel launches, over buffers that are allocated once."""

import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, TypeGuard

import torch
import triton
import triton.language as tl

from tandem.backends.cuda import rowwise
from tandem.backends.cuda.adapters import Adapters, Part
from tandem.backends.cuda.attention import Attention, Mix
from tandem.backends.cuda.drafts import Drafts
from tandem.backends.cuda.experts import Experts, Mixture, Sizes
from tandem.backends.cuda.hosted import Hosted
from tandem.backends.cuda.images import Images
from tandem.backends.cuda.kernels.copies import gather_kernel
from tandem.backends.cuda.kernels.norm import embed_kernel, rms_norm_kernel
from tandem.backends.cuda.launch import Launcher
from tandem.backends.cuda.matmuls import Epilogue, Matmuls, Unfinished, gating, operand
from tandem.backends.cuda.places import Places
from tandem.backends.cuda.pool import Pool
from tandem.backends.cuda.recurrence import Recurrence
from tandem.backends.cuda.rows import Rows
from tandem.backends.cuda.sampler import Sampler
from tandem.backends.cuda.step import Step
from tandem.backends.cuda.weights import (
    Arrange,
    Matrix,
    PackedWeights,
    alternate,
    arrange_qkv,
    pair_rotated_dims,
)
from tandem.graph import nodes
from tandem.graph.fusion import Fused, Slot, Stage, schedule
from tandem.graph.graph import LOGITS, Graph
from tandem.graph.nodes import Node

Launch = Callable[[int, Mix], None]
"""Given the number of rows, and the attention kernels that they need."""


class Buffers:
    """For one stage of every graph. Each norm has its own squares; see `kernels/norm.py`."""

    def __init__(self, rows: int, norms: int, device: torch.device) -> None:
        rows = triton.cdiv(rows, 16) * 16
        self.squares = torch.zeros(max(norms, 1), rows, dtype=torch.float64, device=device)
        self.of: Callable[[Slot], torch.Tensor] = cache(
            lambda slot: torch.zeros(rows, slot.width, dtype=torch.bfloat16, device=device)
        )


@dataclass(frozen=True)
class Kernels:
    """What the graphs of one backend share."""

    launch: Launcher
    step: Step
    rows: Rows
    pool: Pool
    places: Places
    images: Images
    attention: Attention
    recurrence: Recurrence
    matmuls: Matmuls
    experts: Callable[[Sizes], Experts]
    hosted: Hosted | None
    sampler: Sampler
    drafts: Drafts
    weights: PackedWeights
    adapters: Adapters
    body: Buffers
    tail: Buffers


class Lowered:
    """A graph as two lists of launches. Making it packs the weights."""

    def __init__(self, kernels: Kernels, graph: Graph) -> None:
        plan, logits = schedule(graph), graph.outputs.get(LOGITS)
        self.graph = graph
        body = _StageLowering(kernels, plan.body, kernels.body, logits)
        self.buffers = body.buffers
        self.body = [body.begin(), *body.launches()]
        self.tail: list[Launch] = []
        if logits:
            tail = _StageLowering(kernels, plan.tail, kernels.tail, logits)
            self.tail = [tail.gather(plan.gathered, body.buffers), *tail.launches()]


class _StageLowering:
    def __init__(
        self, kernels: Kernels, stage: Stage, buffers: Buffers, logits: Node | None
    ) -> None:
        self._kernels, self._ops, self._logits = kernels, stage.ops, logits
        self._launch, self._weights, self._results = kernels.launch, kernels.weights, stage.results
        first = next((op for op in stage.ops if not isinstance(op.node, nodes.Input)), None)
        self._embed = first if first and isinstance(first.node, nodes.Embed) else None
        """Its first kernel does this too."""
        fused_away = {part for op in stage.ops for part in op.projections[1:]}
        self.buffers = {
            node: kernels.sampler.logits if node is logits else buffers.of(slot)
            for node, slot in stage.slots.items()
            if node not in fused_away
        }
        self._all_squares = buffers.squares
        self._in_tail = in_tail = buffers is kernels.tail
        self._marks = kernels.sampler.positions[:, 0] if in_tail else kernels.places.slots[0]
        """Negative for the rows that are padding."""
        norms = [op.norm for op in stage.ops if op.norm]
        self._squares = dict(zip(norms, buffers.squares, strict=False))

        # A matmul can finish the norm of its input. Anything else needs it finished beforehand.
        whole = set(stage.results)
        for op in stage.ops:
            if isinstance(op.node, nodes.Embed) and op.norm and op is not self._embed:
                whole.add(op.norm)
            finishes = op.projections or isinstance(op.node, _MATMULS)
            whole.update(op.reads[1:] if finishes and op.node is not logits else op.reads)
        self._unfinished: dict[Node, Unfinished] = {
            norm: Unfinished(self._squares[norm], norm.eps) for norm in norms if norm not in whole
        }

    def launches(self) -> list[Launch]:
        groups: list[list[Fused]] = []
        for op in self._ops:
            if groups and self._can_share_kernel([*groups[-1], op]):
                groups[-1].append(op)
            else:
                groups.append([op])
        found, last_read = [], {x: group for group in groups for op in group for x in op.reads}
        for group in groups:
            op = group[0]
            if isinstance(op.node, rowwise.ROWWISE):
                later = {x for x, reader in last_read.items() if reader is not group}
                found.append(self._rowwise(group, {*later, *self._results}))
            elif len(group) > 1:
                found.append(self._joined_linears([op.node for op in group]))
            elif op is not self._embed and not isinstance(op.node, nodes.Input):
                found.append(self._lower(op))
            if op.norm and op.norm not in self._unfinished:
                found.append(self._norm(op.norm))
        return found

    def _can_share_kernel(self, ops: list[Fused]) -> bool:
        """Of neighbours. Linears can if they have one input, and results that are only stored."""
        if any(
            op.add or op.node in self._results for op in ops if isinstance(op.node, nodes.Linear)
        ):
            return False
        kinds = {
            (node.x, node.matrix.weight.dtype) if _is_plain_linear(node) else node
            for node in (op.node for op in ops)
        }
        return len(kinds) == 1 or rowwise.can_share_kernel([op.node for op in ops])

    def begin(self) -> Launch:
        """Clears the sums of squares, finds each token's slots and rotations, and embeds it."""
        squares, op = self._all_squares, self._embed
        own = {"squares": squares, "squares_stride": squares.stride(0), "NORMS": len(squares)}
        if op and op.norm:
            own |= {"norm": self._norm_weight(op.norm), "normed": self.buffers[op.norm]}
        embed = self._embedding(
            op.node if op else None, first=True, **own, **self._kernels.places.arguments
        )
        norm = (own["norm"], own["normed"], squares[0]) if op and op.norm else ()
        splice = partial(self._kernels.images.splice, self.buffers[op.node] if op else None, *norm)
        return _in_turn(embed, lambda rows, mix: splice())

    def _embedding(self, node: Node | None, **own: Any) -> Launch:
        rows, step = self._kernels.rows, self._kernels.step.tokens
        unused = dict.fromkeys(
            ["table", "norm", "lags", "residual", "normed", "squares", "squares_stride"]
        )
        given: dict[str, Any] = unused | dict.fromkeys(["ropes", "rotations", "slots"], ())
        given |= {"SCALE": 1.0, "HIDDEN": 1, "NORMS": 1, "num_warps": 8} | own
        if isinstance(node, nodes.Embed):
            table, layout = operand(self._weights.vocabulary(node.table))
            given |= {"table": table, "residual": self.buffers[node], **layout}
            given |= {"SCALE": node.scale, "HIDDEN": node.width}
        arguments = step, rows.data, rows.stride, rows.tokens_at
        return lambda tokens, mix: self._launch(embed_kernel, (tokens,), *arguments, **given)

    def gather(self, values: list[Node], sources: dict[Node, torch.Tensor]) -> Launch:
        copies = tuple((sources[x], self.buffers[x], tl.constexpr(x.width)) for x in values)
        squares = self._all_squares
        return lambda count, mix: self._launch(
            gather_kernel,
            (count,),
            self._kernels.sampler.positions,
            copies,
            squares,
            squares.stride(0),
            NORMS=len(squares),
            num_warps=8,
            first=True,
        )

    def _lower(self, op: Fused) -> Launch:
        node, buffers = op.node, self.buffers
        match node:
            case nodes.Embed():
                return self._embedding(node)
            case nodes.Concat():
                both, out = (buffers[node.left], buffers[node.right]), buffers[node]
                return self._in_torch(lambda n: torch.cat([x[:n] for x in both], 1, out=out[:n]))
            case nodes.Linear():
                return self._linear(node, op)
            case nodes.GatedLinear():
                matrix = self._weights.gated(node.gate, node.up)
                args = buffers[node], gating(node.glu)
                parts = [(node.gate_delta, node.width), (node.up_delta, node.width)]
                return self._matmul(node.x, matrix, "gated", args, parts=parts, arrange=alternate)
            case nodes.Experts():
                return self._experts(node, op)
            case nodes.Attention():
                return self._attention(node, op.projections)
            case nodes.ShortConv():
                return self._kernels.recurrence.convolution(node, self._weights, buffers)
            case nodes.DeltaRule():
                return self._kernels.recurrence.delta_rule(node, self._weights, buffers)
        raise NotImplementedError(node)

    def _rowwise(self, ops: list[Fused], wanted: Collection[Node]) -> Launch:
        run = [op.node for op in ops]
        launch = rowwise.rowwise(self._launch, run, self.buffers, wanted, self._norm_weight)
        return lambda rows, mix: launch(rows)

    def _joined_linears(self, run: list[Node]) -> Launch:
        parts = list(filter(_is_plain_linear, run))
        firsts = itertools.accumulate((part.width for part in parts), initial=0)
        targets = tuple(
            (self.buffers[part], tl.constexpr(first), tl.constexpr(part.width))
            for part, first in zip(parts, firsts, strict=False)
        )
        matrix = self._weights.joined([part.matrix for part in parts])
        return self._matmul(parts[0].x, matrix, "spread", targets)

    def _norm_weight(self, node: nodes.Norm) -> torch.Tensor:
        return self._weights.vector(node.weight) * node.scale

    def _norm(self, node: nodes.Norm) -> Launch:
        arguments = self.buffers[node.x], self._norm_weight(node), node.eps, self.buffers[node]
        return lambda rows, mix: self._launch(
            rms_norm_kernel, (rows,), *arguments, HIDDEN=node.width, num_warps=8
        )

    def _add_and_norm(self, op: Fused) -> tuple:
        assert op.add and op.norm
        residual, normed = self.buffers[op.add], self.buffers[op.norm]
        return residual, self._norm_weight(op.norm), normed, self._squares[op.norm]

    def _linear(self, node: nodes.Linear, op: Fused) -> Launch:
        matrix = self._weights.linear(node.matrix, node.role)
        matmul = partial(self._matmul, node.x, matrix, parts=[(node.delta, node.width)])
        if op.add:
            return matmul("add", self._add_and_norm(op), node.scale)
        out = self.buffers[node]
        # Only a bare store keeps logits in float32.
        bare = matrix.bias is None and matrix.scales is None and node.scale == 1 and not node.delta
        name = "store" if bare and node is self._logits else "linear"
        multiply = matmul(name, (out, out.stride(0)), node.scale)
        if not node.softcap:
            return multiply
        cap = rowwise.softcap(self._launch, out, node.width, node.softcap)
        return _in_turn(multiply, lambda rows, mix: cap(rows))

    def _experts(self, node: nodes.Experts, op: Fused) -> Launch:
        weights, routing, kernels = self._weights, node.routing, self._kernels
        if hosted := kernels.hosted:
            gated, down = (Matrix(torch.empty(0, t[0].shape[1])) for t in (node.up, node.down))
        else:
            gated, down = weights.stacked(node.gate, node.up), weights.stacked(node.down)
        if node.biases:
            *both, down.bias = (weights.vector(bias).flatten() for bias in node.biases)
            gated.bias = alternate(both)
        vectors = routing.bias, routing.choice_bias, routing.expert_scales
        mixture = Mixture(
            Matrix(weights.table(routing.router)),
            gated,
            down,
            routing.renormalise,
            routing.scoring == "sigmoid",
            tuple(weights.vector(vector) if vector else None for vector in vectors),
            node.glu,
            partial(hosted.run, hosted.host.layers[node]) if hosted else None,
        )
        experts = kernels.experts(
            Sizes(len(node.up), routing.top_k, node.up[0].shape[0], node.width)
        )
        if op.add:
            name, args = "add", self._add_and_norm(op)
        else:
            name, args = "linear", (self.buffers[node], self.buffers[node].stride(0))
        x, factor = self.buffers[node.x], None if node.scale == 1 else node.scale
        epilogue = Epilogue(name, args, self._unfinished.get(node.x), factor=factor)
        routed = self.buffers[node.router_input] if node.router_input else None
        return lambda rows, mix: experts.run(x, rows, self._marks, mixture, epilogue, routed)

    def _matmul(
        self,
        x: Node,
        matrix: Matrix,
        name: str,
        args: tuple,
        scale: float = 1,
        width: int | None = None,
        parts: Sequence[Part] = (),
        arrange: Arrange = torch.cat,
    ) -> Launch:
        epilogue = Epilogue(
            name, args, self._unfinished.get(x), width, None if scale == 1 else scale
        )
        matmuls, values = self._kernels.matmuls, self.buffers[x]
        matmuls.prepare(matrix)
        adapters, steps = self._kernels.adapters, list[Launch]()
        if delta := next((delta for delta, _ in parts if delta), None):
            slots = adapters.add(parts, arrange, len(values))
            row_slots = self.buffers[delta.slots] if delta.slots else None
            steps.append(
                lambda rows, mix: adapters.run(slots, values, row_slots, rows, self._in_tail)
            )
            epilogue = replace(epilogue, deltas=adapters.deltas)
        return _in_turn(*steps, lambda rows, mix: matmuls.run(values, rows, matrix, epilogue))

    def _attention(self, node: nodes.Attention, projections: tuple[nodes.Linear, ...]) -> Launch:
        kernels, matmuls, spec = self._kernels, self._kernels.matmuls, node.spec
        pool, out, queries = kernels.pool, self.buffers[node], self.buffers[node.q]
        norms, width = None, spec.head_dim if node.head_norms or spec.value_norm else None
        if node.head_norms:
            norms = torch.cat(list(map(self._weights.vector, node.head_norms)))
            norms = pair_rotated_dims(norms, spec.head_dim)
        if not projections:  # The queries' own buffer may have later readers.
            queries = self._kernels.body.of(Slot(node.width, -1))
        # The attention kernels divide scores by the root of the head size.
        factor = spec.scale and spec.scale * spec.head_dim**0.5
        key_scale, value_scale = pool.scales(node)
        if key_scale != 1:
            factor = (factor or 1.0) * key_scale
        sizes = map(tl.constexpr, (spec.heads, spec.kv_heads, spec.head_dim))
        places = kernels.places.rotations(spec), kernels.places.slots[pool.layout.kv[node].table]
        growth = spec.query_growth and (kernels.step.tokens, *spec.query_growth)
        args = norms, *places, queries, pool.layers[node], *sizes, spec.norm_eps, factor
        args += tl.constexpr(pool.gap(node)), tl.constexpr(spec.value_norm), growth
        args += ((pool.saturated, 1 / key_scale, 1 / value_scale) if pool.watched else None,)

        if projections:
            matrix = self._weights.qkv([part.matrix for part in projections], spec.head_dim)
            adapted = [(part.delta, part.width) for part in projections]
            arrange = partial(arrange_qkv, head_dim=spec.head_dim)
            steps = [
                self._matmul(projections[0].x, matrix, "rotate", args, 1, width, adapted, arrange)
            ]
        else:
            parts = [self.buffers[part] for part in node.inputs.values()]
            joined = matmuls.scratch_of(sum(part.shape[1] for part in parts))
            epilogue = Epilogue("rotate", args, width=width)

            def join(rows: int) -> None:
                turned = [x[:rows].unflatten(1, (-1, 2, spec.head_dim // 2)).mT for x in parts[:2]]
                values = (x[:rows] for x in parts[2:])
                torch.cat([*(x.flatten(1) for x in turned), *values], 1, out=joined[:rows])

            steps = [self._in_torch(join), lambda rows, mix: matmuls.finish(joined, rows, epilogue)]

        if node.stores_only:
            return _in_turn(*steps)
        sinks = self._weights.vector(node.sinks) if node.sinks else None
        steps.append(partial(kernels.attention.run, node, queries, sinks, out))
        steps.append(lambda rows, mix: kernels.images.look_ahead(node, queries, out))
        if value_scale != 1:
            restore = Epilogue("linear", (out, out.stride(0)), factor=value_scale)
            steps.append(lambda rows, mix: matmuls.finish(out, rows, restore))
        return _in_turn(*steps)

    def _in_torch(self, run: Callable[[int], object]) -> Launch:
        def launch(rows: int, mix: Mix) -> None:
            if self._launch.runs:
                run(rows)

        return launch


def _in_turn(*steps: Launch) -> Launch:
    def launch(rows: int, mix: Mix) -> None:
        for step in steps:
            step(rows, mix)

    return launch


def _is_plain_linear(node: Node) -> TypeGuard[nodes.Linear]:
    if not isinstance(node, nodes.Linear):
        return False
    return node.role == "matrix" and node.scale == 1 and not (node.softcap or node.delta)


_MATMULS = nodes.Linear | nodes.GatedLinear | nodes.Experts
