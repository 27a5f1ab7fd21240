"""Accepting connections within the limit on open files, and closing those that stall."""

import asyncio
import os
import resource
import socket
import time
from collections.abc import Callable
from http import HTTPStatus

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from tandem.server.errors import ApiError
from tandem.server.wire import encode

MAX_HEAD_BYTES = 64 << 10
READ_SECONDS = 30.0
WRITE_SECONDS = 60.0
IDLE_SECONDS = 620
"""Longer than clients keep an idle connection, so that it never closes as they reuse it."""
CROWDED_SECONDS = 2.0
"""Takes the place of those three while connections are running out."""
_LEAST_BYTES_A_SECOND = 4096
_MAX_PIPELINED = 64


class ClientConnection(HttpToolsProtocol):
    """uvicorn's, which by itself waits for ever and takes headers of any size.

    The future `left` in the ASGI state ends with it, which spares each request a task to watch it.
    """

    on_lost: Callable[["ClientConnection"], None]
    _receiving = False
    _head_bytes = _unsent = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state["left"] = self.loop.create_future()
        self._read_at = self._written_at = time.monotonic()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.app_state["left"].set_result(None)
        self.on_lost(self)

    def data_received(self, data: bytes) -> None:
        # Bytes buy time, so that a trickle cannot keep a request open.
        self._read_at = min(self._read_at + len(data) / _LEAST_BYTES_A_SECOND, time.monotonic())
        self._head_bytes += len(data)
        if not self._receiving:
            # Java's client offers HTTP/2 by default, and the parser drops the body of any request
            # that offers an upgrade. No JSON can hold these bytes.
            data = data.replace(b"\r\nUpgrade: h2c\r\n", b"\r\nIgnored: h2c\r\n")
        super().data_received(data)
        if self._head_bytes > MAX_HEAD_BYTES:
            self._refuse(431, f"the headers are above the limit of {MAX_HEAD_BYTES >> 10} KiB")

    def on_message_begin(self) -> None:
        if len(self.pipeline) > _MAX_PIPELINED:
            raise OverflowError  # Ends the parse, and so the connection.
        super().on_message_begin()
        self._receiving, self._read_at = True, time.monotonic()

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        self._head_bytes = 0

    def on_message_complete(self) -> None:
        super().on_message_complete()
        self._receiving, self._head_bytes = False, 0
        if not self.pipeline:  # A large body has paused it, and only a read shows a client leaving.
            self.flow.resume_reading()

    def close_if_stalled(self, now: float, crowded: bool) -> None:
        unsent = self.transport.get_write_buffer_size()
        if not unsent or unsent != self._unsent:
            self._written_at, self._unsent = now, unsent
        answering = self.cycle and not self.cycle.response_complete and not self._receiving
        if answering or unsent or self.pipeline:
            self._read_at = now
        patience = READ_SECONDS if self._receiving else IDLE_SECONDS
        if now - self._written_at > (CROWDED_SECONDS if crowded else WRITE_SECONDS):
            self.transport.abort()
        elif now - self._read_at > (CROWDED_SECONDS if crowded else patience):
            self._refuse(408, "the rest of the request did not arrive in time")

    def _refuse(self, status: int, message: str) -> None:
        answered = self.cycle and self.cycle.scope is self.scope and self.cycle.response_started
        if self._receiving and not answered and not self.transport.is_closing():
            body = encode(ApiError(status, message).openai_body())
            head = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nconnection: close\r\n"
            head += f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
            self.transport.write(head.encode() + body)
        self.transport.close()


class Acceptor:
    """Leaves descriptors for imports, sandboxes and workers that restart.

    The last connections that fit are refused in words, for as long as `is_surplus` in the ASGI
    state says so. Any more wait in the listening socket's backlog.
    """

    def __init__(self, listening: socket.socket, make: Callable[[dict], ClientConnection]) -> None:
        self._socket, self._make = listening, make
        self._loop = asyncio.get_running_loop()
        self._open: dict[ClientConnection, asyncio.Task] = {}
        files = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0], 1 << 16)
        self._most = max(files - files // 16 - len(os.listdir("/dev/fd")) - 48, 8)
        self._served = self._most - min(self._most // 4, 256)
        listening.setblocking(False)
        self._listen()

    def close_stalled(self) -> None:
        now = time.monotonic()
        for connection, made in list(self._open.items()):
            if made.done() and not made.exception():
                connection.close_if_stalled(now, crowded=len(self._open) > self._served)
            elif made.done():
                del self._open[connection]

    def close(self) -> None:
        self._loop.remove_reader(self._socket.fileno())
        self._socket.close()

    def _listen(self) -> None:
        if self._socket.fileno() >= 0:
            self._loop.add_reader(self._socket.fileno(), self._accept)

    def _accept(self) -> None:
        try:
            while len(self._open) < self._most:
                self._adopt(self._socket.accept()[0])
        except BlockingIOError:
            return
        except OSError:
            pass  # The system is short of something, or the caller has already gone.
        self._loop.remove_reader(self._socket.fileno())
        self._loop.call_later(0.01, self._listen)

    def _adopt(self, accepted: socket.socket) -> None:
        late = len(self._open) >= self._served
        connection = self._make({"is_surplus": lambda: late and len(self._open) > self._served})
        connection.on_lost = self._open.__delitem__
        connecting = self._loop.connect_accepted_socket(lambda: connection, accepted)
        self._open[connection] = self._loop.create_task(connecting)
