"""Running the rows of a batch that its output does not answer yet."""

import asyncio
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import uvloop
from starlette.types import Message
from tqdm import tqdm

from tandem.api.front_model import open_to_run
from tandem.api.service import Service
from tandem.api.settings import FrontOptions
from tandem.checkpoints.checkpoint import open_adapter
from tandem.errors import EngineError, OptionError
from tandem.options import EngineOptions
from tandem.server.app import App
from tandem.server.batch.results import Results
from tandem.server.batch.rows import Row, Rows, digest_of
from tandem.server.models import ModelPool, name_key
from tandem.server.options import ServerOptions
from tandem.server.wire import escape_line_ends

log = logging.getLogger(__name__)

_ROWS_PER_SEQUENCE = 2
"""As many wait as run, so that no engine lacks work and a pool that may grow sees a queue."""
_MOST_OPEN_BYTES = 256 << 20
_BUSY = (429, 503)


def run_batch(
    source: Path, target: Path, engine: EngineOptions, front: FrontOptions, names: Sequence[str]
) -> None:
    with ExitStack() as cleanup:
        rows = cleanup.enter_context(closing(Rows(source)))
        model, adapters = open_to_run(engine, front), _adapter_digests(engine)

        def adapter_of(row: Row) -> str:
            return adapters.get(name_key(row.model or ""), "")

        @cache
        def service() -> Service:
            started = cleanup.enter_context(closing(Service(engine, front, opened=model)))
            started.wait()
            return started

        left = _digests(rows, adapter_of, {*map(name_key, names), *adapters})
        total, checkpoint = len(left), model.checkpoint
        # Only workers download weights: they know what fits, and may be on other machines.
        told = {} if checkpoint.dummy or checkpoint.has_weights() else service().dispatcher.identity
        # The same on other devices and with other limits, so that a batch can move.
        weights = told.get("weights") or checkpoint.digest()
        config, kind = checkpoint.read_json("config.json"), (engine.quantization or "").lower()
        settings = weights, config, kind, front.tokenizer, front.chat_template
        marks = {adapter: digest_of(settings, adapter) for adapter in ("", *adapters.values())}

        results, done = cleanup.enter_context(closing(Results(target))), set()
        for line, mark, digest in results.read():
            if digest not in left:
                raise results.refusal(line, f"answers a request that {source} does not hold")
            if mark != marks[left[digest]]:
                raise results.refusal(line, f"is from another model than {engine.model} as given")
            done.add(digest)
        while done:
            del left[done.pop()]
        results.mend()
        if left:
            if kept := total - len(left):
                log.info("%s has %d of the %d rows already", target, kept, total)
            job = _Job(service(), names, results, lambda row: marks[adapter_of(row)])
            interval = 0.5 if sys.stderr.isatty() else 10
            with tqdm(total=total, initial=kept, unit="row", mininterval=interval) as bar:
                taken = (row for row in rows if left.pop(row.digest, None) is not None)
                uvloop.run(job.run(taken, bar.update))
        if left:
            raise OptionError(f"{source} changed while it was read: {len(left)} rows are gone")
    failures = f"; the first is {results.first_failure}" if results.failed else ""
    log.info(
        "%s has %d answers and %d errors%s", target, results.answered, results.failed, failures
    )


def _digests(rows: Rows, adapter_of: Callable[[Row], str], served: set[str]) -> dict[str, str]:
    """Each row's, with its adapter's."""
    digests, lines = dict[str, str](), dict[object, int]()
    problem: str | None = "it is empty"
    for row in rows:
        if row.custom_id in lines:
            raise OptionError(
                f"{rows.path}, line {row.line}: custom_id {row.custom_id!r:.80} is also on "
                f"line {lines[row.custom_id]}"
            )
        if row.custom_id is not None:
            lines[row.custom_id] = row.line
        fault = row.problem
        if row.model and name_key(row.model) not in served:
            fault = f"line {row.line} asks for {row.model!r:.80}: give that as --served-model-name"
        if not digests or not fault:
            problem = fault
        digests[row.digest] = adapter_of(row)
    if problem:
        raise OptionError(f"{rows.path} holds no row to answer in OpenAI's batch format; {problem}")
    return digests


def _adapter_digests(engine: EngineOptions) -> dict[str, str]:
    return {
        name_key(name): open_adapter(source, engine.download_dir).digest
        for name, source in engine.adapters.items()
    }


@dataclass(slots=True)
class _Call:
    """The client's side of one ASGI request."""

    body: bytes
    status: int = 0
    request_id: str = ""
    pieces: list[bytes] = field(default_factory=list)

    async def receive(self) -> Message:
        return {"type": "http.request", "body": self.body}

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            self.request_id = dict(message["headers"]).get(b"x-request-id", b"").decode()
        else:
            self.pieces.append(message["body"])


class _Job:
    def __init__(
        self, service: Service, names: Sequence[str], results: Results, mark: Callable[[Row], str]
    ) -> None:
        options = ServerOptions(max_queued_requests=2**31, log_requests=False)
        self._app = App(ModelPool.of_one(service, names), options, None)
        self._dispatcher = service.dispatcher
        self._results, self._mark = results, mark
        self._open_rows = self._open_bytes = 0
        self._row_ended = asyncio.Event()

    async def run(self, rows: Iterator[Row], advance: Callable[[], object]) -> None:
        self._dispatcher.attach()
        try:
            async with asyncio.TaskGroup() as tasks:
                for row in rows:
                    while self._is_full():
                        self._row_ended.clear()
                        await self._row_ended.wait()
                    self._open_rows += 1
                    self._open_bytes += len(row.body)
                    tasks.create_task(self._answer(row, advance))
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        finally:
            self._dispatcher.close()

    def _is_full(self) -> bool:
        most = _ROWS_PER_SEQUENCE * self._dispatcher.info.max_num_seqs
        sequences = max(self._open_rows, len(self._dispatcher))
        return self._open_rows > 0 and (sequences >= most or self._open_bytes > _MOST_OPEN_BYTES)

    async def _answer(self, row: Row, advance: Callable[[], object]) -> None:
        call = _Call(b"") if row.problem else await self._post(row)
        body = escape_line_ends(b"".join(call.pieces)).rstrip()
        self._results.write(row, self._mark(row), call.status, call.request_id, body)
        advance()
        self._open_rows -= 1
        self._open_bytes -= len(row.body)
        self._row_ended.set()

    async def _post(self, row: Row) -> _Call:
        """A refusal that is not the row's own doing is no result."""
        while True:
            scope = {"type": "http", "method": "POST", "path": row.url, "headers": []}
            call, state = _Call(row.body), {"is_surplus": lambda: False, "left": asyncio.Future()}
            await self._app({**scope, "state": state}, call.receive, call.send)
            if call.status not in _BUSY:
                return call
            if not self._dispatcher.ready:
                raise EngineError("the engine stopped; run the same command again to go on")
            await asyncio.sleep(1)
