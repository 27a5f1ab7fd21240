"""Stepping an engine in the caller's thread, until a generation is complete."""

import gc
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from tandem.api.choice import ChoiceState
from tandem.api.generation import Generation
from tandem.engine.engine import Engine
from tandem.messages import Request, Update

if TYPE_CHECKING:
    from tandem.api.placed import PlacedEngine


def run_to_completion(
    engine: "Engine | PlacedEngine",
    choices: list[ChoiceState],
    on_finish: Callable[[Update], object],
) -> None:
    """However this ends, the engine is left empty and usable."""
    runner = _EngineRunner(engine)
    with _interrupts_deferred() as deliver_interrupt, no_full_collections():
        try:
            generation = Generation(runner, choices, on_finish=on_finish)
            while runner.open:
                updates, now = engine.step(), time.monotonic()
                for update in updates:
                    if update.id in runner.open:
                        generation.absorb(update, now)
                deliver_interrupt()
        finally:
            for request_id in runner.open:
                engine.abort(request_id)
        while engine.busy:
            engine.step()


class _EngineRunner:
    def __init__(self, engine: "Engine | PlacedEngine") -> None:
        self._engine = engine
        self.open: set[int] = set()

    def submit(self, requests: list[Request], generation: Generation) -> None:
        for request in requests:
            self._engine.add(request)
            self.open.add(request.id)

    def abort(self, request_id: int) -> None:
        self.open.remove(request_id)
        self._engine.abort(request_id)


@contextmanager
def _interrupts_deferred() -> Iterator[Callable[[], None]]:
    """Ctrl-C in mid-step would tear the engine's state, so it waits until it is asked for."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield lambda: None
        return
    received: list[tuple[int, Any]] = []

    def deliver() -> None:
        if received:
            arguments = received[0]
            received.clear()
            handler(*arguments)

    signal.signal(signal.SIGINT, lambda number, frame: received.append((number, frame)))
    try:
        yield deliver
    finally:
        signal.signal(signal.SIGINT, handler)
    deliver()


_YOUNG_OBJECTS = 20_000
"""Most of what a step makes is gone by then, and so is never looked through."""
_generating: list[tuple[int, int, int]] = []
"""For each call under way in any thread, the collector's thresholds from before the first."""
_generating_lock = threading.Lock()


@contextmanager
def no_full_collections() -> Iterator[None]:
    """Only young objects are collected. With torch, looking at all takes dozens of GPU steps."""
    with _generating_lock:
        _generating.append(before := _generating[0] if _generating else gc.get_threshold())
        gc.set_threshold(before[0] and max(before[0], _YOUNG_OBJECTS), 2**30, 2**30)
    try:
        yield
    finally:
        with _generating_lock:
            _generating.pop()
            if not _generating:
                gc.set_threshold(*before)
