"""Every operation of `backends/ops.py`, using only what MPS supports.

Products and the KV cache use the compute type. The stream, norms and rotation stay in float32.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

from tandem.backends.ops import Linear
from tandem.checkpoints.types import ModelConfig, Tensor

# Attention's scores for this many queries at a time bound its memory at any context length.
_QUERY_BLOCK = 512


@dataclass(frozen=True)
class Matrix:
    weight: torch.Tensor
    bias: torch.Tensor | None = None

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return functional.linear(x.to(self.weight.dtype), self.weight, self.bias).float()


@dataclass(frozen=True)
class QkvWeights:
    matrices: tuple[Matrix, ...]
    head_norms: tuple[torch.Tensor, ...] | None


@dataclass(frozen=True)
class Stream:
    residual: torch.Tensor
    normalised: torch.Tensor


@dataclass(frozen=True)
class LayerCache:
    keys: torch.Tensor
    """[pages * PAGE_SIZE, kv_heads, head_dim], as are the values."""
    values: torch.Tensor
    window: int | None


@dataclass(frozen=True)
class Run:
    """One request's share of a step."""

    tokens: slice
    slots: torch.Tensor
    """Of every position so far, this step's included."""


@dataclass(frozen=True)
class Step:
    token_ids: torch.Tensor
    positions: torch.Tensor
    slots: torch.Tensor
    runs: list[Run]


class PortableOps:
    step: Step
    """Set before a forward pass."""
    picked: torch.Tensor
    """Indices among the step's tokens, set before the head."""

    def __init__(
        self, config: ModelConfig, context: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.config = config
        self.device = device
        self.dtype = dtype
        self._rope = torch.from_numpy(config.rope.table(context)).to(device)

    def pack_norm(self, weight: Tensor) -> torch.Tensor:
        return self._load(weight, torch.float32)

    def pack_vocabulary(self, embedding: Tensor, head: Tensor | None) -> tuple[Matrix, Matrix]:
        table = self.pack_linear(Linear(embedding))
        return table, table if head is None else self.pack_linear(Linear(head))

    def pack_qkv(
        self, q: Linear, k: Linear, v: Linear, head_norms: tuple[Tensor, Tensor] | None = None
    ) -> QkvWeights:
        norms = tuple(map(self.pack_norm, head_norms)) if head_norms else None
        return QkvWeights(tuple(map(self.pack_linear, (q, k, v))), norms)

    def pack_gated(self, gate: Linear, up: Linear) -> tuple[Matrix, Matrix]:
        return self.pack_linear(gate), self.pack_linear(up)

    def pack_linear(self, linear: Linear) -> Matrix:
        bias = None if linear.bias is None else self._load(linear.bias, self.dtype)
        return Matrix(self._load(linear.weight, self.dtype), bias)

    def embed(self, embedding: Matrix, norm: torch.Tensor) -> Stream:
        residual = embedding.weight[self.step.token_ids].float()
        return Stream(residual, self._rms_norm(residual, norm))

    def qkv(self, stream: Stream, weights: QkvWeights) -> tuple[torch.Tensor, ...]:
        q, k, v = (
            matrix(stream.normalised).unflatten(1, (-1, self.config.head_dim))
            for matrix in weights.matrices
        )
        if weights.head_norms:
            q, k = map(self._rms_norm, (q, k), weights.head_norms)
        return q, k, v

    def attend(self, qkv: tuple[torch.Tensor, ...], cache: LayerCache) -> torch.Tensor:
        q, k, v = qkv
        q = self._rotate(q).to(self.dtype)
        cache.keys[self.step.slots] = self._rotate(k).to(cache.keys.dtype)
        cache.values[self.step.slots] = v.to(cache.values.dtype)
        attended = []
        for run in self.step.runs:
            end = len(run.slots) - len(q[run.tokens])
            for queries in q[run.tokens].split(_QUERY_BLOCK):
                end += len(queries)
                attended.append(self._attend_to(queries, run.slots[:end], cache))
        return torch.cat(attended).flatten(1)

    def gated(self, stream: Stream, weights: tuple[Matrix, Matrix]) -> torch.Tensor:
        gate, up = weights
        return functional.silu(gate(stream.normalised)) * up(stream.normalised)

    def add_linear(
        self, stream: Stream, x: torch.Tensor, weights: Matrix, norm: torch.Tensor
    ) -> Stream:
        residual = stream.residual + weights(x)
        return Stream(residual, self._rms_norm(residual, norm))

    def head(self, stream: Stream, weights: Matrix) -> torch.Tensor:
        return weights(stream.normalised[self.picked])

    def _load(self, tensor: Tensor, dtype: torch.dtype) -> torch.Tensor:
        # torch knows nothing of NumPy's bfloat16, so go through float32, which holds every type.
        values = torch.from_numpy(tensor.floats().astype(np.float32))
        tensor.release()
        return values.to(dtype).to(self.device)

    def _rms_norm(self, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.config.norm_eps) * weight

    def _rotate(self, heads: torch.Tensor) -> torch.Tensor:
        cos, sin = self._rope[self.step.positions].unsqueeze(1).unbind(-1)
        first, second = heads.chunk(2, dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)

    def _attend_to(
        self, queries: torch.Tensor, slots: torch.Tensor, cache: LayerCache
    ) -> torch.Tensor:
        """The queries stand at the last of the positions that `slots` lists."""
        window = cache.window or len(slots)
        slots = slots[max(0, len(slots) - len(queries) - window + 1) :]
        positions = torch.arange(len(slots), device=self.device)
        distance = positions[-len(queries) :, None] - positions
        group = self.config.heads // self.config.kv_heads
        keys, values = (
            stored[slots].to(self.dtype).transpose(0, 1).repeat_interleave(group, dim=0)
            for stored in (cache.keys, cache.values)
        )
        attended = functional.scaled_dot_product_attention(
            queries.transpose(0, 1)[None],
            keys[None],
            values[None],
            attn_mask=(distance >= 0) & (distance < window),
        )
        return attended[0].transpose(0, 1)
