"""Models in quantized safetensors formats, against the same weights decoded to float32."""

import json

import pytest
import torch
from safetensors.torch import load_file

from tandem.errors import OptionError
from tests.support.driver import Driver
from tests.support.oracle import random_tokens, rms
from tests.support.quantized import FP8, SCHEMES, Draw, parts_of, requantized, save
from tests.support.refusal import assert_refused, load
from tests.support.tiny import VOCAB

TOKENS, CHUNKS = random_tokens(24, VOCAB), [19, 4, 1]


def assert_alike(folder, reference, device, **options):
    """The CPU rounds activations to eight bits, and CUDA to BF16."""
    found = Driver(folder, device, **options).sequence_logits(TOKENS, CHUNKS)
    expected = Driver(reference, "portable", **options).sequence_logits(TOKENS)
    bound = 1e-5 if device == "portable" else 0.04
    if device == "cuda":  # A tiny recurrent model is further off than that in any BF16.
        rounded = Driver(reference, "portable", dtype="bfloat16", **options).sequence_logits(TOKENS)
        bound = max(bound, 1.5 * rms(rounded - expected) / rms(expected))
    for rows in (slice(19), slice(19, 23), slice(23, None)):
        assert rms(found[rows] - expected[rows]) < bound * rms(expected)


@pytest.mark.parametrize(
    ("name", "scheme"),
    [
        ("llama", "awq"),
        ("qwen2", "gptq-ordered"),
        ("qwen3", "nvfp4"),
        ("phi3", "w4a16-zeros"),
        ("qwen3-moe", "fp8-blocks"),
        ("qwen3-moe", "w4a16"),
    ],
)
def test_logits_match_the_decoded_weights(device, tiny_model, tmp_path, name, scheme):
    assert_alike(*requantized(tiny_model(name), scheme, tmp_path), device)


def test_modelopts_mixed_precision(device, tiny_model, tmp_path):
    """As Qwen3.6 is published: FP8 with one scale a matrix, but NVFP4 in the MLPs and the head."""
    source, stored = tiny_model("qwen3.5"), {}
    for name, tensor in load_file(source / "model.safetensors").items():
        module = name.removesuffix(".weight")
        if "visual" in name or not module.endswith(("_proj", "_qkv", "_z", "lm_head")):
            stored[name] = tensor
        elif "attn" in name:
            scale = tensor.float().abs().max() / 448
            stored |= {name: (tensor / scale).to(FP8), f"{name}_scale": scale}
        else:
            stored |= parts_of("nvfp4-modelopt", *tensor.shape, tensor.float().std().item(), module)
    config = json.loads((source / "config.json").read_text())
    scheme = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
    save(tmp_path, stored, config | {"quantization_config": scheme})
    assert {"F8_E4M3", "NVFP4"} < {tensor.dtype for tensor in load(tmp_path).graph().weights}
    assert_alike(tmp_path, tmp_path, device)


def test_gpt_oss_in_mxfp4(device, tiny_model, tmp_path):
    source = tiny_model("gpt-oss")
    config, tensors = json.loads((source / "config.json").read_text()), {}
    for name, tensor in load_file(source / "model.safetensors").items():
        if not name.endswith("_proj"):
            tensors[name] = tensor
            continue
        (experts, inputs, outputs), draw = tensor.shape, Draw(name)
        tensors[f"{name}_blocks"] = draw.bytes(experts, outputs, inputs // 32, 16)
        exponent = 125 + int(tensor.float().std().log2())
        tensors[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), exponent).byte()
    save(tmp_path, tensors, config | {"quantization_config": {"quant_method": "mxfp4"}})
    assert_alike(tmp_path, tmp_path, device)


@pytest.mark.parametrize("scheme", ["awq", "nvfp4", "fp8"])
def test_random_weights_are_quantized_as_the_config_says(device, tiny_model, tmp_path, scheme):
    config = json.loads((tiny_model("llama") / "config.json").read_text())
    save(tmp_path, {}, config | {"quantization_config": SCHEMES[scheme][0]})
    driver = Driver(tmp_path, device, load_format="dummy")
    matrices = [tensor for tensor, role in driver.graph.weights.items() if role == "matrix"]
    assert all(tensor.format and 0.01 < tensor.floats().std() < 0.04 for tensor in matrices)
    assert 0 < rms(driver.sequence_logits(TOKENS)) < 10


def test_each_expert_has_its_own_activation_order(device, tiny_model, tmp_path):
    """A token takes every expert, so that rounding cannot change its route."""
    folders = requantized(tiny_model("qwen3-moe-odd"), "gptq-ordered", tmp_path)
    assert_alike(*folders, device, hf_overrides='{"num_experts_per_tok": 3}')


def test_a_gate_in_an_order_of_its_own_is_refused(tiny_model, tmp_path):
    folder, _ = requantized(tiny_model("qwen3-moe"), "gptq-ordered", tmp_path)
    tensors = load_file(folder / "model.safetensors")
    name = next(name for name in tensors if name.endswith("experts.2.gate_proj.g_idx"))
    config = json.loads((folder / "config.json").read_text())
    with pytest.raises(OptionError, match="a gate whose activation order"):
        Driver(save(tmp_path, tensors | {name: tensors[name].flip(0)}, config), "cpu")


@pytest.mark.parametrize("name", ["llama3-9to3", "granite-moe"])
def test_quantizing_at_load_is_the_same_on_a_gpu(gpu, tiny_model, name):
    on_gpu, on_cpu, exact = (
        Driver(tiny_model(name), device, quantization=kind).sequence_logits(TOKENS, CHUNKS)
        for device, kind in ((gpu, "q4_0"), ("cpu", "q4_0"), ("cpu", None))
    )
    assert rms(on_gpu - on_cpu) < 0.3 * rms(on_cpu - exact)


def test_a_caches_scales_are_read_and_a_bad_one_is_named(tiny_model, tmp_path):
    source, layer = tiny_model("llama"), "model.layers.1.self_attn"
    config = json.loads((source / "config.json").read_text())
    tensors = load_file(source / "model.safetensors")
    tensors[f"{layer}.k_scale"] = torch.tensor([0.01, 0.03])
    tensors[f"{layer}.v_proj.v_scale"] = torch.tensor(3.0).bfloat16()
    layers = load(save(tmp_path, tensors, config)).graph().attention
    assert [node.kv_scales for node in layers[:2]] == [(1, 1), (1 / 16, 8)]
    tensors[f"{layer}.k_scale"] = torch.tensor(torch.nan)
    assert_refused(save(tmp_path, tensors, config), f"{layer}.k_scale is nan")
