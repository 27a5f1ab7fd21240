"""One worker as a front end sees it, through all its restarts: its channel, health and totals."""

import asyncio
import time
from collections import Counter
from typing import Protocol

from msgspec.structs import replace

from tandem import errors
from tandem.distributed.transport.channel import Channel, ChannelClosed
from tandem.distributed.workers.heartbeat import BEATS_PER_TIMEOUT
from tandem.distributed.workers.layout import WorkerSpec
from tandem.distributed.workers.protocol import (
    Computed,
    Failed,
    FromWorker,
    Measured,
    Progress,
    Ready,
    ToWorker,
)
from tandem.messages import EngineStats
from tandem.timing.costs import LinkCost

TOTALS = (
    "steps",
    "computed_tokens",
    "generated_tokens",
    "prefix_queried_tokens",
    "prefix_hit_tokens",
    "restored_tokens",
    "preemptions",
    "draft_tokens",
    "accepted_draft_tokens",
)
_LONGEST_RETRY_SECONDS = 30.0


class Connection(Protocol):
    """To a worker that has just been started, or that has just been reached."""

    channel: Channel

    def close(self, kill: bool = False) -> str:
        """Says how it ended."""


class Owner(Protocol):
    def heard(self, worker: "WorkerHandle", message: FromWorker) -> None:
        """May answer `Ready` with an OptionError, which makes that a failed start."""

    def lost(self, worker: "WorkerHandle", ending: str, was_up: bool) -> None: ...


class WorkerHandle:
    def __init__(self, spec: WorkerSpec, timeout: float, shared: bool = False) -> None:
        self.spec = spec
        self.name = spec.name
        self.shared = shared
        """With other front ends."""
        self.host = ""
        self.draining = False
        self.connection: Connection | None = None
        self.up = False
        self.ready = Ready()
        """What it said when it last came up."""
        self.problem: str | None = None
        """Why it did not come back."""
        self.failure: Failed | None = None
        self.retry_seconds = self.retry_at = 0.0
        """The pause before the next start, which doubles while starts fail, and when it ends."""
        self.restarts = -1
        self.addresses: set[str] = set()
        """At which engines have found it."""
        self.link_costs: dict[str, LinkCost] = {}
        self.link_bytes = Counter[str]()
        """Both by the peer's address."""

        self._timeout = timeout
        self._stats = EngineStats()
        self._offsets = dict.fromkeys(TOTALS, 0)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._owner: Owner | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._missed_beats = 0

    def __str__(self) -> str:
        return f"{self.name} ({self.spec.device})"

    @property
    def stats(self) -> EngineStats:
        """With totals that carry on across restarts, and leave out what start-up ran."""
        totals = {name: n + getattr(self._stats, name) for name, n in self._offsets.items()}
        return replace(self._stats, **totals)

    def open(self, connection: Connection) -> None:
        self.connection, self.failure = connection, None
        self._watch()

    def wait_until_ready(self) -> None:
        """Blocks, so it is for start-up, before `attach`."""
        assert self.connection
        try:
            answer, *later = self.connection.channel.receive_next()
        except ChannelClosed:
            raise errors.EngineError(f"the engine {self.close()} while starting") from None
        if isinstance(answer, Failed):
            raise errors.error_named(answer.error_type)(answer.message)
        for message in answer, *later:
            self._absorb(message)

    def attach(self, loop: asyncio.AbstractEventLoop, owner: Owner) -> None:
        self._unwatch()
        self._loop, self._owner = loop, owner
        self._watch()

    def detach(self) -> None:
        self._unwatch()
        self._loop = self._timer = None

    def send(self, message: ToWorker) -> None:
        if (connection := self.connection) is None or connection.channel.send(message):
            return
        if self._loop and not self._loop.is_closed():
            self._loop.add_writer(connection.channel.fileno(), self._flush)

    def close(self, kill: bool = False) -> str:
        """Says how it ended."""
        self._unwatch()
        self.up = False
        self._rebase(EngineStats())
        connection, self.connection = self.connection, None
        return connection.close(kill) if connection else ""

    def lose(self, reason: str | None = None, kill: bool = False) -> None:
        """As `close`, and tells the owner."""
        assert self._owner is not None
        was_up, ending = self.up, self.close(kill)
        self.problem = None if was_up else reason or ending
        longer = min(max(2 * self.retry_seconds, 1.0), _LONGEST_RETRY_SECONDS)
        self.retry_seconds = 0.0 if was_up else longer
        self.retry_at = time.monotonic() + self.retry_seconds
        self._owner.lost(self, reason or ending, was_up)

    def _rebase(self, stats: EngineStats) -> None:
        so_far, self._stats = self.stats, stats
        self._offsets = {name: getattr(so_far, name) - getattr(stats, name) for name in TOTALS}

    def _watch(self) -> None:
        if self.connection and self._loop:
            self._loop.add_reader(self.connection.channel.fileno(), self._read, self.connection)
            self._loop.add_writer(self.connection.channel.fileno(), self._flush)
            self._missed_beats = 0
            self._expect_beat()

    def _unwatch(self) -> None:
        if self.connection and self._loop and not self._loop.is_closed():
            self._loop.remove_reader(self.connection.channel.fileno())
            self._loop.remove_writer(self.connection.channel.fileno())
        if self._timer:
            self._timer.cancel()

    def _expect_beat(self) -> None:
        """Counts turns of the timer, not seconds, in case it was this process that stood still."""
        assert self._loop
        self._missed_beats += self.up
        if self._missed_beats > BEATS_PER_TIMEOUT:
            self.lose(f"was silent for {self._timeout:g} s", kill=True)
        else:
            delay = self._timeout / BEATS_PER_TIMEOUT
            self._timer = self._loop.call_later(delay, self._expect_beat)

    def _flush(self) -> None:
        if self.connection and self._loop and self.connection.channel.flush():
            self._loop.remove_writer(self.connection.channel.fileno())

    def _read(self, connection: Connection) -> None:
        assert self._owner is not None
        self._missed_beats = 0
        try:
            messages = connection.channel.receive()
        except ChannelClosed:
            self.lose()
            return
        for message in messages:
            if self.connection is not connection:
                return
            if isinstance(message, Failed):
                self.failure = message
                self.lose(f"failed: {message.message}")
                return
            self._absorb(message)
            try:
                self._owner.heard(self, message)
            except errors.OptionError as error:
                self.up = False
                self.lose(f"was refused: {error}")

    def _absorb(self, message: FromWorker) -> None:
        if isinstance(message, Progress):
            self._stats = message.stats
        elif isinstance(message, Computed):
            self._stats.computed_tokens += message.tokens
        elif isinstance(message, Measured):
            for address, link in message.links.items():
                self.link_costs[address] = link.cost
                self.link_bytes[address] += link.moved_bytes
        elif isinstance(message, Ready):
            self.up, self.ready, self.problem = True, message, None
            self.restarts += 1
            self.addresses.update([message.address] if message.address else [])
            self._rebase(replace(message.stats))
