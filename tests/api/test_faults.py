"""What one request, or one `LLM`, must not do to the rest of a Python caller's process."""

import asyncio
import gc
import json
import math
import re
import shutil
import weakref

import msgspec
import pytest
from safetensors.torch import load_file, save_file

from tandem import LLM, AsyncLLM, SamplingParams, StructuredOutputsParams
from tandem.api import local
from tandem.checkpoints.checkpoint import open_checkpoint
from tandem.distributed.workers.protocol import Add
from tandem.errors import EngineError, RequestError
from tests.distributed.workers.test_grammars import chain

SMALL = {"device": "cpu", "threads": 1, "max_model_len": 256, "kv_cache_memory_bytes": 1 << 22}
PAIR = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2}


def structured(max_tokens=200, **output):
    return SamplingParams(
        max_tokens=max_tokens, seed=0, structured_outputs=StructuredOutputsParams(**output)
    )


@pytest.fixture(scope="module")
def folder(real_model, tmp_path_factory):
    """SmolLM2's tokenizer, and the config of a model that costs nothing."""
    folder = tmp_path_factory.mktemp("small")
    source = open_checkpoint(real_model)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).write_text(source.read_text(name))
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
    (folder / "config.json").write_text(json.dumps(source.read_json("config.json") | sizes | heads))
    return folder


@pytest.fixture(scope="module")
def llm(folder):
    return LLM(folder, load_format="dummy", max_num_seqs=4, **SMALL)


def test_many_prompts_with_one_schema_compile_it_once(llm):
    pool = llm._engine.masks.start_grammars()
    before, matchers = pool.compiles, []
    llm._engine.observer = lambda *_: matchers.append(sum(len(g.matching) for g in pool._running))
    outputs = llm.generate([f"{i}" for i in range(12)], structured(json=PAIR), use_tqdm=False)
    assert all(len(json.loads(output.outputs[0].text)) == 2 for output in outputs)
    assert pool.compiles == before + 1 and max(matchers) == 4


def test_a_grammar_that_overflows_the_stack_is_an_error(llm):
    with pytest.raises(RequestError, match=r"prompt 1: .* nests too deeply"):
        llm.generate(["a", "b"], [structured(json=PAIR), structured(json=chain(10_000))])
    assert llm.generate("a", structured(choice=["yes"]))[0].outputs[0].text == "yes"


def test_an_ambiguous_grammar_leaves_other_answers_as_they_are(llm):
    plain = SamplingParams(max_tokens=30, seed=0, ignore_eos=True)
    ambiguous = structured(12, grammar="root ::= e\ne ::= e e | [a-z ]")
    [alone] = llm.generate("a", plain, use_tqdm=False)
    slow, beside = llm.generate(["b", "a"], [ambiguous, plain], use_tqdm=False)
    assert beside.outputs[0].token_ids == alone.outputs[0].token_ids
    assert re.fullmatch("[a-z ]+", slow.outputs[0].text)


def test_the_sequences_of_a_call_share_their_large_fields_in_a_worker(llm):
    params = SamplingParams(n=128, allowed_token_ids=list(range(49_000)))
    requests = [c.request for prompt in "ab" for c in llm._preparer.request(prompt, params)]
    frame = msgspec.msgpack.encode(Add.packed(requests, None))
    arrived = msgspec.msgpack.decode(frame, type=Add).whole_requests()
    assert arrived == requests and len(frame) < 400_000
    assert len({id(request.allowed_token_ids) for request in arrived}) == 1


@pytest.mark.slow
def test_a_first_grammar_works_after_the_folder_is_removed(folder, tmp_path):
    async def answer():
        return [output async for output in llm.generate("a", structured(choice=["yes"]))][-1]

    copy = shutil.copytree(folder, tmp_path / "model")
    with AsyncLLM(copy, load_format="dummy", **SMALL) as llm:
        shutil.rmtree(copy)
        assert asyncio.run(answer()).outputs[0].text == "yes"


@pytest.mark.parametrize("quantization", [None, "q8_0"])
def test_one_nan_weight_is_an_error_in_the_log_too(tiny_model, tmp_path, caplog, quantization):
    copy = shutil.copytree(tiny_model("llama"), tmp_path / "model")
    weights = load_file(copy / "model.safetensors")
    weights["model.layers.1.mlp.up_proj.weight"][0, 0] = math.nan
    save_file(weights, copy / "model.safetensors")
    llm = LLM(copy, skip_tokenizer_init=True, quantization=quantization, **SMALL)
    with pytest.raises(EngineError, match="logits are not finite"):
        llm.generate([1, 2, 3], use_tqdm=False)
    assert "logits are not finite" in caplog.text and not llm._engine.stats().pages_in_use


def test_overlapping_calls_restore_garbage_collection():
    before, first, second = gc.get_threshold(), *(local.no_full_collections() for _ in "12")
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    assert gc.get_threshold() != before
    second.__exit__(None, None, None)
    assert gc.get_threshold() == before


def test_del_frees_an_llm_with_a_host_tier_at_once(folder):
    gc.disable()
    try:
        llm = LLM(folder, load_format="dummy", kv_offload_size="8MiB", **SMALL)
        llm.generate("a " * 40, use_tqdm=False)
        engine = llm._engine
        parts = [weakref.ref(part) for part in (engine, engine.tier, engine.executor.kv)]
        del llm, engine
        assert [part() for part in parts] == [None] * 3
    finally:
        gc.enable()
