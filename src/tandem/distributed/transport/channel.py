"""Typed messages over a stream socket. Neither end ever blocks on the other."""

import select
import socket
import ssl
import struct
from array import array
from collections.abc import Iterable
from typing import Any

import msgspec

LENGTH = struct.Struct("<I")
_READ_SIZE = 1 << 18
"""More than a TLS record, so that no bytes stay behind where `poll` cannot see them."""
_NOT_NOW = BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError


class ChannelClosed(Exception):
    """The other end has gone."""


class Channel:
    """Each frame is a length and then MessagePack, which can hold data but never code."""

    def __init__(self, connection: socket.socket, incoming: Any, longest: int = 2**32) -> None:
        connection.setblocking(False)
        self._longest = longest
        self._socket = connection
        self._encoder = msgspec.msgpack.Encoder(enc_hook=array.tolist)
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
        self._unsent += LENGTH.pack(len(body))
        self._unsent += body
        return self.flush()

    def flush(self) -> bool:
        try:
            while self._unsent:
                del self._unsent[: self._socket.send(self._unsent)]
        except _NOT_NOW:
            return False
        except OSError:
            self._unsent.clear()  # `receive` reports the loss, after any last messages.
        return True

    def receive(self) -> list[Any]:
        """The messages that have arrived whole."""
        try:
            count = self._socket.recv_into(self._scratch)
        except _NOT_NOW:
            return []
        except OSError:
            count = 0
        if not count:
            raise ChannelClosed
        received, messages = self._received, []
        received += self._scratch[:count]
        while len(received) >= LENGTH.size:
            end = LENGTH.size + LENGTH.unpack_from(received)[0]
            if end > self._longest:
                raise msgspec.DecodeError(f"a frame of {end:,} bytes is too long")
            if len(received) < end:
                break
            messages.append(self._decoder.decode(received[LENGTH.size : end]))
            del received[:end]
        return messages

    def receive_next(self) -> list[Any]:
        while not (messages := self.receive()):
            wait_for([self])
        return messages


def wait_for(
    channels: Iterable[Channel], readable: Iterable[int] = (), timeout: float | None = None
) -> None:
    """Sleeps until a channel can go on, a descriptor is readable or `timeout` seconds are over."""
    poll, unsent = select.poll(), []
    for channel in channels:
        if channel.flush():
            poll.register(channel, select.POLLIN)
        else:
            poll.register(channel, select.POLLIN | select.POLLOUT)
            unsent.append(channel)
    for descriptor in readable:
        poll.register(descriptor, select.POLLIN)
    poll.poll(None if timeout is None else 1000 * max(timeout, 0))
    for channel in unsent:
        channel.flush()
