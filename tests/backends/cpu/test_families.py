"""What the CPU promises about bits, on models with windows, shared KV and recurrent state."""

import numpy as np
import pytest

from tandem.backends.cpu.device import INSTRUCTION_SET_VARIABLE
from tests.support.driver import Driver
from tests.support.oracle import random_tokens, rms
from tests.support.tiny import VOCAB

pytestmark = pytest.mark.slow
NAMES = ["qwen3.5-moe", "gemma4-moe", "gemma4-small", "gpt-oss", "lfm2-moe"]
TOKEN_IDS = random_tokens(330, VOCAB)


@pytest.mark.parametrize(
    ("name", "quantization"), [*((name, None) for name in NAMES), (NAMES[0], "q4_0")]
)
def test_the_same_bits_in_any_chunks_batch_and_threads(tiny_model, name, quantization):
    one, three = (
        Driver(tiny_model(name), "cpu", threads=threads, quantization=quantization)
        for threads in (1, 3)
    )
    whole, start = one.sequence_logits(TOKEN_IDS), 0
    three.backend.pool.cache.array()[:] = 0x7FFF  # NaN, as a half and as a float
    three.join(0, TOKEN_IDS)
    three.join(1, TOKEN_IDS[::-1])
    for step, count in enumerate([1, 2, 14, 100, 1, 1, 190, 1, 20]):
        places = three.forward([(1, 3 * step, 3), (0, start, count)])[3:]
        np.testing.assert_array_equal(three.logits(places), whole[start : start + count])
        start += count


@pytest.mark.parametrize("receiver", ["cpu", "portable"])
@pytest.mark.parametrize("name", NAMES)
def test_another_pool_goes_on_from_every_table(tiny_model, name, receiver, monkeypatch):
    if receiver == "portable":  # The newest instructions round activations to BF16.
        monkeypatch.setenv(INSTRUCTION_SET_VARIABLE, "plain")
    drivers = Driver(tiny_model(name), "cpu"), Driver(tiny_model(name), receiver)
    for source, target in drivers, drivers[::-1]:
        source.join(0, TOKEN_IDS[:60])
        target.join(1, TOKEN_IDS[:60])
        source.forward([(0, 0, 48)])
        layout, dtype = source.layout, source.backend.kv_dtype
        for table in range(layout.kv_tables + bool(source.state_pages)):
            end = 3 if table < layout.kv_tables else None
            pages = source.tables[0, table][:end]
            data = np.zeros(len(pages) * layout.page_bytes(dtype), np.uint8)
            source.backend.export_pages(pages, data, table)
            target.backend.import_pages(target.tables[1, table][:end], data, dtype, table)
        expected = source.logits(source.forward([(0, 48, 12)]))
        found = target.logits(target.forward([(1, 48, 12)]))
        assert rms(found - expected) <= (5e-3 if receiver == "portable" else 0) * rms(expected)
