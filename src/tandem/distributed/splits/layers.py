"""Layers over devices, as `--device cuda+cpu`. The engine starts a process for each other part."""

import logging
import os
import secrets
import socket
import subprocess
import sys
import threading
import weakref
from contextlib import suppress
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from tandem import host
from tandem.backends.backend import Limits
from tandem.backends.capabilities import CPU, CUDA
from tandem.backends.choose import (
    Device,
    Memory,
    choose_device,
    gpu_names,
    pinned_cores,
    uses_host_cores,
)
from tandem.distributed.splits.layer_shares import LayerShares, Site, spread_over
from tandem.distributed.splits.micro_batches import count_for_layers
from tandem.distributed.splits.piece_messages import Open, Stretch, ToWorker
from tandem.distributed.splits.piece_worker import serve_engine
from tandem.distributed.splits.remote import Remote
from tandem.distributed.splits.split_backend import SplitBackend
from tandem.distributed.transport import LinkError, LinkListener
from tandem.engine.memory import Resident
from tandem.engine.speed import Placed
from tandem.errors import EngineError, OptionError
from tandem.graph.graph import Graph
from tandem.models.model import Model
from tandem.options import EngineOptions
from tandem.spawn import start_module

log = logging.getLogger(__name__)


def layer_split(options: EngineOptions, model: Model) -> "LayerSplit | None":
    """If several devices are named, or none is and one is not enough."""
    if "+" in options.device:
        return LayerSplit(options)
    if not options.may_spread or uses_host_cores("auto"):
        return None
    if (gpu := choose_device("auto")).kind is not CUDA:
        return None
    names = spread_over(model, options, gpu.memory(), len(gpu_names()), host.available_memory())
    if not names:
        return None
    log.warning("%s does not fit one GPU, so its layers are spread over %s", options.model, names)
    return LayerSplit(replace(options, device=names))


class LayerSplit:
    def __init__(self, options: EngineOptions) -> None:
        self.name, self._names = options.device, options.device.split("+")
        on_host = [name for name in self._names if uses_host_cores(name)]
        self._sharers = len(on_host)
        if on_host:  # A GPU's largest step would hold a CPU up for a minute.
            options = replace(
                options,
                max_num_seqs=options.max_num_seqs or CPU.default_rows,
                max_num_batched_tokens=options.max_num_batched_tokens or CPU.default_step_tokens,
            )
        # Parts that are pinned take the cores that they name.
        threads = max((options.threads or host.usable_cores()) // max(len(on_host), 1), 1)
        self.options, *others = (
            replace(options, device="cpu", threads=len(cores))
            if (cores := pinned_cores(name))
            else replace(options, device=name, threads=threads)
            for name in self._names
        )
        self._parts = [_Part(*part) for part in zip(self._names[1:], others, strict=True)]
        self.placed: list[Placed] = []
        host.pin(pinned_cores(self._names[0]))

    def staying(self, device: Device, residents: list[Resident]) -> Resident:
        """Raises OptionError if a part does not fit."""
        size = residents[0].costs(device.kind).read_bytes(1) / len(self._names)
        # In turn, since parts that share the host's memory also take turns for one request.
        found = [part.measure(size) for part in self._parts]
        found.insert(0, _measure(device, self.options, size))
        sites = [
            site if site.is_gpu else site._replace(memory=Memory(site.memory.free // self._sharers))
            for site, _ in found
        ]
        shares = LayerShares(residents[0], sites, residents[1:])
        for name, plan, (_, bandwidth) in zip(self._names, shares.plans, found, strict=True):
            if not plan:
                continue
            try:
                plan.require_pages()
            except OptionError as error:
                raise OptionError(f"on {name}, of {self.name}: {error}") from None
            self.placed.append(Placed.of(name, plan.residents[0], plan.kind, bandwidth))
        own, *others = shares.plans
        self._parts = [part for part, plan in zip(self._parts, others, strict=True) if plan]
        self._cuts = shares.cuts
        assert own
        return own.residents[0]

    def open(self, device: Device, graph: Graph, limits: Limits) -> tuple[Any, int]:
        if not self._parts:
            return device.open([graph], limits, self.options), sys.maxsize
        pieces, remotes = graph.cut_at(self._cuts), []
        for number, part in enumerate(self._parts, 1):
            asked = Open(limits, [], Stretch(self._cuts, number))
            remotes.append(Remote(part.name, part.address, part.secret, [pieces[number]], asked))
        backend = SplitBackend(device, pieces, remotes, limits, self.options)
        # The parts go with the backend.
        weakref.finalize(backend, self._parts.clear)
        kinds = device.kind.name, *(remote.backend for remote in remotes)
        backend.micro_batches = partial(count_for_layers, kinds)
        return backend, min(remote.most_pages for remote in remotes)


class _Part:
    """Ends with this object, or when this process ends and so closes its connection."""

    def __init__(self, name: str, options: EngineOptions) -> None:
        self.name, self.secret = name, secrets.token_bytes(32)
        ours, theirs = socket.socketpair()
        with theirs:
            process = start_module(__name__, theirs, stdin=subprocess.DEVNULL)
        self._connection = Connection(ours.detach())
        weakref.finalize(self, _end, process)
        self._connection.send((options, pinned_cores(name), self.secret))

    def measure(self, size: float) -> tuple[Site, float]:
        try:
            self._connection.send(size)
            answer = self._connection.recv()
        except (EOFError, OSError):
            raise EngineError(f"the worker for {self.name} ended as it started") from None
        if isinstance(answer, OptionError):
            raise answer
        measured, self.address = answer
        return measured


def _measure(device: Device, options: EngineOptions, size: float) -> tuple[Site, float]:
    """With its bandwidth. That of cores beside each other is too unsteady to share layers by."""
    bandwidth, memory = device.bandwidth(options.threads, size), device.memory()
    return Site(device.kind, memory, bandwidth if memory.total else options.threads or 1), bandwidth


def _end(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.wait()


def _serve(parent: Connection) -> None:
    options, cores, secret = parent.recv()
    host.pin(cores)
    try:
        device = choose_device(options.device)
    except OptionError as error:
        parent.recv()
        parent.send(error)
        return
    size = parent.recv()
    threading.Thread(target=lambda: (parent.poll(None), os._exit(0)), daemon=True).start()
    listener = LinkListener("shm:", secret, ToWorker)
    parent.send((_measure(device, options, size), listener.address))
    link = listener.accept(None)
    assert link
    with suppress(LinkError):
        serve_engine(link, device, options, lambda tokens: None)


if __name__ == "__main__":
    with suppress(EOFError):  # The engine has gone already.
        _serve(Connection(int(sys.argv[1])))
