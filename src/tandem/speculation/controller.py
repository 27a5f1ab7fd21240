"""Picks the draft lengths with the most tokens a second, from measured acceptance and costs."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tandem.messages import MAX_DRAFT_TOKENS, PAGE_SIZE
from tandem.speculation.drafter import Offer
from tandem.timing.estimator import CostEstimator, ReadBytes, dense

Replayed = Literal["none", "right", "all"]
"""Which drafts the next step computes once more."""
_DEPTHS = np.arange(MAX_DRAFT_TOKENS)
WORTHWHILE_GAIN = 1.05
_LEAST_GAIN = 0.05
_PROBE_SHARE = 0.01
"""Of the time spent without drafts, what may go to finding out whether they would pay now."""
_REST_STEPS = 32
"""Offers that were declined are not weighed again for so long: that takes 3% of a short step."""
_PRIOR_WEIGHT = 8
_LAG_SPREAD = 32
"""Reading a backlog pays off over about this many later rounds."""


@dataclass(slots=True)
class _Record:
    """Drafts that were right and wrong, the older ones fading. A round ends at its first wrong."""

    right: float = 0.0
    wrong: float = 0.0

    def add(self, accepted: int, drafted: int, memory: float) -> None:
        self.right = self.right * memory + accepted
        self.wrong = self.wrong * memory + (accepted < drafted)

    def chance(self, prior: float, weight: float) -> float:
        return (self.right + prior * weight) / (self.right + self.wrong + weight)


class DraftController:
    def __init__(
        self, draft_seconds: Callable[[int], float], read_bytes: ReadBytes = dense
    ) -> None:
        """`read_bytes` is of the target's weights, by a step's tokens."""
        self.paying = False
        """Whether the last lengths were chosen for their gain, and not as a probe."""
        self._draft_seconds = draft_seconds
        self._target = CostEstimator(read_bytes)
        # Where drafts touch more experts, only good ones pay, and probes are dear. So the first
        # drafts are expected to be that much better, or they would never be tried.
        self._first_chance = min(1 - 0.4 * read_bytes(1) / read_bytes(MAX_DRAFT_TOKENS), 0.9)
        self._of_kind: dict[int, _Record] = defaultdict(_Record)
        self._of_request: dict[int, dict[int, _Record]] = defaultdict(lambda: defaultdict(_Record))
        self._probe_credit = self._probe_cost = self._probe_gain = 0.0
        self._has_drafted = False
        self._declined: tuple[dict[int, int], int] = {}, 0
        """The kinds of those offers, by request id, and the step's tokens."""
        self._rest = 0

    @property
    def resting(self) -> bool:
        return self._rest > 0 and self._probe_credit < self._probe_cost

    def lengths(
        self,
        offers: Mapping[int, Offer],
        tokens: int,
        streams: int,
        room: int,
        replayed: Replayed = "none",
    ) -> dict[int, int]:
        """By request id, for a step that has `tokens` already, of which `streams` draw one."""
        self.paying = False
        kinds = {request_id: offer.kind for request_id, offer in offers.items()}
        if self.resting and (kinds, tokens) == self._declined:
            return {}
        self._rest = 0
        if not offers or not self._target.knows(tokens):  # First see what the plain step costs.
            return {}
        lengths = self._best_lengths(offers, tokens, streams, room, replayed)
        # A backlog once read is paid for, even if the gain was a mistake. So few join at a time.
        joining = [request_id for request_id in lengths if offers[request_id].lag > PAGE_SIZE]
        for request_id in joining[1 + 2 * (len(lengths) - len(joining)) :]:
            del lengths[request_id]
        if lengths and not self._has_drafted:  # What the drafter costs is still unknown.
            lengths = {next(iter(lengths)): 1}
        self.paying = bool(lengths)
        if not (lengths := lengths or self._probe(offers, tokens)):
            self._declined, self._rest = (kinds, tokens), _REST_STEPS
        return lengths

    def record_step(
        self, tokens: int, seconds: float, held_up: bool, drafted: Sequence[int] = ()
    ) -> None:
        """It counts as held up if it has drafts, or could have overlapped the last and did not.

        `drafted` are their lengths, if its seconds include the drafter's.
        """
        self._rest -= 1
        if steps := max(drafted, default=0):
            drafting = steps * self._draft_seconds(round(sum(drafted) / steps))
            seconds = max(seconds - drafting, min(seconds, self._target.seconds(1)))
        if held_up or self._rest < 0 or self._rest == _REST_STEPS - 1:
            self._target.record(tokens, seconds, held_up)
        if self.paying:
            return
        self._probe_credit += _PROBE_SHARE * seconds
        if held_up:
            lost = self._target.seconds(tokens, True) - self._target.seconds(tokens)
            self._probe_credit -= max(lost, 0.0)

    def record_round(self, request_id: int, kind: int, accepted: int, drafted: int) -> None:
        self._has_drafted = True
        if not self.paying:  # A probe that was right has saved time, which buys the next.
            self._probe_credit += accepted * self._probe_gain
        self._of_kind[kind].add(accepted, drafted, memory=0.98)
        self._of_request[request_id][kind].add(accepted, drafted, memory=0.85)

    def forget(self, request_id: int) -> None:
        self._of_request.pop(request_id, None)

    def _chance(self, request_id: int, kind: int) -> float:
        usual = self._of_kind[kind].chance(prior=self._first_chance, weight=4)
        return self._of_request[request_id][kind].chance(usual, _PRIOR_WEIGHT)

    def _best_lengths(
        self, offers: Mapping[int, Offer], tokens: int, streams: int, room: int, replayed: Replayed
    ) -> dict[int, int]:
        """Adds drafts from the likeliest down, and keeps the prefix with the best rate.

        One more step of the drafter costs about the same for one request as for all. So that is
        done for each number of steps, with the drafts that need no more.
        """
        most, _, lag = np.array(list(offers.values())).T
        chances = np.array([self._chance(i, offer.kind) for i, offer in offers.items()])
        gains = chances[:, None] ** (_DEPTHS + 1)
        owners, depths = np.nonzero((most[:, None] > _DEPTHS) & (gains > _LEAST_GAIN))
        if not len(owners):
            return {}
        order = np.argsort(-gains[owners, depths], kind="stable")
        owners, depths = owners[order], depths[order]
        steps = depths + 1

        one, width = self._draft_seconds(1), max(len(offers), 2)
        per_token = max(self._draft_seconds(width) - one, 0.0) / (width - 1)
        backlogs = np.array([self._draft_seconds(n) if n > 2 else 0.0 for n in lag.tolist()])
        costs = per_token + backlogs[owners] / _LAG_SPREAD * (steps == 1)

        limits = np.arange(1, steps.max() + 1)[:, None]
        taken = steps <= limits
        taken &= taken.cumsum(1) <= room
        right = (taken * gains[owners, depths]).cumsum(1)
        extra = taken.cumsum(1)
        if replayed != "none":
            extra += extra if replayed == "all" else right.round().astype(int)
        seconds = self._target.hopeful(tokens, room if replayed == "none" else 2 * room)[extra]
        seconds += max(one - per_token, 0.0) * limits + (taken * costs).cumsum(1)
        rates = (streams + right) / seconds
        limit, last = np.unravel_index(rates.argmax(), rates.shape)
        if rates[limit, last] < WORTHWHILE_GAIN * streams / self._target.seconds(tokens):
            return {}
        counts = np.bincount(owners[: last + 1][taken[limit, : last + 1]], minlength=len(offers))
        return {i: count for i, count in zip(offers, counts.tolist(), strict=True) if count}

    def _probe(self, offers: Mapping[int, Offer], tokens: int) -> dict[int, int]:
        request_id = min(offers, key=lambda request_id: offers[request_id].lag)
        offer, seconds = offers[request_id], self._target.seconds
        cost = self._draft_seconds(offer.lag) + max(seconds(tokens + 1) - seconds(tokens), 0.0)
        cost *= 1 + (offer.lag == 1)  # With no backlog, a probe gets no dearer by waiting.
        self._probe_cost, self._probe_gain = cost, seconds(tokens) / tokens
        if cost > self._probe_credit:
            return {}
        self._probe_credit = min(self._probe_credit - cost, cost)
        return {request_id: 1}
