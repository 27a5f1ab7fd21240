"""Reading text that is still arriving.

A parser is a generator that yields whenever it needs more, so it reads like one for a whole string,
and what it finds cannot depend on where the text was cut.
"""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from tandem.text.stops import undecided_tail

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

_JSON_STRUCTURE = re.compile(r'["{}\[\]]')
_STRING_STRUCTURE = re.compile(r'["\\]')
_SCALAR_END = re.compile(r"[\s,\]}<]")


class Reader:
    def __init__(self) -> None:
        self.unread = ""
        self.ended = False
        self.taken: list[str] = []
        """Everything read since it was last cleared, for a parser that changes its mind."""

    def take(self, count: int) -> str:
        text, self.unread = self.unread[:count], self.unread[count:]
        self.taken.append(text)
        return text

    def peek(self) -> Reading[str]:
        """Skips whitespace, and shows the next character. Empty at the end."""
        while True:
            self.take(len(self.unread) - len(self.unread.lstrip()))
            if self.unread or self.ended:
                return self.unread[:1]
            yield

    def accept(self, marker: str) -> Reading[bool]:
        """Skips whitespace, then `marker` if that comes next."""
        yield from self.peek()
        while len(self.unread) < len(marker) and marker.startswith(self.unread) and not self.ended:
            yield
        return self.unread.startswith(marker) and bool(self.take(len(marker)))

    def until(self, markers: Sequence[str], sink: Sink) -> Reading[str | None]:
        """Passes on the text before the first of `markers`, and skips it. None at the end."""
        while True:
            if hits := [(at, m) for m in markers if (at := self.unread.find(m)) >= 0]:
                at, marker = min(hits)
                sink(self.take(at))
                return self.take(len(marker))
            sink(
                self.take(len(self.unread) if self.ended else undecided_tail(self.unread, markers))
            )
            if self.ended:
                return None
            yield

    def json_value(self, sink: Sink) -> Reading[None]:
        """Passes on one value as it is written, finding its end without checking the rest."""
        if (yield from self.peek()) not in ('"', "{", "["):
            yield from self._before(_SCALAR_END, sink)
            return
        depth, in_string = 0, False
        while mark := (
            yield from self._before(_STRING_STRUCTURE if in_string else _JSON_STRUCTURE, sink)
        ):
            while mark == "\\" and len(self.unread) < 2 and not self.ended:
                yield
            sink(self.take(2 if mark == "\\" else 1))
            in_string ^= mark == '"'
            depth += (mark in "{[") - (mark in "}]")
            if depth == 0 and not in_string:
                return

    def _before(self, pattern: re.Pattern[str], sink: Sink) -> Reading[str | None]:
        while not (match := pattern.search(self.unread)):
            sink(self.take(len(self.unread)))
            if self.ended:
                return None
            yield
        sink(self.take(match.start()))
        return match[0]
