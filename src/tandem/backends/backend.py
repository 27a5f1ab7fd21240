"""What an executor asks of a device.

A backend instance serves one model, and owns that model's buffers. It keeps a row per running
request: token ids by position, page tables and sampling settings. A step's input is gathered from
those rows, and sampled tokens are written back to them, so a step can be launched before the host
has seen the one before. Calls take effect in the order in which they were made.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Protocol, Self

import numpy as np

from tandem.backends.pages import PageStore
from tandem.graph.nodes import Factors, LowRank
from tandem.scheduling.plan import Joined, PageRun, TokenRun

Arrays = Mapping[str, np.ndarray]
"""A graph's inputs or outputs by name: float32 on the host, with a row for each token."""
NONE: Arrays = MappingProxyType({})
NGRAM_LENGTHS = (1, 2, 3, 5, 8, 16)


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Upper bounds, from which a backend sizes its buffers once."""

    rows: int
    logit_rows: int
    """The most positions whose logits one call may want."""
    step_tokens: int
    context: int
    sampled_vocab: int
    """Ids from here up pad the vocabulary: never sampled, never among the top logprobs."""


@dataclass(frozen=True, slots=True)
class ImageBatch:
    """What images change in a step."""

    places: np.ndarray
    """int32, ascending: the step's tokens that stand for parts of images."""
    rows: np.ndarray
    """float32: for each of them, what replaces the result of the graph's first embedding."""
    ends: np.ndarray | None = None
    """int32, for every token: it also sees the positions before this one, which are in its run."""
    windowed_only: bool = False
    """Whether `ends` holds only in layers with a window."""
    rotary: np.ndarray | None = None
    """int32 [tokens, turned pairs]: the position by which RoPE turns each pair."""


@dataclass(frozen=True, slots=True)
class Batch:
    """Row `rows[i]` computes `counts[i]` positions from `starts[i]`. All are int32.

    The step's tokens are these runs, laid end to end. A row appears at most once.

    A recurrent layer begins a run from zeros if it starts at position 0, and otherwise from the
    state in the row's source table. It stores the state in the row's target table, whose pages are
    either the same or all others, which may hold anything. Rows may share a source
    that none writes.
    """

    rows: np.ndarray
    starts: np.ndarray
    counts: np.ndarray
    drafts: np.ndarray | None = None
    """How many tokens at the end of each run may be wrong: fewer than all, and None for none.

    They have outputs like any other, but the state is stored as it was before them. The next step
    computes them again, or those known to be right, so there is nothing to roll back.
    """
    images: ImageBatch | None = None
    slack: np.ndarray | None = None
    """As in `StepPlan`, with 0 for none. Only a backend with `DeviceDrafts` is given any."""
    replays: bool = False
    """If so, `drafts` include the slack."""


@dataclass(frozen=True, slots=True)
class LogitPositions:
    """Tokens of the last batch whose logits are wanted, perhaps several of a row. All are int32.

    Those of a run with slack move with it.
    """

    indices: np.ndarray
    """Among the batch's tokens."""
    rows: np.ndarray
    positions: np.ndarray


@dataclass(frozen=True, slots=True)
class Scores:
    """Per position: the logprob and rank (from 1) of the next token, and the likeliest tokens."""

    logprobs: np.ndarray
    ranks: np.ndarray
    top_ids: np.ndarray
    """[positions, top], likeliest first."""
    top_logprobs: np.ndarray


@dataclass(frozen=True, slots=True)
class Sampled:
    token_ids: np.ndarray
    scores: Scores | None


class Program(Protocol):
    """A compiled graph. `sample` and `score` return a function that waits for their result."""

    def forward(self, batch: Batch, inputs: Arrays = NONE, outputs: Arrays = NONE) -> None:
        """Computes all but the logits. If there are outputs to fill, it waits for them."""

    def feed(self, source: Self, indices: np.ndarray) -> None:
        """Makes the next step's `PREVIOUS` of these rows of `HIDDEN`, which stay on the device.

        `source` is the program of this backend that ran last, and may be this one. If it is
        another, each index moves with its run.
        """

    def sample(
        self,
        wanted: LogitPositions,
        masks: Mapping[int, np.ndarray],
        top: int | None,
        processed: Sequence[int] = (),
    ) -> Callable[[], Sampled]:
        """Draws each position's next token, and stores it in the row.

        `masks` maps a position's number to int32 words, of which bit t % 32 of word t // 32
        allows token t. Scores come back if `top` is not None. Perhaps none is wanted.
        The positions whose numbers are `processed` are scored by the logits they were drawn from.
        """

    def score(self, wanted: LogitPositions, top: int) -> Callable[[], Scores]:
        """Scores the token that already follows each position in its row."""

    def scored_logits(self, numbers: list[int]) -> Callable[[], np.ndarray]:
        """What the last `sample` or `score` scored at these of its positions, perhaps padded."""

    def logits(self, wanted: LogitPositions) -> np.ndarray:
        """float32 [positions, vocab_size], at once. For checks."""

    def step_seconds(self) -> dict[int, float]:
        """Before any step: what one of single tokens takes apart from attention, by the sizes that
        such steps are padded to. Empty if they are not, or if padding does not show the cost."""


class DeviceDrafts(Protocol):
    """Drafts that need no host, so that one round can be launched while the last still runs.

    A span is four int32: a row, a first position, a count, and a slack. With any slack, it moves on
    by as many drafts as the row's last `verify` found right.
    """

    def verify(self, spans: np.ndarray) -> Callable[[], np.ndarray]:
        """After `sample`: how many drafts were right, by row. These spans are of its positions'
        numbers, not of a row's tokens."""

    def look_up(self, spans: np.ndarray) -> None:
        """Fills each with what followed the ending before it, when that last occurred. The ending
        is the longest of `NGRAM_LENGTHS` that has occurred before."""

    def copy(self, source: Self, spans: np.ndarray) -> None:
        """Takes over these tokens from another model's rows, and what `verify` found there."""


class Backend(PageStore, Protocol):
    """Built as `Backend(device, graphs, limits, options)`, which packs the weights.

    Its graphs share the rows, the buffers and one pool, laid out as `PageLayout.of` them all.
    """

    steps_in_flight: int
    """2 where the device runs beside the host, 1 where calls return when the work is done."""
    page_bytes: int
    """In the pool, over all layers."""

    @property
    def drafts(self) -> DeviceDrafts | None:
        """Where steps overlap."""

    def compile(self, pages: int) -> Sequence[Program]:
        """Reserves the pool, whose unwritten slots may hold anything. A program for each graph."""

    def write_rows(
        self, joined: Sequence[Joined], pages: Sequence[PageRun], tokens: Sequence[TokenRun] = ()
    ) -> None: ...

    def write_adapter(self, slot: int, factors: Mapping[LowRank, Factors]) -> None:
        """Replaces what the slot holds in every such node. One that is left out adds nothing."""
