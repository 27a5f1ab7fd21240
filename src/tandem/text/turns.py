"""Remembers the token ids of a conversation's turns, so that only the new ones are tokenized."""

import re
import sys
import threading
from array import array
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from operator import itemgetter
from typing import Any

import cachetools
import tokenizers

from tandem.text.markers import Span
from tandem.text.tokenizer import Tokenizer

_LEAST_TURN = 1024
"""Characters. Shorter turns are joined to the next."""
_LEAST_TURNS = 8
"""A shorter text takes 2 ms, and keeping it makes the tokenizer's small allocations slower."""
_MOST_BYTES = 1 << 25


class TurnCache:
    """A tokenizer splits a text at its added tokens first, so no merge crosses one.

    May be called from any thread.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        borders = _sure_borders(list(tokenizer.added_tokens.values()))
        self._border = re.compile("|".join(map(re.escape, borders)) or "(?!)")
        self._turns: Any = cachetools.LRUCache(_MOST_BYTES, itemgetter(1))
        self._lock = threading.Lock()

    def encode(
        self, text: str, add_special_tokens: bool, literal: Sequence[Span], salt: str
    ) -> list[int]:
        """As `Tokenizer.encode`. Its speed tells nothing about the texts of another `salt`."""
        tokenizer = self._tokenizer
        if len(text) <= _LEAST_TURNS * _LEAST_TURN:
            return tokenizer.encode(text, add_special_tokens, literal)
        ends = [end for _, end in literal]
        token_ids = array("I", tokenizer.leading_ids * add_special_tokens)
        for start, end in pairwise(self._cuts(text, literal, ends)):
            inside = literal[bisect_right(ends, start) : bisect_right(ends, end)]
            spans = tuple((first - start, last - start) for first, last in inside)
            token_ids += self._encode_turn(text[start:end], spans, salt)
        return token_ids.tolist() + tokenizer.trailing_ids * add_special_tokens

    def _cuts(self, text: str, literal: Sequence[Span], ends: list[int]) -> list[int]:
        """They depend only on the text before them, and so stay as a conversation grows."""
        cuts, at = [0], _LEAST_TURN
        while found := self._border.search(text, at):
            following = bisect_right(ends, found.start())
            if following < len(ends) and literal[following][0] < found.end():
                at = found.end()
            else:
                cuts.append(found.start())
                at = found.start() + _LEAST_TURN
        return [*cuts, len(text)]

    def _encode_turn(self, text: str, literal: tuple[Span, ...], salt: str) -> "array[int]":
        key = text, literal, salt
        with self._lock:
            if found := self._turns.get(key):
                return found[0]
        token_ids = array("I", self._tokenizer.encode(text, False, literal))
        size = sum(map(sys.getsizeof, (text, token_ids, salt))) + 128 * (2 + len(literal))
        with self._lock, suppress(ValueError):  # It alone is too large to keep.
            self._turns[key] = token_ids, size
        return token_ids


def _sure_borders(added: list[tokenizers.AddedToken]) -> list[str]:
    """The special tokens that start a token of their own wherever they are spelled."""
    inner = {letter for token in added for letter in token.content[1:]}
    fickle = [t.content for t in added if t.normalized or t.lstrip or t.single_word]
    return [
        token.content
        for token in added
        if token.special
        and token.content[:1] in {"<", "["} - inner
        and not any(other.startswith(token.content) for other in fickle)
    ]
