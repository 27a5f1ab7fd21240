"""A backend whose graph is cut into pieces, some of which other workers run."""

import mmap
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise, product
from typing import Any

import numpy as np

from tandem.backends.backend import NONE, Arrays, Backend, Batch, Limits, Program
from tandem.backends.choose import Device
from tandem.backends.pages import DONE, Copy
from tandem.distributed.splits.joint_layout import JointLayout
from tandem.distributed.splits.micro_batches import cut_batch, forced_count
from tandem.distributed.splits.piece_messages import Compile, MicroBatch, Step
from tandem.distributed.splits.remote import Remote
from tandem.graph.graph import Graph
from tandem.options import EngineOptions
from tandem.scheduling.plan import Joined, PageRun, TokenRun


class SplitBackend:
    """The first and the last piece are its own, so that tokens and logits never leave it."""

    steps_in_flight = 1  # The host takes part in every crossing.
    drafts = None

    def __init__(
        self,
        device: Device,
        pieces: list[Graph],
        remotes: list[Remote],
        limits: Limits,
        options: EngineOptions,
    ) -> None:
        self.pieces, self.remotes, self.limits = pieces, remotes, limits
        self.micro_batches: Callable[[int], int] = lambda tokens: 1
        """Into how many a step of so many tokens is cut."""
        self.elsewhere = {g: (r, number) for r in remotes for number, g in enumerate(r.graphs)}
        self._graphs = [piece for piece in pieces if piece not in self.elsewhere]
        self.own = device.open(self._graphs, limits, options)
        for remote in remotes:
            remote.wait_until_open()
        self.page_bytes = self.own.page_bytes
        self._pools: list[Backend | Remote] = [self.own, *remotes]
        self._joint = JointLayout([(pool.layout, pool.kv_dtype) for pool in self._pools])
        holders = [pool for pool, size in zip(self._pools, self._joint.sizes, strict=True) if size]
        self._holder = holders[0] if len(holders) == 1 else None
        """If one device has every cache, its pages are those of any engine."""
        self.layout: Any = self._holder.layout if self._holder else self._joint
        self.kv_dtype = (self._holder or self.own).kv_dtype
        self._unsent: list[PageRun] = []

    def compile(self, pages: int) -> Sequence[Any]:
        for remote in self.remotes:
            remote.link.send(Compile(pages))
        programs = dict(zip(self._graphs, self.own.compile(pages), strict=True))
        for remote in self.remotes:
            remote.answer()
        return [SplitProgram(self, programs)]

    def write_rows(
        self, joined: Sequence[Joined], pages: Sequence[PageRun], tokens: Sequence[TokenRun] = ()
    ) -> None:
        self.own.write_rows(joined, list(self._joint.runs_of(0, pages)), tokens)
        self._unsent += pages

    def announce(self, batches: list[Batch]) -> None:
        listed = list(map(MicroBatch.of, batches))
        for part, remote in enumerate(self.remotes, 1):
            remote.link.send(Step(list(self._joint.runs_of(part, self._unsent)), listed))
        self._unsent = []

    def pin(self, memory: np.ndarray) -> None:
        """Pages pass through other memory."""

    def export_pages(self, pages: Sequence[int], out: np.ndarray, table: int = 0) -> Copy:
        if self._holder:
            return self._holder.export_pages(pages, out, table)
        for pool, own_table, share in self._shares(out.reshape(len(pages), -1), table):
            whole = np.empty(share.size, np.uint8)
            pool.export_pages(pages, whole, own_table).synchronize()
            share[:] = whole.reshape(share.shape)
        return DONE

    def import_pages(
        self, pages: Sequence[int], data: np.ndarray, dtype: str, table: int = 0
    ) -> Copy:
        if self._holder:
            return self._holder.import_pages(pages, data, dtype, table)
        for pool, own_table, share in self._shares(data.reshape(len(pages), -1), table):
            pool.import_pages(pages, share.flatten(), pool.kv_dtype, own_table).synchronize()
        return DONE

    def _shares(
        self, pages: np.ndarray, table: int
    ) -> list[tuple[Backend | Remote, int, np.ndarray]]:
        shares = np.split(pages, np.cumsum(self._joint.sizes[:-1]), axis=1)
        parts = zip(self._pools, self._joint.tables, shares, strict=True)
        return [(pool, tables[table], share) for pool, tables, share in parts if table in tables]


class SplitProgram:
    """What is not defined here is the last piece's."""

    def __init__(self, backend: SplitBackend, programs: dict[Graph, Program]) -> None:
        self._backend, self._programs, self._forced = backend, programs, forced_count()
        pieces = backend.pieces
        self._crossing = _room_for_crossing(pieces, backend.limits.step_tokens, backend.own)
        self._whole_runs = any(piece.recurrent for piece in pieces)
        # A stage ends as it hands its micro-batch to another worker.
        ends = [at + 1 for at, piece in enumerate(pieces) if piece in backend.elsewhere]
        self._stages = list(pairwise([0, *ends, len(pieces) - 1]))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._programs[self._backend.pieces[-1]], name)

    def step_seconds(self) -> dict[int, float]:
        return {}

    def forward(self, batch: Batch, inputs: Arrays = NONE, outputs: Arrays = NONE) -> None:
        """While other workers have one micro-batch, this one computes the next."""
        backend, tokens = self._backend, int(batch.counts.sum())
        arrays = {**self._crossing, **inputs}
        batches = cut_batch(batch, self._forced or backend.micro_batches(tokens), self._whole_runs)
        backend.announce(batches)
        later = list(map(_past_the_embedding, batches))
        edges = [0, *accumulate(int(each.counts.sum()) for each in batches)]

        def rows(names: Iterable[str], first: int, end: int) -> Arrays:
            return {name: arrays[name][edges[first] : edges[end]] for name in names}

        jobs = product(range(len(self._stages)), range(len(batches)))
        for stage, at in sorted(jobs, key=lambda job: (sum(job), job[0])):
            first, end = self._stages[stage]
            if stage:
                before = backend.pieces[first - 1]
                remote, number = backend.elsewhere[before]
                remote.finish(number, rows(before.outputs, at, at + 1))
            for piece in backend.pieces[first:end]:
                given = rows(piece.inputs, at, at + 1)
                if program := self._programs.get(piece):
                    program.forward(
                        (later if stage else batches)[at], given, rows(piece.outputs, at, at + 1)
                    )
                else:
                    remote, number = backend.elsewhere[piece]
                    remote.start(number, at, given)
        last = backend.pieces[-1]
        self._programs[last].forward(
            _past_the_embedding(batch), rows(last.inputs, 0, len(batches)), outputs
        )


def _past_the_embedding(batch: Batch) -> Batch:
    if not (images := batch.images):
        return batch
    return replace(batch, images=replace(images, places=images.places[:0], rows=images.rows[:0]))


def _room_for_crossing(
    pieces: Sequence[Graph], tokens: int, backend: Backend
) -> dict[str, np.ndarray]:
    """An array for each value that leaves a piece. It is reused once its last reader has it."""
    last_reader = {name: index for index, piece in enumerate(pieces) for name in piece.inputs}
    spare, found = defaultdict[int, list[np.ndarray]](list), dict[str, np.ndarray]()
    for index, piece in enumerate(pieces[:-1]):
        for name, given in piece.inputs.items():
            spare[given.width] += [found[name]] * (last_reader[name] == index)
        for name, node in piece.outputs.items():
            if not spare[node.width]:
                memory = np.frombuffer(mmap.mmap(-1, 4 * tokens * node.width), np.uint8)
                backend.pin(memory)
                spare[node.width].append(memory.view(np.float32).reshape(tokens, -1))
            found[name] = spare[node.width].pop()
    return found
