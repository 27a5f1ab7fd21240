import json
import shutil
from pathlib import Path

import pytest

from tandem.checkpoints.checkpoint import open_checkpoint
from tandem.errors import CheckpointError
from tandem.text.tokenizer import load_tokenizer


@pytest.fixture
def load(real_model, tmp_path):
    """The real tokenizer, from a folder without a model, with some files replaced."""

    def with_files(files):
        shutil.copy(Path(real_model) / "tokenizer.json", tmp_path)
        for name, content in files.items():
            text = content if isinstance(content, str) else json.dumps(content)
            (tmp_path / name).write_bytes(text.encode())
        return load_tokenizer(open_checkpoint(real_model), str(tmp_path))

    return with_files


def test_a_lone_surrogate_is_replaced(tokenizer):
    assert tokenizer.encode("a\ud83d") == tokenizer.encode("a\ufffd")


def test_a_template_file_wins_even_with_a_bom_and_crlf(load):
    loaded = load(
        {"tokenizer_config.json": {"chat_template": "old"}, "chat_template.jinja": "\ufeffa\r\nb"}
    )
    assert loaded.chat_templates == {"default": "a\nb"}


def test_named_templates_and_tokens_that_only_the_config_lists(load):
    config = {
        "chat_template": [
            {"name": "default", "template": "a"},
            {"name": "tool_use", "template": "b"},
        ],
        "added_tokens_decoder": {"49152": {"content": "<|new|>", "special": True}},
        "eos_token": {"content": "<|new|>"},
    }
    loaded = load({"tokenizer_config.json": config})
    assert loaded.chat_templates == {"default": "a", "tool_use": "b"}
    assert loaded.encode("<|new|>") == [loaded.eos_token_id] == [loaded.size - 1] == [49152]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tokenizer.json", '{"model": '),
        ("tokenizer.json", "version https://git-lfs.github.com/spec/v1"),
        ("tokenizer_config.json", {"eos_token": 2}),
        ("tokenizer_config.json", {"chat_template": [1]}),
    ],
)
def test_a_damaged_file_is_named(load, name, content):
    with pytest.raises(CheckpointError, match=name) as raised:
        load({name: content})
    assert "\n" not in str(raised.value)
