"""From transformers' config.json to a `ModelConfig`."""

from dataclasses import dataclass
from typing import Any

from tandem.checkpoints.fields import Fields
from tandem.checkpoints.files import brief
from tandem.checkpoints.fp8 import check_quantization
from tandem.checkpoints.rope import MAX_CONTEXT, read_rope
from tandem.checkpoints.types import ModelConfig

MAX_VOCAB = 1 << 21
MAX_LAYERS = 1024
_MAX_WIDTH = 1 << 18
_MAX_HEADS = 1024
_MAX_HEAD_DIM = 1024
_MAX_PARAMETERS = 2 * 10**12


@dataclass(frozen=True)
class Family:
    class_name: str
    defaults: dict[str, Any]
    """What transformers assumes for a field that the file leaves out."""
    windowed: bool = True


_QWEN = {
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "use_sliding_window": False,
    "max_window_layers": 28,
}
# By `model_type`, which also names the family's module in `tandem.models`.
FAMILIES = {
    "llama": Family("LlamaForCausalLM", {"max_position_embeddings": 2048}, windowed=False),
    "mistral": Family(
        "MistralForCausalLM",
        {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    ),
    "qwen2": Family("Qwen2ForCausalLM", _QWEN),
    "qwen3": Family("Qwen3ForCausalLM", _QWEN | {"head_dim": 128}),
}


def read_config(stored: Fields) -> ModelConfig:
    architecture = _architecture(stored)
    family = FAMILIES[architecture]
    fields = Fields({**family.defaults, **stored.values}, stored.source)
    check_quantization(fields)
    if (activation := fields.text("hidden_act", "silu")) not in ("silu", "swish"):
        raise fields.error(f"hidden_act {brief(activation)} is not supported; only silu is")

    hidden_size = fields.integer("hidden_size", _MAX_WIDTH)
    heads = fields.integer("num_attention_heads", _MAX_HEADS)
    kv_heads = fields.integer("num_key_value_heads", _MAX_HEADS, heads)
    head_dim = fields.integer("head_dim", _MAX_HEAD_DIM, hidden_size // heads)
    if heads % kv_heads:
        raise fields.error(f"{heads} query heads cannot share {kv_heads} key-value heads evenly")
    if head_dim % 2:
        raise fields.error(f"the head size must be even, not {head_dim}")
    layers = fields.integer("num_hidden_layers", MAX_LAYERS)
    context = fields.integer("max_position_embeddings", MAX_CONTEXT)
    rope, context = read_rope(_rope_fields(fields), head_dim, context)
    config = ModelConfig(
        architecture=architecture,
        vocab_size=fields.integer("vocab_size", MAX_VOCAB),
        hidden_size=hidden_size,
        ffn_size=fields.integer("intermediate_size", _MAX_WIDTH),
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        norm_eps=fields.positive("rms_norm_eps", 1e-6, most=1),
        context_length=context,
        rope=rope,
        windows=_windows(fields, layers) if family.windowed else (None,) * layers,
        tied_head=fields.flag("tie_word_embeddings"),
        attention_bias=fields.flag("attention_bias"),
        ffn_bias=fields.flag("mlp_bias"),
    )
    if (parameters := count_parameters(config)) > _MAX_PARAMETERS:
        raise fields.error(f"these sizes make {parameters:,} parameters, which is absurd")
    return config


def count_parameters(config: ModelConfig) -> int:
    """Of the matrices: norms and biases are too small to matter."""
    attention = 2 * (config.heads + config.kv_heads) * config.head_dim
    vocabulary = config.vocab_size * (1 if config.tied_head else 2)
    return config.hidden_size * (config.layers * (attention + 3 * config.ffn_size) + vocabulary)


def _architecture(fields: Fields) -> str:
    # The class comes first: a classifier or a reward model shares its family's model_type.
    classes = fields.get("architectures")
    named = classes[0] if isinstance(classes, list) and classes else fields.text("model_type")
    for model_type, family in FAMILIES.items():
        if str(named).lower() in (model_type, family.class_name.lower()):
            return model_type
    supported = ", ".join(family.class_name for family in FAMILIES.values())
    raise fields.error(f"architecture {brief(named)} is not supported; these are: {supported}")


def _rope_fields(fields: Fields) -> Fields:
    """transformers 4 wrote rope_theta and rope_scaling; 5 writes both into rope_parameters."""
    scaling = fields.section("rope_scaling") or fields.section("rope_parameters")
    if any(isinstance(value, dict) for value in scaling.values()):
        raise fields.error("RoPE parameters that differ between layers are not supported")
    outer = {key: fields.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    merged = outer | fields.section("rope_parameters") | scaling
    if "type" in scaling and "rope_type" not in scaling:
        merged["rope_type"] = scaling["type"]
    if original := fields.get("original_max_position_embeddings"):
        merged["original_max_position_embeddings"] = original
    return Fields(merged, fields.source)


def _windows(fields: Fields, layers: int) -> tuple[int | None, ...]:
    if not fields.flag("use_sliding_window", True) or fields.get("sliding_window") is None:
        return (None,) * layers
    window = fields.integer("sliding_window", 2**31 - 1)
    kinds = fields.get("layer_types")
    if kinds is None:
        first = fields.integer("max_window_layers", MAX_LAYERS, 0, least=0)
        return tuple(window if layer >= first else None for layer in range(layers))
    known = ("full_attention", "sliding_attention")
    if not isinstance(kinds, list) or len(kinds) != layers or any(k not in known for k in kinds):
        raise fields.error(f"layer_types must give {' or '.join(known)} for all {layers} layers")
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)
