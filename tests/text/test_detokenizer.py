import random

import tokenizers

from tandem.text.detokenizer import Detokenizer
from tandem.text.tokenizer import Tokenizer


def pieces(tokenizer, token_ids, hidden=frozenset()):
    detokenizer = Detokenizer(tokenizer, hidden)
    return [*map(detokenizer.push, token_ids), detokenizer.flush()]


def test_any_ids_give_the_librarys_text(tokenizer):
    rng = random.Random(0)
    for _ in range(500):
        token_ids = [rng.randrange(rng.choice([300, tokenizer.size])) for _ in range(12)]
        assert "".join(pieces(tokenizer, token_ids)) == tokenizer.decode(token_ids)
        shown = pieces(tokenizer, token_ids, tokenizer.special_ids)
        assert "".join(shown) == tokenizer.decode(token_ids, skip_special_tokens=True)


def test_a_character_is_held_until_it_is_whole(tokenizer):
    token_ids = tokenizer.encode("🦒")
    assert pieces(tokenizer, token_ids) == ["", "", "🦒", ""]
    assert pieces(tokenizer, token_ids[:2]) == ["", "", "\ufffd"]


def test_sentencepiece_keeps_the_space_between_prompt_and_answer(sentencepiece):
    assert "".join(pieces(sentencepiece, sentencepiece.encode("ab  a\n歪"))) == " ab  a\n歪"


def test_a_tokenizer_without_a_decoder_and_an_id_beyond_it():
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, "a"))
    assert pieces(Tokenizer(backend, {}), [1, 0, 7]) == [" b", " a", "", ""]
