"""Who goes first. The lowest rank is served first and preempted last."""

from collections.abc import Callable
from dataclasses import dataclass

from tandem.errors import OptionError
from tandem.scheduling.state import RequestState

Rank = tuple[int, int]

# A prompt of n tokens gives way to newcomers only until the engine has computed this many times n
# tokens since it arrived.
_PATIENCE = 8


@dataclass(frozen=True)
class Policy:
    rank: Callable[[RequestState], Rank]
    """Must not change while the request waits."""
    whole_batches: bool = False
    """Admit requests only when none is running."""


def _by_arrival(state: RequestState) -> Rank:
    return 0, state.arrival


def _by_prompt_length(state: RequestState) -> Rank:
    return state.arrival_work + _PATIENCE * state.request.prompt_len, state.arrival


def _by_turn(state: RequestState) -> Rank:
    return state.last_served, state.arrival


def _by_priority(state: RequestState) -> Rank:
    return state.request.priority, state.arrival


POLICIES = {
    "fcfs": Policy(_by_arrival),
    "shortest-prefill": Policy(_by_prompt_length),
    "round-robin": Policy(_by_turn),
    "priority": Policy(_by_priority),
    "static": Policy(_by_arrival, whole_batches=True),
}


def policy_named(name: str) -> Policy:
    if name not in POLICIES:
        raise OptionError(f"unknown scheduling policy {name!r}: use {', '.join(POLICIES)}")
    return POLICIES[name]
