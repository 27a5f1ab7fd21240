"""Rotary frequencies for each kind of RoPE scaling, from transformers' parameters."""

import math

import numpy as np

from tandem.checkpoints.fields import Fields
from tandem.checkpoints.files import brief
from tandem.checkpoints.types import Rope

MAX_CONTEXT = 1 << 25


def read_rope(fields: Fields, head_dim: int, context: int) -> tuple[Rope, int]:
    """The rotation, and the context length that it allows."""
    kind = fields.text("rope_type", fields.get("type", "default"))
    if fields.positive("partial_rotary_factor", 1.0) != 1.0:
        raise fields.error("a partial_rotary_factor other than 1 is not supported")
    theta = fields.positive("rope_theta", 10000.0)
    if theta <= 1:
        raise fields.error(f"rope_theta must be above 1, not {theta}")
    frequencies = theta ** (-np.arange(0, head_dim, 2) / head_dim)
    original = fields.integer("original_max_position_embeddings", MAX_CONTEXT, context)

    # Every scaling slows some share of each frequency by the factor, and keeps the rest.
    kept: np.ndarray | float
    magnitude = 1.0
    if kind == "default":
        factor, kept = 1.0, 1.0
    elif kind == "linear":
        factor, kept = fields.positive("factor"), 0.0
    elif kind == "llama3":
        factor = fields.positive("factor")
        kept = _llama3_share(fields, turns=original * frequencies / math.tau)
    elif kind == "yarn":
        factor = fields.positive("factor", context / original)
        kept = _yarn_share(fields, head_dim, theta, original)
        magnitude = _yarn_magnitude(fields, factor)
        # Qwen's instructions add YaRN to a config and leave max_position_embeddings as it was.
        context = min(max(context, int(original * factor)), MAX_CONTEXT)
    else:
        raise fields.error(
            f"RoPE type {brief(kind)} is not supported; default, linear, llama3 and yarn are"
        )
    scaled = frequencies * (kept + (1 - kept) / factor)
    return Rope(inverse_frequencies=scaled.astype(np.float32), magnitude=magnitude), context


def _llama3_share(fields: Fields, turns: np.ndarray) -> np.ndarray:
    low, high = fields.positive("low_freq_factor"), fields.positive("high_freq_factor")
    if high < low:
        raise fields.error("high_freq_factor must not be below low_freq_factor")
    return np.clip((turns - low) / max(high - low, 1e-9), 0, 1)


def _yarn_share(fields: Fields, head_dim: int, theta: float, original: int) -> np.ndarray:
    def pair_that_turns(times: float) -> float:
        return head_dim / 2 * math.log(original / (times * math.tau), theta)

    first = pair_that_turns(fields.positive("beta_fast", 32))
    last = pair_that_turns(fields.positive("beta_slow", 1))
    if fields.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_dim - 1)
    return 1 - np.clip((np.arange(head_dim // 2) - first) / (last - first or 1e-3), 0, 1)


def _yarn_magnitude(fields: Fields, factor: float) -> float:
    def growth(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    usual = growth(1)
    if fields.get("mscale") and fields.get("mscale_all_dim"):
        usual = growth(fields.positive("mscale")) / growth(fields.positive("mscale_all_dim"))
    return fields.positive("attention_factor", usual, most=100)
