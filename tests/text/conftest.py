import pytest
import tokenizers

from tandem.checkpoints.checkpoint import open_checkpoint
from tandem.text.tokenizer import Tokenizer, load_tokenizer


@pytest.fixture(scope="session")
def tokenizer(real_model):
    return load_tokenizer(open_checkpoint(real_model))


@pytest.fixture(scope="session")
def sentencepiece():
    """Built as Llama 2's and Mistral's are: a leading space, byte fallback and special markers."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += ["▁", "a", "b", "▁a", "▁ab"]
    vocabulary = {piece: i for i, piece in enumerate(pieces)}
    model = tokenizers.models.BPE(vocabulary, [("▁", "a"), ("▁a", "b")], byte_fallback=True)
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = tokenizers.decoders
    backend.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1, 0)]
    )
    markers = ["[TOOL_CALLS]", "[ARGS]", "<|python_tag|>", "<think>", "</think>", "<tool_call>"]
    backend.add_special_tokens(["<s>", "</s>", *markers])
    return Tokenizer(backend, {"bos_token": "<s>", "eos_token": {"content": "</s>"}})
