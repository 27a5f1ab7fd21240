import gc
import json
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import transformers

from tandem import LLM, OptionError, RequestError, SamplingParams, StructuredOutputsParams

PROMPT = "The capital of France is"
IDS = [504, 3575, 282, 4649, 314]
HELLO = [{"role": "user", "content": "Hello"}]


def greedy(max_tokens=2, **fields):
    return SamplingParams(temperature=0, max_tokens=max_tokens, **fields)


def answer(llm, prompt, params):
    return llm.generate(prompt, params, use_tqdm=False)[0].outputs[0]


@pytest.fixture(scope="module")
def llm(real_model):
    return LLM(real_model, device="cpu", max_model_len=64, trust_remote_code=True)


@pytest.fixture
def variant(real_model, tmp_path):
    """The real checkpoint, with some small files replaced."""

    def make(files):
        for path in Path(real_model).iterdir():
            if path.name not in files:
                (tmp_path / path.name).symlink_to(path)
        for name, text in files.items():
            (tmp_path / name).write_text(text)
        return tmp_path

    return make


def test_every_form_of_prompt_each_with_its_own_params(llm):
    prompts = [PROMPT, {"prompt": PROMPT}, {"prompt_token_ids": np.array(IDS)}, IDS]
    results = llm.generate(prompts, [greedy(1), greedy(2), greedy(1), greedy(2, detokenize=False)])
    assert [result.outputs[0].text for result in results] == [" Paris", " Paris.", " Paris", ""]
    assert [result.prompt_token_ids for result in results] == [IDS] * 4
    assert results[3].outputs[0].token_ids == [7042, 30]
    assert llm.generate([]) == []
    assert answer(llm, np.array(IDS), greedy(1)).text == " Paris"


def test_logprobs(llm):
    [result] = llm.generate(PROMPT, greedy(logprobs=2, prompt_logprobs=0, n=2), use_tqdm=False)
    for output in result.outputs:
        chosen = [p[token] for p, token in zip(output.logprobs, output.token_ids, strict=True)]
        assert [(c.decoded_token, c.rank) for c in chosen] == [(" Paris", 1), (".", 1)]
        assert output.cumulative_logprob == sum(c.logprob for c in chosen)
        assert [len(position) for position in output.logprobs] == [2, 2]
    assert [p and list(p) for p in result.prompt_logprobs] == [None, *([i] for i in IDS[1:])]


def test_chat_with_structured_output(llm):
    form = StructuredOutputsParams(regex=r"\d{3}")
    results = llm.chat([HELLO, HELLO], greedy(20, structured_outputs=form), use_tqdm=False)
    for [output] in (result.outputs for result in results):
        assert output.text.isascii() and output.text.isdigit() and len(output.text) == 3
        assert (output.finish_reason, output.stop_reason) == ("stop", None)


def test_a_stop_string_ends_the_work(llm):
    output = answer(llm, PROMPT, greedy(50, stop="s."))
    assert (output.text, output.stop_reason, output.token_ids) == (" Pari", "s.", [7042, 30])
    assert not llm._engine.busy


def test_the_edge_of_the_context(llm):
    output = answer(llm, [9] * 63, greedy(None, ignore_eos=True))
    assert (len(output.token_ids), output.finish_reason) == (1, "length")
    for length in (64, 65):
        with pytest.raises(RequestError, match=f"prompt 1: .* too long: {length} tokens"):
            llm.generate([PROMPT, [9] * length])


def test_a_huge_text_is_truncated_or_refused(llm):
    text = "filler, " * 1_000_000 + PROMPT
    [result] = llm.generate(text, greedy(0, truncate_prompt_tokens=4))
    assert result.prompt_token_ids == IDS[1:]
    with pytest.raises(RequestError, match="too long: at least"):
        llm.generate(text)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((None,), "must be a list"),
        (([PROMPT], [greedy(), greedy()]), "1 prompts"),
        ((PROMPT, {"temperature": 0}), "expected SamplingParams"),
        (({"prompt": PROMPT, "multi_modal_data": {"image": b""}},), "takes only text"),
        (([b"bytes"],), "not bytes"),
        (({"prompt_token_ids": [1.0]},), "integers from 0 to 49151"),
    ],
)
def test_bad_arguments(llm, arguments, words):
    with pytest.raises(RequestError, match=words):
        llm.generate(*arguments)


def test_params_are_checked_when_made_and_when_used(llm):
    with pytest.raises(ValueError, match="top_p must be a number from 0 to 1"):
        SamplingParams(top_p=2)
    params = SamplingParams(seed=np.int64(1), temperature=np.float32(0.5))
    params.n = 0
    with pytest.raises(ValueError, match="n must be an integer"):
        llm.generate(PROMPT, params)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"max_model_length": 9}, "did you mean 'max_model_len'"),
        ({"device": 0}, "device must be of type str"),
        ({"chat_template": 3}, "chat_template must be of type str"),
        ({"speculative_config": {"num_speculative_tokens": 2}}, "needs a model"),
        ({"tensor_parallel_size": 2}, "must be 1"),
        ({"chat_template": "missing.jinja"}, "neither a file nor a template"),
        ({"chat_template": "{% if %}"}, "invalid at line 1"),
    ],
)
def test_bad_options(real_model, options, words):
    with pytest.raises(OptionError, match=words):
        LLM(real_model, **options)


def test_ctrl_c_waits_for_the_step_and_leaves_the_engine_usable(llm, monkeypatch, request):
    # A shell's background job starts with Ctrl-C ignored.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    steps, thresholds = [], gc.get_threshold()

    def interrupt(*step):
        signal.raise_signal(signal.SIGINT)
        steps.append(step)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(llm._engine, "observer", interrupt)
        llm.generate([PROMPT] * 3, greedy(50, ignore_eos=True), use_tqdm=False)
    assert len(steps) == 1 and llm._engine.stats().pages_in_use == 0
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert gc.get_threshold() == thresholds
    assert answer(llm, PROMPT, greedy()).text == " Paris."


def test_several_eos_ids_sampling_defaults_and_one_bos(real_model, variant):
    backend = tokenizers.Tokenizer.from_file(f"{real_model}/tokenizer.json")
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)]
    )
    folder = variant(
        {
            "generation_config.json": json.dumps({"eos_token_id": [2, 30], "top_k": 1}),
            "tokenizer.json": backend.to_str(),
            "chat_template.jinja": "<|endoftext|>{{ messages[0].content }}",
        }
    )
    llm = LLM(folder, device="cpu")
    assert answer(llm, IDS, None).token_ids == [7042, 30]
    for eos in (2, 30):
        assert answer(llm, IDS, greedy(logit_bias={eos: 100})).token_ids == [eos]
        ignoring = greedy(logit_bias={eos: 100}, ignore_eos=True)
        assert answer(llm, IDS, ignoring).token_ids == [eos, eos]

    oracle = transformers.AutoTokenizer.from_pretrained(folder)
    [chatted], [plain] = llm.chat(HELLO, greedy(0)), llm.generate("Hello", greedy(0))
    assert chatted.prompt_token_ids == oracle.apply_chat_template(HELLO)["input_ids"] == [0, 19556]
    assert plain.prompt_token_ids == [0, 19556]


def test_a_draft_must_share_the_tokenizer(real_model, variant):
    stored = json.loads(Path(real_model, "tokenizer.json").read_text())
    stored["added_tokens"].append(stored["added_tokens"][0] | {"id": 49152, "content": "<|new|>"})
    draft = variant({"tokenizer.json": json.dumps(stored)})
    llm = LLM(real_model, device="cpu", speculative_config={"model": draft})
    assert answer(llm, IDS, greedy()).text == " Paris."

    vocabulary = stored["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (draft / "tokenizer.json").write_text(json.dumps(stored))
    with pytest.raises(OptionError, match="id 81 is 'a' in one and 'b' in the other"):
        LLM(real_model, draft_model=draft)


def test_padding_rows_of_the_vocabulary_are_never_sampled(tiny_model, tmp_path):
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(40)}, "w0")
    tokenizers.Tokenizer(words).save(str(tmp_path / "tokenizer.json"))
    llm = LLM(tiny_model("llama"), tokenizer=tmp_path, device="cpu", seed=1)
    params = SamplingParams(temperature=5, max_tokens=200, ignore_eos=True, logit_bias={900: 100})
    assert max(answer(llm, [3], params).token_ids) < 40


@pytest.mark.parametrize("given", [[5, 6, 7], (5, 6, 7), list(np.arange(5, 8))])
def test_a_prompt_of_ids_comes_back_as_a_list_of_plain_integers(tiny_model, given):
    llm = LLM(tiny_model("llama"), skip_tokenizer_init=True, device="cpu")
    [first, second] = llm.generate([given] * 2, greedy(min_tokens=2), use_tqdm=False)
    for result in first, pickle.loads(pickle.dumps(second)):
        assert json.dumps(result.prompt_token_ids) == "[5, 6, 7]"
        assert result.prompt_token_ids is result.prompt_token_ids is not given


def test_token_ids_alone_need_no_text_or_server_library(tiny_model):
    script = f"""
import sys, tandem
llm = tandem.LLM({str(tiny_model("llama"))!r}, skip_tokenizer_init=True, device="cpu")
params = tandem.SamplingParams(max_tokens=3, ignore_eos=True)
assert len(llm.generate([[5]], params, use_tqdm=False)[0].outputs[0].token_ids) == 3
print(*sys.modules)
"""
    imported = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    heavy = {"tokenizers", "jinja2", "llguidance", "starlette", "torch", "transformers"}
    assert heavy.isdisjoint(imported) and "asyncio" not in imported
