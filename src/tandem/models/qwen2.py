"""Qwen2 and Qwen2.5: queries, keys and values have biases."""

from tandem.backends.ops import Ops
from tandem.models.decoder import Layer, LayerWeights


def pack_layer(weights: LayerWeights, ops: Ops) -> Layer:
    return weights.pack(ops, qkv_bias=True)
