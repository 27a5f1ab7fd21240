"""With `deterministic`, a position's logits are the same bits however it is computed."""

import numpy as np
import pytest

from tandem.engine.startup import start_engine
from tandem.messages import PAGE_SIZE, Request, Sampling
from tandem.options import EngineOptions
from tandem.scheduling.plan import PageRun
from tests.engine.fake_executor import drain
from tests.support.driver import Driver
from tests.support.oracle import random_tokens
from tests.support.tiny import VOCAB

FP8 = {"quantization": "fp8", "kv_cache_dtype": "fp8"}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama3-9to3", {}),
        ("qwen2-yarn-window", {}),
        ("qwen3", {}),
        ("llama", FP8),
        ("qwen3-moe", {}),
        ("granite-moe", {}),
        ("mixtral", FP8),
    ],
)
def test_chunks_and_batches_change_no_bit(gpu, tiny_model, name, options):
    sizes = {"rows": 40, "step_tokens": 1024, "pages": 1024}
    driver = Driver(tiny_model(name), gpu, deterministic=True, **sizes, **options)
    token_ids = random_tokens(1000, VOCAB)
    whole = driver.sequence_logits(token_ids)
    assert np.isfinite(whole).all()
    # Single tokens late in the context are split over blocks; early ones are not.
    chunks = [1, 1, 7, 16, 30, 60, 90, 1, 1, 120, 190, 250, 1, 1, 201, *[1] * 30]
    np.testing.assert_array_equal(driver.sequence_logits(token_ids, chunks), whole)

    driver.free_all_pages()
    pages = driver.join(0, token_ids)
    driver.forward([(0, 0, 1000)])
    starts = {row: row * 24 // PAGE_SIZE * PAGE_SIZE for row in range(1, 40)}
    for row, start in starts.items():
        driver.join(row, token_ids[: start + 9], shared_pages=pages[: start // PAGE_SIZE])
        for table in range(1, driver.layout.kv_tables):
            shared = driver.tables[0, table][: start // PAGE_SIZE]
            driver.write_rows([], [PageRun(row, 0, shared, table)])
    places = driver.forward([(row, start, row % 3 * 4 + 1) for row, start in starts.items()])
    np.testing.assert_array_equal(driver.logits(places), whole[[at for _, at in places]])


def test_preemption_and_cache_hits_change_no_bit(gpu, tiny_model):
    def run(together, **options):
        options = EngineOptions(model=str(tiny_model("llama3-9to3")), device=gpu, **options)
        engine, updates = start_engine(options), []
        for number in range(8):
            prompt = random_tokens(150, VOCAB) + random_tokens(10 + number, VOCAB, seed=number + 1)
            sampling = Sampling(temperature=0.9, top_p=0.9, seed=number)
            fields = {"max_tokens": 150, "sampling": sampling, "logprobs": 20}
            engine.add(Request(id=number, token_ids=prompt, prompt_len=len(prompt), **fields))
            updates += [] if together else drain(engine)
        updates += drain(engine)
        updates.sort(key=lambda update: update.id)
        return [(update.token_ids, update.scores) for update in updates], engine.stats()

    page_bytes = 2 * 2 * 3 * PAGE_SIZE * 64 * 2
    common = {"deterministic": True, "max_num_seqs": 8, "kv_cache_memory_bytes": 40 * page_bytes}
    alone, calm = run(False, enable_prefix_caching=False, max_num_batched_tokens=512, **common)
    crowded, busy = run(True, max_num_batched_tokens=50, **common)
    assert (calm.preemptions, calm.prefix_hit_tokens) == (0, 0)
    assert busy.preemptions > 0 and busy.prefix_hit_tokens > 0
    assert len(alone) == 8 * 150 and crowded == alone


def test_a_server_times_its_steps_and_turns_change_no_bit(gpu, tiny_model, monkeypatch):
    timed = []
    monkeypatch.setattr("tandem.engine.startup.turns_for", lambda got: timed.append(got) or {5: 4})
    own = {"deterministic": True, "max_num_seqs": 32, "kv_cache_memory_bytes": 2**24}
    options = EngineOptions(model=str(tiny_model("llama3-9to3")), device=gpu, **own)

    def run(serving):
        engine = start_engine(options, serving=serving)
        for number in range(5):
            fields = {"prompt_len": 9, "max_tokens": 17, "sampling": Sampling(), "logprobs": 3}
            engine.add(Request(id=number, token_ids=random_tokens(9, VOCAB, seed=number), **fields))
        updates = sorted(drain(engine), key=lambda update: update.id)
        return [(update.token_ids, update.scores) for update in updates], engine.stats().steps

    (together, steps), (in_turns, more_steps) = run(False), run(True)
    assert in_turns == together and (steps, more_steps) == (17, 21)
    assert [list(seconds) for seconds in timed] == [[16, 24, 32]]
