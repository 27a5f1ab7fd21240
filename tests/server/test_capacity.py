import asyncio
import threading
from functools import partial
from types import SimpleNamespace

import pytest

from tandem.api.choice import ChoiceState, Prompt
from tandem.errors import RequestError
from tandem.messages import Request
from tandem.server.capacity import Capacity
from tandem.server.errors import ApiError
from tandem.server.lanes import off_loop
from tandem.server.options import ServerOptions
from tests.server.launch import eventually

COMPLETIONS, CONTEXT = "/v1/completions", 1 << 17


class Sequences(list):
    info = SimpleNamespace(max_num_seqs=128, max_model_len=CONTEXT)


def capacity(**options):
    return Capacity(ServerOptions(**options))


def choices(n, **fields):
    request = Request(id=0, token_ids=[1], prompt_len=1, **{"max_tokens": 1, **fields})
    return [ChoiceState(i, Prompt([1]), request, frozenset()) for i in range(n)]


def test_sequences_count_from_arrival():
    limits, running, refused = capacity(max_queued_requests=20), Sequences(), 0
    for n in [128] * 15 + [1] * 21:
        with limits.share() as share:
            try:
                limits.admit(share, asked := choices(n), running)
                running += asked
            except ApiError as error:
                refused += error.status == 429
    assert (len(running), refused) == (128 + 20, 14 + 1)


def test_large_bodies_leave_room_for_small_ones_and_give_it_back():
    limits = capacity(max_client_memory=256 << 20)
    with limits.share() as first, limits.share() as second, limits.share() as small:
        limits.hold_body(first, 32 << 20)
        limits.hold_body(second, 16 << 20)
        with pytest.raises(ApiError, match="--max-client-memory"):
            limits.hold_body(second, 1)
        limits.hold_body(small, 1000)
    assert limits.held_bytes == 0


def test_the_largest_answer_ends_when_memory_runs_out():
    limits, ended = capacity(max_client_memory=256 << 20), []
    with limits.share() as a, limits.share() as b, limits.share() as c:
        for share, tokens in [(a, 1_000_000), (b, 1_040_000), (c, 90_000)]:
            share.generation = SimpleNamespace(
                choices=choices(1), output_tokens=tokens, fail=lambda _, s=share: ended.append(s)
            )
        limits.recount()
    assert ended == [b]


def test_only_a_length_that_was_left_open_is_lowered():
    limits = capacity()
    with limits.share() as share:
        open_ended = choices(4, logprobs=20, max_tokens=CONTEXT - 1)
        limits.admit(share, open_ended, Sequences())
        assert {choice.request.max_tokens for choice in open_ended} == {2**30 // 4 // 10880}
        with pytest.raises(RequestError, match="limit of 1024 MiB"):
            limits.admit(share, choices(4, logprobs=20, max_tokens=30_000), Sequences())


def test_small_work_goes_ahead_of_large_work():
    async def main():
        gate = threading.Event()
        kinds = [("request", 1 << 20), ("request", 100_000), ("answer", 1 << 20)] * 9
        held = asyncio.gather(*(off_loop(kind, size, gate.wait) for kind, size in kinds))
        await asyncio.sleep(0)
        try:
            return await asyncio.wait_for(off_loop("request", 100, lambda: "done"), 60)
        finally:
            gate.set()
            await held

    assert asyncio.run(main()) == "done"


def test_work_that_nobody_waits_for_is_dropped_and_errors_arrive():
    async def main():
        gate, done, large = threading.Event(), [], partial(off_loop, "page", 1 << 20)
        held = [asyncio.create_task(large(gate.wait)) for _ in range(4)]
        unwanted = asyncio.create_task(large(lambda: done.append(1)))
        await asyncio.sleep(0)
        for task in (held[0], unwanted):
            task.cancel()
        gate.set()
        with pytest.raises(ZeroDivisionError):
            await asyncio.wait_for(large(lambda: 1 / 0), 60)
        return await asyncio.gather(*held[1:]), done

    assert asyncio.run(main()) == ([True] * 3, [])


@pytest.mark.parametrize("stream", [False, True])
def test_too_large_an_answer_is_refused_before_any_work(scripted, stream):
    body = {"prompt": [9] * 2000, "echo": True, "logprobs": 20, "n": 128, "stream": stream}
    response = scripted.http.post(COMPLETIONS, json=body)
    assert (response.status_code, response.json()["error"]["code"]) == (400, "answer_too_large")
    assert scripted.metric("tandem:client_memory_bytes") == 0


def test_prompts_are_refused_as_soon_as_they_are_too_many(scripted):
    response = scripted.http.post(COMPLETIONS, json={"prompt": [[9] * 70_000, []], "n": 128})
    assert response.json()["error"]["code"] == "answer_too_large"


def test_text_to_tokenize_is_limited_in_bytes(scripted):
    response = scripted.http.post("/tokenize", json={"prompt": "歪" * 1_400_000})
    assert response.status_code == 400 and "4194304 bytes" in response.text


def test_continuous_usage_adds_up(scripted):
    options = {"include_usage": True, "continuous_usage_stats": True}
    events = scripted.events(COMPLETIONS, prompt=["a"] * 100, max_tokens=3, stream_options=options)
    usages = [event["usage"] for event in events]
    counts = [usage["completion_tokens"] for usage in usages]
    assert counts == sorted(counts) and counts[-1] == 300
    assert {usage["prompt_tokens"] for usage in usages} == {100}


def test_a_streamed_echo_has_the_logprobs_of_a_whole_one(server):
    body = {"prompt": list(range(300, 440)), "echo": True, "logprobs": 20, "temperature": 0}
    events = server.events(COMPLETIONS, **body, max_tokens=2)
    streamed = [p for event in events for p in event["choices"][0]["logprobs"]["top_logprobs"]]
    whole = server.post(COMPLETIONS, **body, max_tokens=2)["choices"][0]
    assert streamed == whole["logprobs"]["top_logprobs"] and len(streamed) == 142


def test_waiting_is_reported_apart(scripted):
    answer = scripted.complete("«late»")
    eventually(lambda: f"response={answer['id']}" in scripted.log)
    timings = answer["timings"]
    line = next(line for line in scripted.log.splitlines() if answer["id"] in line)
    assert timings["prompt_ms"] == 0 < timings["queue_ms"]
    assert float(line.partition("queued=")[2].partition("s")[0]) == pytest.approx(
        timings["queue_ms"] / 1e3, abs=1e-3
    )
