"""The controller on simulated devices, with a simulated clock."""

import random

import pytest

from tandem.speculation.controller import Controller
from tandem.speculation.drafter import Offer


def speed_up(streams, chance_at, free_tokens=6, draft_share=0.08, tokens_each=600):
    """A step takes 1 until it has `free_tokens`, and from there on grows with them."""

    def step(tokens):
        return max(1.0, tokens / free_tokens) + 0.01 * tokens

    rng, controller = random.Random(0), Controller(lambda tokens: draft_share * step(tokens))
    controller.record_step(64, step(64), had_drafts=False)
    lags, produced, clock = dict.fromkeys(range(streams), 30), 0, 0.0
    while produced < streams * tokens_each:
        offers = {stream: Offer(16, lag=lag) for stream, lag in lags.items()}
        lengths = controller.lengths(offers, streams, streams, 96)
        for depth in range(max(lengths.values(), default=0)):
            read = sum(1 if depth else lags[s] for s, count in lengths.items() if count > depth)
            clock += draft_share * step(read)
        tokens = streams + sum(lengths.values())
        controller.record_step(tokens, step(tokens), bool(lengths))
        clock += step(tokens)
        chance = chance_at(produced / streams / tokens_each)
        for stream in lags:
            lags[stream] += 1
            if count := lengths.get(stream):
                accepted = next((n for n in range(count) if rng.random() > chance), count)
                controller.record_round(stream, 0, accepted, count)
                produced += accepted
                lags[stream] = 1
        produced += streams
    return produced / clock / (streams / step(streams))


@pytest.mark.parametrize("streams", [1, 4, 16, 32])
@pytest.mark.parametrize("chance", [0.0, 0.2, 0.5, 0.9])
def test_never_slower_than_plain_decoding(streams, chance):
    assert speed_up(streams, lambda _: chance) >= 0.97


def test_finds_most_of_the_best_gain():
    best = sum(0.85**n for n in range(6)) / (1.06 + 5 * 0.08 * 1.01) * 1.01
    assert speed_up(1, lambda _: 0.85) > 0.9 * best


def test_notices_when_drafts_start_to_pay():
    assert speed_up(1, lambda done: 0.9 if done > 0.3 else 0.0) > 1.5
