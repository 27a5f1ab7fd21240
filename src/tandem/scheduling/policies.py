"""Who goes first. The lowest rank is served first and preempted last."""

from collections.abc import Callable
from dataclasses import dataclass

from tandem.errors import OptionError
from tandem.scheduling.state import RequestState

Rank = tuple[int, int]

# A prompt of n tokens gives way to newcomers only until the engine has computed this many times n
# tokens since it arrived.
_PATIENCE = 8
_TOKENS_PER_TURN = 64


@dataclass(frozen=True)
class Policy:
    rank: Callable[[RequestState], Rank]
    """Must not change while the request waits."""
    displaces: Callable[[RequestState, RequestState], bool] | None = None
    """Whether a waiting request that finds no room may take a running one's place."""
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


def _has_had_its_turn(waiting: RequestState, running: RequestState) -> bool:
    return running.length - running.admitted_length >= _TOKENS_PER_TURN


def _is_more_urgent(waiting: RequestState, running: RequestState) -> bool:
    return waiting.request.priority < running.request.priority


POLICIES = {
    "fcfs": Policy(_by_arrival),
    "shortest-prefill": Policy(_by_prompt_length),
    "round-robin": Policy(_by_turn, _has_had_its_turn),
    "priority": Policy(_by_priority, _is_more_urgent),
    "static": Policy(_by_arrival, whole_batches=True),
}


def policy_named(name: str) -> Policy:
    if name not in POLICIES:
        raise OptionError(f"unknown scheduling policy {name!r}: use {', '.join(POLICIES)}")
    return POLICIES[name]
