"""Splitting a model's reply into reasoning, content and tool calls, as it is written."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from tandem.text.reading import Reader, Reading
from tandem.text.tool_formats import Tool, ToolFormat

THINK, END_THINK = "<think>", "</think>"

Thinking = Literal["never", "maybe", "already"]
"""Whether a reply starts with reasoning. "already" means that the prompt opened it."""
PartKind = Literal["reasoning", "content", "call"]


@dataclass(frozen=True, kw_only=True)
class ReplyShape:
    """What one request's replies may hold."""

    thinking: Thinking = "never"
    tool_format: ToolFormat | None = None
    tools: Mapping[str, Tool] = field(default_factory=dict)
    single_call: bool = False


@dataclass(slots=True)
class Part:
    """A run of one kind of text. A call's text is its arguments."""

    kind: PartKind
    text: str
    starts: bool
    """False if it continues the part before."""
    name: str = ""
    call_id: str = ""


class ReplyParser:
    """Whitespace that only sets markers apart is dropped. A reply without any is left as it is."""

    def __init__(self, shape: ReplyShape) -> None:
        self.tools = shape.tools
        self.calls = 0
        self._shape = shape
        self._plain = shape.thinking == "never" and shape.tool_format is None
        self._reader = Reader()
        self._reading = self._read()
        self._found: list[Part] = []
        self._open: PartKind | None = None
        self._space = ""
        self._after_marker = False
        self._needs_arguments = False

    def feed(self, text: str, last: bool = False) -> list[Part]:
        if self._plain:
            self._add("content", text)
        else:
            self._reader.unread += text
            self._reader.ended = last
            next(self._reading, None)
        found, self._found = self._found, []
        return found

    def start_call(self, name: str) -> None:
        self._end_part()
        self.calls += 1
        if self._shape.tool_format and not (self._shape.single_call and self.calls > 1):
            self._found.append(Part("call", "", True, name, self._shape.tool_format.new_call_id()))
            self._open, self._needs_arguments = "call", True

    def add_arguments(self, text: str) -> None:
        if text and self._open == "call":
            self._needs_arguments = False
            self._add("call", text)

    def _read(self) -> Reading[None]:
        reader, form = self._reader, self._shape.tool_format
        thinks = self._shape.thinking == "already"
        if self._shape.thinking == "maybe" and not (thinks := (yield from reader.accept(THINK))):
            self._add_prose("content", "".join(reader.taken))
        if thinks:
            self._end_part()
            yield from reader.until([END_THINK], lambda text: self._add_prose("reasoning", text))
            self._end_part()

        if form and form.may_be_bare:
            yield from self._read_calls(form, "")
        openers = [form.opener] if form else []
        while (yield from reader.until(openers, lambda text: self._add_prose("content", text))):
            assert form
            yield from self._read_calls(form, form.opener)
        if not self.calls:
            self._add("content", self._space)

    def _read_calls(self, form: ToolFormat, opener: str) -> Reading[None]:
        while True:
            calls = self.calls
            self._reader.taken.clear()
            yield from form.read(self._reader, self)
            if self.calls == calls:
                self._add_prose("content", opener + "".join(self._reader.taken))
                return
            self._end_part()
            if not form.may_be_bare:
                return
            opener = ""

    def _add_prose(self, kind: PartKind, text: str) -> None:
        """Holds trailing whitespace back, since a marker may follow it."""
        if self._after_marker and self._open != kind:
            text = text.lstrip()
        if body := text.rstrip():
            self._add(kind, self._space + body)
            self._space = ""
        self._space += text[len(body) :]

    def _add(self, kind: PartKind, text: str) -> None:
        if not text:
            return
        if self._found and self._open == kind:
            self._found[-1].text += text
        else:
            self._found.append(Part(kind, text, self._open != kind))
        self._open = kind

    def _end_part(self) -> None:
        if self._needs_arguments:
            self.add_arguments("{}")
        self._open, self._space, self._after_marker = None, "", True
