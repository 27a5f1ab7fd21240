"""A server that a benchmark starts on loopback, and what it takes of the machine."""

import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import psutil

from tandem.errors import TandemError

START_SECONDS = 600


class Usage(NamedTuple):
    """Of the server and its workers together."""

    memory: int
    descriptors: int
    threads: int
    cpu_seconds: float


def usage(server: psutil.Process) -> Usage:
    parts = []
    for process in (server, *server.children(recursive=True)):
        with suppress(psutil.NoSuchProcess), process.oneshot():
            memory, cpu = process.memory_info().rss, sum(process.cpu_times()[:2])
            parts.append((memory, process.num_fds(), process.num_threads(), cpu))
    return Usage(*map(sum, zip(*parts or [(0, 0, 0, 0)], strict=True)))


@contextmanager
def own_server(arguments: list[str]) -> Iterator[tuple[psutil.Process, str]]:
    """The process and its URL, once it is healthy. `arguments` are those of `tandem serve`."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    address = ["--host", "127.0.0.1", "--port", str(port), "--shutdown-timeout", "1"]
    command = [sys.executable, "-m", "tandem", "serve", *arguments, *address]
    with subprocess.Popen(command) as process:
        try:
            url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + START_SECONDS
            while not _is_healthy(url):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise TandemError("the server did not start")
                time.sleep(0.1)
            yield psutil.Process(process.pid), url
        finally:
            process.terminate()


def _is_healthy(url: str) -> bool:
    with suppress(OSError):
        get_text(f"{url}/health")
        return True
    return False


def get_text(url: str) -> str:
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=10) as page:
        return str(page.read().decode())
