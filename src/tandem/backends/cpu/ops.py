"""Every operation of `backends/ops.py`, recorded into a native program instead of run.

Activations are float32 buffers, one for each role, that all layers share.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tandem.backends.backend import Limits
from tandem.backends.cpu.device import native, open_device
from tandem.backends.cpu.packing import Packer
from tandem.backends.ops import Activations, Linear, Packed
from tandem.checkpoints.types import ModelConfig, Tensor
from tandem.options import EngineOptions


@dataclass(frozen=True)
class QkvWeights:
    matrices: tuple[Packed, ...]
    head_norms: tuple[np.ndarray, ...]


@dataclass(frozen=True)
class Qkv:
    buffers: tuple[Activations, ...]
    head_norms: tuple[np.ndarray, ...]
    """Applied on the way into attention, together with the rotation."""


@dataclass(frozen=True)
class Stream:
    residual: Activations
    normalised: Activations


@dataclass(frozen=True)
class LayerCache:
    pool: Any
    layer: int
    window: int | None


class CpuOps:
    recording: Any
    """The native program that operations are appended to."""

    def __init__(self, config: ModelConfig, limits: Limits, options: EngineOptions) -> None:
        self.config = config
        self.limits = limits
        self.device = open_device(options.threads)
        self._packer = Packer(self.device, options)
        self._buffers: dict[tuple[str, int], Activations] = {}

    def pack_norm(self, weight: Tensor) -> np.ndarray:
        return self._packer.vector(weight)

    def pack_vocabulary(self, embedding: Tensor, head: Tensor | None) -> tuple[Packed, Packed]:
        table = self._packer.matrix(embedding, vocabulary=True)
        return table, table if head is None else self._packer.matrix(head, vocabulary=True)

    def pack_qkv(
        self, q: Linear, k: Linear, v: Linear, head_norms: tuple[Tensor, Tensor] | None = None
    ) -> QkvWeights:
        norms = tuple(map(self._packer.vector, head_norms or (None, None)))
        return QkvWeights(tuple(map(self.pack_linear, (q, k, v))), norms)

    def pack_gated(self, gate: Linear, up: Linear) -> tuple[Packed, Packed]:
        return self.pack_linear(gate), self.pack_linear(up)

    def pack_linear(self, linear: Linear) -> Packed:
        return self._packer.matrix(linear.weight, linear.bias)

    def embed(self, embedding: Packed, norm: np.ndarray) -> Stream:
        residual = self._buffer("residual", self.config.hidden_size)
        self.recording.embed(embedding, residual)
        return self._normalise(residual, norm)

    def qkv(self, stream: Stream, weights: QkvWeights) -> Qkv:
        pairs = [
            (matrix, self._buffer(role, matrix.outputs))
            for role, matrix in zip("qkv", weights.matrices, strict=True)
        ]
        products = [native.Product(matrix, None, out) for matrix, out in pairs]
        self.recording.multiply(stream.normalised, products, add=False)
        return Qkv(tuple(out for _, out in pairs), weights.head_norms)

    def attend(self, qkv: Qkv, cache: LayerCache) -> Activations:
        out = self._buffer("attended", self.config.heads * self.config.head_dim)
        window = min(cache.window or self.limits.context, self.limits.context)
        self.recording.attend(
            cache.pool,
            cache.layer,
            window,
            *qkv.buffers,
            *qkv.head_norms,
            self.config.norm_eps,
            out,
        )
        return out

    def gated(self, stream: Stream, weights: tuple[Packed, Packed]) -> Activations:
        gate, up = weights
        out = self._buffer("gated", up.outputs)
        self.recording.multiply(stream.normalised, [native.Product(up, gate, out)], add=False)
        return out

    def add_linear(
        self, stream: Stream, x: Activations, weights: Packed, norm: np.ndarray
    ) -> Stream:
        self.recording.multiply(x, [native.Product(weights, None, stream.residual)], add=True)
        return self._normalise(stream.residual, norm)

    def head(self, stream: Stream, weights: Packed) -> Activations:
        picked = native.Buffer(self.limits.rows, self.config.hidden_size)
        logits = native.Buffer(self.limits.rows, weights.outputs)
        self.recording.pick(stream.normalised, picked)
        self.recording.multiply(picked, [native.Product(weights, None, logits)], add=False)
        return logits

    def _normalise(self, residual: Activations, norm: np.ndarray) -> Stream:
        normalised = self._buffer("normalised", self.config.hidden_size)
        self.recording.normalise(residual, norm, self.config.norm_eps, normalised)
        return Stream(residual, normalised)

    def _buffer(self, role: str, width: int) -> Activations:
        if (role, width) not in self._buffers:
            self._buffers[role, width] = native.Buffer(self.limits.step_tokens, width)
        return self._buffers[role, width]
