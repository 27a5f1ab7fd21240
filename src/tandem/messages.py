"""What goes into an engine and what comes out. Plain data, so it can cross processes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import msgspec

PAGE_SIZE = 16
"""Tokens in a KV page, on every backend."""
MAX_LOGIT_BIASES = 1024
MAX_TOP_LOGPROBS = 20
"""That a backend finds itself. More are found on the host."""
MAX_DRAFT_TOKENS = 16

FinishReason = Literal["stop", "length", "error"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Sampling:
    """How one sequence's tokens are drawn; `backends/sampling.py` defines each field's effect."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    penalty_window: int = 0
    logit_bias: dict[int, float] = field(default_factory=dict)
    seed: int = 0
    choice: int = 0
    logprobs_mode: str = "raw_logprobs"
    logprob_token_ids: tuple[int, ...] = ()
    """Scored in place of the likeliest tokens."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Tile:
    """An image, or a part of one, which is encoded whole and stands in for some tokens."""

    start: int
    count: int
    key: bytes
    """A digest of the rest."""
    width: int
    pixels: bytes = field(repr=False)
    """Rows of RGB, at the size that the encoder takes."""
    whole: bool = False
    """Its tokens see all of each other, so no chunk may end among them."""


@dataclass(frozen=True, slots=True)
class AdapterRef:
    """Only the operator's options and Python's callers name a source, never a client."""

    source: str
    digest: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    """One sequence, already validated. A call with `n` choices is `n` of these."""

    id: int
    token_ids: Sequence[int]
    """The prompt, then any tokens that another engine already generated for this request."""
    prompt_len: int
    max_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    stop_token_ids: frozenset[int] = frozenset()
    """Includes the end-of-sequence ids unless they are ignored."""
    min_tokens: int = 0
    allowed_token_ids: frozenset[int] | None = None
    bad_words: tuple[tuple[int, ...], ...] = ()
    """Runs of tokens that the answer may not complete."""
    grammar: str | None = None
    """Opaque here: the engine's `Grammars` read it."""
    logprobs: int | None = None
    """How many alternatives to report beside each new token's own logprob."""
    prompt_logprobs: int | None = None
    priority: int = 0
    """Lower runs sooner under the priority policy."""
    cache_salt: str = ""
    adapter: AdapterRef | None = None
    group: int | None = None
    """The choices of one call carry one number, and share pages even with the prefix cache off."""
    second_text: int = 0
    """Where the second text of a pair starts, for an encoder that is told so. Or 0."""
    tiles: tuple[Tile, ...] = ()
    """In the prompt's order."""


@dataclass(slots=True)
class TokenScore:
    """One position's logprobs, or what `Sampling.logprobs_mode` puts in their place."""

    logprob: float
    rank: int
    top_ids: list[int]
    top_logprobs: list[float]
    top_ranks: list[int] | None = None
    """Where `top_ids` are not the likeliest."""


@dataclass(slots=True)
class Admission:
    """How a request started."""

    cached_tokens: int
    queued_seconds: float


class Update(msgspec.Struct, gc=False, omit_defaults=True):
    """What one step added to one request. A stop token is included in `token_ids`.

    One is made for every token, and a Struct is several times quicker to make than a dataclass.
    """

    id: int
    token_ids: list[int]
    finish_reason: FinishReason | None = None
    scores: list[TokenScore] | None = None
    admission: Admission | None = None
    """Set on the first update."""
    prompt_scores: list[TokenScore] | None = None
    """Set on the first update, for prompt positions 1 and up."""
    error: str | None = None
    drafted: int = 0
    """Draft tokens that this step checked. All but the last of `token_ids` were among them."""
    engine_fault: bool = False
    """The `error` is not the request's own doing."""
    vector: bytes | None = None
    """float32, from a model that embeds or scores."""


@dataclass(frozen=True, slots=True, kw_only=True)
class EngineInfo:
    """What an engine settled on at start-up."""

    device: str
    backend: str
    vocab_size: int
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    kv_pages: int
    host_pages: int = 0
    """Room in the host tier."""
    page_bytes: int = 0
    """Of a page outside the pool."""
    more_pages: int = 0
    """That a long request holds in windows and state, beside one for every `PAGE_SIZE` tokens."""
    kv_layout: str = ""
    """Engines can exchange pages if this is equal."""
    summary: str = ""
    """Its types, sizes and threads, for the log."""
    weights: tuple[tuple[str, int], ...] = ()
    """If they are spread: each device, with their bytes there."""
    draft: str = "none"
    """The `draft_model` that it runs with."""


class EngineStats(msgspec.Struct, kw_only=True, array_like=True, gc=False):
    """Gauges, then totals since start-up. A copy goes out with every step."""

    running: int = 0
    waiting: int = 0
    queued_tokens: int = 0
    """Of other engines' prompts, on a prefill worker."""
    pages_in_use: int = 0
    pages_cached: int = 0
    pages_free: int = 0
    pages_on_host: int = 0

    steps: int = 0
    computed_tokens: int = 0
    generated_tokens: int = 0
    prefix_queried_tokens: int = 0
    prefix_hit_tokens: int = 0
    restored_tokens: int = 0
    """That came back from the host tier."""
    preemptions: int = 0
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0
    expert_picks: int = 0
    """In the steps that may leave experts to the host."""
    host_expert_picks: int = 0
