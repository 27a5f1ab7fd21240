"""What the Python API returns. Names follow vLLM's."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int
    """1 for the likeliest token."""
    decoded_token: str | None


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str
    """JSON text, or a custom tool's input. It is whole once the model has finished the call."""


@dataclass(slots=True, kw_only=True)
class CompletionOutput:
    """One of a prompt's `n` answers."""

    index: int
    text: str
    token_ids: list[int]
    logprobs: Sequence[dict[int, Logprob]] | None
    """Per position, by token id: the chosen token, then the likeliest ones. A list at the end."""
    cumulative_logprob: float | None
    finish_reason: str | None
    """"stop", "length", "abort" or "error"; None while the answer is still growing."""
    stop_reason: int | str | None
    """The stop string or stop token id that ended it, or the error's message."""
    content: str | None = None
    """Of a chat: `text` without its reasoning and calls."""
    reasoning: str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(slots=True, kw_only=True)
class RequestOutput:
    """Everything generated for one prompt."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    """The first entry is None, since nothing predicts the first token."""
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int


def _listed_when_read(slot: Any) -> property:
    """For a field that may be given as an array, and that few callers read."""

    def get(self: object) -> Any:
        if isinstance(value := slot.__get__(self), array):
            slot.__set__(self, value := value.tolist())
        return value

    return property(get, slot.__set__)


RequestOutput.prompt_token_ids = _listed_when_read(RequestOutput.prompt_token_ids)  # type: ignore


@dataclass(slots=True)
class EmbeddingOutput:
    embedding: list[float]


@dataclass(slots=True)
class EmbeddingRequestOutput:
    request_id: str
    prompt_token_ids: list[int]
    outputs: EmbeddingOutput


@dataclass(slots=True)
class ScoringOutput:
    score: float


@dataclass(slots=True)
class ScoringRequestOutput:
    request_id: str
    prompt_token_ids: list[int]
    outputs: ScoringOutput
