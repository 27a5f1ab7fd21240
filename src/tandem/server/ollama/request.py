"""Ollama's requests, and their translation to a conversation and `SamplingParams`."""

from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any, Literal

import msgspec

from tandem.api.chat import ChatRequest
from tandem.api.choice import Prompt
from tandem.api.params import SamplingParams, StructuredOutputsParams
from tandem.api.prepare import Preparer
from tandem.api.service import Service
from tandem.errors import OptionError, RequestError
from tandem.server.fields import NO_LIMIT, GenerationBody
from tandem.server.unsupported import refuse_unsupported
from tandem.server.wire import convert, encode
from tandem.text.chat import ChatFormat, thinking_variables
from tandem.text.chat_messages import read_messages, read_tool
from tandem.text.conversation import Call, Conversation, Text
from tandem.units import parse_keep_alive

_DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.9}
_PENALTY_WINDOW = 64
_SUBSCHEMAS = ("items", "prefixItems", "anyOf", "oneOf", "additionalProperties")


class Options(GenerationBody):
    num_predict: int | None = None
    num_ctx: int | None = None


class OllamaBody(GenerationBody, kw_only=True):
    keep_alive: float | str | None = None
    options: dict[str, Any] | None = None

    def keep_seconds(self) -> float | None:
        try:
            given = self.keep_alive
            return None if given is None else parse_keep_alive(given, "keep_alive")
        except OptionError as error:
            raise RequestError(str(error), "keep_alive") from None

    def empty_answer(self) -> dict[str, Any] | None:
        """For a request that asks nothing, and so only loads or unloads the model."""
        raise NotImplementedError


class ReplyBody(OllamaBody, kw_only=True):
    """What /api/chat and /api/generate both take."""

    format: Literal["", "json"] | dict[str, Any] | None = None
    think: bool | Literal["low", "medium", "high", "max"] | None = None
    truncate: bool | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None

    def read_options(self) -> Options:
        """Sampling fields beside `options` count too, as on every other route."""
        given = {name: value for name, value in (self.options or {}).items() if value is not None}
        refuse_unsupported(given, Options.__struct_fields__)
        beside = {name: getattr(self, name) for name in GenerationBody.__struct_fields__}
        return convert(msgspec.to_builtins(beside) | given, Options, "options")

    def params(
        self, options: Options, service: Service
    ) -> tuple[SamplingParams, dict[str, tuple[str, Any]]]:
        """And this protocol's own fields, as `prepare_replies` takes them."""
        name, constraint = options.constraint("format", None)
        if self.format and constraint:
            raise RequestError(f"give only one of format and {name}", "format")
        if self.format == "json":
            constraint = StructuredOutputsParams(json_object=True)
        elif self.format:
            merges = b'"allOf"' in encode(self.format)  # Closed parts could not be merged.
            schema = self.format if merges else _closed(self.format)
            constraint = StructuredOutputsParams(json=schema)
        longest = options.num_predict
        own = {
            "max_tokens": (
                "num_predict",
                NO_LIMIT if longest is not None and longest <= 0 else longest,
            ),
            "structured_outputs": (name, constraint),
            "logprobs": ("top_logprobs", self.top_logprobs or 0 if self.logprobs else None),
        }
        window = options.presence_penalty or options.frequency_penalty
        defaults = _DEFAULTS | ({"repeat_last_n": _PENALTY_WINDOW} if window else {})
        return options.sampling_params(defaults | service.model.sampling_defaults, own), own

    def _chat_request(
        self, messages: list[dict[str, Any]], options: Options, service: Service, **more: Any
    ) -> ChatRequest:
        chat = service.model.chat
        reasons, variables = chat.reasoning is not None, thinking_variables(self.think is not False)
        if self.think is None:  # Ollama's default is to think, but the operator's comes first.
            variables = {} if variables.keys() & chat.variables.keys() else variables
        if self.think and not reasons:
            raise RequestError(f"{self.model or 'the model'} does not support thinking", "think")
        parts = read_messages([_as_openai(m, f"messages[{i}]") for i, m in enumerate(messages)])
        last = parts[-1]
        conversation = Conversation(
            messages=parts,
            variables=variables if reasons else {},
            # A final assistant message is the start of the answer.
            continue_final_message=last.role == "assistant"
            and any(isinstance(part, Text) for part in last.parts)
            and not any(isinstance(part, Call) for part in last.parts),
            **more,
        )
        effort = "none" if self.think is False and reasons else self.think
        # A caller that counts on a longer context than there is must not lose turns unawares.
        enough = (options.num_ctx or 0) <= service.preparer.context
        return ChatRequest(
            conversation,
            effort=effort if isinstance(effort, str) else None,
            drops_old_turns=self.truncate is not False and enough,
        )

    def _loaded(self) -> dict[str, Any]:
        reason = "unload" if self.keep_seconds() == 0 else "load"
        return {"model": self.model, "created_at": now(), "done": True, "done_reason": reason}


class OllamaChatBody(ReplyBody, kw_only=True):
    messages: list[dict[str, Any]] | None = None
    tools: list[dict[str, Any]] | None = None

    def empty_answer(self) -> dict[str, Any] | None:
        message = {"role": "assistant", "content": ""}
        return None if self.messages else self._loaded() | {"message": message}

    def chat_request(self, options: Options, service: Service) -> ChatRequest:
        tools = [read_tool(tool, f"tools[{i}]") for i, tool in enumerate(self.tools or ())]
        return self._chat_request(self.messages or [], options, service, tools=tools)


class GenerateBody(ReplyBody, kw_only=True):
    prompt: str | None = None
    system: str | None = None
    suffix: str | None = None
    template: str | None = None
    raw: bool | None = None
    context: list[int] | None = None
    images: list[str] | None = None

    def empty_answer(self) -> dict[str, Any] | None:
        return (
            None if self.prompt or self.suffix or self.images else self._loaded() | {"response": ""}
        )

    def chat_request(self, options: Options, service: Service) -> ChatRequest:
        messages: list[dict[str, Any]] = [{"role": "system", "content": self.system}]
        messages.append({"role": "user", "content": self.prompt, "images": self.images})
        request = self._chat_request(messages[not self.system :], options, service)
        if not self.context:
            return request
        context = service.preparer.checked_ids(self.context, "context")
        return _Sequel(**vars(request), context=context)


@dataclass(frozen=True, kw_only=True)
class _Sequel(ChatRequest):
    context: list[int]
    """The tokens of the exchanges before it."""

    def _prompt(
        self, chat: ChatFormat, preparer: Preparer, params: SamplingParams, salt: str | None
    ) -> Prompt:
        prompt, start = super()._prompt(chat, preparer, params, salt), chat.tokenizer.leading_ids
        start = start if prompt.token_ids[: len(start)] == start else []
        before = self.context[len(start) if self.context[: len(start)] == start else 0 :]
        if self.drops_old_turns:
            room = preparer.context * 3 // 4 - len(prompt.token_ids)
            before = before[-room:] if room > 0 else []
        joined = preparer.prompt(start + before + prompt.token_ids[len(start) :])
        tiles = tuple(replace(tile, start=tile.start + len(before)) for tile in prompt.tiles)
        return replace(prompt, ids=joined.ids, tiles=tiles)


class _Message(msgspec.Struct):
    role: str = ""
    images: list[str] | None = None
    tool_name: str | None = None


def _as_openai(message: dict[str, Any], where: str) -> dict[str, Any]:
    own = convert(message, _Message, where)
    rest = {key: value for key, value in message.items() if key not in _Message.__struct_fields__}
    rest["role"] = own.role.lower()
    if own.tool_name:
        rest["name"] = own.tool_name
    if own.images:
        urls = ({"url": f"data:;base64,{data}"} for data in own.images)
        images = [{"type": "image_url", "image_url": url} for url in urls]
        rest["content"] = [*images, rest.get("content") or ""]
    return rest


def _closed(schema: Any) -> Any:
    """Ollama writes only the properties that a schema lists, unless that says otherwise."""
    if not isinstance(schema, dict):
        return list(map(_closed, schema)) if isinstance(schema, list) else schema
    combines = schema.keys() & {"anyOf", "oneOf", "$ref"}
    if combines and "properties" in schema:  # Each part may list only some of them.
        return schema
    schema = schema | {key: _closed(schema[key]) for key in _SUBSCHEMAS if key in schema}
    for key in "properties", "$defs", "definitions":
        if isinstance(named := schema.get(key), dict):
            schema[key] = {name: _closed(inner) for name, inner in named.items()}
    if schema.get("properties"):
        schema.setdefault("additionalProperties", False)
    return schema


def now() -> str:
    return datetime.now(UTC).isoformat()
