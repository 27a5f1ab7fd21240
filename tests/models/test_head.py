"""The prediction head's graphs, against the published architecture."""

from dataclasses import replace

import numpy as np
import pytest

from tandem.backends.cpu.device import instruction_set
from tandem.backends.pages import PageLayout
from tandem.models.model import Model
from tandem.options import EngineOptions
from tandem.scheduling.plan import TokenRun
from tests.support.driver import Driver
from tests.support.gguf_files import write_gguf
from tests.support.heads import head_logits, head_tensors, write_with_head
from tests.support.oracle import random_tokens, rms
from tests.support.tiny import SLOW, VOCAB, build_tiny

pytestmark = pytest.mark.slow
TOKENS = random_tokens(44, VOCAB)


class HeadDriver(Driver):
    def __init__(self, model, device, **options):
        self.headed = Model.open(EngineOptions(model=str(model))).with_head()
        super().__init__(self.headed.model, device, **options)
        assert PageLayout.of(*self.headed).describe("float16") == self.layout.describe("float16")

    def pieces(self):
        return self.headed

    def guess(self, length, chunks):
        """The head's logits after so many of the tokens, and after each of the next three."""
        head, self.program = self.programs
        self.sequence_logits(TOKENS[: length - 1], chunks)
        self.backend.write_rows([], [], [TokenRun(0, length - 1, TOKENS[length - 1 : length + 3])])
        head.feed(self.program, np.array([chunks[-1] - 1]))
        self.program, found = head, []
        for position in range(length - 1, length + 3):
            found.append(self.logits(self.forward([(0, position, 1)])))
            head.feed(head, np.array([0]))
        return np.concatenate(found)


def assert_guesses_as_published(driver, folder, most):
    for length, chunks in (2, [1]), (41, [17, 1, 22]):
        exact = head_logits(folder, TOKENS[:length], TOKENS[length : length + 3])
        assert rms(driver.guess(length, chunks) - exact) < most * rms(exact)


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3.5-moe", "qwen3-next"])
def test_its_logits_match_plain_pytorch(device, tiny_model, tmp_path, name):
    if device == "cuda" and name != "qwen3.5":
        pytest.skip("in 16 bits, a random router's near ties go either way")
    folder = write_with_head(tiny_model(name), tmp_path)
    most = {"portable": 1e-4, "cpu": 3e-3, "cuda": 4e-2}[device]
    # With BF16 weights these two round the activations too, which would hide a small mistake.
    dtype = "float32" if device == "cpu" and instruction_set() in ("bf16", "amx") else "auto"
    driver = HeadDriver(folder, device, step_tokens=48, dtype=dtype)
    assert_guesses_as_published(driver, folder, most)


def test_the_models_own_logits_keep_their_bits(device, tiny_model, tmp_path):
    # Attention is then the last layer, as it is in the published models.
    two = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    cut = replace(SLOW["qwen3.5"], options=SLOW["qwen3.5"].options | two)
    build_tiny(cut).save_pretrained(tmp_path / "plain")
    folder = write_with_head(tmp_path / "plain", tmp_path / "headed")
    options = {"step_tokens": 48, "deterministic": device != "portable"}
    plain, headed = (
        driver(folder, device, **options).sequence_logits(TOKENS, [40, 1, 3])
        for driver in (Driver, HeadDriver)
    )
    np.testing.assert_array_equal(headed, plain)


def test_in_a_gguf_file(tiny_model, tmp_path):
    folder = write_with_head(tiny_model("qwen3.5"), tmp_path / "model")
    names = {
        "fc": "nextn.eh_proj",
        "pre_fc_norm_embedding": "nextn.enorm",
        "pre_fc_norm_hidden": "nextn.hnorm",
        "norm": "nextn.shared_head_norm",
        "input_layernorm": "attn_norm",
        "post_attention_layernorm": "post_attention_norm",
        "o_proj": "attn_output",
        **{f"{part}_proj": f"attn_{part}" for part in "qkv"},
        **{f"{part}_norm": f"attn_{part}_norm" for part in "qk"},
        **{f"{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    }
    tensors = {
        f"blk.4.{names[name.split('.')[-2]]}.weight": values.numpy() + ("norm" in name)
        for name, values in head_tensors(folder).items()
    }
    metadata = {
        "qwen35.block_count": 5,
        "qwen35.nextn_predict_layers": 1,
        "qwen35.attention.recurrent_layers": [True, False, True, True, False],
    }
    path = write_gguf(folder, tmp_path / "a.gguf", metadata=metadata, tensors=tensors)
    assert_guesses_as_published(HeadDriver(path, "portable"), folder, 1e-4)
