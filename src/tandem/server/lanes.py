"""Threads for work whose cost a client controls, kept apart so that cheap work never waits."""

import asyncio
import ctypes
import gc
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from queue import SimpleQueue
from typing import Literal, TypeVar

from tandem.host import usable_cores

T = TypeVar("T")
Work = Literal["request", "answer", "page"]

SMALL_BYTES = 32 << 10
"""JSON of this size takes under a millisecond to write, so the event loop may do it."""
_LARGE_BYTES = 512 << 10


async def off_loop(kind: Work, size: int, work: Callable[[], T]) -> T:
    """Waits only for work of the same kind and of a like `size`, in bytes of JSON."""
    lane = _lane(kind, (size > SMALL_BYTES) + (size > _LARGE_BYTES))
    outcome: asyncio.Future[T] = asyncio.Future()
    lane.put(partial(_run, work, outcome))
    return await outcome


async def in_own_thread(work: Callable[[], T]) -> T:
    """For what may take minutes, such as loading a model. The process can end without it."""
    outcome: asyncio.Future[T] = asyncio.Future()
    threading.Thread(target=_run, args=(work, outcome), daemon=True).start()
    return await outcome


def _run(work: Callable[[], T], outcome: asyncio.Future[T]) -> None:
    if outcome.cancelled():
        return
    try:
        settle = partial(outcome.set_result, work())
    except BaseException as error:
        settle = partial(outcome.set_exception, error)
    with suppress(RuntimeError):  # The loop has closed.
        outcome.get_loop().call_soon_threadsafe(_unless_cancelled, outcome, settle)


def _unless_cancelled(outcome: asyncio.Future[T], settle: Callable[[], None]) -> None:
    if not outcome.cancelled():
        settle()


@cache
def _lane(kind: Work, size_class: int) -> SimpleQueue[Callable[[], None]]:
    """A ThreadPoolExecutor's locks and second future take a tenth of a short request's time."""
    jobs, cores = SimpleQueue[Callable[[], None]](), usable_cores()

    def serve() -> None:
        while True:
            jobs.get()()

    # Few of the largest run at once: tokenizing takes a hundred times the text's memory.
    for _ in range((min(cores + 2, 8), min(cores, 4), min(1 + cores // 16, 4))[size_class]):
        threading.Thread(target=serve, name=kind, daemon=True).start()
    return jobs


def return_freed_memory(cycles: bool = False) -> None:
    """glibc keeps what each thread has freed, unless it is asked. `cycles` frees those first."""

    def work() -> None:
        if cycles:
            gc.collect()
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)

    _lane("answer", 2).put(work)
