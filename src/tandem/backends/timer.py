"""Timing work on the host's cores."""

import statistics
import time
from collections.abc import Callable

_SECONDS = 0.25
"""A shared host's cores vary by a third from one hundredth of a second to the next."""


def median_seconds(run: Callable[[], object]) -> float:
    times = list[float]()
    while sum(times) < _SECONDS:
        started = time.perf_counter()
        run()
        times.append(time.perf_counter() - started)
    return statistics.median(times)
