"""How one model converses: its template, and its ways of reasoning and of calling tools."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tandem.errors import OptionError, RequestError
from tandem.text.chat_template import ChatTemplate
from tandem.text.conversation import Call, Conversation, Message, Text, Tool, refusal
from tandem.text.fitting.entries import Entry, gathered
from tandem.text.fitting.fitter import Fitter, TemplateInput
from tandem.text.fitting.guard import Guard, unsealed
from tandem.text.fitting.images import ImageTemplate, marked, tagged
from tandem.text.markers import Span
from tandem.text.replies.formats import CALL_FORMATS, REASONING_FORMATS, CallFormat
from tandem.text.replies.parser import ReplyParser
from tandem.text.replies.shape import ReplyShape
from tandem.text.tokenizer import Tokenizer

# By effort: the nearest of the three levels that every template with levels knows, and the tokens
# of reasoning that it stands for under a template without them.
_EFFORTS = {
    "none": ("low", 0),
    "minimal": ("low", 512),
    "low": ("low", 2048),
    "medium": ("medium", 8192),
    "xhigh": ("high", None),
    "max": ("high", None),
}


@dataclass(frozen=True)
class ChatPrompt:
    text: str
    literal: list[Span]
    """Where the caller's own text spells a marker."""
    images: Sequence[Any] = ()
    """One for each of the model's image markers, as the caller gave it."""


class ChatFormat:
    def __init__(
        self,
        tokenizer: Tokenizer,
        template: str | None = None,
        tool_call_parser: str = "auto",
        reasoning_parser: str = "auto",
        variables: Mapping[str, Any] | None = None,
        opening: Sequence[tuple[str, str]] = (),
        image_marker: str = "",
        why_no_images: str = "only text is supported",
    ) -> None:
        """`variables` are for the template, where a request does not set them.

        `opening` has the roles and texts that begin every conversation. A system message at its
        start gives way to the caller's.
        """
        self._opening = [Message(role, [Text(text)]) for role, text in opening]
        self.variables = variables or {}
        check_parsers(tool_call_parser, reasoning_parser)
        sources = tokenizer.chat_templates if template is None else {"default": template}
        self.template = ChatTemplate(sources, tokenizer.named_tokens)
        if image_marker:
            self.template = ImageTemplate(sources, tokenizer.named_tokens, image_marker)
        self._image_marker, self._why_no_images = image_marker, why_no_images
        self.tokenizer = tokenizer
        self._chosen_calls = CALL_FORMATS.get(tool_call_parser)
        self.reasoning = REASONING_FORMATS.get(reasoning_parser)
        if reasoning_parser == "auto":
            source = self.template.source()
            found = (f for f in REASONING_FORMATS.values() if re.search(f.signs, source, re.DOTALL))
            self.reasoning = next(found, None)

    @cached_property
    def calls(self) -> CallFormat:
        """A model that has no format of its own, or an unknown one, is taught Hermes'."""
        chosen, own = self._chosen_calls, self._own_calls
        # One name covers both of Mistral's formats, and only the template tells them apart.
        if own and own.short_ids and chosen is CALL_FORMATS["mistral"]:
            return own
        return chosen or own or CALL_FORMATS["hermes"]

    def parser_names(self) -> dict[str, str]:
        calls = (name for name, form in CALL_FORMATS.items() if form is self.calls)
        reasoning = (name for name, form in REASONING_FORMATS.items() if form is self.reasoning)
        return {"tool-call": next(calls), "reasoning": next(reasoning, "none")}

    def render(self, conversation: Conversation) -> ChatPrompt:
        self.template.required_source(bool(conversation.tools))
        tools = [tool.declaration() for tool in conversation.tools]
        opening, marker = self._opening, self._image_marker
        messages, images = tagged(conversation.messages, None if marker else self._why_no_images)
        if opening and messages and opening[0].role == messages[0].role == "system":
            opening = opening[1:]
        given = gathered([*opening, *messages]), tools, conversation.documents
        try:
            sealed = TemplateInput(*self._guard.sealed(given))
        except RecursionError:
            raise refusal("messages", "hold a value that nests too deeply") from None
        prompt = self._fitter.render(sealed, conversation)
        if images:
            prompt, images = marked(prompt, images, marker)
        return ChatPrompt(*unsealed(prompt), images)

    def effort(self, effort: str) -> tuple[dict[str, Any], int | None]:
        """The template's variables for it, and a budget if the template cannot convey it."""
        if not re.fullmatch(r"[\w-]+", effort):  # Templates print it, and no guard sees it.
            raise refusal("reasoning_effort", "must be a word such as low, medium or high")
        source, (level, budget) = self.template.source(), _EFFORTS.get(effort, (effort, None))
        level = effort if re.search(f"['\"]{re.escape(effort)}['\"]", source) else level
        variables = {"reasoning_effort": level, **thinking_variables(effort != "none")}
        return variables, None if "reasoning_effort" in source and effort != "none" else budget

    def reply_shape(self, prompt: str, begun: str | None = None) -> ReplyShape:
        """How a reply to this prompt reasons. `begun` is its start, if the caller wrote one."""
        if not (style := self.reasoning):
            return ReplyShape()
        tail = prompt[-64:].rstrip()
        if tail.endswith(style.opener) or (
            begun and begun.rfind(style.opener) > begun.rfind(style.closer)
        ):
            return ReplyShape(reasoning=style, in_reasoning=True)
        answering = begun is not None or tail.endswith(style.closer)
        return ReplyShape(reasoning=None if answering else style)

    def marker_ids(self, shape: ReplyShape) -> frozenset[int]:
        """The special tokens that a reply's parser must see."""
        tokens = self._tokens_in(shape.markers) if shape.markers else ()
        return self.tokenizer.special_ids & self.tokenizer.token_ids(tokens)

    def _tokens_in(self, markers: list[str]) -> set[str]:
        text = "\n".join(markers)
        return {text[start:end] for start, end in self.tokenizer.marker_spans(text)}

    @cached_property
    def _guard(self) -> Guard:
        if self.reasoning and self.reasoning.resume:  # Its markers also start and end turns.
            return Guard(self.tokenizer, ())
        markers = ReplyShape(reasoning=self.reasoning, calls=self.calls).markers
        return Guard(self.tokenizer, {*self._tokens_in(markers), "<|think|>"})

    @cached_property
    def _fitter(self) -> Fitter:
        named = self._chosen_calls and "tool" in self.template.source(with_tools=True)
        return Fitter(self.template, self.calls, bool(self._own_calls or named), self.reasoning)

    @cached_property
    def _own_calls(self) -> CallFormat | None:
        source = self.template.source(with_tools=True)
        signed = (f for f in CALL_FORMATS.values() if re.search(f.signs, source, re.DOTALL))
        return next(filter(self._reads_template, signed), None)

    def _reads_template(self, form: CallFormat) -> bool:
        """Families share markers, so a call that the template writes must also read back."""
        tool, call = Tool("probe", "A probe", {"properties": {}}), Call("probe", {"a": "tag2zq"})
        entries = [Entry("user", "tag1zq"), Entry("assistant", calls=[call])]
        try:
            messages = [entry.for_template(form) for entry in entries]
            prompt = self.template.render(messages, tools=[tool.declaration()])
        except RequestError:
            return True
        if (
            "tag2zq" not in (written := prompt.rpartition("tag1zq")[2])
            or form.first_opener is not None
        ):
            return True
        parts = ReplyParser(ReplyShape(calls=form)).feed(written, last=True)
        return any(part.name == "probe" and "tag2zq" in part.text for part in parts)


def check_parsers(tool_call_parser: str, reasoning_parser: str) -> None:
    for name, value, known in (
        ("tool_call_parser", tool_call_parser, ("auto", *CALL_FORMATS)),
        ("reasoning_parser", reasoning_parser, ("auto", "none", *REASONING_FORMATS)),
    ):
        if value not in known:
            raise OptionError(f"unknown {name} {value!r}: use {', '.join(known)}")


def thinking_variables(enabled: bool) -> Mapping[str, bool]:
    """Templates have two names for the switch."""
    return {"enable_thinking": enabled, "thinking": enabled}
