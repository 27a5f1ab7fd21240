"""What only the portable backend has: a choice of torch device and of number type."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tandem.errors import OptionError
from tests.support.driver import Driver
from tests.support.oracle import assert_matches_transformers, random_tokens
from tests.support.tiny import VOCAB

TOKENS = random_tokens(600, VOCAB)


@pytest.mark.parametrize(
    "options", [{"dtype": "bfloat16"}, {"dtype": "float16"}, {"kv_cache_dtype": "float16"}], ids=str
)
def test_the_16_bit_types_that_a_gpu_would_use(tiny_model, options):
    driver = Driver(tiny_model("qwen3"), "portable", step_tokens=600, **options)
    assert driver.backend.page_bytes == 2 * 16 * 2 * 128 * 2
    logits = driver.sequence_logits(TOKENS, [597, 1, 2])
    assert_matches_transformers(logits, tiny_model("qwen3"), TOKENS)


def test_no_tensor_has_a_type_that_mps_lacks(tiny_model):
    folder, seen = tiny_model("qwen2-yarn-window"), set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **(kwargs or {}))
            seen.update(t.dtype for t in (*args, result) if isinstance(t, torch.Tensor))
            return result

    with Watch():
        Driver(folder, "portable").sequence_logits(TOKENS[:20], [19, 1])
    assert seen == {torch.float32, torch.int64, torch.bool}


@pytest.mark.parametrize(
    ("device", "options", "cause"),
    [
        ("portable:abacus", {}, "torch cannot use device 'abacus'"),
        ("portable:cuda:99", {}, "torch cannot use device 'cuda:99'"),
        ("portable", {"dtype": "int3"}, "no dtype 'int3'"),
        ("portable", {"kv_cache_dtype": "fp8"}, "no kv_cache_dtype 'fp8'"),
        ("portable", {"quantization": "q8_0"}, "no quantization 'q8_0'"),
        ("portable", {"deterministic": True}, "cannot be deterministic"),
    ],
    ids=range(6),
)
def test_what_it_cannot_honour(tiny_model, device, options, cause):
    with pytest.raises(OptionError, match=cause) as caught:
        Driver(tiny_model("llama"), device, **options)
    assert "\n" not in str(caught.value)
