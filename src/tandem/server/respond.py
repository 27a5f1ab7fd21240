"""Sending a generation to its client, whole or as a stream of events, until either one ends."""

import asyncio
import copy
from collections.abc import Callable, Mapping
from functools import partial

from starlette.types import Send

from tandem.api.generation import Delta
from tandem.server.errors import as_api_error
from tandem.server.exchange import Exchange
from tandem.server.lanes import SMALL_BYTES, off_loop
from tandem.server.wire import encode, escape_line_ends

KEEP_ALIVE_SECONDS = 10.0
"""Proxies commonly cut a stream that is silent for 30 or 60 seconds."""

CLIENT_LEFT = 499
_SLICE_BYTES = 256 << 10
_MEMORY_PER_JSON_BYTE = 8
_STREAM_HEADERS = {"cache-control": "no-cache", "x-accel-buffering": "no"}


async def send_json(send: Send, body: bytes, headers: Mapping[str, str]) -> None:
    own = {"content-type": "application/json", "content-length": str(len(body))}
    await _send_head(send, {**own, **headers})
    await _send_body(send, body, last=True)


async def _send_head(send: Send, headers: Mapping[str, str]) -> None:
    raw = [(name.encode(), value.encode()) for name, value in headers.items()]
    await send({"type": "http.response.start", "status": 200, "headers": raw})


async def _send_body(send: Send, data: bytes, last: bool = False) -> None:
    """In slices, so that what a slow reader has not taken still counts as its request's."""
    for start in range(0, len(data) or 1, _SLICE_BYTES):
        end = start + _SLICE_BYTES
        more = end < len(data) or not last
        await send({"type": "http.response.body", "body": data[start:end], "more_body": more})


class Responder:
    def __init__(
        self, exchange: Exchange, left: asyncio.Future[None], send: Send, memory: Callable[[], int]
    ) -> None:
        self._exchange = exchange
        self._generation = exchange.generation
        self._left, self._send, self._memory = left, send, memory
        self._reminder: asyncio.Task[None] | None = None
        self.cause = ""
        """Of an error that ended a stream."""
        self._silent = self._sending = False

    async def run(self, headers: Mapping[str, str]) -> int:
        """Returns the status to log. Raises only while an error can still be the response."""
        self._left.add_done_callback(self._stop)
        try:
            return await (self._stream if self._exchange.streaming else self._whole)(headers)
        finally:
            self._left.remove_done_callback(self._stop)
            self._generation.close()

    async def _whole(self, headers: Mapping[str, str]) -> int:
        deltas = [delta async for batch in self._generation.deltas(False) for delta in batch]
        if self._left.done():
            return CLIENT_LEFT
        deltas.sort(key=lambda delta: delta.index)
        body = await self._written(lambda: encode(self._exchange.whole(deltas)))
        await send_json(self._send, body, headers)
        return 200

    async def _stream(self, headers: Mapping[str, str]) -> int:
        exchange, send, status = self._exchange, self._send, 200
        if exchange.choices[0].request.grammar:
            # Only the worker can tell that no token fits a grammar, and that deserves a 400.
            await self._generation.started(KEEP_ALIVE_SECONDS)
        await _send_head(send, {"content-type": exchange.STREAM_TYPE, **_STREAM_HEADERS, **headers})
        self._keep_alive()
        events = b""
        try:
            if opening := exchange.opening_events():
                await self._send_events(opening)
            async for batch in self._generation.deltas(bounded=True):
                if batch[-1].first and batch[-1].choice.prompt_scores:
                    for delta in batch:  # They must not end while a thread reads them.
                        delta.choice = copy.copy(delta.choice)
                    events = await self._written(partial(self._events, batch))
                else:
                    events = self._events(batch)
                # The last go out in one write with the closing events.
                if events and not self._generation.over:
                    await self._send_events(events)
                    events = b""
            if self._left.done():
                return CLIENT_LEFT
            events += exchange.closing_events()
        except Exception as error:
            refusal = as_api_error(error)
            events, status = events + exchange.error_events(refusal), refusal.status
            self.cause = refusal.cause
        finally:
            self._timer.cancel()
            if self._reminder:
                self._reminder.cancel()
        await self._send_events(events, last=True)
        return status

    async def _send_events(self, events: bytes, last: bool = False) -> None:
        self._sending = True  # A comment between two slices would land inside an event.
        await _send_body(self._send, escape_line_ends(events), last)
        self._sending = self._silent = False

    def _events(self, batch: list[Delta]) -> bytes:
        return b"".join(map(self._exchange.events, batch))

    async def _written(self, write: Callable[[], bytes]) -> bytes:
        """Logprobs can make it megabytes long."""
        size = self._memory() // _MEMORY_PER_JSON_BYTE
        return write() if size <= SMALL_BYTES else await off_loop("answer", size, write)

    def _keep_alive(self) -> None:
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(KEEP_ALIVE_SECONDS, self._keep_alive)
        if self._silent and (self._reminder is None or self._reminder.done()):
            self._reminder = loop.create_task(self._remind())
        self._silent = True

    async def _remind(self) -> None:
        if not self._sending:
            events = escape_line_ends(self._exchange.keep_alive_events())
            await self._send({"type": "http.response.body", "body": events, "more_body": True})

    def _stop(self, left: asyncio.Future[None]) -> None:
        self._generation.close()
