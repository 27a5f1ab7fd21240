"""What a drafter does. Its guesses decide only the speed: the target draws every token itself."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from tandem.scheduling.plan import StepPlan
from tandem.scheduling.state import RequestState


class Offer(NamedTuple):
    most: int
    kind: int = 0
    """Offers of one kind are about as likely to be right, so acceptance is measured by kind."""
    lag: int = 1
    """Tokens that the drafter must read before it can draft."""


class Drafter(Protocol):
    """It learns how its drafts fared from the tokens that each request has by its next offer."""

    steady: bool = False
    """Whether its offers are always alike, so that nothing is missed by not asking."""

    def offer(self, state: RequestState) -> Offer | None:
        """What it could draft, said cheaply, and judged by the tokens that the host has seen."""

    def step_seconds(self, tokens: int) -> float:
        """The cost of reading `tokens` in all, and drafting one more for each request."""

    def propose(self, wanted: Sequence[tuple[RequestState, int]]) -> list[list[int]]:
        """Up to so many tokens for each request. Ends every turn, even if it is empty."""

    def can_go_ahead(self, state: RequestState) -> bool:
        """Whether it could draft on the device, after tokens that are still in flight."""
        return False

    def complete(self, plan: StepPlan) -> None:
        """Fills in a blank plan's drafts, or the blanks that it has proposed itself."""
        return

    def forget(self, request_id: int) -> None: ...


def draft_spans(plan: StepPlan) -> np.ndarray:
    """Where a plan's drafts go, for `DeviceDrafts`."""
    spans = [
        (plan.rows[entry], plan.first_draft(entry), len(drafts), plan.slack.get(entry, 0))
        for entry, drafts in plan.drafts.items()
    ]
    return np.array(spans, np.int32)
