import itertools

import pytest

from tandem.bench import offline
from tandem.engine.startup import start_engine
from tandem.errors import OptionError
from tandem.options import EngineOptions


def engine_for(folder, **options):
    return start_engine(EngineOptions(model=str(folder), device="cpu", threads=1, **options))


def test_rates_by_a_clock_that_counts_steps(tiny_model, monkeypatch):
    engine = engine_for(tiny_model("llama"), max_num_batched_tokens=64)
    monkeypatch.setattr(offline.time, "perf_counter", lambda: engine.stats().steps)
    rows = offline.sweep(engine, [4, 1], input_len=30, output_len=5, repeats=2)
    # Four prompts of 30 tokens take two steps, and the first two decode in the second of them.
    assert [row["prefill_tokens_per_second"] for row in rows] == [30, 60]
    assert [row["decode_tokens_per_second"] for row in rows] == [1, 4]
    assert engine.stats().pages_in_use == engine.stats().prefix_hit_tokens == 0


def test_a_cliff_is_judged_against_the_best_smaller_batch():
    medians = {1: 100, 2: 200, 3: 181, 4: 179, 8: 300}
    samples = {size: list(itertools.product([1], [1, m, 999])) for size, m in medians.items()}
    assert [row["batch_size"] for row in offline.tabulate(samples) if row["cliff"]] == [4]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_num_seqs": 4}, "above --max-num-seqs"),
        ({"max_model_len": 64}, "less than the context of 64"),
        ({"kv_cache_memory_bytes": 200_000}, "8 requests of this length cannot run together"),
    ],
)
def test_a_sweep_that_does_not_fit(tiny_model, options, cause):
    with pytest.raises(OptionError, match=cause):
        offline.sweep(engine_for(tiny_model("llama"), **options), [8], 60, 10, 1)
