"""Fitting any conversation to any template, so that nothing in it is lost.

Templates refuse or drop what their authors did not expect, often by its position. So a short sample
with the conversation's pattern of messages is rendered first, with a tag for each piece of text.
The conversation then gets the fewest repairs under which every tag appears, in order.
"""

import bisect
import functools
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from tandem.errors import RequestError
from tandem.text.chat_template import ChatTemplate
from tandem.text.conversation import Call, Conversation, Tool, refusal
from tandem.text.fitting.entries import (
    NO_REPAIRS,
    Entry,
    Repair,
    arranged,
    tool_guide,
    with_system_text,
)
from tandem.text.replies.formats import CallFormat, ReasoningFormat
from tandem.text.replies.schemas import properties

_MAX_SEARCHED = 1000
"""Messages in a sample. Real ones have dozens, and the search renders it about twenty times."""
_KEYWORDS = ("description", "type", "properties", "required", "nullable", "items", "title")
"""Some templates take a parameter with such a name for a part of the schema, and leave it out."""


class _Kind(NamedTuple):
    """All that a template is expected to tell entries apart by. More than two count as two."""

    role: str
    text: bool = True
    name: bool = False
    reasoning: bool = False
    calls: int = 0
    results: int = 0

    @staticmethod
    def of(entry: Entry) -> "_Kind":
        name = bool(entry.name and entry.text) and entry.role != "tool"
        counts = min(len(entry.calls), 2), min(len(entry.results), 2)
        return _Kind(entry.role, bool(entry.text), name, bool(entry.reasoning), *counts)


@dataclass(frozen=True)
class _Pattern:
    kinds: tuple[_Kind, ...]
    tools: bool = False
    keywords: tuple[str, ...] = ()
    """Those that name a parameter."""
    documents: bool = False
    prompted: bool = True
    continued: bool = False
    variables: Mapping[str, Any] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class TemplateInput:
    """What goes into a template, before any repair."""

    entries: list[Entry]
    tools: Sequence[Mapping[str, Any]]
    documents: Sequence[Mapping[str, Any]]


class _NotShown(Exception):
    pass


class Fitter:
    """`native` says that the template has its own way of showing tools, and that it is `calls`."""

    def __init__(
        self,
        template: ChatTemplate,
        calls: CallFormat,
        native: bool,
        reasoning: ReasoningFormat | None,
    ) -> None:
        self._template, self._calls, self._reasoning = template, calls, reasoning
        as_text = Repair.DESCRIBE_TOOLS | Repair.CALLS_AS_TEXT | Repair.RESULTS_AS_USER
        self._always = NO_REPAIRS if native else as_text
        self._repairs = functools.lru_cache(maxsize=128)(self._fewest_repairs)

    def render(self, given: TemplateInput, conversation: Conversation) -> str:
        kinds = [_Kind.of(entry) for entry in given.entries]
        names = {name for tool in conversation.tools for name in properties(tool.schema)}
        pattern = _Pattern(
            _without_cycles(kinds),
            bool(given.tools),
            tuple(keyword for keyword in _KEYWORDS if keyword in names),
            bool(given.documents),
            conversation.add_generation_prompt,
            conversation.continue_final_message,
            conversation.variables,
        )
        if any(kind.reasoning for kind in pattern.kinds) and self._wants_reasoning_as_text:
            given = replace(given, entries=list(map(self._reasoning_as_text, given.entries)))
        # The cache must not keep a caller's large values alive.
        small = len(pattern.kinds) <= 128 and len(repr(pattern.variables)) < 1 << 14
        search = self._repairs if small else self._fewest_repairs
        try:
            repairs = search(pattern, self._always)
            if given.tools and Repair.DESCRIBE_TOOLS not in repairs:
                # Templates that walk a schema fail on many valid ones.
                with suppress(RequestError):
                    return self._render(given, pattern, repairs)
                repairs = search(pattern, self._always | Repair.DESCRIBE_TOOLS)
        except _NotShown as error:
            where = given.entries[kinds.index(self._first_not_shown(pattern))].where
            raise refusal(where, f"cannot be shown to this model: {error}") from None
        return self._render(given, pattern, repairs)

    def _render(self, given: TemplateInput, pattern: _Pattern, repairs: Repair) -> str:
        entries, tools, documents, form = given.entries, given.tools, given.documents, self._calls
        if documents and Repair.DESCRIBE_DOCUMENTS in repairs:
            listed = "\n".join(json.dumps(document, ensure_ascii=False) for document in documents)
            entries, documents = with_system_text(entries, listed), ()
        if tools and Repair.DESCRIBE_TOOLS in repairs:
            entries, tools = with_system_text(entries, tool_guide(tools, form)), ()
        elif tools and form.tools_in_system:
            system, *rest = with_system_text(entries, "")
            listed = json.dumps([t.get("function", t) for t in tools], ensure_ascii=False)
            entries = [replace(system, extra={**system.extra, "tools": listed}), *rest]
        last = Repair.SYSTEM_AS_USER in repairs and self._system_goes_last
        return self._template.render(
            [entry.for_template(form, repairs) for entry in arranged(entries, repairs, form, last)],
            tools=tools or ([] if Repair.EMPTY_TOOL_LIST in repairs else None),
            add_generation_prompt=pattern.prompted,
            continue_final_message=pattern.continued,
            variables={**({"documents": documents} if documents else {}), **pattern.variables},
        )

    def _fewest_repairs(self, pattern: _Pattern, needed: Repair) -> Repair:
        if not self._problem(pattern, needed):
            return needed
        repairs, before = ~NO_REPAIRS, None
        if problem := self._problem(pattern, repairs):
            raise _NotShown(problem)
        # One repair may be needed only because of another.
        while repairs != before and len(pattern.kinds) < _MAX_SEARCHED:
            before = repairs
            for repair in repairs & ~needed:
                if not self._problem(pattern, repairs & ~repair):
                    repairs &= ~repair
        return repairs

    def _problem(self, pattern: _Pattern, repairs: Repair) -> str | None:
        given, ordered, anywhere = _sample(pattern)
        try:
            prompt = self._render(given, pattern, repairs)
        except RequestError as error:
            return str(error)
        at = 0
        for tag in ordered:
            if (at := prompt.find(tag, at)) < 0:
                break
        shown = at >= 0 and all(tag in prompt for tag in anywhere)
        return None if shown else "the chat template leaves it out"

    def _first_not_shown(self, pattern: _Pattern) -> _Kind:
        def fails(last: int) -> bool:
            start = replace(pattern, kinds=pattern.kinds[: last + 1], continued=False)
            return bool(self._problem(start, ~NO_REPAIRS))

        return pattern.kinds[bisect.bisect_left(range(len(pattern.kinds) - 1), True, key=fails)]

    def _shown(self, *kinds: _Kind) -> tuple[str, list[str], list[str]]:
        pattern = _Pattern(kinds, tools=any(kind.calls for kind in kinds))
        given, ordered, anywhere = _sample(pattern)
        try:
            return self._render(given, pattern, NO_REPAIRS), ordered, anywhere
        except RequestError:
            return "", ordered, anywhere

    @functools.cached_property
    def _system_goes_last(self) -> bool:
        """Where the template would put it, in the conversations in which it does show it."""
        kinds = map(_Kind, ("system", "user", "assistant", "user"))
        prompt, [question, *_], [system] = self._shown(*kinds)
        return prompt.find(system) > prompt.find(question)

    @functools.cached_property
    def _wants_reasoning_as_text(self) -> bool:
        """The template has no field for it. Dropping old reasoning is still the template's job."""
        step = _Kind("assistant", text=False, reasoning=True, calls=1, results=1)
        prompt = self._shown(_Kind("user"), step)[0]
        style = self._reasoning
        return bool(style and not style.resume and prompt) and "A thought" not in prompt

    def _reasoning_as_text(self, entry: Entry) -> Entry:
        if not (entry.reasoning and (style := self._reasoning)):
            return entry
        text = f"{style.opener}{entry.reasoning}{style.closer}{entry.text}"
        return replace(entry, text=text, reasoning="")


def _without_cycles(kinds: list[_Kind]) -> tuple[_Kind, ...]:
    """The same start, end and neighbours, without the stretches that bring nothing new."""
    kept: list[_Kind] = []
    pairs: set[tuple[_Kind | None, _Kind]] = set()
    recent: dict[_Kind, int] = {}
    for kind in kinds:
        if (pair := (kept[-1] if kept else None, kind)) not in pairs:
            pairs.add(pair)
            recent.clear()
        elif (at := recent.get(kind)) is not None and kept[at : at + 1] == [kind]:
            del kept[at:]
        recent[kind] = len(kept)
        kept.append(kind)
    return tuple(kept)


def _sample(pattern: _Pattern) -> tuple[TemplateInput, list[str], list[str]]:
    """And its tags: those that must appear in order, and those that may be anywhere."""
    ordered, anywhere = list[str](), list[str]()

    def tag(among: list[str]) -> str:
        among.append(f"tag{len(ordered) + len(anywhere)}zq")
        return among[-1]

    entries: list[Entry] = []
    leading = True
    for kind in pattern.kinds:
        leading &= kind.role == "system"
        text = tag(anywhere if leading else ordered) if kind.text else ""
        entry = Entry(kind.role, text, name=tag(anywhere) if kind.name else "")
        entry.reasoning = "A thought" * kind.reasoning
        for index in range(kind.calls):
            entry.calls.append(
                Call(
                    "tool",
                    {"key": tag(anywhere if index else ordered)},
                    f"c{len(anywhere) + len(ordered)}",
                )
            )
        for index, call in enumerate(entry.calls[: kind.results]):
            entry.results[index] = Entry("tool", tag(ordered), name=call.name, call_id=call.id)
        entries.append(entry)
    texts = {"key": "A key"} | {name: tag(anywhere) for name in pattern.keywords}
    named = {name: {"type": "string", "description": text} for name, text in texts.items()}
    schema = {"type": "object", "properties": named}
    tools = [Tool("tool", tag(anywhere), schema).declaration()] if pattern.tools else []
    documents = [{"title": "A title", "text": tag(anywhere)}] if pattern.documents else []
    return TemplateInput(entries, tools, documents), ordered, anywhere
