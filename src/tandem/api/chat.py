"""A request for a conversation's next reply, whichever protocol or API made it."""

import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tandem.api.choice import Prompt
from tandem.api.params import SamplingParams, check_integer
from tandem.api.prepare import Preparer
from tandem.api.reply import Reply
from tandem.errors import RequestError
from tandem.text.chat import ChatFormat, ChatPrompt
from tandem.text.conversation import Conversation, Message, Text, Tool, refusal
from tandem.text.grammar import checked_grammar, output_rule
from tandem.text.replies.shape import ReplyShape

MAX_TOOLS = 1024


@dataclass(frozen=True)
class ToolChoice:
    mode: str = "auto"
    """"none", "auto" or "required"."""
    names: list[str] | None = None
    """The only tools that may be called."""
    single_call: bool = False

    @staticmethod
    def read(given: Any, parallel: bool | None = None) -> "ToolChoice":
        """From OpenAI's forms: those of chat completions and of Responses."""
        mode, names, single = given or "auto", None, parallel is False
        if isinstance(given, Mapping) and given.get("type") == "allowed_tools":
            own = given["allowed_tools"] if isinstance(given.get("allowed_tools"), dict) else given
            listed = own["tools"] if isinstance(own.get("tools"), list) else []
            mode, names = own.get("mode") or "auto", list(map(_tool_name, listed))
        elif isinstance(given, Mapping):
            mode, names, single = "required", [_tool_name(given)], True
        if mode not in ("none", "auto", "required"):
            raise refusal("tool_choice", "must be none, auto, required or a tool")
        return ToolChoice(mode, names, single)

    def callable_tools(self, offered: Sequence[Tool]) -> dict[str, Tool]:
        tools = {tool.name: tool for tool in offered}
        if unknown := [name for name in self.names or () if name not in tools]:
            raise refusal(
                "tool_choice", f"names {unknown[0][:100]!r}, which is not among the tools"
            )
        if self.names is not None:
            tools = {name: tools[name] for name in self.names}
        if self.mode == "required" and not tools:
            raise refusal("tool_choice", "requires a call, but there are no tools")
        return {} if self.mode == "none" else tools


def _tool_name(choice: Any) -> str:
    """A built-in tool is named by its type."""
    kind = str(choice.get("type", "function")) if isinstance(choice, Mapping) else None
    if kind is None or not isinstance(own := choice.get(kind) or choice, Mapping):
        raise refusal("tool_choice", "must name each tool with an object")
    return str(own.get("name") or kind)


@dataclass(frozen=True)
class ChatRequest:
    conversation: Conversation
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    effort: str | None = None
    thinking_budget: int | None = None
    """In tokens. -1 is no limit."""
    drops_old_turns: bool = False
    """When the prompt does not fit."""
    add_special_tokens: bool = False
    """Off, since the template writes any beginning-of-sequence token itself."""
    answer_only: bool = False
    """Structured output is the whole reply, with no reasoning or call beside it."""

    def render(self, chat: ChatFormat, messages: Sequence[Message] | None = None) -> ChatPrompt:
        """With `messages` in place of the conversation's own."""
        conversation = self.conversation
        if len(conversation.tools) > MAX_TOOLS:
            raise RequestError(f"there are more tools than the limit of {MAX_TOOLS}", "tools")
        variables = chat.effort(self.effort)[0] if self.effort else {}
        tools = () if self.tool_choice.mode == "none" else conversation.tools
        variables = {**chat.variables, **variables, **conversation.variables}
        messages = conversation.messages if messages is None else messages
        return chat.render(
            replace(conversation, messages=messages, tools=tools, variables=variables)
        )

    def prepare(
        self,
        chat: ChatFormat,
        preparer: Preparer,
        params: SamplingParams,
        format_name: str = "structured_outputs",
        priority: int = 0,
        cache_salt: str | None = None,
    ) -> list[Reply]:
        """One for each of `n`. `format_name` is the field that asked for structured output."""
        preparer.require_task("generate")
        prompt = self._prompt(chat, preparer, params, cache_salt)
        constraint = params.structured_outputs
        shape = self._shape(chat, prompt.text or "")
        if constraint and self.answer_only:
            shape = ReplyShape()
        answer = output_rule(vars(constraint), format_name) if constraint else None
        longest = min(preparer.context - len(prompt.token_ids), params.max_tokens or 2**63)
        grammar = shape.grammar(chat.tokenizer, answer, self._budget(chat, longest))
        choices = preparer.choices(
            prompt,
            params,
            priority=priority,
            grammar=grammar and checked_grammar(grammar, self.grammar_param(params, format_name)),
            shown_ids=chat.marker_ids(shape),
            starts_text=not self.conversation.continue_final_message,
        )
        return [Reply(choice, shape) for choice in choices]

    def grammar_param(self, params: SamplingParams, format_name: str) -> str:
        """The field to name if the grammar fails."""
        answers = params.structured_outputs and self.tool_choice.mode != "required"
        return format_name if answers else "tools"

    def _shape(self, chat: ChatFormat, prompt: str) -> ReplyShape:
        conversation, choice = self.conversation, self.tool_choice
        begun = "\n".join(p.text for p in conversation.messages[-1].parts if isinstance(p, Text))
        shape = chat.reply_shape(prompt, begun if conversation.continue_final_message else None)
        if not (tools := choice.callable_tools(conversation.tools)):
            return shape
        must_call, single = choice.mode == "required", choice.single_call
        return replace(
            shape, calls=chat.calls, tools=tools, must_call=must_call, single_call=single
        )

    def _budget(self, chat: ChatFormat, longest: int) -> int | None:
        """None also if the reply must end first, as a budget costs a grammar."""
        budget = self.thinking_budget
        if budget is not None:
            check_integer("thinking_token_budget", budget, -1, 2**63 - 1)
        elif self.effort:
            budget = chat.effort(self.effort)[1]
        return int(budget) if budget is not None and 0 <= budget < longest else None

    def _prompt(
        self, chat: ChatFormat, preparer: Preparer, params: SamplingParams, salt: str | None
    ) -> Prompt:
        def encoded(messages: Sequence[Message]) -> Prompt:
            prompt = self.render(chat, messages)
            media = {"image": prompt.images}
            given = {"prompt": prompt.text, "cache_salt": salt, "multi_modal_data": media}
            keep = params.truncate_prompt_tokens
            return preparer.prompt(given, keep, self.add_special_tokens, prompt.literal)

        messages = self.conversation.messages
        if not self.drops_old_turns:
            return encoded(messages)
        turns = _turn_numbers(messages)
        longest = preparer.context - min(params.max_tokens or 2**63, preparer.context // 4)

        def without(count: int) -> list[Message]:
            return [m for m, turn in zip(messages, turns, strict=True) if not 0 <= turn < count]

        def fitting(count: int) -> Prompt | None:
            try:
                prompt = encoded(without(count))
            except RequestError as error:
                if error.code != "context_length_exceeded":
                    raise
                return None
            return prompt if len(prompt.token_ids) <= longest else None

        return fitting(0) or encoded(
            without(bisect.bisect_left(range(max(turns)), True, key=lambda n: bool(fitting(n))))
        )


def _turn_numbers(messages: Sequence[Message]) -> list[int]:
    """The order in which to drop messages: whole exchanges, then the steps of the last one.

    Instructions and the last question get -1, and stay. So does the highest number.
    """
    last = max((i for i, message in enumerate(messages) if message.role == "user"), default=-1)
    numbers, turn = [], 0
    for i, message in enumerate(messages):
        opening = "user" if i <= last else "assistant"
        turn += i == last or message.role == opening != messages[i - 1].role
        numbers.append(-1 if message.role == "system" or last == i < len(messages) - 1 else turn)
    return numbers
