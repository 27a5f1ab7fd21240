"""One step, described by integers alone, so that it can run on any device and in any process."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from tandem.messages import Sampling, TokenScore

Step = TypeVar("Step")


@dataclass(slots=True)
class Joined:
    """A request takes over a row. `token_ids` fill it from position 0."""

    row: int
    token_ids: Sequence[int]
    prompt_len: int
    sampling: Sampling


@dataclass(slots=True)
class PageRun:
    """One of a row's page tables holds `pages` from entry `first` on. A step's runs never overlap.

    A windowed table may begin anywhere. Behind the window its entries name pages that hold finite
    values, back to a multiple of 128 positions. Before that they are stale, or were never given.
    """

    row: int
    first: int
    pages: list[int]
    table: int = 0
    """See `backends/pages.py`."""


@dataclass(slots=True)
class TokenRun:
    """A row holds `token_ids` from position `first` on. Never overlaps a `Joined` of its step."""

    row: int
    first: int
    token_ids: Sequence[int]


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
    drafts: dict[int, list[int]] = field(default_factory=dict)
    """For sampled entries that end in guessed tokens. They draw before and after each guess."""
    blank: bool = False
    """The drafts are only in the device's rows, and those above just count them."""
    slack: dict[int, int] = field(default_factory=dict)
    """For sampled entries whose drafts in the step before are still in flight: how many those are.

    The entry is planned as if all were wrong. The device moves it on by those that were right.
    """
    replays: bool = False
    """A recurrent state cannot move on, but must take those drafts in. So such an entry keeps its
    start and counts its slack too, and only its draws move. What is left over is padding."""
    top_logprobs: dict[int, int] = field(default_factory=dict)
    """For the sampled entries that want scores: how many alternatives."""
    scorings: list[Scoring] = field(default_factory=list)
    joined: list[Joined] = field(default_factory=list)
    pages: list[PageRun] = field(default_factory=list)
    tokens: list[TokenRun] = field(default_factory=list)

    @property
    def includes_drafter(self) -> bool:
        """Whether the drafter's own steps fall within this one's time."""
        return self.blank and bool(self.drafts)

    def first_draft(self, entry: int) -> int:
        """Its position, before the device has moved it."""
        after = len(self.drafts[entry]) + self.replays * self.slack.get(entry, 0)
        return self.starts[entry] + self.counts[entry] - after


@dataclass(slots=True)
class StepResult:
    token_ids: list[list[int]]
    """For each of the plan's sampled entries: the drafts that were right, and one more."""
    scores: dict[int, list[TokenScore]] = field(default_factory=dict)
    """By entry, beside its token ids."""
    prompt_scores: list[list[TokenScore]] = field(default_factory=list)
    """For each of the plan's scorings."""


class Executor(Protocol[Step]):
    """Each step is launched, then sampled, before the next is launched. Only `collect` blocks."""

    steps_in_flight: int
    kv: Any
    """The `PageStore` that holds its pool."""

    def launch(self, plan: StepPlan) -> Step: ...

    def sample(self, step: Step, masks: Mapping[int, Any]) -> None:
        """`masks` are keyed by the number of the draw, counting through the sampled entries."""

    def collect(self, step: Step) -> StepResult: ...
