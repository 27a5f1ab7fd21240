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
from tandem.backends.cuda.kernels.mailbox import FAILED, await_kernel
from tandem.backends.cuda.launch import Launcher
from tandem.backends.cuda.pinning import pin
from tandem.backends.cuda.tiles import Tile, most_tiles, row_class
from tandem.backends.host_experts import HOST_ROWS, PULL_SPEED, HostExperts, HostLayer
from tandem.errors import EngineError, OptionError

PATIENCE = 10.0
"""Seconds for which a kernel waits for the host, for every 256 tokens of a step."""
TILES = {4: Tile(16, 32, 256, 4, 3), 32: Tile(64, 64, 64, 4, 3), math.inf: Tile(128, 64, 64, 8, 3)}
"""By the most rows that an expert has on average."""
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
        mapped = pin(host.memory)
        columns = self._rows.shape[1], runner.input_column, runner.route_column
        constants = map(tl.constexpr, (*columns, runner.result_column))
        self._mailbox = torch.from_numpy(self._rows), *constants
        self._picks = torch.from_numpy(residency.picks)
        self._weights = [torch.from_numpy(layer.weights) for layer in self._layers]

        # Each layer's slots, then room for the missing experts of two layers, streamed or pulled.
        self._sizes = np.array([layer.weights.shape[1] for layer in self._layers])
        taken = self._sizes * [layer.slots for layer in self._layers]
        staging = 0 if residency.fixed else max(self._sizes * residency.slots.shape[1] - taken)
        *starts, end = itertools.accumulate([*taken, staging], initial=0)
        self._starts, self._pull_room = np.array(starts[:-1]), int(starts[-1])
        self._rooms = np.resize([end, self._pull_room], len(taken))[::-1]
        """By layer. The last may run at a few logit positions, and pull while it still streams."""
        self._slots = torch.empty(end + staging + _UNIT, dtype=torch.uint8, device=device)
        self._places = torch.empty((2, *residency.slots.shape), dtype=torch.int32, device=device)
        """As they are, and once the missing ones have streamed."""
        self._step_places = torch.empty_like(self._places[0, 0])
        self._pulls = self._places.new_empty(1 + len(self._step_places))
        self._stream, self._streaming = torch.cuda.Stream(), -1
        for layer in self._layers:
            self._copy(layer.number, 0, layer.slots, self._starts[layer.number])
        self._send_places()

        host.link_bandwidth = self._time_link() if mapped and not residency.fixed else 0
        pulling = PULL_SPEED * host.link_bandwidth
        self.pull_seconds = self._sizes.mean() / pulling if pulling else math.inf
        self._paces = torch.zeros(len(self._rows), device=device)
        self._link = self._paces.new_tensor([self.pull_seconds, 0, 1 if pulling else 0])
        self.pulled = self._link[1:]
        """Bounds on the share of the missing experts. Captured steps read it as they run."""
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
        (gate, up, down), number = layer.panels, layer.number
        experts, top_k, *_ = routed["RULE"].value
        places, asks, pull = self._step_places, rows <= self.most_rows, None
        if asks:
            pull = self._ask(layer, rows, halves[0], routed)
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
                (8, triton.cdiv(panels.outputs, n), triton.cdiv(count, 8) + bool(pull)),
                *(half.x, self._slots, places, half.linear, half.out, routed["groups"]),
                *(half.gating, pull, routed["RULE"], panels, gate_panels, tile.m, n, k),
                num_warps=tile.warps,
                num_stages=tile.stages,
            )
            pull = None
        if not asks:
            return None
        waiting = self._mailbox, self._paces, rows, int(PATIENCE * 1e9)
        self._launch(await_kernel, (1,), *waiting, num_warps=1)
        return self._mailbox

    def _ask(self, layer: HostLayer, rows: int, gated: Any, routed: dict) -> tuple | None:
        """Pulls gates and ups. Returns the pull of the downs, which runs beside their matmul."""
        number, (_, up, down), size = layer.number, layer.panels, layer.weights.shape[1]
        room = self._pull_room
        self._launch(
            kernels.ask_kernel,
            (rows,),
            *(gated.x, tuple(gated.norm), self._mailbox, number, self._places[0, number]),
            *(self._step_places, self._paces, self._link, self._pulls, room // _UNIT),
            self._picks[number],
            **routed,
            WIDTH=up.inputs,
            BYTES=size,
        )
        if not self.host.link_bandwidth:
            return None
        ends = self._weights[number], self._slots[room:], self._pulls
        first, second = (
            (*ends, *map(tl.constexpr, (size, *part)))
            for part in ((0, down.start), (down.start, size))
        )
        self._launch(kernels.pull_kernel, (kernels.PULLERS.value,), first, num_warps=8)
        return second

    def _await_stream(self, layer: int) -> None:
        """The next layer's copies then run beside this one's experts and its own attention."""
        if self._streaming != layer:
            self._start_stream(layer)
        torch.cuda.current_stream().wait_stream(self._stream)
        if layer + 1 < len(self._layers):
            self._start_stream(layer + 1)

    def _start_stream(self, layer: int) -> None:
        self._stream.wait_stream(torch.cuda.current_stream())  # For the room's last readers.
        self._streaming, target = layer, self._rooms[layer]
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
        streamed = self._rooms[:, None] // _UNIT + ((slots < 0).cumsum(1) - 1) * sizes
        places = [np.where(slots < 0, other, own) for other in (kernels.ON_HOST.value, streamed)]
        self._launch.gpu.upload(np.array(places, np.int32), self._places)

    def _time_link(self) -> float:
        source = torch.from_numpy(self.host.memory[: 1 << 27])
        target, times = source.to(self._launch.gpu.device, copy=True), []
        torch.cuda.synchronize()
        for _ in range(3):
            started = time.perf_counter()
            target.copy_(source, non_blocking=True)
            torch.cuda.synchronize()
            times.append(time.perf_counter() - started)
        return len(source) / min(times)
