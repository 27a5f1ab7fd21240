"""Messages to the prompt text that a model was trained on, exactly as transformers renders it."""

from collections.abc import Mapping, Sequence
from typing import Any

import jinja2

from tandem.errors import RequestError
from tandem.text.conversation import Message
from tandem.text.sandbox import compile_template, render_template

_CONTINUE_HERE = "\ue000continue\ue000"


class ChatTemplate:
    """`sources` has a "default" template, and may have a "tool_use" one for calls with tools."""

    def __init__(self, sources: Mapping[str, str], named_tokens: Mapping[str, str]) -> None:
        self._sources = sources
        self._named_tokens = named_tokens
        self._compiled: dict[str, jinja2.Template] = {}

    def source(self, with_tools: bool = False) -> str:
        source = self._sources.get("tool_use") if with_tools else None
        return source or self._sources.get("default", "")

    def compiled(self, with_tools: bool = False) -> jinja2.Template:
        source = self.source(with_tools)
        if not source:
            raise RequestError(
                "this model has no chat template: send a plain prompt, or give it one with "
                "--chat-template",
                "messages",
            )
        if source not in self._compiled:
            try:
                self._compiled[source] = compile_template(source)
            except (jinja2.TemplateSyntaxError, SyntaxError, RecursionError) as error:
                where = f" at line {line}" if (line := getattr(error, "lineno", None)) else ""
                reason = getattr(error, "message", error)
                raise RequestError(f"the chat template is invalid{where}: {reason}") from None
        return self._compiled[source]

    def render(
        self,
        messages: list[Message],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        if continue_final_message:
            # The space after the mark shows whether the template trims a message's end.
            content = f"{messages[-1]['content']}{_CONTINUE_HERE} "
            messages = [*messages[:-1], {**messages[-1], "content": content}]
        if not isinstance(variables, Mapping | None):
            raise RequestError("chat_template_kwargs must be a dict", "chat_template_kwargs")
        template = self.compiled(bool(tools))
        variables = {
            "documents": None,
            **self._named_tokens,
            **(variables or {}),
            "messages": messages,
            "tools": tools or None,
            "add_generation_prompt": add_generation_prompt and not continue_final_message,
        }
        try:
            text = render_template(template, variables)
        except Exception as error:  # A template is a program, and can fail in any way.
            raise RequestError(f"the chat template failed: {error}", "messages") from None
        if not continue_final_message:
            return text
        text, mark, rest = text.rpartition(_CONTINUE_HERE)
        if not mark:
            raise RequestError(
                "the chat template drops the final message, so it cannot be continued",
                "continue_final_message",
            )
        return text if rest.startswith(" ") else text.rstrip()
