"""Clients that stall, too many of them, and outputs that are full."""

import asyncio
import http.client
import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress

import psutil
import pytest

from tandem.server.connections import Acceptor
from tests.server.launch import Server, children, eventually

pytestmark = pytest.mark.slow

COMPLETIONS = "/v1/completions"
HALF_A_BODY = b'POST /v1/completions HTTP/1.1\r\ncontent-length: 99\r\n\r\n{"prompt":'


@pytest.fixture(scope="module")
def impatient(real_model):
    """Under `ulimit -n 256`, with short timeouts."""
    with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
        patch.setenv("SCRIPTED_PATIENCE", "1")
        patch.setenv("SCRIPTED_OPEN_FILES", "256")
        server = stack.enter_context(Server(real_model, module="tests.server.scripted"))
        patch.undo()
        yield server
        assert "Traceback" not in server.log


def connect(server, data):
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=60)
    connection.sendall(data)
    return connection


def answer(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response.status, json.load(response)


def test_requests_that_stop_halfway_time_out(impatient):
    with ExitStack() as stack:
        halves = [HALF_A_BODY] * 299 + [b"GET /health HTTP/1.1\r\nhos"]
        connections = [stack.enter_context(connect(impatient, half)) for half in halves]
        assert {answer(connection)[0] for connection in connections} == {408}
        assert {connection.recv(1) for connection in connections} == {b""}


def test_a_connection_that_came_in_a_crowd_is_served_once_that_has_left():
    async def main():
        states, left = asyncio.Queue(), asyncio.Event()

        class Connection(asyncio.Protocol):
            def __init__(self, state):
                states.put_nowait(state)

            def connection_lost(self, error):
                self.on_lost(self)
                left.set()

        acceptor = Acceptor(listening := socket.create_server(("127.0.0.1", 0)), Connection)
        acceptor._served, address = 1, listening.getsockname()
        with socket.create_connection(address) as early, socket.create_connection(address):
            first, second = await states.get(), await states.get()
            assert not first["is_surplus"]() and second["is_surplus"]()
            early.close()
            await left.wait()
            assert not second["is_surplus"]()
            left.clear()
        await left.wait()
        acceptor.close()

    asyncio.run(asyncio.wait_for(main(), 60))


def test_too_many_clients_get_503_and_a_worker_can_still_restart(impatient):
    with ExitStack() as stack:
        body = {"prompt": "«hang»", "stream": True}
        connections = [
            stack.enter_context(impatient.send_raw(COMPLETIONS, **body)) for _ in range(600)
        ]
        statuses = [connection.recv(12, socket.MSG_PEEK)[9:] for connection in connections]
        assert set(statuses) == {b"200", b"503"} and statuses.count(b"200") > 100
        refused = connections[statuses.index(b"503")]
        assert answer(refused)[1]["error"]["code"] == "too_many_connections"
        os.kill(children(impatient.process.pid)[0], signal.SIGKILL)
        eventually(lambda: "is up" in impatient.log)
    impatient.wait_until_idle()
    assert impatient.chat("«ok»")["choices"][0]["message"]["content"] == "ok"


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_never_reads_is_dropped(impatient, stream):
    body = {"prompt": [100] * 40_000, "n": 64, "max_tokens": 1, "return_token_ids": True}
    with impatient.send_raw(COMPLETIONS, **body, stream=stream) as connection:
        connection.recv(1, socket.MSG_PEEK)
        assert impatient.metric("tandem:client_memory_bytes") > 0
        eventually(lambda: impatient.metric("tandem:client_memory_bytes") == 0)
        open_ones = psutil.Process(impatient.process.pid).net_connections()
        assert connection.getsockname() not in [one.raddr for one in open_ones]


def test_headers_have_a_limit(impatient):
    with connect(impatient, b"GET /health HTTP/1.1\r\nx: " + b"a" * 65536) as connection:
        assert answer(connection)[0] == 431


def test_an_offer_of_http_2_is_passed_over(impatient):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAEA"}
    for _ in range(2):
        response = impatient.http.post(COMPLETIONS, json={"prompt": "«ok»"}, headers=offer)
        assert response.json()["choices"][0]["text"] == "ok"


def test_pipelining_has_a_limit(impatient):
    received = b""
    requests = b"GET /health HTTP/1.1\r\n\r\n" * 1000
    with connect(impatient, requests) as connection, suppress(ConnectionError):
        while data := connection.recv(1 << 16):
            received += data
    assert received.count(b"HTTP/1.1 200") < 100


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_tracing_stops_on_a_full_disk(real_model):
    with Server(real_model, "--trace", "/dev/full", module="tests.server.scripted") as server:
        for _ in range(3):
            assert server.complete("«ok»")["choices"][0]["text"] == "ok"
        assert server.log.count("Tracing has stopped") == 1 and "Traceback" not in server.log


def test_log_lines_that_nobody_reads_are_dropped_and_counted():
    script = """
import logging, sys
from tandem.logs import DroppingHandler, log_without_blocking
log_without_blocking()
logging.root.handlers[0].setFormatter(None)
for _ in range(5000):
    logging.error("x" * 99)
print(DroppingHandler.dropped, flush=True)
sys.stdin.readline()
logging.error("last")
"""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as process:
        dropped = int(process.stdout.readline())
        assert 0 < dropped < 5000
        assert process.stderr.read((5000 - dropped) * 100) == (b"x" * 99 + b"\n") * (5000 - dropped)
        _, rest = process.communicate(b"\n")
    assert rest == b"\n%d log lines were dropped: standard error was full\nlast\n" % dropped
