"""Drafts by finding the request's last few tokens earlier in its own text."""

from collections.abc import Sequence

from tandem.backends.backend import NGRAM_LENGTHS, DeviceDrafts
from tandem.messages import MAX_DRAFT_TOKENS
from tandem.scheduling.plan import StepPlan
from tandem.scheduling.state import RequestState
from tandem.speculation.drafter import Drafter, Offer, draft_spans


class NgramDrafter(Drafter):
    def __init__(self, device: DeviceDrafts | None = None) -> None:
        self._device = device

    def offer(self, state: RequestState) -> Offer | None:
        length, _ = _longest_match(state)
        return Offer(MAX_DRAFT_TOKENS, kind=length) if length else None

    def step_seconds(self, tokens: int) -> float:
        return 0.0

    def propose(self, wanted: Sequence[tuple[RequestState, int]]) -> list[list[int]]:
        proposals = []
        for state, count in wanted:
            _, end = _longest_match(state)
            # A match near the end means that the text is repeating, with that period.
            following = state.tokens[end : end + count].tolist()
            proposals.append((following * count)[:count])
        return proposals

    def can_go_ahead(self, state: RequestState) -> bool:
        return self._device is not None

    def complete(self, plan: StepPlan) -> None:
        if self._device and plan.blank:
            self._device.look_up(draft_spans(plan))

    def forget(self, request_id: int) -> None:
        pass


def _longest_match(state: RequestState) -> tuple[int, int]:
    """The length of the longest ending that occurred before, and where it last did so ends."""
    text, width = state.tokens.tobytes(), state.tokens.itemsize
    best, limit = (0, 0), len(text) - width
    for length in NGRAM_LENGTHS:
        ending = text[-length * width :]
        at = text.rfind(ending, 0, limit)
        while at > 0 and at % width:  # These bytes straddle tokens.
            at = text.rfind(ending, 0, at + len(ending) - 1)
        if at < 0:
            break
        limit = at + len(ending)
        best = length, limit // width
    return best
