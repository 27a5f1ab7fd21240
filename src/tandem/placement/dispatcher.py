"""The front end's side of a worker: it keeps each request's tokens, so none dies with it."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Protocol

from tandem.errors import EngineError
from tandem.messages import EngineStats, Request, Update
from tandem.placement.channel import ChannelClosed
from tandem.placement.process import WorkerProcess
from tandem.placement.protocol import Abort, Add, Failed, Progress, Ready, Start, StepSpan

log = logging.getLogger(__name__)

_MAX_CRASHES = 3
"""A request that sees this many crashes without a new token may be their cause, and is failed."""
_LONGEST_RETRY_SECONDS = 30.0
_TOTALS = (
    "steps",
    "computed_tokens",
    "generated_tokens",
    "prefix_queried_tokens",
    "prefix_hit_tokens",
    "preemptions",
    "draft_tokens",
    "accepted_draft_tokens",
)


class Listener(Protocol):
    def absorb(self, update: Update, now: float) -> None: ...

    def fail(self, error: EngineError) -> None: ...


@dataclass(slots=True)
class _Open:
    request: Request
    listener: Listener
    generated: list[int] = field(default_factory=list)
    crashes: int = 0
    length_at_crash: int = 0

    def resumed(self) -> Request:
        if not self.generated:
            return self.request
        token_ids = self.request.token_ids + self.generated
        return replace(self.request, token_ids=token_ids, prompt_logprobs=None, group=None)


class Dispatcher:
    """Made anywhere, then used from one event loop at a time."""

    def __init__(self, process: WorkerProcess, start: Start) -> None:
        """Blocks until the process, which has been sent `start`, is ready."""
        ready = process.wait_until_ready()
        self.info = ready.info
        self.ready = True
        self.restarts = 0
        self.on_step: Callable[[StepSpan], None] | None = None

        self._start = start
        self._process: WorkerProcess | None = process
        self._loop: asyncio.AbstractEventLoop | None = None
        self._open: dict[int, _Open] = {}
        self._stats = ready.stats
        self._earlier_totals = dict.fromkeys(_TOTALS, 0)
        self._outage: str | None = None
        """Why new requests are refused. While a first restart is under way they wait instead."""
        self._retry_seconds = 1.0
        self._closed = False

    def __len__(self) -> int:
        return len(self._open)

    @property
    def stats(self) -> EngineStats:
        """With totals that carry on across restarts."""
        totals = {name: n + getattr(self._stats, name) for name, n in self._earlier_totals.items()}
        return replace(self._stats, **totals)

    def attach(self) -> None:
        """Listens to the worker from the running event loop."""
        loop = asyncio.get_running_loop()
        if loop is self._loop or self._closed:
            return
        if self._loop and self._loop.is_running():
            raise EngineError("the engine is in use by another thread's event loop")
        self._unwatch()
        self._loop = loop
        if self._process:
            self._watch(self._process)
        else:
            self._restart()

    def submit(self, requests: list[Request], listener: Listener) -> None:
        self.attach()
        if self._outage:
            raise EngineError(self._outage)
        for request in requests:
            self._open[request.id] = _Open(request, listener)
        if self.ready:
            self._send(Add(requests))

    def abort(self, request_id: int) -> None:
        if self._open.pop(request_id, None) and self.ready:
            self._send(Abort(request_id))

    def close(self) -> None:
        self._closed, self.ready = True, False
        self._refuse_all("the engine was shut down")
        self._end_process()

    def _send(self, message: Start | Add | Abort) -> None:
        assert self._process and self._loop
        if not self._process.channel.send(message) and not self._loop.is_closed():
            self._loop.add_writer(self._process.channel.fileno(), self._flush)

    def _flush(self) -> None:
        if self._process and self._loop and self._process.channel.flush():
            self._loop.remove_writer(self._process.channel.fileno())

    def _watch(self, process: WorkerProcess) -> None:
        assert self._loop
        self._loop.add_reader(process.channel.fileno(), self._read, process)
        self._loop.add_writer(process.channel.fileno(), self._flush)

    def _unwatch(self) -> None:
        if self._process and self._loop and not self._loop.is_closed():
            self._loop.remove_reader(self._process.channel.fileno())
            self._loop.remove_writer(self._process.channel.fileno())

    def _read(self, process: WorkerProcess) -> None:
        try:
            messages = process.channel.receive()
        except ChannelClosed:
            self._lost(None)
            return
        for message in messages:
            if isinstance(message, Progress):
                self._deliver(message)
            elif isinstance(message, Failed):
                self._lost(message.message)
            else:
                self._resume(message)

    def _deliver(self, progress: Progress) -> None:
        now, find = time.monotonic(), self._open.get
        self._stats = progress.stats
        for request_id, token in zip(progress.ids, progress.tokens, strict=True):
            if entry := find(request_id):
                entry.generated.append(token)
                entry.listener.absorb(Update(request_id, [token]), now)
        for update in progress.other_updates:
            if entry := find(update.id):
                entry.generated += update.token_ids
                if update.finish_reason:
                    del self._open[update.id]
                entry.listener.absorb(update, now)
        if self.on_step:
            for span in progress.spans:
                self.on_step(span)

    def _lost(self, reason: str | None) -> None:
        was_ready, self.ready = self.ready, False
        ending = self._end_process()
        if not was_ready:
            self._retry_later(reason or f"it {ending}")
            return
        log.error("The engine %s with %d open requests; restarting it", ending, len(self._open))
        self._earlier_totals = {name: getattr(self.stats, name) for name in _TOTALS}
        self._stats = EngineStats()
        for request_id, entry in list(self._open.items()):
            stuck = len(entry.generated) == entry.length_at_crash
            entry.crashes = entry.crashes + 1 if stuck else 1
            entry.length_at_crash = len(entry.generated)
            if entry.crashes >= _MAX_CRASHES:
                self.abort(request_id)
                entry.listener.fail(EngineError(f"the engine {ending}, {entry.crashes} times over"))
        self._restart()

    def _restart(self) -> None:
        if self._closed or self._process:
            return
        try:
            self._process = WorkerProcess()
        except OSError as error:
            self._retry_later(str(error))
            return
        self._watch(self._process)
        self._send(self._start)

    def _retry_later(self, reason: str) -> None:
        assert self._loop
        log.error("The engine did not restart: %s. Next try in %g s", reason, self._retry_seconds)
        self._refuse_all(f"the engine stopped and could not be restarted: {reason}")
        self._loop.call_later(self._retry_seconds, self._restart)
        self._retry_seconds = min(2 * self._retry_seconds, _LONGEST_RETRY_SECONDS)

    def _resume(self, ready: Ready) -> None:
        log.warning("The engine is back; resuming %d requests", len(self._open))
        self.ready, self._stats = True, ready.stats
        self._outage, self._retry_seconds = None, 1.0
        self.restarts += 1
        self._send(Add([entry.resumed() for entry in self._open.values()]))

    def _refuse_all(self, reason: str) -> None:
        self._outage = reason
        entries, self._open = self._open, {}
        for entry in entries.values():
            entry.listener.fail(EngineError(reason))

    def _end_process(self) -> str:
        self._unwatch()
        process, self._process = self._process, None
        return process.close() if process else ""
