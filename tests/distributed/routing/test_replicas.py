"""Replicas in real processes, through the Python API."""

import asyncio
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace

import pytest

from tandem import LLM, AsyncLLM, SamplingParams, StructuredOutputsParams
from tandem.errors import EngineError, OptionError

pytestmark = pytest.mark.slow

PROMPTS = ["The capital of France is", "Once upon a time", "def fibonacci(n):", "1, 2, 3, 1, 2,"]
TINY = {"skip_tokenizer_init": True, "threads": 1}


def send_signal(worker, number):
    os.kill(worker.connection.pid, number)


async def until(condition):
    async with asyncio.timeout(120):
        while not condition():
            await asyncio.sleep(0.01)


async def last_tokens(stream):
    return [result async for result in stream][-1].outputs[0].token_ids


def test_replicas_give_one_engines_text_with_drafts_and_grammars(real_model):
    form = StructuredOutputsParams(regex="[a-z ]{60}")
    params = [
        SamplingParams(temperature=0, max_tokens=12),
        SamplingParams(seed=1, n=2, max_tokens=12),
        SamplingParams(seed=2, max_tokens=12, structured_outputs=form),
        SamplingParams(temperature=0, max_tokens=12, stop="3, 1, 2, 3"),
    ]

    def texts(llm):
        results = llm.generate(PROMPTS, params, use_tqdm=False)
        return [output.text for result in results for output in result.outputs]

    # By measured speed, a replica that was disturbed while starting may rightly get nothing.
    options = {"router": "round-robin", "draft_model": "ngram", "draft_tokens": 2}
    llm = LLM(real_model, device=["cpu", "cpu"], **options)
    assert texts(llm) == texts(LLM(real_model, device="cpu"))
    dispatcher = llm._engine.dispatcher
    assert all(worker.stats.computed_tokens for worker in dispatcher.fleet.workers)
    assert dispatcher.stats.accepted_draft_tokens
    llm._engine.close()


def test_a_stream_moves_between_unlike_backends(real_model, device):
    if device == "cpu":
        pytest.skip("the other replica is the CPU")
    params = SamplingParams(temperature=0, max_tokens=200, stop=" 14")

    async def main(llm):
        workers, texts = llm._service.dispatcher.fleet.workers, []
        for victim in None, None, workers[0]:
            stream = llm.generate("Count: 1, 2, 3, 4, 5,", params)
            await anext(stream)
            if victim:
                send_signal(victim, signal.SIGKILL)
            texts.append([result async for result in stream][-1].outputs[0].text)
        return texts

    options = {"router": "round-robin", "kv_cache_memory_bytes": 1 << 28}
    with AsyncLLM(real_model, device=[device, "cpu"], **options) as llm:
        assert asyncio.run(main(llm)) == [" 6, 7, 8, 9, 10, 11, 12, 13,"] * 3
        # A GPU may have finished before the signal came.
        assert llm._service.dispatcher.routed["engine-1", "only"] == 1 or device == "cuda"


def test_no_request_is_blamed_when_many_workers_die_together(tiny_model):
    params = SamplingParams(seed=3, max_tokens=50, ignore_eos=True)

    async def main(llm):
        dispatcher = llm._service.dispatcher
        expected = await last_tokens(llm.generate([1, 2, 3], params))
        for number, victims in (signal.SIGKILL, slice(0, 4)), (signal.SIGSTOP, slice(0, 3)):
            await until(lambda: all(worker.up for worker in dispatcher.fleet.workers))
            for worker in dispatcher.fleet.workers[victims]:
                send_signal(worker, signal.SIGSTOP)
            streams = [last_tokens(llm.generate([1, 2, 3], params)) for _ in range(8)]
            answers = asyncio.gather(*streams)
            await asyncio.sleep(0.1)
            for worker in dispatcher.fleet.workers[victims]:
                send_signal(worker, number)
            assert await answers == [expected] * 8

    options = {"router": "least-loaded", "worker_timeout": 2, **TINY}
    with AsyncLLM(tiny_model("llama"), device=["cpu"] * 4, **options) as llm:
        asyncio.run(main(llm))


def test_a_request_that_kills_its_worker_while_it_is_read_fails_alone(tiny_model):
    llm, params = LLM(tiny_model("llama"), device=["cpu"] * 2, **TINY), SamplingParams(seed=3)
    [expected] = llm.generate([1, 2], params, use_tqdm=False)
    dispatcher = llm._engine.dispatcher
    submit = dispatcher.submit
    dispatcher.submit = lambda requests, receiver: submit(
        [replace(r, min_tokens="unreadable") if r.token_ids[0] == 7 else r for r in requests],
        receiver,
    )
    results = llm.generate([[1, 2], [7], [1, 2], [1, 2]], params, use_tqdm=False)
    first, fatal, *others = (result.outputs[0] for result in results)
    assert fatal.finish_reason == "error" and "3 times over" in fatal.stop_reason
    assert [one.token_ids for one in (first, *others)] == [expected.outputs[0].token_ids] * 3
    llm._engine.close()


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_a_restart_on_changed_files_is_refused_by_name(tiny_model, tmp_path, name):
    file = shutil.copytree(tiny_model("llama"), tmp_path / "model") / name
    params = SamplingParams(seed=1, max_tokens=20, ignore_eos=True)

    async def main(llm):
        [worker] = llm._service.dispatcher.fleet.workers
        expected = await last_tokens(llm.generate([1], params))
        original = shutil.copy2(file, tmp_path)
        ending = b" " if name == "config.json" else bytes(file.stat().st_size * 9 // 10)
        with file.open("r+b") as changed:
            changed.seek(-len(ending), os.SEEK_END)
            changed.write(ending)
        assert await last_tokens(llm.generate([1], params)) == expected
        send_signal(worker, signal.SIGKILL)
        with pytest.raises(EngineError, match=f"{file} has changed"):
            await last_tokens(llm.generate([1], params))
        os.replace(original, file)
        await until(lambda: worker.up)
        assert await last_tokens(llm.generate([1], params)) == expected

    with AsyncLLM(file.parent, device="cpu", **TINY) as llm:
        asyncio.run(main(llm))


@pytest.mark.skipif(sys.platform != "linux", reason="pins cores")
def test_every_thread_of_a_pinned_worker_is_pinned(tiny_model):
    core = max(os.sched_getaffinity(0))
    with AsyncLLM(tiny_model("llama"), device=f"cpu:{core}", skip_tokenizer_init=True) as llm:
        [worker] = llm._service.dispatcher.fleet.workers
        threads = os.listdir(f"/proc/{worker.connection.pid}/task")
        assert {frozenset(os.sched_getaffinity(int(t))) for t in threads} == {frozenset([core])}


FORKS = """
import asyncio, os, sys, pytest, tandem
from tandem.errors import EngineError

options = dict(model=sys.argv[1], skip_tokenizer_init=True, threads=1)
llm, streaming = tandem.LLM(**options, device=["cpu"] * 2), tandem.AsyncLLM(**options)
params, loop = tandem.SamplingParams(temperature=0), asyncio.new_event_loop()

async def stream():
    return [result async for result in streaming.generate([1, 2], params)]

calls = lambda: llm.generate([1, 2], params), lambda: loop.run_until_complete(stream())
before = [call()[-1].outputs[0].token_ids for call in calls]
if not os.fork():
    for call in calls[0], lambda: asyncio.run(stream()):
        with pytest.raises(EngineError, match="forked"):
            call()
    streaming.shutdown()
    sys.exit()
assert os.wait()[1] == 0
assert [call()[-1].outputs[0].token_ids for call in calls] == before
"""


def test_a_forked_child_gets_an_error_and_leaves_its_parents_workers_alone(tiny_model):
    command = [sys.executable, "-c", FORKS, tiny_model("llama")]
    assert subprocess.run(command, timeout=100).returncode == 0


def test_an_error_at_start_names_its_worker(tiny_model):
    with pytest.raises(OptionError, match=r"engine-1 \(tpu\): unknown device"):
        LLM(tiny_model("llama"), device=["cpu", "tpu"], **TINY)
