"""The worker process: one engine or one companion, between the messages of a front end."""

import gc
import logging
import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import msgspec

from tandem import host
from tandem.backends.pages import PageLayout
from tandem.checkpoints.checkpoint import Checkpoint
from tandem.distributed.splits.handoff import Cancel, Fetch, Handoffs
from tandem.distributed.splits.prefill import PrefillService
from tandem.distributed.transport import LinkListener, wait_for_links
from tandem.distributed.transport.channel import ChannelClosed
from tandem.distributed.workers import roles
from tandem.distributed.workers.grammars import GrammarPool
from tandem.distributed.workers.heartbeat import HeartbeatChannel
from tandem.distributed.workers.identity import identify, model_files, stamp_files
from tandem.distributed.workers.meter import Meter
from tandem.distributed.workers.protocol import (
    Abort,
    Add,
    Computed,
    Failed,
    Meet,
    Ping,
    Ready,
    Start,
    pack_progress,
)
from tandem.engine.engine import Engine
from tandem.errors import EngineError, TandemError
from tandem.logs import log_without_blocking
from tandem.messages import EngineStats, Request, Update
from tandem.models.model import Model
from tandem.options import EngineOptions
from tandem.timing.estimator import CostEstimator

MakeEngine = Callable[[EngineOptions, int | None], Engine]
_QUICK_SECONDS = 0.05


class Worker:
    def __init__(
        self,
        channel: HeartbeatChannel,
        engine: Engine,
        links: roles.Links,
        start: Start,
        model: Model,
    ) -> None:
        self._channel = channel
        self._engine = engine
        self._links = links
        self._updates: list[Update] = []
        self._handoffs = Handoffs(engine, start.secret)
        self._sides: list[Handoffs | PrefillService] = [self._handoffs]
        self._wakeups: list[int] = []
        fit, identity = None, {}
        if not start.alone:
            fit = CostEstimator(width=model.config.hidden_size)
            identity = identify(model, start.tokenizer)
            identity["KV layout"] = engine.info.kv_layout
            if engine.info.draft == "mtp":  # Another replica may have no room for the head's layer.
                identity["KV layout"] = PageLayout.of(model.graph()).describe(engine.store.kv_dtype)
        self._meter = Meter(engine, fit, start.trace)
        if fit:
            self._meter.calibrate()
        address, self._prefill = None, None
        if start.address:
            listener = LinkListener(start.address, start.secret, Fetch | Cancel)
            address, self._prefill = listener.address, PrefillService(engine, listener)
            self._sides.append(self._prefill)
            self._wakeups.append(listener.fileno())
        self.ready = Ready(engine.info, engine.stats(), self._meter.cost, identity, address)
        engine.before_prefill, self._announced_at = self._announce_prefill, 0.0

    def run(self) -> None:
        """Until the channel closes."""
        engine, channel, meter = self._engine, self._channel, self._meter
        stats = self.ready.stats
        while True:
            if not engine.busy:
                self._sleep()
            messages = channel.receive()
            with channel:
                for message in messages:
                    self._handle(message)
                for side in self._sides:
                    side.poll()
                if stepping := engine.busy:
                    # Negative ids are the prompts of other engines, which want only their pages.
                    self._updates += [update for update in engine.step() if update.id >= 0]
            fetching = [(address, link.stats) for address, link in self._handoffs.links.items()]
            if measured := meter.report([*self._links(), *fetching]):
                channel.send(measured)
            before, stats = stats, self._stats()
            if stepping or messages or self._updates or stats != before:
                channel.send(pack_progress(self._updates, stats, meter.take_spans()))
                self._updates = []

    def _announce_prefill(self) -> None:
        """Where prompts follow each other quickly, the report after each step is soon enough."""
        if (now := time.monotonic()) - self._announced_at > _QUICK_SECONDS:
            self._announced_at = now
            self._channel.send(pack_progress([], self._stats(), []))

    def _stats(self) -> EngineStats:
        stats = self._engine.stats()
        if self._prefill:
            stats.queued_tokens = self._prefill.queued_tokens
        return stats

    def _sleep(self) -> None:
        links = [link for side in self._sides for link in side.links.values()]
        waits = [wait for side in self._sides if (wait := side.patience) is not None]
        wait_for_links(links, [self._channel], self._wakeups, min(waits, default=None))

    def _handle(self, message: Add | Abort | Meet | Ping) -> None:
        if isinstance(message, Abort):
            self._engine.abort(message.request_id)
        elif isinstance(message, Meet):
            self._handoffs.meet(message.address)
        elif isinstance(message, Ping):
            self._channel.send(message)
        else:
            for request in message.whole_requests():
                self._add(request, message.prefill)

    def _add(self, request: Request, prefill: str | None) -> None:
        try:
            self._engine.add(request)
            if prefill:
                self._handoffs.fetch(request, prefill)
        except TandemError as error:
            fault = isinstance(error, EngineError)
            self._updates.append(
                Update(request.id, [], "error", error=str(error), engine_fault=fault)
            )


def main(make_engine: MakeEngine | None = None) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    channel = HeartbeatChannel(socket.socket(fileno=int(sys.argv[1])))
    with suppress(ChannelClosed):
        try:
            [start] = channel.receive_next()
            log_without_blocking()
            logging.getLogger("tandem").setLevel(start.log_level)
            host.confine(start.spec.cores, start.spec.memory_sharers)
            _serve(channel, start, make_engine)
        except msgspec.ValidationError as error:
            channel.send(Failed("OptionError", f"an option has the wrong type: {error}"))
        except TandemError as error:
            channel.send(Failed(type(error).__name__, str(error)))


def _serve(channel: HeartbeatChannel, start: Start, make_engine: MakeEngine | None) -> None:
    def announce(ready: Ready) -> None:
        gc.freeze()  # Later collections skip all that start-up made, torch included.
        channel.send(ready)
        channel.beat(start.timeout)

    def listen(incoming: Any) -> LinkListener:
        assert start.address
        listener = LinkListener(start.address, start.secret, incoming)
        announce(Ready(address=listener.address))
        return listener

    if start.spec.serves:
        roles.serve_companion(start, listen, lambda tokens: channel.send(Computed(tokens)))
        return
    model = Model.open(start.options)
    checkpoint = model.checkpoint
    downloads = not checkpoint.has_weights()
    stamps = stamp_files(model_files(checkpoint), start.files)
    if make_engine:
        engine = make_engine(start.options, start.tokenizer_size)
        worker = Worker(channel, engine, list, start, model)
    else:
        grammars = _grammars(checkpoint, start) if start.tokenizer_size else None
        engine, links = roles.open_engine(start, model)
        engine.masks.grammars = grammars
        # The index takes part of a second: a few steps on a CPU, but hundreds on a GPU.
        if grammars and engine.info.backend == "cuda":
            grammars.prepare()
        worker = Worker(channel, engine, links, start, model)
    worker.ready.files = stamp_files(model_files(checkpoint) if downloads else stamps, stamps)
    announce(worker.ready)
    worker.run()


def _grammars(checkpoint: Checkpoint, start: Start) -> GrammarPool:
    """Reads the tokenizer while the weights load: by the first grammar its files may be gone."""
    from tandem.text.tokenizer import load_tokenizer

    tokenizer = ThreadPoolExecutor(1).submit(load_tokenizer, checkpoint, start.tokenizer)
    return GrammarPool(tokenizer.result, start.tokenizer_size or 0, start.eos_token_ids)


def _exit_with_parent() -> None:
    """The parent holds the other end of standard input, however it ends and whatever we run."""
    os.read(0, 1)
    os._exit(0)


if __name__ == "__main__":
    main()
