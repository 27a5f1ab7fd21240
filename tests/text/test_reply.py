import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tandem.text.reply import ReplyParser, ReplyShape
from tandem.text.tool_formats import Hermes, Llama3Json, Mistral, MistralArgs, QwenXml, Tool

PROPERTIES = {"text": {"type": "string"}, "id": {"type": "string"}, "list": {"type": "array"}}
TOOLS = {"note": Tool("note", {"properties": PROPERTIES}), "clock": Tool("clock", {})}
ARGUMENTS = {"text": 'a "}] \\ </tool_call> 歪\n', "id": "007", "list": [1, {"b": None}]}
FORMS = [Hermes(), Llama3Json(), Mistral(), MistralArgs(), QwenXml()]


def parse(pieces, form=None, thinking="maybe"):
    parser = ReplyParser(ReplyShape(thinking=thinking, tool_format=form, tools=TOOLS))
    found = []
    for i, piece in enumerate(pieces):
        for part in parser.feed(piece, last=i == len(pieces) - 1):
            if part.starts:
                found.append([part.name or part.kind, ""])
            found[-1][1] += part.text
    return [tuple(part) for part in found]


def parse_every_way(text, *options):
    whole = parse([text], *options)
    for cut in range(len(text) + 1):
        assert parse([text[:cut], text[cut:]], *options) == whole
    assert parse([*text, ""], *options) == whole
    return whole


@pytest.mark.parametrize("form", FORMS, ids=lambda form: type(form).__name__)
def test_two_calls_cut_at_every_offset(form):
    text = f"<think>\nWhy.\n</think>\n\n{form.write('note', ARGUMENTS)}\n{form.write('clock', {})}"
    reasoning, *calls = parse_every_way(text, form)
    assert reasoning == ("reasoning", "Why.")
    assert [(name, json.loads(text)) for name, text in calls] == [
        ("note", ARGUMENTS),
        ("clock", {}),
    ]


@pytest.mark.parametrize(
    ("form", "text", "expected"),
    [
        (Hermes(), " a <tool_ca \n", [("content", " a <tool_ca \n")]),
        (
            Hermes(),
            "a <tool_call> oops</tool_call>",
            [("content", "a <tool_call> oops</tool_call>")],
        ),
        (
            Hermes(),
            'a\n<tool_call>{"arguments": {"x": 1}, "name": "note"}</tool_call>\nb',
            [("content", "a"), ("note", '{"x": 1}'), ("content", "b")],
        ),
        (Hermes(), '<tool_call>{"name": "clock"}', [("clock", "{}")]),
        (
            Hermes(),
            '<tool_call>{"name": "a"}}, {"name": "b"},\n</tool_call>',
            [("a", "{}"), ("b", "{}")],
        ),
        (
            Hermes(),
            '<tool_call>{"name": "note", "arguments": "{\\"x\\": 1}"}',
            [("note", '{"x": 1}')],
        ),
        (Hermes(), '<tool_call>{"name": "note", "arguments": {"te', [("note", '{"te')]),
        (Llama3Json(), '{"name": "Ada", "age": 3}', [("content", '{"name": "Ada", "age": 3}')]),
        (
            Llama3Json(),
            '<|python_tag|>{"type": "function", "name": "clock", "parameters": {}}; '
            '{"name": "note"}',
            [("clock", "{}"), ("note", "{}")],
        ),
        (
            Llama3Json(),
            '{"name": "clock", "parameters": {}} {"answer": 4}',
            [("clock", "{}"), ("content", '{"answer": 4}')],
        ),
        (
            Mistral(),
            '[TOOL_CALLS] [{"name": "clock", "arguments": {}, "id": "a"}, {"name": "note"}]',
            [("clock", "{}"), ("note", "{}")],
        ),
        (MistralArgs(), "[TOOL_CALLS]clock[CALL_ID]abc[ARGS]{}", [("clock", "{}")]),
        (
            QwenXml(),
            "<tool_call><function=other><parameter=on>\nTrue\n</parameter>"
            "<parameter=x>NaN</parameter>",
            [("other", '{"on": true, "x": "NaN"}')],
        ),
        (None, "<think>cut sho", [("reasoning", "cut sho")]),
        (None, "<think>\n\n</think>\n\nHi ", [("content", "Hi ")]),
        (None, "\n<thin air <think>", [("content", "\n<thin air <think>")]),
    ],
)
def test_odd_replies(form, text, expected):
    assert parse_every_way(text, form) == expected


def test_reasoning_that_the_prompt_opened():
    expected = [("reasoning", "Hm."), ("content", "Yes")]
    assert parse_every_way("Hm.\n</think>\nYes", None, "already") == expected


FRAGMENTS = [
    *'{}[]":,;\\ \na>',
    '"name"',
    '"note"',
    '"arguments"',
    '{"name": "note", "arguments": ',
]
FRAGMENTS += ["<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]"]
FRAGMENTS += ["<|python_tag|>", "<function=", "<parameter=", "</parameter>", "[CALL_ID]"]


@settings(derandomize=True, deadline=None, max_examples=400)
@given(st.sampled_from(FORMS), st.lists(st.sampled_from(FRAGMENTS), max_size=14))
def test_no_text_is_parsed_differently_for_being_cut(form, fragments):
    text = form.opener + "".join(fragments)
    assert parse([*text, ""], form) == parse([text], form)
