"""Typed messages over a stream socket. Neither end ever blocks on the other."""

import select
import socket
import struct
from typing import Any

import msgspec

_LENGTH = struct.Struct("<I")
_READ_SIZE = 1 << 18


class ChannelClosed(Exception):
    """The other end has gone."""


class Channel:
    """Each frame is a length and then MessagePack, which can hold data but never code."""

    def __init__(self, connection: socket.socket, incoming: Any) -> None:
        connection.setblocking(False)
        self._socket = connection
        self._encoder = msgspec.msgpack.Encoder()
        self._decoder = msgspec.msgpack.Decoder(incoming)
        self._scratch = memoryview(bytearray(_READ_SIZE))
        self._received = bytearray()
        self._unsent = bytearray()

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()

    def send(self, message: msgspec.Struct) -> bool:
        """False if some of it must wait for a later `flush`."""
        body = self._encoder.encode(message)
        self._unsent += _LENGTH.pack(len(body))
        self._unsent += body
        return self.flush()

    def flush(self) -> bool:
        try:
            while self._unsent:
                del self._unsent[: self._socket.send(self._unsent)]
        except BlockingIOError:
            return False
        except OSError:
            self._unsent.clear()  # `receive` reports the loss, after any last messages.
        return True

    def receive(self) -> list[Any]:
        """The messages that have arrived whole."""
        try:
            count = self._socket.recv_into(self._scratch)
        except BlockingIOError:
            return []
        except OSError:
            count = 0
        if not count:
            raise ChannelClosed
        received, messages = self._received, []
        received += self._scratch[:count]
        while len(received) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(received)[0]
            if len(received) < end:
                break
            messages.append(self._decoder.decode(received[_LENGTH.size : end]))
            del received[:end]
        return messages

    def wait(self, also_readable: int | None = None) -> None:
        """Sleeps until there may be something to receive, sending what is left meanwhile."""
        poll = select.poll()
        poll.register(self, select.POLLIN | (select.POLLOUT if self._unsent else 0))
        if also_readable is not None:
            poll.register(also_readable, select.POLLIN)
        poll.poll()
        self.flush()

    def receive_next(self) -> list[Any]:
        while not (messages := self.receive()):
            self.wait()
        return messages
