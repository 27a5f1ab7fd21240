"""Keeping the markers in a caller's text from becoming the tokens that structure a conversation."""

import secrets
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

from tandem.text.conversation import Call
from tandem.text.fitting.entries import Entry
from tandem.text.markers import Span
from tandem.text.tokenizer import Tokenizer

_SEAL = f"{secrets.randbits(96):029}"
"""Goes inside a marker while the template runs. No filter or quoting changes digits."""


class Guard:
    def __init__(self, tokenizer: Tokenizer, own_markers: Collection[str]) -> None:
        """`own_markers` are those that the model writes, and that its instructions may show it."""
        self._tokenizer = tokenizer
        self._own_markers = own_markers

    def sealed(self, value: Any) -> Any:
        """After one search of everything, which nearly always finds nothing."""
        texts: list[str] = []

        def noted(text: str, role: str) -> str:
            texts.append(text)
            return text

        _mapped(value, noted, "")
        found = self._tokenizer.marker_spans("\n".join(texts))
        return _mapped(value, self._sealed_text, "") if found else value

    def _sealed_text(self, text: str, role: str) -> str:
        allowed = self._own_markers if role in ("system", "assistant") else ()
        spans = self._tokenizer.marker_spans(text)
        cuts = [start + 1 for start, end in spans if text[start:end] not in allowed]
        return _SEAL.join(text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True))


def unsealed(prompt: str) -> tuple[str, list[Span]]:
    """The prompt as it should read, and the places where a marker must stay text."""
    pieces, spans, at = prompt.split(_SEAL), [], 0
    for piece in pieces[:-1]:
        at += len(piece)
        spans.append((at - 1, at))
    return "".join(pieces), spans


def _mapped(value: Any, change: Callable[[str, str], str], role: str) -> Any:
    """With every string changed. Only an entry's own words have its role."""
    if isinstance(value, str):
        return change(value, role)
    if isinstance(value, (list, tuple)):
        return [_mapped(own, change, "") for own in value]
    if isinstance(value, Entry):
        names = ("name", "reasoning", "calls", "results", "call_id", "extra")
        fields = {n: _mapped(own, change, "") for n in names if (own := getattr(value, n))}
        text = change(value.text, value.role)
        return replace(value, text=text, **fields) if fields or text != value.text else value
    if isinstance(value, Call):
        return Call(*_mapped((value.name, value.arguments, value.id), change, ""))
    if isinstance(value, Mapping):
        return {_mapped(k, change, ""): _mapped(v, change, "") for k, v in value.items()}
    return value
