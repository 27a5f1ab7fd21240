"""Kinds of fault that other engines have shipped, against a real server and real weights.

Bad numbers, ids and schemas are in test_refusals.py, and a dead engine is in test_lifecycle.py.
"""

import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.server.launch import Server, children, eventually, force, user

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
STORY = "Once upon a time"


def texts(answer):
    return [choice["text"] for choice in answer["choices"]]


@pytest.fixture(scope="module")
def cramped(real_model):
    """A pool of 512 tokens, which also lowers the context to that."""
    with Server(real_model, f"--kv-cache-memory-bytes={512 * 30 * 2 * 3 * 64 * 2}") as server:
        assert "Lowering max_model_len from 8192 to 512" in server.log
        yield server
        server.wait_until_idle()


@pytest.mark.parametrize(
    ("forced", "stop", "expected"),
    [
        ("🦒歪", None, "🦒歪"),
        ("red green blue", "een bl", "red gr"),
        ("red green", "green!", "red green"),
        ("a🦒歪", "歪", "a🦒"),
    ],
)
def test_streamed_text_is_whole_and_ends_at_the_stop(server, forced, stop, expected):
    request = {"messages": user("Hi"), "stop": stop, **force(forced)}
    deltas = [event["choices"][0]["delta"] for event in server.events(CHAT, **request)]
    assert "".join(delta.get("content", "") for delta in deltas) == expected
    assert server.post(CHAT, **request)["choices"][0]["message"]["content"] == expected


def test_no_new_tokens(server):
    answer = server.complete(STORY, echo=True, logprobs=1, max_tokens=0)
    first, *rest = answer["choices"][0]["logprobs"]["token_logprobs"]
    assert (texts(answer), answer["usage"]["completion_tokens"]) == ([STORY], 0)
    assert first is None and len(rest) == 3 and max(rest) < 0


def test_the_edge_of_the_context(cramped):
    answer = cramped.complete([100] * 511, max_tokens=32000, ignore_eos=True)
    assert answer["usage"]["completion_tokens"] == 1
    assert answer["choices"][0]["finish_reason"] == "length"
    for length in (512, 513, 600):
        error = cramped.http.post(COMPLETIONS, json={"prompt": [100] * length}).json()["error"]
        assert error["code"] == "context_length_exceeded"
    assert texts(cramped.complete("The capital of France is", max_tokens=1)) == [" Paris"]


def test_a_lone_surrogate_is_replaced(server):
    messages = [*user("a\ud83d \\ud83d \U0001f992"), {"role": "tool", "content": "b\ude00"}]
    request = {"messages": messages, "stop": "a\ud83d", "return_token_ids": True}
    answer = server.http.post(CHAT, content=json.dumps(request | force("ba\ud83dc"))).json()
    prompt = server.post("/detokenize", tokens=answer["prompt_token_ids"])["prompt"]
    assert "a\ufffd \\ud83d \U0001f992" in prompt and "b\ufffd" in prompt
    assert answer["choices"][0]["message"]["content"] == "b"


def test_a_seed_does_not_depend_on_the_batch(server):
    request = {"temperature": 1.2, "max_tokens": 10, "ignore_eos": True}
    alone = texts(server.complete(STORY, seed=7, n=3, **request))
    with server.send_raw(COMPLETIONS, prompt=["A", "B", "C"], max_tokens=4000, ignore_eos=True):
        eventually(lambda: server.metric("vllm:num_requests_running") == 3)
        assert texts(server.complete(STORY, seed=7, **request)) == alone[:1]
    assert len(set(alone)) == 3
    assert len(set(texts(server.complete([STORY] * 3, **request)))) == 3


def test_a_prompt_that_is_wholly_cached(server):
    request = {"max_tokens": 3, "logprobs": 0, "ignore_eos": True}
    together = server.complete([[300] * 256] * 2, **request)
    again = server.complete([300] * 256, **request)
    first, second, third = (c["logprobs"] for c in together["choices"] + again["choices"])
    assert first == second == third
    assert again["usage"]["prompt_tokens_details"]["cached_tokens"] == 240


def test_prompt_logprobs_after_a_cache_hit(server):
    prompt = list(range(1000, 1150))
    first, second = (
        server.complete(prompt, echo=True, logprobs=1, max_tokens=1)["choices"][0]["logprobs"]
        for _ in range(2)
    )
    assert first == second
    assert len(first["token_logprobs"]) == 151 and None not in first["token_logprobs"][1:]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_prompt_logprobs_of_long_prompts_take_little_memory(real_model, tmp_path):
    # A thin model with the real vocabulary, since the logits are what would not fit: 1.5 GB each.
    config = json.loads(Path(real_model, "config.json").read_text())
    config |= {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    config |= {"hidden_size": 32, "head_dim": 32, "intermediate_size": 32}
    (tmp_path / "config.json").write_text(json.dumps(config))
    flags = ["--load-format", "dummy", "--tokenizer", real_model, "--max-num-batched-tokens", "32k"]
    with Server(tmp_path, *flags) as server:
        prompts = [[100 + i] * 8000 for i in range(4)]
        answer = server.complete(prompts, echo=True, logprobs=1, max_tokens=0)
        status = Path(f"/proc/{children(server.process.pid)[0]}/status").read_text()
    assert [len(c["logprobs"]["token_logprobs"]) for c in answer["choices"]] == [8000] * 4
    assert int(re.search(r"VmHWM:\s+(\d+) kB", status)[1]) < 500_000


def test_preempted_and_evicted_requests_keep_their_tokens(server, cramped):
    prompts = [[1000 + i, *range(2000, 2045)] for i in range(8)]
    request = {"max_tokens": 28, "ignore_eos": True, "temperature": 0.8, "seed": 1}
    with_room = texts(server.complete(prompts, **request))
    assert texts(cramped.complete(prompts, **request)) == with_room
    assert cramped.metric("vllm:num_preemptions_total") > 0
    assert texts(cramped.complete(prompts[0], **request)) == with_room[:1]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("phase", ["queued", "prefill", "decode"])
def test_work_stops_when_the_client_leaves(server, phase, stream):
    long = [[500 + len(phase) + stream] * 8000]
    # A short prompt would share the long one's steps; one as long waits for its turn.
    prompt = {"queued": [*long, [400] * 8000], "prefill": long, "decode": STORY}[phase]
    sign = {
        "queued": "vllm:num_requests_waiting",
        "prefill": "tandem:computed_tokens_total",
        "decode": "vllm:generation_tokens_total",
    }[phase]
    computed, before = server.metric("tandem:computed_tokens_total"), server.metric(sign)
    aborted = server.metric("vllm:request_success_total", finished_reason="abort")
    with server.send_raw(
        COMPLETIONS, prompt=prompt, max_tokens=8000, ignore_eos=True, stream=stream
    ):
        eventually(lambda: server.metric(sign) > before)
    server.wait_until_idle()
    assert server.metric("tandem:computed_tokens_total") - computed < 2000
    assert server.metric("vllm:request_success_total", finished_reason="abort") > aborted


def test_work_stops_when_the_sender_of_a_large_body_leaves(server):
    before = server.metric(tokens := "vllm:generation_tokens_total")
    fields = {"prompt": STORY, "max_tokens": 8000, "ignore_eos": True, "user": "x" * 2**20}
    with server.send_raw(COMPLETIONS, **fields):
        eventually(lambda: server.metric(tokens) > before)
    server.wait_until_idle()
    assert server.metric(tokens) - before < 8000


def test_a_bad_request_leaves_other_streams_alone(server):
    request = {"prompt": STORY, "max_tokens": 12, "temperature": 0}
    events = server.events(COMPLETIONS, **request)
    first = next(events)
    assert server.http.post(COMPLETIONS, json={"prompt": [-1]}).status_code == 400
    # Only the worker can tell that the tokenizer has no such token.
    failing = {"prompt": "a", "guided_grammar": "start: <|no_such_token|>"}
    assert server.http.post(COMPLETIONS, json=failing).status_code == 400
    streamed = "".join(texts(event)[0] for event in [first, *events])
    assert [streamed] == texts(server.post(COMPLETIONS, **request))


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 1e-8},
        {"temperature": 1e-45},
        {"temperature": 1, "top_p": 1e-9},
        {"temperature": 1, "top_p": 1e-60},
        {"temperature": 1, "top_k": 1},
        {"temperature": 1, "min_p": 1},
    ],
)
def test_extreme_settings_give_the_greedy_answer(server, fields):
    assert texts(server.complete("The capital of France is", max_tokens=2, **fields)) == [" Paris."]


def test_logprobs_under_a_grammar_are_strict_json(server):
    answer = server.chat("Hi", logprobs=True, top_logprobs=20, **force("yes"))
    for position in answer["choices"][0]["logprobs"]["content"]:
        assert len(position["top_logprobs"]) == 20
        assert all(-9999 <= top["logprob"] <= 0 for top in [position, *position["top_logprobs"]])


def test_a_repeated_request_id(server):
    def ask(_):
        body = {"prompt": STORY, "max_tokens": 6, "ignore_eos": True}
        return server.http.post(COMPLETIONS, json=body, headers={"X-Request-Id": "same"})

    with ThreadPoolExecutor(2) as pool:
        for response in pool.map(ask, range(2)):
            assert response.headers["x-request-id"] == "same"
            assert response.json()["usage"]["completion_tokens"] == 6


@pytest.mark.parametrize("space", ["\n", " ", "\t"])
def test_whitespace_in_json_is_bounded(server, space):
    bias = dict.fromkeys(server.post("/tokenize", prompt=space)["tokens"], 100)
    schema = {"properties": {"a": {"type": "boolean"}}, "required": ["a"], "type": "object"}
    schema["additionalProperties"] = False
    answer = server.complete("JSON:", guided_json=schema, logit_bias=bias, max_tokens=200)
    assert json.loads(texts(answer)[0]).keys() == {"a"}


def test_a_silent_stream_is_kept_open_by_comments(scripted):
    lines = scripted.lines(COMPLETIONS, prompt="«hang»")
    assert [next(lines), next(lines)] == [": keep-alive"] * 2
    lines.close()


def test_a_reader_that_stalls_holds_up_no_other(scripted):
    before = scripted.metric("vllm:generation_tokens_total")
    request = {"prompt": "a", "max_tokens": 100_000, "stream": True, "return_token_ids": True}
    with scripted.send_raw(COMPLETIONS, **request) as stalled:
        assert texts(scripted.complete("«ok»")) == ["ok"]
        eventually(lambda: scripted.metric("vllm:generation_tokens_total") - before >= 100_000)
        received = bytearray()
        while not received.endswith(b"\r\n0\r\n\r\n"):
            received += stalled.recv(1 << 20)
    assert received.count(b" word") == 100_000
    assert max(line.count(b" word") for line in received.splitlines()) <= 256
    assert received.count(b'"finish_reason":"length"') == 1


def test_unicode_line_ends_do_not_cut_an_event(scripted):
    text = "a\x85b\u2028c\u2029d"
    events = scripted.events(COMPLETIONS, prompt=f"«{text}»", max_tokens=30)
    assert "".join(texts(event)[0] for event in events) == text


def test_a_fault_of_the_model_is_not_blamed_on_the_request(scripted):
    response = scripted.http.post(COMPLETIONS, json={"prompt": "«nan»"})
    assert (response.status_code, response.json()["error"]["message"]) == (500, "not finite")
