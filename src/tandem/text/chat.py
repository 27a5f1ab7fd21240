"""How one model converses: its template, and its ways of reasoning and of calling tools."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from tandem.errors import OptionError, RequestError
from tandem.text.chat_template import ChatTemplate
from tandem.text.conversation import Message, normalize_messages
from tandem.text.lark import ANY_TEXT, literal
from tandem.text.reply import END_THINK, THINK, ReplyShape, Thinking
from tandem.text.tokenizer import Tokenizer
from tandem.text.tool_formats import GAP, TOOL_FORMATS, ToolFormat, detect_tool_format

REASONING_PARSERS = ("auto", "none", "deepseek_r1", "qwen3")
# Given a bare result, or one in tags, a model that was not trained on tools repeats its call.
_AFTER_RESULTS = "\n\nIf that is enough, tell me the answer in a sentence."


class ChatFormat:
    def __init__(
        self,
        tokenizer: Tokenizer,
        template: str | None = None,
        tool_call_parser: str = "auto",
        reasoning_parser: str = "auto",
    ) -> None:
        for name, value, known in (
            ("tool_call_parser", tool_call_parser, ("auto", *TOOL_FORMATS)),
            ("reasoning_parser", reasoning_parser, REASONING_PARSERS),
        ):
            if value not in known:
                raise OptionError(f"unknown {name} {value!r}: use {', '.join(known)}")
        sources = tokenizer.chat_templates if template is None else {"default": template}
        self.template = ChatTemplate(sources, tokenizer.named_tokens)
        self._tokenizer = tokenizer

        detected = detect_tool_format(self.template.source(with_tools=True))
        chosen = TOOL_FORMATS.get(tool_call_parser)
        # One name covers both of Mistral's formats, and only the template tells them apart.
        agree = chosen is None or isinstance(detected, type(chosen))
        self.tool_format: ToolFormat = (detected if agree else chosen) or TOOL_FORMATS["hermes"]
        self._format_known = bool(detected or chosen)
        source = self.template.source()
        self._reasons = reasoning_parser != "none" and (
            reasoning_parser != "auto" or THINK in source or END_THINK in source
        )

    def render(
        self, messages: Sequence[Any], tools: Sequence[Any] | None = None, **options: Any
    ) -> str:
        """`options` are those of `ChatTemplate.render`."""
        conversation = normalize_messages(messages)
        if tools or any(m["role"] == "tool" or "tool_calls" in m for m in conversation):
            if self._template_shows_tools:
                conversation = self._calls_fitted(conversation)
            else:
                conversation, tools = self._tools_as_text(conversation, tools), None
        return self.template.render(conversation, tools=tools, **options)

    def thinking(self, prompt: str, continued: bool) -> Thinking:
        tail = prompt[-64:].rstrip()
        if not self._reasons or tail.endswith(END_THINK):
            return "never"
        if tail.endswith(THINK):
            return "already"
        return "never" if continued else "maybe"

    def marker_ids(self, shape: ReplyShape) -> frozenset[int]:
        """The special tokens that the reply's parser must see."""
        markers = [THINK, END_THINK] if shape.thinking != "never" else []
        if shape.tool_format:
            markers += [shape.tool_format.opener, *shape.tool_format.other_markers]
        return self._tokenizer.special_ids & self._tokenizer.token_ids(markers)

    def grammar(self, shape: ReplyShape, answer: str | None, must_call: bool) -> str | None:
        """Lark for a whole reply, or None if it is free. `answer` is the rule for its content."""
        tools, form = list(shape.tools.values()), shape.tool_format
        if not (answer or must_call or any(tool.strict for tool in tools)):
            return None
        rules = {"text": ANY_TEXT, "reply": answer}
        if form:
            if not must_call:
                tools = [tool if tool.strict else form.loosened(tool) for tool in tools]
            rules["body"] = " | ".join(form.rule(tool, self._marker) for tool in tools)
            rules["call"] = "body" if form.may_be_bare else f"{self._marker(form.opener)} body"
            more = "" if shape.single_call else f" ({GAP} call)*"
            if must_call or answer:
                rules["reply"] = f"call{more}" + ("" if must_call else f" | {answer}")
            elif form.may_be_bare:
                rules["PROSE"] = rf"{ANY_TEXT} & ~/\s*(\{{|{THINK})(.|\n)*/"
                rules["reply"] = f"call{more} | PROSE"
            else:
                rules["reply"] = f"({self._through(form.opener, 'opening', rules)} body)* text"
        start = "reply"
        if shape.thinking != "never":
            start = f"{self._through(END_THINK, 'thought', rules)} {GAP} reply"
        if shape.thinking == "maybe":
            start = f"{self._marker(THINK)} {start} | reply"
        return "\n".join(f"{name}: {rule}" for name, rule in {"start": start, **rules}.items())

    def _marker(self, marker: str) -> str:
        token_id = self._tokenizer.token_id(marker)
        return f"<[{token_id}]>" if token_id in self._tokenizer.special_ids else literal(marker)

    def _through(self, marker: str, name: str, rules: dict[str, str | None]) -> str:
        """Lark for any text, up to and including the marker's first appearance."""
        if self._tokenizer.token_id(marker) in self._tokenizer.special_ids:
            return f"text {self._marker(marker)}"
        rules[f"{name}[lazy]"] = f"{ANY_TEXT} {literal(marker)}"
        return name

    @cached_property
    def _template_shows_tools(self) -> bool:
        if not self._format_known:
            return False
        parameters = {"type": "object", "properties": {}}
        function = {"name": "probe_3f9a", "description": "", "parameters": parameters}
        try:
            prompt = self.template.render(
                [{"role": "user", "content": "Hello"}],
                tools=[{"type": "function", "function": function}],
            )
        except RequestError:
            return True
        return "probe_3f9a" in prompt

    def _calls_fitted(self, conversation: list[Message]) -> list[Message]:
        """Some templates refuse calls that clients may rightly send."""
        form, fitted = self.tool_format, []
        for message in conversation:
            if "tool_call_id" in message:
                message["tool_call_id"] = form.template_call_id(message["tool_call_id"])
            calls = message.get("tool_calls", ())
            for call in calls:
                call["id"] = form.template_call_id(call.get("id", ""))
            if calls and form.one_call_per_message:
                fitted += [{**message, "tool_calls": [call]} for call in calls]
            else:
                fitted.append(message)
        return fitted

    def _tools_as_text(
        self, conversation: list[Message], tools: Sequence[Mapping[str, Any]] | None
    ) -> list[Message]:
        """For a template that knows nothing of tools."""
        plain: list[Message] = []
        previous_role = None
        for message in conversation:
            role, content = message["role"], message["content"]
            if role == "tool":
                content = f"The function returned: {content}"
                if previous_role == "tool":
                    content = f"{plain.pop()['content'].removesuffix(_AFTER_RESULTS)}\n{content}"
                plain.append({"role": "user", "content": content + _AFTER_RESULTS})
            else:
                calls = [call["function"] for call in message.pop("tool_calls", ())]
                written = [self.tool_format.write(c["name"], c["arguments"]) for c in calls]
                plain.append({**message, "content": "\n".join(filter(None, [content, *written]))})
            previous_role = role
        if not tools:
            return plain

        listed = "\n".join(json.dumps(tool, ensure_ascii=False, default=str) for tool in tools)
        example = self.tool_format.write("FUNCTION_NAME", {"ARGUMENT": "VALUE"})
        guide = (
            f"You can call these functions:\n<tools>\n{listed}\n</tools>\n\n"
            f"To call one, write:\n{example}\nIf none is needed, answer directly."
        )
        if plain[0]["role"] == "system":
            guide = f"{plain.pop(0)['content']}\n\n{guide}"
        return [{"role": "system", "content": guide}, *plain]
