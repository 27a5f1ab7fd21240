import os
import random
import sys

import numpy as np
import pytest

from tandem.messages import PAGE_SIZE, Request, Sampling
from tandem.scheduling.policies import POLICIES
from tandem.scheduling.turns import turns_for
from tests.engine.fake_executor import (
    GROUPS,
    VOCAB,
    drain,
    expected_tokens,
    fake_engine,
    pages_to_resume,
    tokens_of,
)

MIXES = int(os.environ.get("TANDEM_TEST_MIXES", 15))


def prompt(length, seed=0):
    rng = random.Random(seed)
    return [rng.randrange(VOCAB) for _ in range(length)]


def request(request_id, tokens, max_tokens=4, **fields):
    return Request(
        id=request_id, token_ids=tokens, prompt_len=len(tokens), max_tokens=max_tokens, **fields
    )


def random_request(rng, request_id, context):
    shared = prompt(rng.randrange(context - 1), seed=rng.randrange(3))
    tokens = (shared + prompt(rng.randint(1, 20), seed=rng.randrange(4)))[: context - 1]
    return request(
        request_id,
        tokens,
        max_tokens=rng.choice([0, 1, 2, 17, 60, 1000]),
        sampling=Sampling(seed=rng.randrange(3)),
        stop_token_ids=frozenset(rng.sample(range(VOCAB), rng.randrange(2))),
        prompt_logprobs=rng.choice([None, None, 0]),
        priority=rng.randrange(3),
        group=rng.choice([None, 1]),
    )


class Unreliable:
    """A source that brings pages a few at a time, and may stop at any point."""

    def __init__(self, engine, rng):
        self.engine, self.rng = engine, rng
        self.transfers = []
        self.received = 0

    def offer(self, state, first):
        return state.skippable_pages - self.rng.choice([0, 0, 1])

    def start(self, pending):
        self.transfers.append(pending)

    def poll(self):
        for pending in self.rng.sample(
            self.transfers, min(len(self.transfers), self.rng.randrange(2))
        ):
            pages, table = pending.next_pages(self.rng.choice([0, 1, 2, 3, 9, 9]))
            if pages:
                groups, tokens = self.engine.scheduler.groups, pending.state.tokens
                numbers = pending.delivery.numbers[pending.received :][: len(pages)]
                values = pages_to_resume(groups, tokens, pending.end)[numbers]
                self.engine.store.import_pages(pages, values.ravel().view(np.uint8), "", table)
                self.engine.scheduler.seats.receive(pending, len(pages))
                self.received += len(pages)
            else:
                self.transfers.remove(pending)
                self.engine.scheduler.seats.finish(pending)


@pytest.mark.parametrize("late_pages", [False, True])
@pytest.mark.parametrize("kind", [*POLICIES, *list(GROUPS)[1:]])
def test_every_request_ends_right_and_no_page_leaks(kind, late_pages):
    """Each policy with full attention, and each other kind of cache under any policy."""
    groups = GROUPS.get(kind, GROUPS["dense"])
    preemptions = hits = received = restored = 0
    for seed in range(MIXES * (1 if late_pages else 3)):
        rng = random.Random(seed)
        blocks = rng.randint(2, 10 if groups.is_dense else 16)
        context = rng.randint(blocks * PAGE_SIZE // 2, blocks * PAGE_SIZE)
        pages = groups.pages_to_run(context) + rng.choice([0, 0, 0, 2])
        engine, _ = fake_engine(
            pages=pages,
            rows=rng.randint(1, 6),
            step_tokens=rng.choice([1, 5, 16, 37, 200]),
            context=context,
            policy=kind if kind in POLICIES else rng.choice(list(POLICIES)),
            groups=groups,
            caching=rng.random() < 0.8,
            in_flight=rng.choice([1, 2]),
            host_pages=late_pages and rng.choice([0, 1, 5, 40, 200]),
        )
        engine.scheduler.turns = {2: 1, 3: 2, 5: 4, 6: 4} if seed % 2 else {}
        source = Unreliable(engine, random.Random(seed))
        requests, aborted, updates = [], set(), []
        for _ in range(80):
            if rng.random() < 0.15:
                requests.append(random_request(rng, len(requests), context))
                engine.add(requests[-1])
                if late_pages and rng.random() < 0.6:
                    engine.scheduler.expect(requests[-1].id, source)
            source.poll()
            if requests and rng.random() < 0.05:
                victim = rng.randrange(len(requests))
                engine.abort(victim)
                aborted.add(victim)
            new = engine.step()
            assert not aborted & {update.id for update in new}
            updates += new
        updates += drain(engine)
        while source.transfers:
            source.poll()
            updates += drain(engine)

        for sent in requests:
            tokens, expected = tokens_of(updates, sent.id), expected_tokens(sent, context)
            if sent.id in aborted:
                assert tokens == expected[: len(tokens)]
                continue
            own = [update for update in updates if update.id == sent.id]
            assert tokens == expected
            assert [bool(update.finish_reason) for update in own] == [False] * (len(own) - 1) + [
                True
            ]
            assert own[0].admission.cached_tokens < sent.prompt_len
            if sent.prompt_logprobs is not None:
                scored = [score.logprob for score in own[0].prompt_scores]
                assert scored == list(range(sent.prompt_len - 1))
        stats = engine.stats()
        assert (stats.running, stats.waiting, stats.pages_in_use) == (0, 0, 0)
        assert stats.pages_cached + stats.pages_free == pages
        assert not engine.scheduler.cache.promises
        preemptions += stats.preemptions
        hits += stats.prefix_hit_tokens
        received += source.received
        restored += stats.restored_tokens
    assert preemptions and hits
    assert bool(received) == bool(restored) == late_pages


def test_turns_are_taken_only_where_they_give_more_tokens_a_second():
    turns = turns_for({16: 3.0, 24: 3.0, 32: 3.0, 40: 4.0, 48: 4.0, 64: 4.1, 80: 50.0})
    assert turns == dict.fromkeys(range(33, 42), 32) | dict.fromkeys(range(65, 81), 64)
    assert turns_for({}) == {}


@pytest.mark.parametrize("in_flight", [1, 2])
def test_streams_that_take_turns_skip_equally_and_never_beside_a_prompt(in_flight):
    engine, _ = fake_engine(rows=8, in_flight=in_flight)
    engine.scheduler.turns, plans = {6: 4}, []
    engine.observer = lambda plan, *_: plans.append(plan)
    requests = [request(n, prompt(5, n), max_tokens=21) for n in range(6)]
    for sent in requests:
        engine.add(sent)
    updates = drain(engine)
    assert [len(plan.ids) for plan in plans] == [6] + [4] * 30
    assert [plan.ids for plan in plans[1:]] == [[2, 3, 4, 5], [0, 1, 4, 5], [0, 1, 2, 3]] * 10
    assert all(tokens_of(updates, r.id) == expected_tokens(r, 1000) for r in requests)

    for sent in requests:
        engine.add(sent)
    engine.step()
    engine.add(request(6, prompt(9), max_tokens=1))
    drain(engine)
    assert len(plans[32].ids) == 7


@pytest.mark.parametrize("length", range(8, 16))
def test_a_stream_that_skips_a_step_keeps_no_page_behind_its_window(length):
    sizes = {"pages": 16, "step_tokens": 256, "context": 400}
    engine, _ = fake_engine(**sizes, policy="priority", groups=GROUPS["window"], caching=False)
    engine.scheduler.turns = {3: 2}
    for number in range(2):
        engine.add(request(number, prompt(length, number), max_tokens=40, priority=1))
    for _ in range(3):
        engine.step()
    engine.add(request(2, prompt(200, 9), max_tokens=20))
    drain(engine)
    assert not engine.stats().preemptions


def waiting_for_pages(engine, *requests):
    source = Unreliable(engine, random.Random(0))
    source.offer = lambda state, first: state.skippable_pages
    for sent in requests:
        engine.add(sent)
        engine.scheduler.expect(sent.id, source)
    return source


def test_a_late_prefix_holds_up_nobody_and_keeps_no_core_busy():
    engine, _ = fake_engine()
    source = waiting_for_pages(engine, request(0, prompt(100)))
    engine.add(request(1, prompt(100, seed=1)))
    assert {update.id for update in drain(engine)} == {1}
    assert (engine.stats().waiting, engine.stats().pages_in_use) == (1, 7)
    engine.scheduler.seats.finish(source.transfers[0])
    assert tokens_of(drain(engine), 0) == expected_tokens(request(0, prompt(100)), 1000)


def test_equal_prompts_wait_for_one_transfer():
    engine, _ = fake_engine()
    source = waiting_for_pages(engine, *(request(i, prompt(100)) for i in range(3)))
    drain(engine)
    assert len(source.transfers) == 1
    engine.abort(0)
    assert [pending.state.request.id for pending in source.transfers] == [0, 1]
    engine.scheduler.seats.finish(source.transfers[1])
    drain(engine)
    engine.scheduler.seats.finish(source.transfers[2])
    drain(engine)
    assert not len(engine.scheduler) and engine.stats().computed_tokens < 150


def test_an_urgent_request_takes_a_row_from_a_pending_transfer():
    engine, _ = fake_engine(rows=2, policy="priority")
    waiting_for_pages(engine, *(request(i, prompt(100, i), priority=9) for i in range(2)))
    drain(engine)
    engine.add(request(2, prompt(20, seed=2)))
    assert next(update.id for update in drain(engine) if update.finish_reason) == 2


def test_an_earlier_request_that_needs_room_takes_it_from_a_pending_transfer():
    engine, _ = fake_engine(pages=8)
    engine.add(request(0, prompt(10, seed=1), max_tokens=50))
    source = waiting_for_pages(engine, request(1, prompt(100)))
    assert [update.id for update in drain(engine) if update.finish_reason] == [0, 1]
    assert not source.transfers[0].open and source.transfers[0].missing == []


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("step_tokens", [32, 1000])
def test_identical_prompts_that_arrive_together_compute_once(policy, step_tokens):
    engine, _ = fake_engine(policy=policy, step_tokens=step_tokens)
    for request_id in range(4):
        engine.add(request(request_id, prompt(161), max_tokens=1))
    drain(engine)
    assert engine.stats().computed_tokens == 161 + 3


@pytest.mark.parametrize(
    ("caching", "fields", "cached"),
    [
        (True, {}, 48),
        (True, {"cache_salt": "other"}, 0),
        (False, {}, 0),
        (False, {"group": 7}, 48),
    ],
)
def test_who_shares_pages(caching, fields, cached):
    engine, _ = fake_engine(caching=caching, step_tokens=200)
    engine.add(request(0, prompt(64), group=7))
    engine.add(request(1, prompt(64), **fields))
    first = next(update for update in drain(engine) if update.id == 1)
    assert first.admission.cached_tokens == cached
    assert (engine.stats().pages_cached > 0) == caching


def cached_tokens(engine, tokens):
    engine.add(request(0, tokens, max_tokens=1))
    return drain(engine)[0].admission.cached_tokens


def test_the_least_recently_used_prefix_is_evicted():
    engine, _ = fake_engine(pages=5)
    a, b, c = (prompt(33, seed) for seed in range(3))
    assert [cached_tokens(engine, p) for p in (a, b, a, c, a, b)] == [0, 0, 32, 0, 32, 0]


def test_a_reply_is_cached_for_the_next_turn():
    engine, _ = fake_engine()
    engine.add(request(0, prompt(20), max_tokens=50))
    reply = tokens_of(drain(engine), 0)
    assert cached_tokens(engine, prompt(20) + reply + [1, 2]) == 64


def test_a_long_prompt_does_not_stall_a_stream():
    engine, executor = fake_engine(step_tokens=16, policy="priority")
    engine.add(request(0, prompt(5), max_tokens=40, priority=9))
    engine.step()
    engine.add(request(1, prompt(150, seed=1)))
    drain(engine)
    assert all(0 in plan.ids for plan in executor.plans[:40])


def first_token_steps(executor):
    steps = {}
    for step, plan in enumerate(executor.plans):
        for entry in plan.sampled:
            steps.setdefault(plan.ids[entry], step)
    return steps


@pytest.mark.parametrize("policy", ["fcfs", "priority"])
@pytest.mark.parametrize(("length", "cached", "steps"), [(10, 0, 1), (90, 0, 3), (500, 490, 1)])
def test_a_short_request_shares_the_next_steps_with_long_prompts(policy, length, cached, steps):
    engine, executor = fake_engine(pages=200, policy=policy, step_tokens=64)
    cached_tokens(engine, prompt(cached + 1, seed=2))
    executor.plans.clear()
    requests = [request(i, prompt(n, i)) for i, n in enumerate([700, 700, length])]
    for sent in requests:
        engine.add(sent)
    updates = drain(engine)
    assert first_token_steps(executor)[2] == steps - 1
    assert all(sum(plan.counts) == 64 for plan in executor.plans[: 1400 // 64])
    assert all(tokens_of(updates, sent.id) == expected_tokens(sent, 1000) for sent in requests)


def test_a_long_prompt_keeps_half_of_each_step_under_a_flood_of_short_ones():
    engine, executor = fake_engine(pages=200, rows=32, step_tokens=64)
    for request_id in range(100):
        engine.add(request(request_id, prompt(8 if request_id else 640, request_id), max_tokens=1))
    drain(engine)
    assert first_token_steps(executor)[0] < 2 * 640 // 64


@pytest.mark.parametrize("pages", [13, 200], ids=["full pool", "free pool"])
def test_a_step_does_no_more_work_for_a_longer_queue(pages):
    def lines_run(waiting):
        engine, _ = fake_engine(pages=pages, rows=8, step_tokens=64, context=201)
        for i in range(waiting):
            engine.add(request(i, [i % VOCAB, i // VOCAB] * (10 if i % 2 else 100), max_tokens=1))
        engine.step()
        events, tracer = [], sys.gettrace()
        sys.settrace(count := lambda *event: events.append(None) or count)
        try:
            updates = [update for _ in range(20) for update in engine.step()]
        finally:
            sys.settrace(tracer)
        assert updates
        return len(events)

    assert lines_run(1000) < 1.1 * lines_run(100)


@pytest.mark.parametrize(
    ("lengths", "priorities"), [([300, 200, 250, 100], [0] * 4), ([300, 10], [0, 1])]
)
def test_like_prompts_and_less_urgent_ones_keep_their_order(lengths, priorities):
    engine, executor = fake_engine(policy="priority", step_tokens=64)
    for i, (length, priority) in enumerate(zip(lengths, priorities, strict=True)):
        engine.add(request(i, prompt(length, i), max_tokens=1, priority=priority))
    drain(engine)
    served = [request_id for plan in executor.plans for request_id in plan.ids]
    assert served == sorted(served)


@pytest.mark.parametrize(
    ("policy", "order"),
    [("fcfs", [0, 1, 2]), ("shortest-prefill", [2, 1, 0]), ("priority", [1, 2, 0])],
)
def test_order_of_service(policy, order):
    engine, _ = fake_engine(policy=policy, rows=1)
    for request_id, (length, priority) in enumerate([(90, 2), (50, 0), (10, 1)]):
        engine.add(request(request_id, prompt(length, request_id), priority=priority))
    assert [update.id for update in drain(engine) if update.finish_reason] == order


def test_short_prompts_do_not_starve_a_long_one():
    engine, _ = fake_engine(policy="shortest-prefill", step_tokens=16)
    engine.add(request(0, prompt(100), max_tokens=1))
    finished = set()
    for request_id in range(1, 100):
        engine.add(request(request_id, prompt(16, request_id), max_tokens=1))
        finished |= {update.id for update in engine.step()}
    assert 0 in finished


def test_round_robin_takes_turns():
    engine, executor = fake_engine(policy="round-robin", step_tokens=16)
    for request_id in range(3):
        engine.add(request(request_id, prompt(64, request_id)))
    drain(engine)
    assert [plan.ids for plan in executor.plans[:6]] == [[0], [1], [2]] * 2


@pytest.mark.parametrize(("policy", "overlaps"), [("static", False), ("fcfs", True)])
def test_static_batching_waits_for_the_whole_batch(policy, overlaps):
    engine, executor = fake_engine(policy=policy, rows=2)
    for request_id, max_tokens in enumerate([2, 30, 2]):
        engine.add(request(request_id, prompt(8, request_id), max_tokens))
    drain(engine)
    assert any({1, 2} <= set(plan.ids) for plan in executor.plans) == overlaps


@pytest.mark.parametrize("room", [{"rows": 2}, {"pages": 40}], ids=["no-row", "no-pages"])
@pytest.mark.parametrize(("policy", "most_steps"), [("priority", 15), ("round-robin", 80)])
def test_a_newcomer_can_take_a_running_requests_place(policy, most_steps, room):
    engine, executor = fake_engine(policy=policy, **room)
    for request_id in range(2):
        engine.add(request(request_id, prompt(100, request_id), max_tokens=200, priority=10))
    for _ in range(5):
        engine.step()
    engine.add(request(2, prompt(450, seed=2), priority=-10))
    updates = drain(engine)
    assert next(step for step, plan in enumerate(executor.plans) if 2 in plan.ids) < most_steps
    assert sum(update.finish_reason == "length" for update in updates) == 3
