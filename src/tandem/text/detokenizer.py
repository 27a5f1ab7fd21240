"""Token ids to text, one token at a time."""

import codecs

from tandem.text.tokenizer import Tokenizer


class Detokenizer:
    """Holds back the bytes of an unfinished character, so that none is ever split."""

    __slots__ = ("_bytes", "_hidden", "_pending", "_texts")

    def __init__(self, tokenizer: Tokenizer, hidden_ids: frozenset[int] = frozenset()) -> None:
        self._texts = tokenizer.token_texts
        self._bytes = tokenizer.token_bytes
        self._hidden = hidden_ids
        self._pending = b""

    def push(self, token_id: int) -> str:
        if token_id in self._hidden:
            return ""
        text = self._texts[token_id]
        if text is None or self._pending:
            data = self._pending + self._bytes[token_id]
            text, used = codecs.utf_8_decode(data, "replace", False)
            self._pending = data[used:]
        return text

    def flush(self) -> str:
        """At the end of the text: U+FFFD if it ends inside a character."""
        pending, self._pending = self._pending, b""
        return pending.decode(errors="replace")
