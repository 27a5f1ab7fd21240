"""Llama 2 and 3.x, and the many models of their shape, such as SmolLM2."""

from tandem.backends.ops import Ops
from tandem.models.decoder import Layer, LayerWeights


def pack_layer(weights: LayerWeights, ops: Ops) -> Layer:
    bias = weights.config.attention_bias
    return weights.pack(ops, qkv_bias=bias, output_bias=bias, ffn_bias=weights.config.ffn_bias)
