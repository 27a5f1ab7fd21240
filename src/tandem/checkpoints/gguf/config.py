"""GGUF metadata, restated as transformers' config.json and generation_config.json."""

from collections.abc import Mapping
from typing import Any

from tandem.checkpoints.fields import Fields
from tandem.checkpoints.files import brief
from tandem.checkpoints.types import Tensor

# Mistral's files say "llama".
_ARCHITECTURES = ("llama", "qwen2", "qwen3")
_REQUIRED = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "max_position_embeddings": "context_length",
}
_OPTIONAL = {
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
}
_ROPE = {
    "rope_theta": "rope.freq_base",
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "attention_factor": "rope.scaling.yarn_attn_factor",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "truncate": "rope.scaling.yarn_truncate",
}
_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def stored_architecture(metadata: Fields) -> str:
    name = metadata.text("general.architecture")
    if name not in _ARCHITECTURES:
        raise metadata.error(
            f"architecture {brief(name)} is not supported; these are: {', '.join(_ARCHITECTURES)}"
        )
    if metadata.integer(f"{name}.expert_count", 2**31, 0, least=0):
        raise metadata.error("mixture-of-experts models are not supported")
    return name


def model_config(metadata: Fields, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    name = stored_architecture(metadata)
    if "token_embd.weight" not in tensors:
        raise metadata.error("tensor token_embd.weight is missing")
    config: dict[str, Any] = {
        "model_type": name,
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_q.bias" in tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
        "rope_parameters": _rope_parameters(metadata, name),
        **{ours: metadata.integer(f"{name}.{key}", 2**31) for ours, key in _REQUIRED.items()},
        **_numbers(metadata, name, _OPTIONAL),
    }
    head_dim = config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
    for key in (f"{name}.rope.dimension_count", f"{name}.attention.value_length"):
        if metadata.integer(key, 2**31, head_dim) != head_dim:
            raise metadata.error(f"{key} differs from the head size, which is not supported")
    if name == "llama" and (
        window := metadata.integer("llama.attention.sliding_window", 2**31, 0, least=0)
    ):
        config |= {"model_type": "mistral", "sliding_window": window}
        config.setdefault("num_key_value_heads", config["num_attention_heads"])
    return config


def sampling_defaults(metadata: Fields) -> dict[str, Any]:
    # Rounding undoes their trip through float32, which turns 0.6 into 0.6000000238.
    stored = _numbers(metadata, "general.sampling", _SAMPLING)
    return {name: round(value, 6) for name, value in stored.items()}


def _rope_parameters(metadata: Fields, name: str) -> dict[str, Any]:
    parameters = _numbers(metadata, name, {"factor": "rope.scale_linear"})
    parameters |= _numbers(metadata, name, _ROPE)
    # In llama.cpp a factor with no type is linear, and a factor of 0 is none.
    kind = metadata.text(f"{name}.rope.scaling.type", "linear")
    unscaled = kind == "none" or (kind == "linear" and not parameters.get("factor"))
    return parameters | {"rope_type": "default" if unscaled else kind}


def _numbers(metadata: Fields, prefix: str, keys: dict[str, str]) -> dict[str, Any]:
    numbers = {}
    for ours, key in keys.items():
        value = metadata.get(f"{prefix}.{key}")
        if isinstance(value, int | float):
            numbers[ours] = value
        elif value is not None:
            raise metadata.error(f"{prefix}.{key} must be one number, not {brief(value)}")
    return numbers
