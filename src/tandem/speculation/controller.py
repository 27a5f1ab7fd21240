"""Picks the draft lengths with the most tokens a second, from measured acceptance and costs."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from tandem.speculation.costs import StepCosts
from tandem.speculation.drafter import Offer

_WORTHWHILE_GAIN = 1.05
_PROBE_SHARE = 0.018
"""Of the time spent without drafts, what may go to finding out whether they would pay now."""
_PRIOR_WEIGHT = 4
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


class Controller:
    def __init__(self, draft_seconds: Callable[[int], float]) -> None:
        self._draft_seconds = draft_seconds
        self._target = StepCosts()
        self._of_kind: dict[int, _Record] = defaultdict(_Record)
        self._of_request: dict[int, dict[int, _Record]] = defaultdict(lambda: defaultdict(_Record))
        self._probe_credit = 0.0

    def lengths(
        self, offers: Mapping[int, Offer], tokens: int, streams: int, room: int
    ) -> dict[int, int]:
        """By request id, for a step that has `tokens` already, of which `streams` draw one."""
        if not self._target.knows(tokens):  # First see what the plain step costs.
            return {}
        candidates = []
        for request_id, offer in offers.items():
            chance = self._chance(request_id, offer.kind)
            for depth in range(offer.most):
                if (gain := chance ** (depth + 1)) < 0.05:
                    break
                candidates.append((gain, depth, request_id))
        candidates.sort(key=lambda candidate: -candidate[0])

        # Add drafts from the likeliest down, and keep the prefix with the best rate.
        plain = self._target.seconds(tokens)
        best_rate, best_count = _WORTHWHILE_GAIN * streams / plain, 0
        expected, drafting = float(streams), 0.0
        width: dict[int, int] = defaultdict(int)
        for count, (gain, depth, request_id) in enumerate(candidates[:room], 1):
            expected += gain
            drafting += self._draft_seconds(width[depth] + 1)
            drafting -= self._draft_seconds(width[depth]) if width[depth] else 0.0
            if depth == 0 and offers[request_id].lag > 2:
                drafting += self._draft_seconds(offers[request_id].lag) / _LAG_SPREAD
            width[depth] += 1
            rate = expected / (max(self._target.seconds(tokens + count), plain) + max(drafting, 0))
            if rate > best_rate:
                best_rate, best_count = rate, count
        lengths = {request_id: depth + 1 for _, depth, request_id in candidates[:best_count]}
        return lengths or self._probe(offers, self._target.seconds(tokens + 1) - plain)

    def record_step(self, tokens: int, seconds: float, had_drafts: bool) -> None:
        self._target.record(tokens, seconds)
        if not had_drafts:
            self._probe_credit += _PROBE_SHARE * seconds

    def record_round(self, request_id: int, kind: int, accepted: int, drafted: int) -> None:
        self._of_kind[kind].add(accepted, drafted, memory=0.98)
        self._of_request[request_id][kind].add(accepted, drafted, memory=0.85)

    def forget(self, request_id: int) -> None:
        self._of_request.pop(request_id, None)

    def _chance(self, request_id: int, kind: int) -> float:
        usual = self._of_kind[kind].chance(prior=0.6, weight=2)
        return self._of_request[request_id][kind].chance(usual, _PRIOR_WEIGHT)

    def _probe(self, offers: Mapping[int, Offer], verifying: float) -> dict[int, int]:
        request_id = min(offers, key=lambda request_id: offers[request_id].lag)
        reading = max(self._draft_seconds(offers[request_id].lag), self._draft_seconds(1))
        cost = reading + max(verifying, 0.0)
        if cost > self._probe_credit:
            return {}
        self._probe_credit = min(self._probe_credit - cost, cost)
        return {request_id: 1}
