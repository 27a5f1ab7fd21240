"""Chat messages as clients send them, reduced to the one form that templates expect."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from tandem.errors import RequestError

Message = dict[str, Any]

ROLES = ("system", "developer", "user", "assistant", "tool")
_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")


def normalize_messages(messages: Sequence[Any]) -> list[Message]:
    """Every `content` becomes a string, and every call's `arguments` an object."""
    if not isinstance(messages, list | tuple) or not messages:
        _refuse("messages must be a list of at least one message")
    return [_message(message, f"messages[{i}]") for i, message in enumerate(messages)]


def text_of(content: Any, where: str) -> str:
    """Content that is a string, a list of text parts or null."""
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list | tuple):
        _refuse(f"{where} must be a string, a list of parts or null")
    return "\n".join(_part_text(part, f"{where}[{i}]") for i, part in enumerate(content))


def _part_text(part: Any, where: str) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type", "text") if isinstance(part, Mapping) else None
    if not isinstance(kind, str):
        _refuse(f"{where} must be an object with a type")
    if kind not in _TEXT_PARTS:
        _refuse(f"{where} has type {kind[:40]!r}, but only text is supported")
    key = "refusal" if kind == "refusal" else "text"
    if not isinstance(text := part.get(key), str):
        _refuse(f"{where}.{key} must be a string")
    return text


def _message(given: Any, where: str) -> Message:
    if not isinstance(given, Mapping):
        _refuse(f"{where} must be an object with a role and content")
    if given.get("role") not in ROLES:
        _refuse(f"{where}.role must be one of {', '.join(ROLES)}")
    # Templates test whether keys are present, so null ones must go.
    message = {key: value for key, value in given.items() if value is not None}
    if message["role"] == "developer":
        message["role"] = "system"
    message["content"] = text_of(message.get("content"), f"{where}.content")
    if reasoning := message.get("reasoning_content") or message.get("reasoning"):
        reasoning = text_of(reasoning, f"{where}.reasoning")
        message.update(reasoning=reasoning, reasoning_content=reasoning)
    if calls := message.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            _refuse(f"{where}.tool_calls must be a list")
        message["tool_calls"] = [
            _tool_call(call, f"{where}.tool_calls[{i}]") for i, call in enumerate(calls)
        ]
    return message


def _tool_call(call: Any, where: str) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        _refuse(f"{where} must have a function with a name")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            # A call that was cut short stays in the history, and must not fail every later turn.
            arguments = {"arguments": arguments}
    if not isinstance(arguments, Mapping):
        arguments = {"arguments": arguments}
    return {
        **call,
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }


def _refuse(message: str) -> NoReturn:
    raise RequestError(message, "messages")
