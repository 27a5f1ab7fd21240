"""Sending a generation to its client, whole or as server-sent events, until either one ends."""

import asyncio
from collections.abc import Mapping

from starlette.types import Receive, Scope, Send

from tandem.server.errors import as_api_error
from tandem.server.exchange import Exchange
from tandem.server.wire import json_response

KEEP_ALIVE_SECONDS = 10.0
"""Proxies commonly cut a stream that is silent for 30 or 60 seconds."""

CLIENT_LEFT = 499
_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}


class Responder:
    def __init__(self, exchange: Exchange, scope: Scope, receive: Receive, send: Send) -> None:
        self._exchange = exchange
        self._generation = exchange.generation
        self._scope, self._receive, self._send = scope, receive, send
        self._client_left = False
        self._silent = True

    async def run(self, headers: Mapping[str, str]) -> int:
        """Returns the status to log. Raises only while an error can still be the response."""
        watcher = asyncio.create_task(self._stop_when_client_leaves())
        try:
            return await (self._stream if self._exchange.streaming else self._whole)(headers)
        finally:
            watcher.cancel()
            self._generation.close()

    async def _whole(self, headers: Mapping[str, str]) -> int:
        deltas = [delta async for batch in self._generation.deltas(False) for delta in batch]
        if self._client_left:
            return CLIENT_LEFT
        deltas.sort(key=lambda delta: delta.index)
        # Logprobs can make it megabytes long.
        response = await asyncio.to_thread(
            lambda: json_response(self._exchange.whole(deltas), headers=headers)
        )
        await response(self._scope, self._receive, self._send)
        return 200

    async def _stream(self, headers: Mapping[str, str]) -> int:
        exchange, send, status = self._exchange, self._send, 200
        if exchange.choices[0].request.grammar:
            # Only the worker can tell that no token fits a grammar, and that deserves a 400.
            await self._generation.started(KEEP_ALIVE_SECONDS)
        raw = [(k.encode(), v.encode()) for k, v in {**_STREAM_HEADERS, **headers}.items()]
        await send({"type": "http.response.start", "status": 200, "headers": raw})
        keep_alive = asyncio.create_task(self._keep_alive())
        try:
            if events := exchange.opening_events():
                await send({"type": "http.response.body", "body": events, "more_body": True})
            async for batch in self._generation.deltas():
                if events := b"".join(map(exchange.events, batch)):
                    self._silent = False
                    await send({"type": "http.response.body", "body": events, "more_body": True})
            if self._client_left:
                return CLIENT_LEFT
            events = exchange.closing_events()
        except Exception as error:
            refusal = as_api_error(error)
            events, status = exchange.error_events(refusal), refusal.status
        finally:
            keep_alive.cancel()
        await send({"type": "http.response.body", "body": events})
        return status

    async def _keep_alive(self) -> None:
        comment = {"type": "http.response.body", "body": b": keep-alive\n\n", "more_body": True}
        while True:
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            if self._silent:
                await self._send(comment)
            self._silent = True

    async def _stop_when_client_leaves(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self._client_left = True
        self._generation.close()
