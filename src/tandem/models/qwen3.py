"""Qwen3: each query head and key head is RMS-normalised before it is rotated."""

from tandem.backends.ops import Ops
from tandem.models.decoder import Layer, LayerWeights


def pack_layer(weights: LayerWeights, ops: Ops) -> Layer:
    size, bias = weights.config.head_dim, weights.config.attention_bias
    head_norms = weights.norm("self_attn.q_norm", size), weights.norm("self_attn.k_norm", size)
    return weights.pack(ops, qkv_bias=bias, output_bias=bias, head_norms=head_norms)
