"""The worker process: one engine, stepping between the messages of one front end."""

import gc
import logging
import os
import socket
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress

import msgspec

from tandem.engine.engine import Engine
from tandem.engine.masks import Grammar
from tandem.engine.startup import start_engine
from tandem.errors import TandemError
from tandem.messages import Request, Update
from tandem.options import EngineOptions
from tandem.placement.channel import Channel, ChannelClosed
from tandem.placement.grammars import GrammarQueue
from tandem.placement.protocol import (
    Abort,
    Add,
    Failed,
    Ready,
    Start,
    StepSpan,
    ToWorker,
    pack_progress,
)
from tandem.scheduling.plan import StepPlan


class Worker:
    def __init__(self, channel: Channel, engine: Engine, start: Start) -> None:
        self._channel = channel
        self._engine = engine
        self._grammars = GrammarQueue(start)
        self._updates: list[Update] = []
        self._spans: list[StepSpan] = []
        if start.trace:
            engine.observer = self._record_step
        # The index holds the GIL for part of a second: a few CPU steps, but hundreds on a GPU.
        if start.tokenizer_size and engine.info.backend == "cuda":
            self._grammars.prepare()

    def run(self) -> None:
        """Until the channel closes."""
        engine, channel = self._engine, self._channel
        channel.send(Ready(engine.info, engine.stats()))
        while True:
            if not engine.busy:
                channel.wait(self._grammars.bell)
                self._grammars.silence()
            messages = channel.receive()
            for message in messages:
                self._handle(message)
            for request, grammar in self._grammars.take_done():
                self._add(request, grammar)
            stepping = engine.busy
            if stepping:
                self._updates += engine.step()
            if stepping or messages or self._updates:
                channel.send(pack_progress(self._updates, engine.stats(), self._spans))
                self._updates, self._spans = [], []

    def _handle(self, message: Add | Abort) -> None:
        if isinstance(message, Abort):
            self._grammars.abort(message.request_id)
            self._engine.abort(message.request_id)
            return
        for request in message.requests:
            if request.grammar is None:
                self._add(request, None)
            else:
                self._grammars.add(request, request.grammar)

    def _add(self, request: Request, grammar: Future[Grammar] | None) -> None:
        try:
            self._engine.add(request, grammar.result() if grammar else None)
        except TandemError as error:
            self._updates.append(Update(request.id, [], "error", error=str(error)))

    def _record_step(self, plan: StepPlan, launched: float, collected: float) -> None:
        self._spans.append(StepSpan(launched, collected, len(plan.ids), sum(plan.counts)))


def main(make_engine: Callable[[EngineOptions, int | None], Engine] = start_engine) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    channel = Channel(socket.socket(fileno=int(sys.argv[1])), ToWorker)
    with suppress(ChannelClosed):
        try:
            [start] = channel.receive_next()
            logging.basicConfig(format="%(message)s")
            logging.getLogger("tandem").setLevel(start.log_level)
            worker = Worker(channel, make_engine(start.options, start.tokenizer_size), start)
        except msgspec.ValidationError as error:
            channel.send(Failed("OptionError", f"an option has the wrong type: {error}"))
        except TandemError as error:
            channel.send(Failed(type(error).__name__, str(error)))
        else:
            gc.freeze()  # Later collections skip all that start-up made, torch included.
            worker.run()


def _exit_with_parent() -> None:
    """The parent holds the other end of standard input, however it ends and whatever we run."""
    os.read(0, 1)
    os._exit(0)


if __name__ == "__main__":
    main()
