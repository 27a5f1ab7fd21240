import itertools
from types import SimpleNamespace

import pytest

from tandem.backends import timer
from tandem.backends.choose import choose_device


@pytest.mark.parametrize(("size", "read"), [(1, 8 << 20), (20 << 20, 16 << 20)])
def test_the_bandwidth_is_the_bytes_read_over_the_usual_time(monkeypatch, size, read):
    ticks = itertools.accumulate([0, 0.01, 0, 0.02, 0, 0.5])  # The last turn was held up.
    monkeypatch.setattr(timer, "time", SimpleNamespace(perf_counter=lambda: next(ticks)))
    assert choose_device("cpu").bandwidth(1, size) == pytest.approx(read / 0.02)
