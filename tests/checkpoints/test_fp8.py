"""Checkpoints in the compressed-tensors FP8 format."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.driver import Driver
from tests.support.oracle import assert_matches_transformers, random_tokens
from tests.support.refusal import load
from tests.support.tiny import VOCAB


def scheme(strategy="channel", **weights):
    weights = {"type": "float", "num_bits": 8, "symmetric": True, "strategy": strategy} | weights
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "ignore": ["lm_head"],
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
    }


def quantize(folder, strategy, **replaced):
    """Rewrites the folder's projections as FP8, and returns the tensors that they decode to."""
    decoded = {k: t.float() for k, t in load_file(folder / "model.safetensors").items()}
    stored = {name: tensor.bfloat16() for name, tensor in decoded.items()}
    for name in [name for name in decoded if name.endswith("proj.weight")]:
        largest = decoded[name].abs().amax(1, keepdim=True)
        scale = ((largest if strategy == "channel" else largest.amax(0)) / 440).bfloat16()
        stored[name] = (decoded[name] / scale).to(torch.float8_e4m3fn)
        stored[f"{name}_scale"] = scale
        stored[name.replace("weight", "input_scale")] = torch.ones(1)
        decoded[name] = stored[name].float() * scale
    stored = {name: tensor for name, tensor in (stored | replaced).items() if tensor is not None}
    save_file(stored, folder / "model.safetensors")
    return decoded


@pytest.mark.parametrize("strategy", ["channel", "tensor"])
def test_logits_match_the_decoded_weights(device, edited, tiny_model, tmp_path, strategy):
    folder = edited(quantization_config=scheme(strategy))
    save_file(quantize(folder, strategy), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text((tiny_model("llama") / "config.json").read_text())
    token_ids = random_tokens(340, VOCAB)
    # Or a GPU may round many rows to FP8 as well, as tests/backends/cuda/test_packed.py checks.
    logits = Driver(folder, device, deterministic=device == "cuda").sequence_logits(
        token_ids, [300, 30, *[1] * 10]
    )
    for part in (slice(300), slice(300, 330), slice(330, None)):
        assert_matches_transformers(logits[part], tmp_path, token_ids, part)


def test_what_says_nothing_of_the_weights_passes(edited):
    folder = edited(quantization_config=scheme("channel"))
    unread = "k_scale", "v_zero_point", "k_proj.output_scale", "rotary_emb.cos_cached"
    names = [f"model.layers.0.self_attn.{name}" for name in unread]
    quantize(folder, "channel", **{name: torch.ones(1) for name in names})
    assert not {tensor.name for tensor in load(folder).graph().weights} & set(names)


def test_the_layout_of_ministral_3_loads(edited):
    config = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    folder, module = edited(quantization_config=config), "model.layers.0.mlp.down_proj"
    scale = torch.tensor(0.25, dtype=torch.bfloat16)
    parts = {"weight_scale": None, "weight_scale_inv": scale, "activation_scale": scale * 3}
    quantize(folder, "tensor", **{f"{module}.{name}": part for name, part in parts.items()})
    [weight] = (t for t in load(folder).graph().weights if t.name == f"{module}.weight")
    codes = load_file(folder / "model.safetensors")[f"{module}.weight"]
    assert (weight.floats() == codes.float().numpy() / 4).all()
