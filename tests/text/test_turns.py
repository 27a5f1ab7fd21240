"""Remembered turns give the ids of the whole text."""

import random

import pytest

from tandem.text import turns
from tandem.text.tokenizer import Tokenizer
from tests.text.test_markers import pieces

WORDS = ["a", "b", " ", "  ", "\n", "<", "<|", "<td>", "<|a|>", "<|b|>", "<|im_start|>", "é\ud83d"]


@pytest.fixture(params=["bytes", "prepend", "first", "always"])
def each_tokenizer(request, tokenizer):
    return tokenizer if request.param == "bytes" else Tokenizer(pieces(request.param), {})


@pytest.fixture
def encoded(monkeypatch):
    """Every text that reaches a tokenizer."""
    texts, encode = [], Tokenizer.encode
    monkeypatch.setattr(Tokenizer, "encode", lambda *a: texts.append(a[1]) or encode(*a))
    return texts


def test_any_text_gets_the_ids_that_it_has_whole(each_tokenizer, monkeypatch, encoded):
    monkeypatch.setattr(turns, "_LEAST_TURN", 6)
    cache, chance = turns.TurnCache(each_tokenizer), random.Random(0)
    for _ in range(300):
        text = "".join(chance.choices(WORDS, k=40))
        edges = sorted(chance.sample(range(len(text)), 2 * chance.randrange(3)))
        literal, special = list(zip(edges[::2], edges[1::2], strict=True)), chance.random() < 0.5
        whole = each_tokenizer.encode(text, special, literal)
        assert cache.encode(text, special, literal, "") == whole
    assert len(encoded) > 900


def test_only_new_turns_are_tokenized_and_salts_share_none(tokenizer, encoded):
    said = [f"<|im_start|>user\n{f'{number} ' * 600}<|im_end|>\n" for number in range(10)]
    cache = turns.TurnCache(tokenizer)
    cache.encode("".join(said[:-1]), False, (), "one")
    for salt, most in ("one", len(said[0]) + 24), ("other", len("".join(said))):
        encoded.clear()
        cache.encode("".join(said), False, (), salt)
        assert most - 24 <= len("".join(encoded)) <= most


def test_the_least_recent_turns_make_room(tokenizer, monkeypatch, encoded):
    monkeypatch.setattr(turns, "_MOST_BYTES", 100_000)
    cache = turns.TurnCache(tokenizer)
    for letter in "abacab":
        cache.encode(f"{letter} " * 6000, False, (), "")
    assert [text[0] for text in encoded] == list("abcb")
