"""The request fields that the protocols share, and their translation to `SamplingParams`."""

import math
from typing import Any, Literal

import msgspec

from tandem.api.params import SamplingParams, StructuredOutputsParams
from tandem.errors import RequestError

NO_LIMIT = 2**62
"""As `max_tokens`, where None would leave the model's default in place."""

_LLAMA_CPP_WINDOW = 64
_SAME_NAME = (
    "min_tokens",
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "repeat_last_n",
    "seed",
    "allowed_token_ids",
    "bad_words",
    "stop",
    "stop_token_ids",
    "ignore_eos",
    "n_indent",
    "t_max_predict_ms",
    "skip_special_tokens",
    "include_stop_str_in_output",
    "truncate_prompt_tokens",
)


class RequestFields(msgspec.Struct):
    """Null means absent, and unknown keys are ignored."""


class StructuredOutputs(RequestFields):
    json: dict[str, Any] | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    structural_tag: dict[str, Any] | str | None = None


class SchemaHolder(RequestFields):
    schema: dict[str, Any] | None = None


class OutputFormat(SchemaHolder, kw_only=True):
    """Chat completions wrap the schema in `json_schema`; the other protocols do not."""

    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: SchemaHolder | None = None
    structures: list[dict[str, Any]] | None = None
    triggers: list[str] | None = None


class StreamOptions(RequestFields):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class GenerationBody(RequestFields, kw_only=True):
    """What every generating route takes."""

    model: str | None = None
    stream: bool | None = None
    priority: int | None = None
    cache_salt: str | None = None

    min_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    repeat_penalty: float | None = None
    repeat_last_n: int | None = None
    logit_bias: dict[str, float | bool] | list[tuple[int, float | bool]] | None = None
    seed: int | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None

    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    n_indent: int | None = None
    t_max_predict_ms: float | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None
    truncate_prompt_tokens: int | None = None

    structured_outputs: StructuredOutputs | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    json_schema: dict[str, Any] | None = None
    grammar: str | None = None

    def sampling_params(
        self, defaults: dict[str, Any], own: dict[str, tuple[str, Any]]
    ) -> SamplingParams:
        """`own` adds a protocol's fields: from our name to the caller's name and value."""
        given: dict[str, tuple[str, Any]] = {}
        if self.repetition_penalty is None:
            given["repetition_penalty"] = ("repeat_penalty", self.repeat_penalty)
            if self.repeat_penalty not in (None, 1) and self.repeat_last_n is None:
                given["repeat_last_n"] = ("repeat_last_n", _LLAMA_CPP_WINDOW)
        if self.logit_bias is not None:  # llama.cpp also takes pairs, and false for a ban.
            pairs = dict[Any, float](self.logit_bias).items()
            biases = {token: -math.inf if bias is False else bias for token, bias in pairs}
            given["logit_bias"] = ("logit_bias", biases)
        given |= {name: pair for name, pair in own.items() if pair[1] is not None}
        values = {name: value for name in _SAME_NAME if (value := getattr(self, name)) is not None}
        values |= {name: value for name, (_, value) in given.items() if value is not None}
        try:
            return SamplingParams(**{"max_tokens": None, **defaults, **values})
        except RequestError as error:
            ours = error.param or ""
            theirs = given[ours][0] if ours in given else ours
            raise RequestError(str(error).replace(ours, theirs, 1), theirs) from None

    def constraint(self, name: str, output: OutputFormat | None) -> tuple[str, Any]:
        """The one field, of the many spellings, that asks for structured output."""
        found: dict[str, dict[str, Any]] = {
            field: {kind: value}
            for field, kind, value in (
                ("guided_json", "json", self.guided_json),
                ("guided_regex", "regex", self.guided_regex),
                ("guided_choice", "choice", self.guided_choice),
                ("guided_grammar", "grammar", self.guided_grammar),
                ("json_schema", "json", self.json_schema),
                ("grammar", "grammar", self.grammar or None),
            )
            if value is not None
        }
        if self.structured_outputs:
            found["structured_outputs"] = msgspec.structs.asdict(self.structured_outputs)
        if output and output.type == "structural_tag":
            found[name] = {
                output.type: {"structures": output.structures, "triggers": output.triggers}
            }
        elif output and (schema := (output.json_schema or output).schema) is not None:
            found |= {name: {"json": schema}} if output.type != "text" else {}
        elif output and output.type == "json_schema":
            raise RequestError(f"{name} of type json_schema needs a schema", name)
        elif output and output.type == "json_object" and not found:
            found[name] = {"json_object": True}
        if len(found) > 1:
            raise RequestError(f"give only one of {' and '.join(found)}", next(iter(found)))
        for field, constraint in found.items():
            return field, StructuredOutputsParams(**constraint)
        return name, None


class OpenAIBody(GenerationBody, kw_only=True):
    """What chat completions and completions both take."""

    n: int | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    n_predict: int | None = None
    n_cmpl: int | None = None
    response_format: OutputFormat | None = None
    stream_options: StreamOptions | None = None
    echo: bool | None = None
    prompt_logprobs: int | None = None
    logprob_token_ids: list[int] | None = None
    add_special_tokens: bool | None = None
    return_token_ids: bool | None = None

    def own_fields(self) -> dict[str, tuple[str, Any]]:
        lengths = ("max_completion_tokens", "max_tokens", "n_predict")
        name = next((name for name in lengths if getattr(self, name) is not None), "max_tokens")
        length = getattr(self, name)
        return {
            "n": ("n", self.n) if self.n_cmpl is None else ("n_cmpl", self.n_cmpl),
            "max_tokens": (name, NO_LIMIT if length == -1 else length),
            "logprob_token_ids": ("logprob_token_ids", self.logprob_token_ids),
            "prompt_logprobs": ("prompt_logprobs", self.prompt_logprobs),
            "structured_outputs": self.constraint("response_format", self.response_format),
        }
