"""Drafts never change an answer: on a fake executor in random mixes, then on every backend."""

import itertools
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace

import numpy as np
import pytest

from tandem.backends.backend import Limits
from tandem.distributed.splits.draft import RemoteDrafter
from tandem.distributed.splits.draft_worker import DraftSession, ToDraft
from tandem.distributed.transport import LinkError, LinkListener
from tandem.engine import executor
from tandem.engine.startup import start_engine
from tandem.errors import RequestError
from tandem.kvcache.cache import Cache
from tandem.messages import PAGE_SIZE, Request, Sampling
from tandem.options import EngineOptions
from tandem.scheduling.state import RequestState
from tandem.speculation.model import ModelDrafter
from tandem.speculation.ngram import NgramDrafter
from tandem.speculation.speculator import Speculator
from tests.engine import fake_executor
from tests.engine.fake_executor import (
    GROUPS,
    FakeExecutor,
    InlineGrammars,
    drain,
    expected_tokens,
    fake_engine,
    tokens_of,
)
from tests.scheduling.test_scheduler import MIXES, random_request
from tests.support.driver import Driver
from tests.support.heads import write_with_head
from tests.support.oracle import random_tokens
from tests.support.tiny import VOCAB

pytestmark = pytest.mark.slow


def often_right(digest, seed, mask):
    return fake_executor.draw(digest + (digest % 4 == 0), seed)


@pytest.fixture
def behind_a_link():
    """Makes a drafter remote, with a thread for its worker. Returns also what ends that."""
    listener = LinkListener("shm:", b"secret", ToDraft)

    def move(drafter, limits):
        def serve():
            with closing(listener.accept(30)) as link, suppress(LinkError):
                link.receive(30)
                DraftSession(link, drafter, lambda tokens: None).run()

        def end():
            remote.link.close()
            served.result(30)

        served = threads.submit(serve)
        remote = RemoteDrafter(listener.address, b"secret").open(limits)
        return remote, end

    with closing(listener), ThreadPoolExecutor(1) as threads:
        yield move


@pytest.mark.parametrize("kind", ["model", "ngram", "remote"])
def test_random_mixes_on_a_tiny_pool(kind, behind_a_link):
    """The target and the draft model each have any cache groups."""
    totals = Counter()
    for seed in range(2 * MIXES):
        rng = random.Random(seed)
        pages, rows, step_tokens = rng.randint(3, 10), rng.randint(1, 5), rng.choice([2, 16, 200])
        context, (groups, own) = pages * PAGE_SIZE, rng.choices(list(GROUPS.values()), k=2)
        pages, cache = groups.pages_to_run(context), Cache(own.pages_to_run(context), own)
        target = FakeExecutor(rng.choice([1, 2, 2]), step_tokens, groups=groups)
        on_device = kind != "remote" and rng.random() < 0.8
        drafter = NgramDrafter(target if on_device else None)
        if kind != "ngram":
            reach = rng.choice([context, 40])
            limits = Limits(
                rows=rows, logit_rows=rows, step_tokens=step_tokens, context=reach, sampled_vocab=40
            )
            executor = FakeExecutor(1, step_tokens, often_right, own)
            devices = (executor, target) if on_device else None
            drafter = ModelDrafter(executor, cache, limits, 40, devices)
        if kind == "remote":
            drafter, end_worker = behind_a_link(drafter, limits)
        speculator = Speculator(drafter, 32, rng.choice([None, 1, 3, 16]))
        engine, _ = fake_engine(
            pages, rows, step_tokens, context, speculator=speculator, groups=groups, executor=target
        )
        requests, aborted, updates = [], set(), []
        for _ in range(60):
            if rng.random() < 0.15:
                requests.append(random_request(rng, len(requests), context))
                engine.add(requests[-1])
            if requests and rng.random() < 0.04:
                aborted.add(victim := rng.randrange(len(requests)))
                engine.abort(victim)
            updates += engine.step()
            if kind == "remote":
                time.sleep(rng.choice([0, 0, 1e-3]))  # The worker may catch up, or not.
        updates += drain(engine)
        if kind == "remote":
            end_worker()

        for sent in requests:
            tokens, expected = tokens_of(updates, sent.id), expected_tokens(sent, context)
            assert tokens == (expected[: len(tokens)] if sent.id in aborted else expected)
        stats = engine.stats()
        assert stats.pages_in_use == cache.pool.in_use == 0
        assert sum(update.drafted for update in updates) == stats.draft_tokens
        totals += Counter(
            drafted=stats.draft_tokens,
            accepted=stats.accepted_draft_tokens,
            preempted=stats.preemptions,
            moved=sum(bool(plan.slack and plan.drafts) for plan in target.plans),
            replayed=sum(bool(plan.slack) and plan.replays for plan in target.plans),
        )
    assert totals["drafted"] > totals["accepted"] > 0 and totals["preempted"] > 0
    assert kind == "remote" or (totals["moved"] and totals["replayed"])


def rounds_of(engine, *requests):
    """Each request's tokens, by the step that drew them. And how many steps had slack."""
    plans = []
    engine.observer = lambda plan, *times: plans.append(plan)
    for request in requests:
        engine.add(request)
    updates = drain(engine)
    rounds = [[update.token_ids for update in updates if update.id == r.id] for r in requests]
    return rounds, sum(bool(plan.slack) for plan in plans)


@pytest.mark.parametrize("groups", GROUPS.values(), ids=GROUPS)
def test_a_draft_model_guesses_as_well_ahead_as_in_turns(groups):
    limits = Limits(rows=8, logit_rows=8, step_tokens=64, context=400, sampled_vocab=40)
    requests = [Request(id=n, token_ids=[n] * 9, prompt_len=9, max_tokens=300) for n in range(3)]
    found = []
    for on_device in False, True:
        target, own = FakeExecutor(2, 64, groups=groups), FakeExecutor(2, 64, often_right)
        drafter = ModelDrafter(own, Cache(99), limits, 40, (own, target) if on_device else None)
        speculator = Speculator(drafter, 32, 4)
        engine, _ = fake_engine(
            300, caching=False, speculator=speculator, groups=groups, executor=target
        )
        found.append(rounds_of(engine, *requests))
    (in_turns, none), (ahead, overlapped) = found
    # The last rounds differ, since a round in flight may end the request.
    assert [own[:70] for own in ahead] == [own[:70] for own in in_turns]
    assert not none and overlapped > 0.85 * len(ahead[0])


def test_rounds_go_on_ahead_past_a_snapshot():
    groups = GROUPS["recurrent"]
    target = FakeExecutor(2, 64, groups=groups)
    speculator = Speculator(NgramDrafter(target), 32, 4)
    engine, _ = fake_engine(200, speculator=speculator, groups=groups, executor=target)
    request = Request(id=0, token_ids=[*range(40)], prompt_len=40, max_tokens=400)
    [rounds], _ = rounds_of(engine, request)
    assert [*itertools.chain(*rounds)] == expected_tokens(request, 999)
    without_drafts = [
        n for n, plan in enumerate(target.plans[:-9]) if plan.blank > bool(plan.drafts)
    ]
    assert len(without_drafts) > 4 and sum(target.plans[n + 1].blank for n in without_drafts) > 4


def test_a_mask_that_arrives_between_two_rounds_stops_them_from_overlapping():
    target = FakeExecutor(2, 64)
    engine, _ = fake_engine(speculator=Speculator(NgramDrafter(target), 32, 3), executor=target)
    plain = Request(id=0, token_ids=[*range(40)] * 2, prompt_len=80, max_tokens=99)
    engine.add(plain)
    updates = [update for _ in range(8) for update in engine.step()]
    assert target.plans[-1].blank
    engine.masks.grammars = InlineGrammars(NoTripleParity)
    engine.add(replace(plain, id=1, max_tokens=200, grammar="parity"))
    updates += drain(engine)
    assert not any(plan.slack or plan.blank for plan in target.plans[8:])
    assert tokens_of(updates, 0) == expected_tokens(plain, 999)


def test_right_guesses_are_not_read_again():
    limits = Limits(rows=1, logit_rows=1, step_tokens=64, context=99, sampled_vocab=40)
    drafter = ModelDrafter(FakeExecutor(1, 64), Cache(9), limits, 40)
    request = Request(id=0, token_ids=[3] * 14, prompt_len=14, max_tokens=60)
    state = RequestState(request, 99)
    state.row = 0
    [guesses] = drafter.propose([(state, 8)])
    assert guesses == expected_tokens(request, 99)[:8]

    for right, wrong in (3, [guesses[3] ^ 1]), (0, []), (2, []):
        state.tokens.extend(guesses[:right] + wrong)
        changed = replace(request, token_ids=list(state.tokens), prompt_len=len(state.tokens))
        computed, [guesses] = drafter.computed_tokens, drafter.propose([(state, 4)])
        assert guesses == expected_tokens(changed, 99)[:4]
        assert drafter.computed_tokens == computed + 4


@pytest.mark.parametrize("in_flight", [1, 2])
def test_the_first_token_does_not_wait_for_the_draft_model(in_flight):
    limits = Limits(rows=8, logit_rows=8, step_tokens=64, context=99, sampled_vocab=40)
    drafter = ModelDrafter(FakeExecutor(1, 64), Cache(9), limits, 40)
    engine, _ = fake_engine(in_flight=in_flight, speculator=Speculator(drafter, 32, 3))
    engine.add(Request(id=0, token_ids=[3] * 14, prompt_len=14, max_tokens=20))
    while not engine.step():
        pass
    assert drafter.computed_tokens == 0
    drain(engine)
    assert engine.stats().accepted_draft_tokens > 0


def test_a_request_whose_grammar_fails_among_drafts_leaves_no_record():
    class Failing(NoTripleParity):
        def fork(self):
            raise RequestError("too hard")

    speculator = Speculator(NgramDrafter(), 32, 3)
    engine, _ = fake_engine(speculator=speculator)
    prompt = [*range(40)] * 2
    engine.masks.grammars = InlineGrammars(Failing)
    engine.add(Request(id=0, token_ids=prompt, prompt_len=80, max_tokens=50, grammar="failing"))
    assert drain(engine)[-1].error == "the grammar failed: too hard"
    assert not speculator._controller._of_request and not speculator._kinds


class NoTripleParity:
    """A grammar with a memory: three even or three odd ids never follow each other."""

    def __init__(self, last=()):
        self.last = last

    def fill_mask(self, words):
        patterns = {(0, 0): -0x55555556, (1, 1): 0x55555555}
        words[:] = patterns.get(self.last, -1)

    def advance(self, token_id):
        assert self.last != (token_id % 2,) * 2
        self.last = (*self.last, token_id % 2)[-2:]

    def fork(self):
        return NoTripleParity(self.last)


@pytest.fixture(scope="module")
def target_and_draft(tiny_model, tmp_path_factory):
    """The draft is the target with some noise, a shorter context and less vocabulary padding."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model("llama"))
    model.resize_token_embeddings(VOCAB - 8)
    model.config.max_position_embeddings = 128
    generator = torch.Generator().manual_seed(0)
    head = model.lm_head.weight.data
    head += 0.3 * head.std() * torch.randn(head.shape, generator=generator)
    model.save_pretrained(folder := tmp_path_factory.mktemp("draft"))
    return str(tiny_model("llama")), str(folder)


def start(model, device, **options):
    exact = {} if device == "portable" else {"deterministic": True}
    options = {"max_num_seqs": 8, "max_num_batched_tokens": 48, "threads": 1, **exact, **options}
    options.setdefault("kv_cache_memory_bytes", 2**22)
    return start_engine(EngineOptions(model=model, device=device, **options), VOCAB - 10)


def feature_mix(engine):
    prompt = [*random_tokens(20, 900)] * 3
    variants = [
        {},
        {"logprobs": 2, "prompt_logprobs": 0},
        {"sampling": Sampling(temperature=0.8, top_p=0.9, seed=7), "logprobs": 0},
        {"sampling": Sampling(temperature=0.8, top_p=0.9, seed=7, choice=1)},
        {"sampling": Sampling(repetition_penalty=0.5, frequency_penalty=0.3, logit_bias={995: 9})},
        {"stop_token_ids": frozenset(range(0, 900, 9)), "min_tokens": 15},
        {"allowed_token_ids": [5, 6, 7]},
        {"grammar": "parity"},
        {"token_ids": [*prompt[:-1], VOCAB - 1]},
        *({"max_tokens": count} for count in range(1, 9)),
    ]
    plain = Request(id=0, token_ids=prompt, prompt_len=len(prompt), max_tokens=80)
    delays = itertools.cycle([0, 0, 0, 2])
    engine.masks.grammars = InlineGrammars(NoTripleParity, VOCAB - 10, delays.__next__)
    for number, fields in enumerate(variants):
        engine.add(replace(plain, id=number, **fields))
    updates = drain(engine)
    own = [[update for update in updates if update.id == n] for n in range(len(variants))]
    return [
        (
            [token for update in one for token in update.token_ids],
            [score for update in one for score in update.scores or ()],
            one[0].prompt_scores,
            one[-1].finish_reason,
        )
        for one in own
    ]


@pytest.mark.parametrize(("kind", "draft_tokens"), [("model", 4), ("model", None), ("ngram", 4)])
def test_every_feature_gives_the_plain_answer(device, target_and_draft, kind, draft_tokens):
    target, draft = target_and_draft
    expected = feature_mix(start(target, device))
    page_bytes = 2 * 2 * 4 * PAGE_SIZE * 32 * (4 if device == "portable" else 2)
    engine = start(
        target,
        device,
        draft_model=draft if kind == "model" else kind,
        draft_tokens=draft_tokens,
        kv_cache_memory_bytes=24 * page_bytes * (2 if kind == "model" else 1),
    )
    found = feature_mix(engine)
    if device == "portable":  # Its logits differ in the last bits from one batch to another.
        found, expected = ([(one[0], one[3]) for one in run] for run in (found, expected))
    assert found == expected
    stats = engine.stats()
    assert stats.preemptions > 0 and stats.prefix_hit_tokens > 0 and stats.pages_in_use == 0
    assert not draft_tokens or stats.draft_tokens > stats.accepted_draft_tokens > 0


def distance_from_the_targets_distribution(device, target, draft):
    """Chi-square of the second token, which is the first that a draft can decide."""
    prompt, allowed, samples = [*random_tokens(9, 900)], [5, 6, 7, 8], 600
    driver = Driver(target, device)
    bias = dict.fromkeys(allowed, 50.0)

    def chances(tokens):
        driver.free_all_pages()
        weights = np.exp(driver.sequence_logits(tokens)[-1, allowed].astype(np.float64) / 0.5)
        return weights / weights.sum()

    firsts = chances(prompt)
    expected = (
        sum(p * chances([*prompt, t]) for p, t in zip(firsts, allowed, strict=True)) * samples
    )
    engine = start(target, device, draft_model=draft, draft_tokens=1, max_num_batched_tokens=128)
    # While rounds go ahead, a newcomer's second token has no draft.
    engine.speculator.drafter.can_go_ahead = lambda state: False
    for seed in range(samples):
        sampling = Sampling(temperature=0.5, seed=seed, logit_bias=bias)
        engine.add(
            Request(id=seed, token_ids=prompt, prompt_len=9, max_tokens=3, sampling=sampling)
        )
    updates = drain(engine)
    counts = Counter(tokens_of(updates, seed)[1] for seed in range(samples))
    assert engine.stats().draft_tokens > 0.9 * samples
    return sum((counts[t] - e) ** 2 / e for t, e in zip(allowed, expected, strict=True))


@pytest.mark.parametrize("kind", ["ngram", "model", "mtp"])
def test_a_gpu_drafts_the_same_ahead_as_in_turns(gpu, target_and_draft, tiny_model, tmp_path, kind):
    """Among so few ids, guesses are often right and often wrong."""
    target, draft = target_and_draft
    ids, temperature = (range(5, 35), 0.1) if kind == "model" else ((5, 6), 1)
    if kind == "mtp":
        target = str(write_with_head(tiny_model("qwen3.5"), tmp_path))
    options = {"draft_model": draft if kind == "model" else kind, "draft_tokens": 3}
    engine = start(target, gpu, enable_prefix_caching=False, **options)
    few = Sampling(temperature=temperature, logit_bias=dict.fromkeys(ids, 50))
    requests = [
        Request(id=n, token_ids=[5, 6, 7] * n, prompt_len=3 * n, max_tokens=28, sampling=few)
        for n in (2, 4)
    ]
    device, guesses = engine.executor.drafts, []

    def record(spans, verify=device.verify):
        guesses.append(engine.store.kernels.sampler.replaced.tolist())
        guesses[-1] = [guesses[-1][first : first + count] for _, first, count, _ in spans]
        return verify(spans)

    device.verify = record
    ahead, overlapped = rounds_of(engine, *requests)
    guessed_ahead, guesses[:] = guesses[:], []
    engine.speculator.drafter.can_go_ahead = lambda state: False
    in_turns, none = rounds_of(engine, *requests)
    assert overlapped and not none
    assert [sum(own, []) for own in ahead] == [sum(own, []) for own in in_turns]  # noqa: RUF017
    # The last rounds differ, since a round in flight may end the request.
    assert guessed_ahead[:5] == guesses[:5]
    assert len({len(token_ids) for own in ahead for token_ids in own[1:6]}) > 1


def test_samples_follow_the_target_unless_verification_is_broken(device, tiny_model, monkeypatch):
    if device == "portable":
        pytest.skip("it verifies as the CPU backend does, and is slow")
    target, unlike_draft = str(tiny_model("llama")), str(tiny_model("llama-biases-f32"))
    once_in_a_thousand = 16.3  # for three degrees of freedom
    assert distance_from_the_targets_distribution(device, target, unlike_draft) < once_in_a_thousand

    def trust_every_draft(plan, drawn, verify=executor._verify):
        for entry, first in zip(plan.sampled, executor._first_draws(plan), strict=True):
            drafts = plan.drafts.get(entry, [])
            drawn[first : first + len(drafts)] = drafts
        return verify(plan, drawn)

    monkeypatch.setattr(executor, "_verify", trust_every_draft)
    # Or a GPU would verify by itself.
    monkeypatch.setattr(executor.ModelExecutor, "sample", executor.ModelExecutor._draw)
    assert distance_from_the_targets_distribution(device, target, unlike_draft) > once_in_a_thousand
