"""One module per family, named by its `model_type`, and written once against `backends/ops.py`."""

import importlib

from tandem.backends.ops import Ops
from tandem.checkpoints.types import ModelConfig, Weights
from tandem.models.decoder import Model

__all__ = ["Model", "build_model"]


def build_model(config: ModelConfig, weights: Weights, ops: Ops) -> Model:
    """Packs every weight into the backend behind `ops`."""
    family = importlib.import_module(f"tandem.models.{config.architecture}")
    return Model(config, weights, ops, family.pack_layer)
