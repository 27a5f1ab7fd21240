"""Runs what is not trusted in a child process, which the system holds to a time and a size.

One step of a template, such as comparing two deeply nested lists or padding a string, can take for
ever or all memory, and nothing in its own process can stop it.
"""

import functools
import marshal
import os
import pkgutil
import queue
import resource
import signal
import socket
import struct
import subprocess
import sys
import weakref
from contextlib import suppress
from typing import Any, BinaryIO

from tandem.errors import RequestError
from tandem.spawn import start_module

MAX_CPU_SECONDS = 5.0
_MAX_MEMORY = 1 << 30
_WAIT_FOR_IDLE_SECONDS = 0.1
_WALL_SECONDS = 60


class Sandbox:
    """Calls `function`, named as "module:name", from any thread. No call waits long for another.

    Arguments and results are plain data. The function's own RequestError is raised as it is.
    """

    def __init__(self, function: str) -> None:
        self._function = function
        self._forget_children()
        os.register_at_fork(after_in_child=self._forget_children)

    def call(self, *arguments: Any, failure: str, param: str | None) -> Any:
        """A call that crashes or passes a limit raises RequestError("`failure`: why", `param`)."""
        job, answer = marshal.dumps((self._function, arguments, MAX_CPU_SECONDS)), None
        used = None
        with suppress(queue.Empty):
            used = self._idle.get(timeout=_WAIT_FOR_IDLE_SECONDS)
        while answer is None:
            child = used or _Child()
            try:
                answer = child.ask(job)
            except (EOFError, OSError):
                # A used child may have been killed while idle, which is not this call's fault.
                if (status := child.process.wait()) == -signal.SIGPROF or not used:
                    raise RequestError(f"{failure}: {_cause(status)}", param) from None
                used = None
        if self._idle.empty():
            self._idle.put(child)
        result, refusal = marshal.loads(answer)
        if refusal:
            raise RequestError(*refusal)
        return result

    def _forget_children(self) -> None:
        self._idle = queue.SimpleQueue[_Child | None]()
        self._idle.put(None)  # The first caller has nobody to wait for.


class _Child:
    """Ends with this object, or when this process ends and so closes its connection."""

    def __init__(self) -> None:
        self._connection, theirs = socket.socketpair()
        with theirs:
            self.process = start_module(__name__, theirs, stdin=subprocess.DEVNULL)
        self._end = weakref.finalize(self, _end, self.process, self._connection, os.getpid())
        self._answers = _reader(self._connection)
        # The system's own timeout, since Python's doubles the calls, and each gives up the GIL.
        timeout = struct.pack("ll", _WALL_SECONDS, 0)
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            self._connection.setsockopt(socket.SOL_SOCKET, option, timeout)

    def ask(self, job: bytes) -> bytes:
        try:
            os.kill(self.process.pid, signal.SIGCONT)  # It may have been stopped while idle.
            _send(self._connection, job)
            return _receive(self._answers)
        except BaseException:
            self._end()
            raise


def _end(process: subprocess.Popen[bytes], connection: socket.socket, parent: int) -> None:
    if os.getpid() == parent:
        process.kill()
        process.wait()
    connection.close()


def _cause(status: int) -> str:
    if status == -signal.SIGPROF:
        return f"it ran for more than {MAX_CPU_SECONDS:g} seconds"
    return f"it ended its process ({signal.strsignal(-status) if status < 0 else status})"


def _send(connection: socket.socket, message: bytes) -> None:
    connection.sendall(len(message).to_bytes(8) + message)


def _reader(connection: socket.socket) -> BinaryIO:
    return open(connection.fileno(), "rb", closefd=False)


def _receive(stream: BinaryIO) -> bytes:
    """A read that times out gives None."""
    size = int.from_bytes(stream.read(8) or b"")
    if not size or len(message := stream.read(size) or b"") < size:
        raise EOFError
    return message


_function_named = functools.cache(pkgutil.resolve_name)


def _answer(job: bytes) -> bytes:
    name, arguments, seconds = marshal.loads(job)
    function = _function_named(name)
    signal.setitimer(signal.ITIMER_PROF, seconds)  # Nothing handles it, so it ends the process.
    try:
        return marshal.dumps((function(*arguments), None))
    except RequestError as error:
        return marshal.dumps((None, (str(error), error.param, error.code)))
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # macOS has no such limit, and a lower one may be in force.
        resource.setrlimit(resource.RLIMIT_AS, (_MAX_MEMORY, _MAX_MEMORY))
    with socket.socket(fileno=int(sys.argv[1])) as parent, suppress(EOFError, OSError):
        jobs = _reader(parent)
        while True:
            _send(parent, _answer(_receive(jobs)))
