"""A GGUF file gives the logits of the checkpoint that it was made from."""

import subprocess
import sys

import gguf
import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, models

from tandem.checkpoints.checkpoint import open_checkpoint
from tests.support.driver import Driver
from tests.support.gguf_files import write_gguf
from tests.support.oracle import (
    assert_equals_transformers,
    assert_matches_transformers,
    random_tokens,
    rms,
    transformers_logits,
)
from tests.support.refusal import load
from tests.support.tiny import RECIPES, SLOW_NAMES, VOCAB

TOKENS = random_tokens(120, VOCAB)


@pytest.mark.parametrize("name", [*RECIPES, *SLOW_NAMES])
def test_each_family(tiny_model, tmp_path, name):
    path = write_gguf(tiny_model(name), tmp_path / "tiny.gguf")
    logits = Driver(path, "portable").sequence_logits(TOKENS)
    assert_equals_transformers(logits, tiny_model(name), TOKENS)


@pytest.mark.slow
def test_a_plain_launch_imports_nothing_for_grids_or_grammars(tiny_model, tmp_path):
    path = write_gguf(tiny_model("llama"), tmp_path / "tiny.gguf", "Q8_0")
    Tokenizer(models.WordLevel({"a": 0}, "a")).save(str(tmp_path / "tokenizer.json"))
    script = f"""
import sys, tandem
tandem.LLM({str(path)!r}, tokenizer={str(tmp_path)!r}, device="cpu").generate("a", use_tqdm=False)
print(*sys.modules)
"""
    imported = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {"gguf", "yaml", "ssl", "tandem.distributed.transport"}.isdisjoint(imported)


def stored(path):
    return {t.name: np.array(t.data) for t in gguf.GGUFReader(path).tensors}


@pytest.mark.parametrize("fused", [["weight"], ["weight", "bias"]])
def test_fused_queries_keys_and_values(tiny_model, tmp_path, fused):
    folder, changes = tiny_model("llama-biases-f32"), {}
    tensors = stored(write_gguf(folder, tmp_path / "apart.gguf"))
    for kind in fused:
        names = [f"blk.1.attn_{part}.{kind}" for part in "qkv"]
        changes[f"blk.1.attn_qkv.{kind}"] = np.concatenate([tensors[name] for name in names])
        changes |= dict.fromkeys(names)
    path = write_gguf(folder, tmp_path / "fused.gguf", tensors=changes)
    assert_equals_transformers(Driver(path, "portable").sequence_logits(TOKENS), folder, TOKENS)


def test_any_bias_that_a_file_has_is_used(device, tiny_model, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model("llama-biases-f32"))
    for name, parameter in model.named_parameters():
        parameter.data *= not name.endswith("bias") or "o_proj" in name
    model.save_pretrained(tmp_path)
    zeros = [
        name for name, t in stored(write_gguf(tmp_path, tmp_path / "a")).items() if not t.any()
    ]
    head_bias = np.linspace(-1, 1, VOCAB, dtype=np.float32)
    changes = dict.fromkeys(zeros) | {"output.bias": head_bias}
    driver = Driver(write_gguf(tmp_path, tmp_path / "b.gguf", tensors=changes), device)
    assert len(zeros) == 12
    assert_matches_transformers(driver.sequence_logits(TOKENS) - head_bias, tmp_path, TOKENS)


@pytest.mark.parametrize(
    ("settings", "magnitude", "context"),
    [
        ({"type": "yarn", "factor": 4.0, "yarn_attn_factor": 0.878}, 1.1386, 4096),
        ({"type": "yarn", "factor": 4.0, "attn_factor": 0.5}, 0.5693, 4096),
        ({"attn_factor": 0.5}, 0.5, 1024),
        ({"type": "linear", "factor": 4.0}, 1, 4096),
        ({"type": "none", "factor": 4.0}, 1, 1024),
    ],
)
def test_rope_is_scaled_as_llama_cpp_scales_it(tiny_model, tmp_path, settings, magnitude, context):
    metadata = {f"llama.rope.scaling.{key}": value for key, value in settings.items()}
    config = load(write_gguf(tiny_model("llama"), tmp_path / "t.gguf", metadata=metadata)).config
    assert config.attention_spec().rope.magnitude == pytest.approx(magnitude, abs=1e-4)
    assert config.context_length == context


@pytest.mark.parametrize("part", [1, 3])
def test_a_split_file_by_any_of_its_parts(tiny_model, tmp_path, part):
    write_gguf(tiny_model("llama3-9to3"), tmp_path / "tiny.gguf", "BF16", part_tensors=8)
    driver = Driver(tmp_path / f"tiny-0000{part}-of-00003.gguf", "portable")
    assert_equals_transformers(driver.sequence_logits(TOKENS), tiny_model("llama3-9to3"), TOKENS)


@pytest.mark.parametrize("type_name", ["F16", "Q8_0"])
def test_every_backend_runs_a_file(device, tiny_model, tmp_path, type_name):
    folder, kind = tiny_model("llama3-9to3"), gguf.GGMLQuantizationType[type_name]
    logits = Driver(write_gguf(folder, tmp_path / "t.gguf", type_name), device).sequence_logits(
        TOKENS
    )
    # The oracle gets the same rounded weights, so that only the backend's own error counts.
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for matrix in (parameter.data for parameter in model.parameters() if parameter.ndim == 2):
        matrix.numpy()[:] = gguf.dequantize(gguf.quantize(matrix.numpy(), kind), kind)
    model.save_pretrained(tmp_path)
    if (device, type_name) == ("cpu", "Q8_0"):
        # It rounds activations to 8 bits too, which may cost as much as rounding the weights did.
        exact = transformers_logits(tmp_path, TOKENS)
        assert rms(logits - exact) <= rms(exact - transformers_logits(folder, TOKENS))
    else:
        assert_matches_transformers(logits, tmp_path, TOKENS)


@pytest.mark.parametrize("type_name", ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1"])
def test_blocks_come_in_transformers_row_order(tiny_model, tmp_path, type_name):
    folder, kind = tiny_model("llama3-9to3"), gguf.GGMLQuantizationType[type_name]
    path = write_gguf(folder, tmp_path / "tiny.gguf", type_name)
    stored, tensor = (load(model).graph().attention[1].k.matrix.weight for model in (folder, path))
    original = stored.read().astype(np.float32)
    assert tensor.dtype == type_name
    np.testing.assert_array_equal(tensor.read(), gguf.quantize(original, kind))
    np.testing.assert_array_equal(tensor.floats(), gguf.dequantize(tensor.read(), kind))


def test_sampling_defaults(tiny_model, tmp_path):
    metadata = {"general.sampling.temp": 0.6, "general.sampling.top_k": 20}
    path = write_gguf(tiny_model("llama"), tmp_path / "tiny.gguf", metadata=metadata)
    generation = open_checkpoint(str(path)).generation
    assert (generation["temperature"], generation["top_k"]) == (0.6, 20)
