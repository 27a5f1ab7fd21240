"""A timeline of requests and steps in the Trace Event format, which Perfetto opens."""

import time
from pathlib import Path
from typing import Any

from tandem.errors import OptionError
from tandem.placement.protocol import StepSpan
from tandem.server.exchange import Exchange
from tandem.server.wire import encode

_FORMAT_VERSION = 1
_ENGINE, _REQUESTS = 1, 2


class Trace:
    """Written as it happens. Perfetto also reads a file whose writer was killed."""

    def __init__(self, path: Path) -> None:
        try:
            self._file = path.open("wb")
        except OSError as error:
            raise OptionError(f"--trace cannot write {path}: {error.strerror}") from None
        self._origin = time.monotonic()
        self._lanes: dict[int, list[float]] = {_ENGINE: [], _REQUESTS: []}
        """When each lane comes free. Slices in one lane may nest, but not overlap."""
        version = {"name": "tandem", "ph": "M", "pid": 0, "args": {"version": _FORMAT_VERSION}}
        self._file.write(b"[" + encode(version))
        for group, name in ((_ENGINE, "engine steps"), (_REQUESTS, "requests")):
            self._write({"name": "process_name", "ph": "M", "pid": group, "args": {"name": name}})

    def step(self, span: StepSpan) -> None:
        lane = self._lane(_ENGINE, span.launched, span.collected)
        name = "decode" if span.tokens == span.requests else "prefill"
        details = {"requests": span.requests, "tokens": span.tokens}
        self._slice(_ENGINE, lane, name, span.launched, span.collected, details)

    def request(self, exchange: Exchange) -> None:
        run, end = exchange.generation, time.monotonic()
        start, first = run.submitted_at, run.first_update_at
        lane = self._lane(_REQUESTS, start, end)
        details = {
            "prompt_tokens": exchange.prompt_tokens,
            "cached_tokens": exchange.cached_tokens,
            "output_tokens": exchange.output_tokens,
        }
        self._slice(_REQUESTS, lane, exchange.id, start, end, details)
        if first and (admission := exchange.choices[0].admission):
            admitted = min(start + admission.queued_seconds, first)
            self._slice(_REQUESTS, lane, "queued", start, admitted, {})
            self._slice(_REQUESTS, lane, "prefill", admitted, first, {})
            self._slice(_REQUESTS, lane, "decode", first, run.last_update_at, {})
        self._file.flush()

    def close(self) -> None:
        self._file.write(b"\n]\n")
        self._file.close()

    def _lane(self, group: int, start: float, end: float) -> int:
        lanes = self._lanes[group]
        lane = next((i for i, free_at in enumerate(lanes) if free_at <= start), len(lanes))
        lanes[lane : lane + 1] = [end]
        return lane

    def _slice(
        self, group: int, lane: int, name: str, start: float, end: float, details: dict[str, int]
    ) -> None:
        begins, ends = (round((moment - self._origin) * 1e6) for moment in (start, end))
        place = {"pid": group, "tid": group * 100_000 + lane, "ts": begins, "dur": ends - begins}
        self._write({"name": name, "ph": "X", **place, "args": details})

    def _write(self, event: dict[str, Any]) -> None:
        self._file.write(b",\n" + encode(event))
