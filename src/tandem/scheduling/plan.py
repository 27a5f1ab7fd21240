"""One step, described by integers alone, so that it can run on any device and in any process."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tandem.messages import Sampling, TokenScore


@dataclass(slots=True)
class Joined:
    """A request takes over a row. `token_ids` fill it from position 0."""

    row: int
    token_ids: Sequence[int]
    prompt_len: int
    sampling: Sampling


@dataclass(slots=True)
class PageRun:
    """A row's page table holds `pages` from entry `first` on. At most one per row and step."""

    row: int
    first: int
    pages: list[int]


@dataclass(slots=True)
class Scoring:
    """An entry's positions from `start` to before `end` score the prompt token that follows."""

    entry: int
    start: int
    end: int
    top: int


@dataclass(slots=True)
class StepPlan:
    """Entry i computes `counts[i]` positions from `starts[i]`, for request `ids[i]` in `rows[i]`.

    Parallel lists, because an object per request and step costs too much beside a fast GPU.
    """

    ids: list[int] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    sampled: list[int] = field(default_factory=list)
    """The entries that reach their request's last token, and so draw the next."""
    top_logprobs: dict[int, int] = field(default_factory=dict)
    """For the sampled entries that want scores: how many alternatives."""
    scorings: list[Scoring] = field(default_factory=list)
    joined: list[Joined] = field(default_factory=list)
    pages: list[PageRun] = field(default_factory=list)


@dataclass(slots=True)
class StepResult:
    token_ids: list[list[int]]
    """For each of the plan's sampled entries."""
    scores: dict[int, list[TokenScore]] = field(default_factory=dict)
    """By entry, beside its token ids."""
    prompt_scores: list[list[TokenScore]] = field(default_factory=list)
    """For each of the plan's scorings."""
