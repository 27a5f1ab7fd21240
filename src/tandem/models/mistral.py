"""Mistral: no biases. Its sliding window reaches `attend` through each layer's cache."""

from tandem.backends.ops import Ops
from tandem.models.decoder import Layer, LayerWeights


def pack_layer(weights: LayerWeights, ops: Ops) -> Layer:
    return weights.pack(ops)
