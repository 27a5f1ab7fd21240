"""Windowed and recurrent families in a real engine. It all runs in one thread and by fixed rules,
so that each feature can be shown to have run."""

import itertools
import random
import shutil
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.shape_tokenizer import main as write_tokenizer
from tandem import LLM, SamplingParams
from tandem.backends.pages import PageLayout
from tandem.engine.host_tier import RestoreCosts
from tandem.engine.startup import start_engine
from tandem.messages import Request, Sampling
from tandem.models.model import Model
from tandem.options import EngineOptions
from tests.distributed.splits.test_handoff import Pair
from tests.engine.fake_executor import InlineGrammars, drain
from tests.speculation.test_lossless import NoTripleParity
from tests.support.oracle import assert_matches_transformers, random_tokens
from tests.support.tiny import VOCAB

pytestmark = pytest.mark.slow
CONTEXT = 320
FEATURES = [{}, {"prompt_logprobs": 1}, {"grammar": "parity"}, {"prompt_len": 20}]
FEATURES += [{"allowed_token_ids": frozenset({5, 6})}]
"""A prompt_len short of the tokens resumes an answer, and two tokens repeat for n-gram drafts."""


def layout_of(model):
    return PageLayout.of(Model.open(EngineOptions(model=str(model))).outline())


def page_bytes(model):
    return layout_of(model).page_bytes("float16")


def context_bytes(model, context=CONTEXT):
    """What one request may need."""
    return layout_of(model).groups("float16").pages_to_run(context) * page_bytes(model)


def start(model, device="cpu", **options):
    options = {"max_model_len": CONTEXT, "threads": 1, "max_num_seqs": 6} | options
    if device == "cuda":  # Or it takes the whole GPU, which other tests share.
        options.setdefault("kv_cache_memory_bytes", 2**28)
    engine = start_engine(EngineOptions(model=str(model), device=device, **options))
    delays = itertools.cycle([0, 0, 0, 2])
    engine.masks.grammars = InlineGrammars(NoTripleParity, VOCAB, delays.__next__)
    return engine


def request(number, token_ids, max_tokens, **fields):
    fields = {"prompt_len": len(token_ids), "logprobs": 1} | fields
    return Request(id=number, token_ids=[*token_ids], max_tokens=max_tokens, **fields)


def draw_requests(rng):
    stems = [rng.choices(range(VOCAB), k=period) * 200 for period in (5, 200)]
    requests = []
    for group in range(10):
        prompt = rng.choice(stems)[: rng.choice([17, 96, 170])] + rng.choices(range(VOCAB), k=9)
        fields = FEATURES[group % len(FEATURES)]
        most = len(prompt) - fields.get("prompt_len", len(prompt)) + rng.choice([3, 40, 90])
        for choice in range(3 if group % 3 == 0 else 1):
            sampling = Sampling(temperature=group % 2, seed=group, choice=choice)
            own = fields | {"sampling": sampling, "group": group}
            requests.append(request(len(requests), prompt, most, **own))
    return requests


def answers(updates):
    found = {}
    for update in updates:
        own = found.setdefault(update.id, ([], [], update.prompt_scores))
        own[0].extend(update.token_ids)
        own[1].extend(update.scores)
    return found


def run(engine, requests):
    for sent in requests:
        engine.add(sent)
    return answers(drain(engine))


def assert_every_feature_runs(engine, requests, expected, accepted):
    engine.tier.costs = RestoreCosts(fixed=0, per_page=0)
    holds, hold = [], engine.scheduler.hold
    engine.scheduler.hold = lambda number: (holds.append(number), hold(number))
    for _ in range(2):
        assert run(engine, requests) == expected
    stats = engine.stats()
    assert stats.preemptions and stats.restored_tokens and holds and not stats.pages_in_use
    assert stats.prefix_hit_tokens and stats.draft_tokens > stats.accepted_draft_tokens > accepted


@pytest.mark.parametrize(
    ("name", "draft"),
    [("qwen3.5", "itself"), ("lfm2", "ngram"), ("gemma4-small", "itself"), ("gpt-oss", "ngram")],
)
def test_a_seeded_mix_gives_the_plain_engines_bits_and_every_feature_runs(tiny_model, name, draft):
    model, requests = tiny_model(name), draw_requests(random.Random(0))
    expected = run(start(model, enable_prefix_caching=False, max_num_seqs=1), requests)
    pool = context_bytes(model) * 3 // 2
    engine = start(
        model,
        draft_model=str(model) if draft == "itself" else draft,
        draft_tokens=3,
        max_num_batched_tokens=50,
        kv_cache_memory_bytes=pool * (2 if draft == "itself" else 1),
        kv_offload_size=50 * pool,
    )
    assert_every_feature_runs(engine, requests, expected, accepted=0)

    with closing(Pair(prefill=start(model), decode=start(model))) as pair:
        for sent in requests:
            pair.add(sent)
        pair.finish()
    assert answers(pair.updates) == expected
    assert pair.errors and not any(pair.errors) and pair.prefill.stats().computed_tokens > 170


def logits_of(engine, sent):
    """Those from which its tokens are drawn, with all its tokens and how many were cached."""
    executor, logits = engine.executor, []

    def sample(step, masks):
        if step.plan.sampled:
            logits.append(executor._program.logits(step.wanted))
        type(executor).sample(executor, step, masks)

    executor.sample = sample
    engine.add(sent)
    updates = drain(engine)
    token_ids = (*sent.token_ids, *answers(updates)[sent.id][0])
    return np.concatenate(logits), token_ids, updates[0].admission.cached_tokens


@pytest.mark.parametrize("name", ["qwen3.5", "lfm2", "gemma4-small", "gpt-oss", "mistral"])
def test_turns_over_a_cached_prefix_match_transformers(device, tiny_model, name):
    """They resume from the end of a prompt, from within an answer, and from where prompts part."""
    model = tiny_model(name)
    engine = start(model, device, max_num_batched_tokens=43)

    def turn(prompt, max_tokens, least_cached):
        logits, token_ids, cached = logits_of(engine, request(0, prompt, max_tokens))
        assert_matches_transformers(logits, model, token_ids, slice(len(prompt) - 1, -1))
        assert cached >= least_cached
        return token_ids

    said = turn(random_tokens(150, VOCAB), 60, 0)
    turn(said[:146] + random_tokens(15, VOCAB, 1), 4, 128)
    turn(said + random_tokens(30, VOCAB, 2), 4, 192)
    turn(said[:99] + random_tokens(70, VOCAB, 3), 4, 0)
    turn(said[:99] + random_tokens(14, VOCAB, 4), 4, 96)


@pytest.mark.parametrize("name", ["qwen3.5", "gemma4-small"])
def test_a_hand_off_between_unlike_backends_matches_transformers(device, tiny_model, name):
    model, prompt = tiny_model(name), random_tokens(150, VOCAB)
    other = "portable" if device == "cpu" else "cpu"
    with closing(Pair(prefill=start(model, other), decode=start(model, device))) as pair:
        pair.add(sent := request(0, prompt, 1))
        pair.finish()
    assert pair.errors == [None] and pair.decoder.stats().computed_tokens <= 28
    logits, token_ids, cached = logits_of(pair.decoder, replace(sent, max_tokens=4))
    assert cached >= 128
    assert_matches_transformers(logits, model, token_ids, slice(149, -1))


DROPS_REASONING = (
    "{% for m in messages %}<s>{{ m.role }}:{{ m.content.split('</think>')[-1] }}</s>{% endfor %}"
    "<s>assistant:<think>"
)


def test_ten_turns_of_a_chat_whose_template_drops_old_reasoning(tiny_model, tmp_path):
    shutil.copytree(tiny_model("qwen3.5"), tmp_path, dirs_exist_ok=True)
    write_tokenizer(tmp_path)
    options = {"device": "cpu", "threads": 1, "chat_template": DROPS_REASONING}
    llm, cold = (LLM(tmp_path, enable_prefix_caching=on, **options) for on in (True, False))
    params, messages, seen = SamplingParams(temperature=0, max_tokens=20, logprobs=1), [], 0
    for turn in range(10):
        messages.append({"role": "user", "content": "?" * (3 + 11 * turn % 50)})
        [result] = llm.chat(messages, params, use_tqdm=False)
        # All that follows the last prompt is the last answer and the new message.
        assert seen - result.num_cached_tokens <= 64
        seen, [output] = len(result.prompt_token_ids), result.outputs
        messages.append({"role": "assistant", "content": f"{output.text}</think>Answer {turn}."})
    assert seen > 500
    assert cold.chat(messages[:-1], params, use_tqdm=False)[0].outputs == [output]
