"""What published checkpoints have that those which transformers has just saved lack."""

import json
import shutil
from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.driver import Driver
from tests.support.gguf_files import write_gguf
from tests.support.oracle import (
    assert_equals_transformers,
    assert_matches_transformers,
    random_tokens,
    transformers_logits,
)
from tests.support.refusal import assert_refused, load
from tests.support.tiny import CONTEXT, SLOW, VOCAB, build_tiny

pytestmark = pytest.mark.slow

TOKENS = random_tokens(60, VOCAB)


@pytest.fixture
def changed(tiny_model, tmp_path):
    """`fields` go to the text model's config, and None removes one."""

    def make(name, tensors=dict, **fields):
        folder = shutil.copytree(tiny_model(name), tmp_path / name)
        config = json.loads((folder / "config.json").read_text())
        text = config.get("text_config", config)
        text |= fields
        for key in [key for key, value in fields.items() if value is None]:
            del text[key]
        (folder / "config.json").write_text(json.dumps(config))
        save_file(tensors(load_file(folder / "model.safetensors")), folder / "model.safetensors")
        return folder

    return make


def logits(model, device="portable", **options):
    return Driver(model, device, **options).sequence_logits(TOKENS, [50, 1, 9])


def stacked(tensors):
    for name in [name for name in tensors if name.endswith("experts.0.down_proj.weight")]:
        stem = name.removesuffix("0.down_proj.weight")
        gate, up, down = (
            torch.stack([tensors.pop(f"{stem}{n}.{part}_proj.weight") for n in range(12)])
            for part in ("gate", "up", "down")
        )
        tensors |= {f"{stem}gate_up_proj": torch.cat([gate, up], 1), f"{stem}down_proj": down}
    assert any(name.endswith("gate_up_proj") for name in tensors)
    return tensors


def plus(*names):
    return lambda tensors: tensors | {name: torch.ones(3) for name in names}


def renamed(old, new):
    def rename(tensors):
        assert any(name.startswith(old) for name in tensors)
        return {name.replace(old, new): tensor for name, tensor in tensors.items()}

    return rename


_GEMMA3_OF_TRANSFORMERS_4 = {
    "layer_types": None,
    "rope_parameters": None,
    "rope_local_base_freq": 1e3,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
_GEMMA4_HEADS = {"per_layer_config": None, "global_head_dim": 128, "num_global_key_value_heads": 1}


@pytest.mark.parametrize(
    ("name", "tensors", "fields"),
    [
        ("qwen3.5", plus("mtp.fc.weight", "mtp.layers.0.mlp.up_proj.weight"), {}),
        ("qwen3.5-moe", stacked, {"intermediate_size": None}),
        ("gemma3", dict, _GEMMA3_OF_TRANSFORMERS_4),
        ("gemma3", renamed("language_model.model.", "model.language_model."), {}),
        ("gemma4-moe", dict, _GEMMA4_HEADS),
        ("gemma4-small", plus("model.language_model.layers.4.self_attn.k_proj.weight"), {}),
        ("lfm2", dict, {"layer_types": None, "full_attn_idxs": [1]}),
        ("lfm2", dict, {"intermediate_size": None, "block_ff_dim": 352}),
        ("smollm3", dict, {"no_rope_layers": None, "layer_types": None}),
    ],
)
def test_other_ways_to_store_the_same_model(changed, tiny_model, name, tensors, fields):
    assert_equals_transformers(logits(changed(name, tensors, **fields)), tiny_model(name), TOKENS)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3.5", {"attention_bias": True, "linear_value_head_dim": 48, "layer_types": None}),
        ("qwen3-next", {"mlp_only_layers": [1], "norm_topk_prob": False}),
        ("lfm2", {"conv_bias": True, "conv_L_cache": 4, "block_ffn_dim_multiplier": 1.5}),
        ("lfm2-moe", {"routed_scaling_factor": 2.5, "use_expert_bias": False}),
        ("gpt-oss", {"swiglu_limit": 2.0, "swiglu_alpha": 1.0}),
        ("smollm3", {"use_sliding_window": True, "sliding_window": 20}),
    ],
)
def test_settings_that_no_published_checkpoint_has(tmp_path, name, options):
    recipe = SLOW[name]
    build_tiny(replace(recipe, options=recipe.options | options)).save_pretrained(tmp_path)
    assert_equals_transformers(logits(tmp_path), tmp_path, TOKENS)


def test_gguf_with_joined_inputs_and_a_prediction_head(tiny_model, tmp_path):
    folder, changes = tiny_model("qwen3.5"), {"blk.4.nextn.enorm.weight": np.ones(128, "f4")}
    stored = {t.name: t.data for t in gguf.GGUFReader(write_gguf(folder, tmp_path / "a")).tensors}
    for joined, parts in {
        "attn_qkv_gate": ("attn_qkv", "attn_gate"),
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    }.items():
        names = [f"blk.2.{part}.weight" for part in parts]
        changes[f"blk.2.{joined}.weight"] = np.concatenate([stored[name] for name in names])
        changes |= dict.fromkeys(names)
    metadata = {
        "qwen35.block_count": 5,
        "qwen35.nextn_predict_layers": 1,
        "qwen35.attention.recurrent_layers": [True, False, True, True, False],
    }
    path = write_gguf(folder, tmp_path / "b", metadata=metadata, tensors=changes)
    assert_equals_transformers(logits(path), folder, TOKENS)


@pytest.mark.parametrize("as_gguf", [False, True])
def test_longrope_takes_its_long_factors_only_for_a_context_that_needs_them(
    tiny_model, tmp_path, as_gguf
):
    folder, token_ids = tiny_model("phi4"), random_tokens(CONTEXT + 8, VOCAB)
    model = write_gguf(folder, tmp_path / "phi4.gguf") if as_gguf else folder
    assert load(model).config.context_length == CONTEXT
    driver = Driver(model, "portable", context=2 * CONTEXT, max_model_len=2 * CONTEXT)
    assert_equals_transformers(driver.sequence_logits(token_ids, [512, 512, 8]), folder, token_ids)


@pytest.mark.parametrize("name", ["gemma3", "gemma4-moe"])
def test_a_residual_as_large_as_gemmas(device, changed, name):
    def plant(tensors):
        for key in (key for key in tensors if key.endswith("0.post_feedforward_layernorm.weight")):
            tensors[key][100] = 7e5
        for key in (key for key in tensors if key.endswith("model.norm.weight")):
            tensors[key][100] = 0 if "gemma4" in name else -1
        return tensors

    folder = changed(name, plant)
    # Where the planted value passes near zero, its one rounding decides every logit.
    sizes = np.abs(transformers_logits(folder, TOKENS)).mean(1)
    huge = sizes < 5 * np.median(sizes)
    assert_matches_transformers(logits(folder, device)[huge], folder, TOKENS, huge)


@pytest.mark.parametrize(
    ("name", "tensors", "fields", "cause"),
    [
        ("qwen3.5", plus("model.language_model.norm.bias"), {}, "norm.bias' has no place"),
        ("qwen3.5", plus("model.depth_tower.weight"), {}, "depth_tower.weight' has no place"),
        ("qwen3.5", dict, {"layer_types": ["sparse_attention"] * 4}, "layer_types[0]"),
        ("qwen3.5", dict, {"model_type": "qwen4_text"}, "model_type 'qwen4_text'"),
        ("qwen3.5", dict, {"linear_num_key_heads": 4}, "linear_num_key_heads must divide"),
        ("gemma3", dict, {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", dict, {"hidden_activation": "relu"}, "hidden_activation"),
        ("gemma3", dict, {"rope_parameters": {"rope_theta": 5.0}}, "rope_parameters must be"),
        ("gemma4-moe", dict, {"use_bidirectional_attention": "all"}, "use_bidirectional"),
        ("gemma4-moe", dict, {"per_layer_config": {"2": {"hidden_size": 1}}}, "hidden_size"),
        ("gemma4-moe", dict, {"num_kv_shared_layers": 1}, "no full_attention layer with keys"),
        ("gemma4-small", dict, {"vocab_size_per_layer_input": 9}, "vocab_size_per_layer_input"),
        ("lfm2", dict, {"layer_types": ["conv"]}, "layer_types must name all 3"),
        ("smollm3", dict, {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary"),
    ],
)
def test_a_variant_is_refused_by_name(changed, name, tensors, fields, cause):
    assert_refused(changed(name, tensors, **fields), cause)


@pytest.mark.parametrize(
    ("name", "metadata", "cause"),
    [
        ("qwen3.5", {"qwen35.ssm.inner_size": None}, "qwen35.ssm.inner_size is missing"),
        ("lfm2", {"lfm2.attention.head_count_kv": [0, 4]}, "a number for each layer"),
        ("lfm2", {"lfm2.attention.sliding_window": 8}, "sliding_window 8 is not supported"),
        ("lfm2-moe", {"lfm2moe.expert_gating_func": 1}, "expert_gating_func 1 is not supported"),
        ("gemma4-moe", {"gemma4.attention.sliding_window_pattern": [True] * 3}, "a full layer"),
    ],
)
def test_a_gguf_variant_is_refused_by_name(tiny_model, tmp_path, name, metadata, cause):
    assert_refused(write_gguf(tiny_model(name), tmp_path / "tiny.gguf", metadata=metadata), cause)


def test_the_ending_token_of_a_nested_config(changed):
    folder = changed("qwen3.5", eos_token_id=7)
    (folder / "generation_config.json").unlink()
    assert load(folder).eos_token_ids == {7}
