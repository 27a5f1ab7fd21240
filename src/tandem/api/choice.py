"""One sequence's answer as it grows: an engine's updates in, text out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tandem.messages import Admission, FinishReason, Request, Tile, TokenScore, Update


@dataclass(slots=True)
class Prompt:
    ids: Sequence[int]
    """An array of them goes to the device as it is. Making a list takes longer than that."""
    text: str | None = None
    cache_salt: str = ""
    tiles: tuple[Tile, ...] = ()
    stop_ids: frozenset[int] = frozenset()
    """What ends an answer to this kind of prompt, beside the end of the sequence."""
    truncated: bool = False

    @property
    def token_ids(self) -> list[int]:
        if not isinstance(self.ids, list):
            self.ids = list(self.ids)
        return self.ids


class ChoiceState:
    """Token ids alone. `TextChoice` adds the text."""

    def __init__(
        self, index: int, prompt: Prompt, request: Request, eos_token_ids: frozenset[int]
    ) -> None:
        self.index = index
        self.prompt = prompt
        self.request = request
        self._eos_token_ids = eos_token_ids

        self.token_ids: list[int] = []
        self.pieces: list[str] = []
        """The text, in the pieces that became certain one after another."""
        self.scores: list[TokenScore] = []
        self.offsets: list[int] = []
        """Beside each score: where its token starts in the text, had no stop string cut that."""
        self.prompt_scores: list[TokenScore] = []
        self.admission: Admission | None = None
        self.finish_reason: FinishReason | Literal["abort"] | None = None
        self.stop_reason: int | str | None = None
        """The stop string, a stop token other than end-of-sequence, or an error's message."""

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def cached_tokens(self) -> int:
        return self.admission.cached_tokens if self.admission else 0

    def absorb(self, update: Update) -> None:
        """If this sets `finish_reason` and the update has none, the request must be aborted."""
        self.token_ids += update.token_ids
        if update.finish_reason or update.admission or update.scores or update.prompt_scores:
            self._absorb_details(update)

    def _absorb_details(self, update: Update) -> None:
        # A resumed request is admitted a second time. The first is the one that the caller saw.
        self.admission = self.admission or update.admission
        self.prompt_scores = self.prompt_scores or update.prompt_scores or []
        self.scores += update.scores or ()
        self.offsets += [0] * len(update.scores or ())
        self.finish_reason = update.finish_reason
        if update.finish_reason == "error":
            self.stop_reason = update.error
        elif update.finish_reason == "stop" and self.token_ids[-1] not in self._eos_token_ids:
            self.stop_reason = self.token_ids[-1]
