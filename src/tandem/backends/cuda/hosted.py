"""The GPU's part of experts on the host: its slots, and the launches. See `kernels/hosted.py`."""

import itertools
import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from tandem.backends.cuda.kernels import hosted as kernels
from tandem.backends.cuda.kernels.mailbox import FAILED
from tandem.backends.cuda.launch import Launcher
from tandem.backends.cuda.pinning import pin
from tandem.backends.cuda.tiles import Tile, most_tiles, row_class
from tandem.backends.host_experts import HOST_ROWS, PULL_SPEED, HostExperts, HostLayer
from tandem.errors import EngineError, OptionError

PATIENCE = 10.0
"""Seconds for which a kernel waits for the host, for every 256 tokens of a step."""
TILES = {4: Tile(16, 32, 256, 4, 3), 32: Tile(64, 64, 64, 4, 3), math.inf: Tile(128, 64, 64, 8, 3)}
"""By the most rows that an expert has on average. Narrow ones keep the link busy."""
_UNIT = kernels.UNIT.value


class Hosted:
    def __init__(self, launch: Launcher, host: HostExperts) -> None:
        self._launch, self.host, self._layers = launch, host, list(host.layers.values())
        runner, residency, device = host.runner, host.residency, launch.gpu.device
        self.most_rows = len(runner.mailbox()) if residency.fixed else HOST_ROWS
        """Of a step in which the host takes part. Larger ones stream, and cannot be captured."""
        self._rows = runner.mailbox()[: self.most_rows]
        if not (pin(self._rows) and pin(residency.picks)):
            raise OptionError("experts on the host need pinned memory, which CUDA has refused")
        self._mapped = pin(host.memory)
        columns = self._rows.shape[1], runner.input_column, runner.route_column
        constants = map(tl.constexpr, (*columns, runner.result_column, int(PATIENCE * 1e9)))
        self._mailbox = torch.from_numpy(self._rows), *constants
        self._picks = torch.from_numpy(residency.picks)
        self._weights = [torch.from_numpy(layer.weights) for layer in self._layers]

        # Each layer's slots, then room for the missing experts of two layers.
        self._sizes = np.array([layer.weights.shape[1] for layer in self._layers])
        taken = self._sizes * [layer.slots for layer in self._layers]
        staging = 0 if residency.fixed else max(self._sizes * residency.slots.shape[1] - taken)
        *starts, end = itertools.accumulate([*taken, staging], initial=0)
        self._starts, self._staging = np.array(starts[:-1]), (starts[-1], end)
        self._slots = torch.empty(end + staging + _UNIT, dtype=torch.uint8, device=device)
        self._places = torch.empty((2, *residency.slots.shape), dtype=torch.int32, device=device)
        """As they are, and once the missing ones have streamed."""
        self._step_places = torch.empty_like(self._places[0, 0])
        self._stream, self._streaming = torch.cuda.Stream(), -1
        for layer in self._layers:
            self._copy(layer.number, 0, layer.slots, self._starts[layer.number])
        self._send_places()

        host.link_bandwidth = self._time_link() if self._mapped and not residency.fixed else 0
        pulling = PULL_SPEED * host.link_bandwidth
        self.pulled = torch.tensor([pulling / (pulling + host.bandwidth)], device=device)
        """Of a step's missing experts. Captured steps read it as they run."""
        runner.wake()

    def before_step(self) -> None:
        """Moves are queued between two steps, so no kernel sees a slot change."""
        if moves := self.host.residency.moves():
            for layer, expert, slot, _ in moves:
                self._copy(layer, expert, 1, self._starts[layer] + slot * self._sizes[layer])
            self._send_places()
        self._streaming = -1
        self.host.runner.wake()

    def check(self) -> None:
        """After a step has ended."""
        if self._rows.view(np.int32)[0, FAILED.value]:
            raise EngineError(
                "the GPU gave up waiting for the host's experts: their thread is stuck"
            )

    def run(self, layer: HostLayer, rows: int, halves: Sequence[Any], routed: dict) -> tuple | None:
        """All between the routing and the sum. Returns the mailbox, if the sum must wait."""
        (gate, up, down), number, x = layer.panels, layer.number, halves[0].x
        experts, top_k, *_ = routed["RULE"].value
        places, asks = self._step_places, rows <= self.most_rows
        if asks:
            tables = self._places[0, number], places, self.pulled, self._picks[number]
            asked = x, tuple(halves[0].norm), self._mailbox, number, *tables
            self._launch(kernels.ask_kernel, (rows,), *asked, **routed, WIDTH=up.inputs)
        else:
            places = self._places[1, number]
            if self._launch.runs:
                self._await_stream(number)
        # One tile gives one set of bits.
        mean = 32 if self.host.residency.fixed else row_class(rows) * top_k / experts
        tile = next(tile for most, tile in TILES.items() if mean <= most)
        k = tile.k if self._launch.gpu.hopper else min(tile.k, 128)  # For its shared memory.
        count = most_tiles(rows * top_k, experts, tile.m)
        for half, panels, gate_panels in zip(halves, (up, down), (gate, None), strict=True):
            n = tile.n if gate_panels else 2 * tile.n
            self._launch(
                kernels.panels_kernel,
                (8, triton.cdiv(panels.outputs, n), triton.cdiv(count, 8)),
                *(half.x, self._slots, self._weights[number] if self._mapped else self._slots),
                *(places, half.linear, half.out, routed["groups"], half.gating, routed["RULE"]),
                *(layer.weights.shape[1], panels, gate_panels, tile.m, n, k),
                num_warps=tile.warps,
                num_stages=tile.stages,
            )
        return self._mailbox if asks else None

    def _await_stream(self, layer: int) -> None:
        """The next layer's copies then run beside this one's experts and its own attention."""
        if self._streaming != layer:
            self._start_stream(layer)
        torch.cuda.current_stream().wait_stream(self._stream)
        if layer + 1 < len(self._layers):
            self._start_stream(layer + 1)

    def _start_stream(self, layer: int) -> None:
        self._stream.wait_stream(torch.cuda.current_stream())  # For the room's last readers.
        self._streaming, target = layer, self._staging[layer % 2]
        missing = self.host.residency.slots[layer] < 0
        edges = np.flatnonzero(np.diff(missing, prepend=False, append=False))
        with torch.cuda.stream(self._stream):
            for first, end in edges.reshape(-1, 2).tolist():
                self._copy(layer, first, end - first, target)
                target += (end - first) * self._sizes[layer]

    def _copy(self, layer: int, first: int, count: int, target: int) -> None:
        source = self._weights[layer][first : first + count].flatten()
        self._slots[target : target + len(source)].copy_(source, non_blocking=True)

    def _send_places(self) -> None:
        slots, sizes = self.host.residency.slots, self._sizes[:, None] // _UNIT
        own = self._starts[:, None] // _UNIT + slots * sizes
        rooms = np.resize(self._staging, len(slots))[:, None] // _UNIT
        streamed = rooms + ((slots < 0).cumsum(1) - 1) * sizes
        places = [np.where(slots < 0, other, own) for other in (kernels.ON_HOST.value, streamed)]
        self._launch.gpu.upload(np.array(places, np.int32), self._places)

    def _time_link(self) -> float:
        source = torch.from_numpy(self.host.memory[: 1 << 27])
        target = source.to(self._launch.gpu.device, copy=True)
        torch.cuda.synchronize()
        started = time.perf_counter()
        target.copy_(source, non_blocking=True)
        torch.cuda.synchronize()
        return len(source) / (time.perf_counter() - started)
