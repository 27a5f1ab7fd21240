"""The ways in which models write tool calls. Each format can write, read and constrain one."""

import hashlib
import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from tandem.text.lark import ANY_TEXT, json_rule, literal, one_of
from tandem.text.reading import Reader, Reading

GAP = r"/[ \n]{1,2}/?"
Marker = Callable[[str], str]
"""Gives the Lark for a marker, which may be one of the tokenizer's special tokens."""


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Mapping[str, Any]
    strict: bool = False

    def arguments_rule(self) -> str:
        return json_rule({"type": "object", **self.parameters}, "tools", lenient=not self.strict)


class CallSink(Protocol):
    tools: Mapping[str, Tool]

    def start_call(self, name: str) -> None: ...

    def add_arguments(self, text: str) -> None: ...


class ToolFormat(ABC):
    opener: str
    """What comes before a call."""
    other_markers: tuple[str, ...] = ()
    may_be_bare = False
    """A reply that starts with a JSON object may be a call, with no opener."""
    one_call_per_message = False
    """The family's templates refuse a message with more."""

    @abstractmethod
    def write(self, name: str, arguments: Mapping[str, Any]) -> str: ...

    @abstractmethod
    def read(self, reader: Reader, sink: CallSink) -> Reading[None]:
        """Reads what follows the opener. If no call was started, it counts as ordinary text."""

    @abstractmethod
    def rule(self, tool: Tool, marker: Marker) -> str:
        """Lark for what follows the opener in one call."""

    def loosened(self, tool: Tool) -> Tool:
        """The same tool, taking any arguments."""
        return Tool(tool.name, {})

    def new_call_id(self) -> str:
        return f"call_{secrets.token_hex(12)}"

    def template_call_id(self, call_id: Any) -> Any:
        return call_id


class Hermes(ToolFormat):
    opener = "<tool_call>"
    other_markers = ("</tool_call>",)

    def write(self, name: str, arguments: Mapping[str, Any]) -> str:
        return f"<tool_call>\n{_call_json(name, 'arguments', arguments)}\n</tool_call>"

    def read(self, reader: Reader, sink: CallSink) -> Reading[None]:
        # Small models list calls within one tag, and leave stray punctuation after them.
        while (yield from _read_json_call(reader, sink)):
            for leftover in ("}", ","):
                yield from reader.accept(leftover)
            if (yield from reader.accept("</tool_call>")):
                return

    def rule(self, tool: Tool, marker: Marker) -> str:
        return rf'"\n" {_call_rule(tool, "arguments")} "\n" {marker("</tool_call>")}'


class Llama3Json(ToolFormat):
    opener = "<|python_tag|>"
    may_be_bare = True
    one_call_per_message = True

    def write(self, name: str, arguments: Mapping[str, Any]) -> str:
        return _call_json(name, "parameters", arguments)

    def read(self, reader: Reader, sink: CallSink) -> Reading[None]:
        # With no opener to go by, only a known name tells a call from an answer in JSON.
        if (yield from _read_json_call(reader, sink, known_only=True)):
            yield from reader.accept(";")

    def rule(self, tool: Tool, marker: Marker) -> str:
        return _call_rule(tool, "parameters")


class Mistral(ToolFormat):
    """A JSON list of calls."""

    opener = "[TOOL_CALLS]"
    other_markers = ("[ARGS]", "[CALL_ID]")

    def write(self, name: str, arguments: Mapping[str, Any]) -> str:
        return f"[TOOL_CALLS][{_call_json(name, 'arguments', arguments)}]"

    def read(self, reader: Reader, sink: CallSink) -> Reading[None]:
        if (yield from reader.accept("[")):
            while (yield from _read_json_call(reader, sink)):
                yield from reader.accept(",")
            yield from reader.accept("]")
            return
        name: list[str] = []
        found = yield from reader.until(self.other_markers, name.append)
        if found == "[CALL_ID]":
            found = yield from reader.until(["[ARGS]"], lambda call_id: None)
        if found:
            sink.start_call("".join(name).strip())
            yield from reader.json_value(sink.add_arguments)

    def rule(self, tool: Tool, marker: Marker) -> str:
        return f'" "? "[" {_call_rule(tool, "arguments")} "]"'

    def new_call_id(self) -> str:
        return secrets.token_hex(5)[:9]

    def template_call_id(self, call_id: Any) -> Any:
        """Mistral's templates refuse any id but one of nine letters and digits."""
        if isinstance(call_id, str) and len(call_id) == 9 and call_id.isalnum():
            return call_id
        return hashlib.sha256(ascii(call_id).encode()).hexdigest()[:9]


class MistralArgs(Mistral):
    """Later Mistral models write each call's name, then [ARGS]."""

    def write(self, name: str, arguments: Mapping[str, Any]) -> str:
        return f"[TOOL_CALLS]{name}[ARGS]{json.dumps(arguments, ensure_ascii=False)}"

    def rule(self, tool: Tool, marker: Marker) -> str:
        return f"{literal(tool.name)} {marker('[ARGS]')} {tool.arguments_rule()}"


class QwenXml(ToolFormat):
    """Strings stand bare between tags, so the tool's schema says how to read each value."""

    opener = "<tool_call>"
    other_markers = ("</tool_call>",)

    def write(self, name: str, arguments: Mapping[str, Any]) -> str:
        parameters = "".join(
            f"<parameter={key}>\n"
            f"{value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"
            "\n</parameter>\n"
            for key, value in arguments.items()
        )
        return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"

    def read(self, reader: Reader, sink: CallSink) -> Reading[None]:
        if not (name := (yield from self._tag(reader, "<function="))):
            return
        sink.start_call(name)
        schemas = _properties(sink.tools[name]) if name in sink.tools else {}
        separator = "{"
        while key := (yield from self._tag(reader, "<parameter=")):
            pieces: list[str] = []
            yield from reader.until(["</parameter>"], pieces.append)
            text = "".join(pieces).removeprefix("\n").removesuffix("\n")
            value = _typed_value(text, schemas.get(key))
            sink.add_arguments(separator + json.dumps({key: value}, ensure_ascii=False)[1:-1])
            separator = ", "
        sink.add_arguments("{}" if separator == "{" else "}")
        yield from reader.accept("</function>")
        yield from reader.accept("</tool_call>")

    def rule(self, tool: Tool, marker: Marker) -> str:
        required = tool.parameters.get("required")
        parts = [literal(f"\n<function={tool.name}>\n")]
        for key, schema in _properties(tool).items():
            opening = literal(f"<parameter={key}>\n")
            optional = "" if isinstance(required, list) and key in required else "?"
            parts.append(rf'({opening} {self._value_rule(tool, schema)} "\n"){optional}')
        return " ".join([*parts, r'"</function>\n"', marker("</tool_call>")])

    def loosened(self, tool: Tool) -> Tool:
        return Tool(
            tool.name, {"properties": {key: {"type": "string"} for key in _properties(tool)}}
        )

    def _value_rule(self, tool: Tool, schema: Any) -> str:
        if _is_free_string(schema):
            return f'%lark {{ start: text\ntext[lazy]: {ANY_TEXT} "</parameter>"\n}}'
        options = schema.get("enum") if isinstance(schema, dict) else None
        if options and isinstance(options, list) and schema.get("type") == "string":
            value = one_of(map(str, options))
        else:
            shared = {
                k: tool.parameters[k] for k in ("$defs", "definitions") if k in tool.parameters
            }
            value = json_rule({**shared, "allOf": [schema]}, "tools", lenient=not tool.strict)
        return rf'{value} "\n</parameter>"'

    def _tag(self, reader: Reader, opening: str) -> Reading[str | None]:
        name: list[str] = []
        if (yield from reader.accept(opening)) and (yield from reader.until([">"], name.append)):
            return "".join(name)
        return None


def _properties(tool: Tool) -> dict[str, Any]:
    properties = tool.parameters.get("properties")
    return properties if isinstance(properties, dict) else {}


def _is_free_string(schema: Any) -> bool:
    limits = {"enum", "const", "pattern", "format", "minLength", "maxLength"}
    return isinstance(schema, dict) and schema.get("type") == "string" and not limits & set(schema)


def _typed_value(text: str, schema: Any) -> Any:
    if _is_free_string(schema):
        return text
    wants_string = isinstance(schema, dict) and schema.get("type") == "string"
    try:
        # Qwen's template prints earlier calls' values as Python does, and the model copies it.
        value = json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        return text
    return text if wants_string and not isinstance(value, str) else value


def _call_json(name: str, key: str, arguments: Mapping[str, Any]) -> str:
    return json.dumps({"name": name, key: arguments}, ensure_ascii=False)


def _call_rule(tool: Tool, key: str) -> str:
    start = _call_json(tool.name, key, {}).removesuffix("{}}")
    return f'{literal(start)} {tool.arguments_rule()} "}}"'


def _read_string(reader: Reader) -> Reading[str | None]:
    pieces: list[str] = []
    if (yield from reader.peek()) != '"':
        return None
    yield from reader.json_value(pieces.append)
    try:
        return json.loads("".join(pieces)).encode(errors="replace").decode()
    except ValueError:
        return None


def _read_json_call(reader: Reader, sink: CallSink, known_only: bool = False) -> Reading[bool]:
    """{"name": ..., "arguments": ...}, with the arguments passed on as they arrive."""
    if not (yield from reader.accept("{")):
        return False
    started = False
    early: list[str] = []
    while (key := (yield from _read_string(reader))) and (yield from reader.accept(":")):
        if key == "name" and not started:
            name = yield from _read_string(reader)
            if not name or (known_only and name not in sink.tools):
                return False
            sink.start_call(name)
            sink.add_arguments("".join(early))
            started = True
        elif key in ("arguments", "parameters"):
            add = sink.add_arguments if started else early.append
            if (yield from reader.peek()) == '"':
                add((yield from _read_string(reader)) or "")
            else:
                yield from reader.json_value(add)
        elif known_only and not started and key != "type":
            return False
        else:
            yield from reader.json_value(lambda ignored: None)
        if not (yield from reader.accept(",")):
            break
    if started:
        yield from reader.accept("}")
    return started


TOOL_FORMATS: dict[str, ToolFormat] = {
    "hermes": Hermes(),
    "llama3_json": Llama3Json(),
    "mistral": Mistral(),
    "qwen3_xml": QwenXml(),
    "qwen3_coder": QwenXml(),
}


def detect_tool_format(template: str) -> ToolFormat | None:
    if "<function=" in template and "<parameter=" in template:
        return QwenXml()
    if "<tool_call>" in template:
        return Hermes()
    if "[TOOL_CALLS]" in template:
        return MistralArgs() if "[ARGS]" in template else Mistral()
    if "<|start_header_id|>" in template and '"parameters"' in template:
        return Llama3Json()
    return None
