"""The prediction head as an engine's drafter."""

import logging
import random
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.shape_tokenizer import main as write_tokenizer
from tandem import LLM, LoRARequest, OptionError, SamplingParams
from tandem.models.model import Model
from tandem.options import EngineOptions
from tests.api import test_images as images
from tests.engine.fake_executor import drain, tokens_of
from tests.engine.test_cache_groups import (
    assert_every_feature_runs,
    context_bytes,
    draw_requests,
    request,
    run,
    start,
)
from tests.support.adapters import write_adapter
from tests.support.heads import head_logits, write_with_head
from tests.support.oracle import random_tokens
from tests.support.tiny import VOCAB
from tests.support.tiny_vision import Seeing, picture

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def agreeing(tiny_model, tmp_path_factory):
    folder = write_with_head(tiny_model("qwen3.5-moe"), tmp_path_factory.mktemp("head"), True)
    write_tokenizer(folder)
    return folder


def test_a_seeded_mix_gives_the_undrafted_bits_and_every_feature_runs(agreeing):
    requests = draw_requests(random.Random(0))
    plain = start(agreeing, draft_model="none", enable_prefix_caching=False, max_num_seqs=1)
    expected, pool = run(plain, requests), context_bytes(agreeing) * 2
    assert not plain.speculator
    small = {"kv_cache_memory_bytes": pool, "kv_offload_size": 50 * pool}
    engine = start(agreeing, draft_model="mtp", draft_tokens=3, max_num_batched_tokens=50, **small)
    assert_every_feature_runs(engine, requests, expected, accepted=200)
    by_default = start(agreeing)
    assert by_default.info.draft == "mtp" and run(by_default, requests) == expected


def test_its_drafts_are_those_of_the_published_head(device, tiny_model, tmp_path):
    """In a batch, with unlike lengths, and over pages and a state that another request left."""
    folder = write_with_head(tiny_model("qwen3.5"), tmp_path)
    engine = start(folder, device, draft_model="mtp", draft_tokens=3, max_num_batched_tokens=43)
    engine.executor.steps_in_flight = 1 if device == "portable" else 2
    engine.speculator.drafter.can_go_ahead = lambda state: False  # Or the host would see none.
    stem, rounds = random_tokens(90, VOCAB), []
    engine.observer = lambda plan, *times: rounds.extend(
        (plan.ids[entry], plan.starts[entry] + plan.counts[entry] - len(drafts), drafts)
        for entry, drafts in plan.drafts.items()
    )
    run(engine, [request(0, stem, 1)])
    prompts = {1: stem[:88] + random_tokens(5, VOCAB, 1), 2: random_tokens(7, VOCAB, 2)}
    for number, prompt in prompts.items():
        engine.add(request(number, prompt, 3 + number))
    updates = drain(engine)
    assert engine.stats().prefix_hit_tokens and {len(drafts) for *_, drafts in rounds} == {1, 2, 3}
    for number, length, drafts in rounds:
        known = [*prompts[number], *tokens_of(updates, number)][:length]
        logits = head_logits(folder, known, drafts[:-1])
        slack = 0.2 if device == "cuda" else 0.02
        assert (logits[range(len(drafts)), drafts] > logits.max(1) - slack).all()


def test_an_answer_whose_drafts_are_all_right_leaves_snapshots(agreeing):
    engine = start(agreeing, draft_model="mtp", draft_tokens=1)
    for prompt in random_tokens(20, VOCAB), random_tokens(21, VOCAB, 1):
        sent = request(0, prompt, 200)
        sent = replace(sent, sampling=replace(sent.sampling, logit_bias={5: 100}))
        said = [*prompt, *run(engine, [sent])[0][0]]
        engine.add(request(1, said + [7] * 20, 1))
        assert drain(engine)[0].admission.cached_tokens >= len(said) - 64
    assert engine.stats().draft_tokens == engine.stats().accepted_draft_tokens > 190


def test_images_and_choices_keep_their_bits(tmp_path):
    model = Seeing("qwen3.5", tmp_path / "plain")
    model.folder = write_with_head(model.folder, tmp_path / "headed", agreeing=True)
    prompts = [images.shown(model, picture(60, 50), picture(30, 70, 1))]
    params = SamplingParams(n=2, seed=0, max_tokens=40, ignore_eos=True, logprobs=0)
    plain = images.start(model, draft_model="none")
    drafted = images.start(model, draft_model="mtp", draft_tokens=2)
    [ours], [expected] = (images.run(llm, prompts, params) for llm in (drafted, plain))
    assert ours.outputs == expected.outputs and drafted._engine.stats().accepted_draft_tokens


def test_adapters_and_new_weights_keep_their_bits(tiny_model, tmp_path):
    folder = write_with_head(tiny_model("qwen3-next"), tmp_path / "model", agreeing=True)
    lora = write_adapter(folder, tmp_path / "lora", target_modules=["v_proj", "lm_head"])
    params = SamplingParams(seed=0, max_tokens=30, ignore_eos=True, logprobs=0)
    prompts, found = [random_tokens(20, VOCAB)] * 2, []
    for drafts in {"draft_model": "none"}, {"draft_model": "mtp", "draft_tokens": 2}:
        options = {"device": "cpu", "threads": 1, "skip_tokenizer_init": True, **drafts}
        llm = LLM(folder, enable_lora=True, **options)
        results = llm.generate(prompts, params, lora_request=[None, LoRARequest("a", 1, lora)])
        assert bool(llm._engine.stats().accepted_draft_tokens) == ("draft_tokens" in drafts)
        llm = LLM(folder, **options)
        llm.load_weights({"model.norm.weight": torch.zeros(128)})
        found.append([result.outputs for result in results + llm.generate(prompts[0], params)])
        assert bool(llm._engine.stats().accepted_draft_tokens) == ("draft_tokens" in drafts)
    assert found[0] == found[1] and found[0][1] != found[0][0] != found[0][2]


def damaged(folder, source, **tensors):
    write_with_head(source, folder)
    stored = load_file(folder / "model.safetensors")
    save_file(
        stored | {f"mtp.{n}.weight": t for n, t in tensors.items()}, folder / "model.safetensors"
    )
    return folder


def test_a_head_of_nans_changes_nothing(tiny_model, tmp_path):
    folder = damaged(tmp_path, tiny_model("qwen3.5"), fc=torch.full((128, 256), np.nan))
    requests = draw_requests(random.Random(1))[:4]
    engine = start(folder, draft_model="mtp", draft_tokens=2)
    assert run(engine, requests) == run(start(tiny_model("qwen3.5")), requests)
    assert engine.stats().draft_tokens


@pytest.mark.parametrize("cause", ["has shape", "too little memory", "has none"])
def test_where_it_cannot_draft_it_is_refused_only_if_asked_for(tiny_model, tmp_path, caplog, cause):
    source, options = tiny_model("qwen3.5"), {}
    folder = damaged(tmp_path, source, **{"norm": torch.ones(3)} if cause == "has shape" else {})
    if cause == "too little memory":
        options = {"kv_cache_memory_bytes": context_bytes(folder, 1)}
    elif cause == "has none":
        folder = source
    with caplog.at_level(logging.INFO, "tandem"):
        engine = start(folder, **options)
    assert engine.info.draft == "none" and (cause in caplog.text) == (cause != "has none")
    assert len(run(engine, [request(0, [3, 4], 4)])[0][0]) == 4
    with pytest.raises(OptionError, match=f"prediction head.*{cause}"):
        start(folder, draft_model="mtp", **options)


def test_it_does_not_shorten_a_context_that_just_fits(agreeing):
    exact = {"kv_cache_memory_bytes": context_bytes(agreeing)}
    assert start(agreeing, **exact).info.max_model_len == 320
    assert start(agreeing, draft_model="mtp", **exact).info.max_model_len < 320


@pytest.mark.parametrize(
    "placement", [{"prefill_device": "cpu", "split": "always"}, {"attention_device": "cpu"}]
)
def test_a_split_runs_without_it(agreeing, placement):
    options, params = {"device": "cpu", "threads": 1}, SamplingParams(temperature=0, max_tokens=20)
    method = {"method": "qwen3_next_mtp", "num_speculative_tokens": 2}

    def answer(llm):
        [result] = llm.generate("A prompt that is long enough to be handed off. " * 3, params)
        return result.outputs[0].token_ids, llm._engine.stats().accepted_draft_tokens

    tokens, accepted = answer(LLM(agreeing, speculative_config=method, **options))
    with closing((split := LLM(agreeing, **options | placement))._engine):
        assert accepted and answer(split) == (tokens, 0)
    with pytest.raises(OptionError, match="prediction head"):
        LLM(agreeing, speculative_config=method, **options | placement)


def test_random_weights_have_one_if_the_config_says_so(agreeing, tiny_model):
    for folder in agreeing, tiny_model("qwen3.5-moe"):
        model = Model.open(EngineOptions(model=str(folder), load_format="dummy"))
        assert bool(model.with_head()) == (folder == agreeing)
