"""Encoding requests' images between the engine's steps, and keeping the results by content."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from cachetools import LRUCache

from tandem.backends.backend import ImageBatch
from tandem.backends.encoder import Encoder
from tandem.engine.adapters import AdapterEngine
from tandem.engine.engine import Engine
from tandem.errors import TandemError
from tandem.messages import EngineStats, Request, Tile, Update
from tandem.models.encoders.vision import Vision
from tandem.scheduling.plan import StepPlan

CACHED_BYTES = 256 << 20
SLICE_SECONDS = 0.1
"""Streams get a step after each slice, which ends with the first operation past this time."""


@dataclass(slots=True)
class _Open:
    request: Request
    rows: dict[bytes, np.ndarray] = field(default_factory=dict)
    """By key. They are held to the request's end, since a preemption may need them again."""

    def missing(self) -> dict[bytes, Tile]:
        return {tile.key: tile for tile in self.request.tiles if tile.key not in self.rows}


class ImageEncoder:
    """A request waits here, with no row and no pages, until all its tiles are encoded."""

    def __init__(self, encoder: Encoder, vision: Vision, patches: int, pairs: int) -> None:
        """`patches` fit one run of the encoder, and the decoder's RoPE turns `pairs`."""
        self._pair_axes = vision.rotary_axes(pairs)
        self.encoded_tiles = 0
        self.waiting: dict[int, _Open] = {}
        self._encoder, self._vision, self._patches = encoder, vision, patches
        self._open: dict[int, _Open] = {}
        self._cache = LRUCache[bytes, np.ndarray](CACHED_BYTES, lambda rows: rows.nbytes)
        self._work: Iterator[object] = iter(())

    def add(self, request: Request) -> None:
        if (stand_in := self._vision.stand_in) is not None:
            request = replace(request, token_ids=(token_ids := list(request.token_ids)))
            for tile in request.tiles:
                token_ids[tile.start : tile.start + tile.count] = [stand_in] * tile.count
        known = {t.key: self._cache[t.key] for t in request.tiles if t.key in self._cache}
        self._open[request.id] = self.waiting[request.id] = _Open(request, known)

    def forget(self, request_id: int) -> None:
        self._open.pop(request_id, None)
        self.waiting.pop(request_id, None)

    def work(self) -> list[Request]:
        """For one slice of time. Returns the requests that are ready."""
        deadline, late = time.monotonic() + SLICE_SECONDS, False
        while self.waiting and not late:
            if ready := [id_ for id_, each in self.waiting.items() if not each.missing()]:
                return [self.waiting.pop(id_).request for id_ in ready]
            self._work = self._work if next(self._work, None) else self._encode(self._next_tiles())
            late = time.monotonic() >= deadline
        return []

    def batch_for(self, plan: StepPlan) -> ImageBatch | None:
        if self._open.keys().isdisjoint(plan.ids):
            return None
        places, rows, axes, offset = [], [], [], 0
        ends = np.zeros(sum(plan.counts), np.int32)
        for id_, start, count in zip(plan.ids, plan.starts, plan.counts, strict=True):
            own = self._open.get(id_)
            for tile in own.request.tiles if own else ():
                first, end = max(tile.start, start), min(tile.start + tile.count, start + count)
                if own and first < end:
                    places.append(np.arange(first, end, dtype=np.int32) + offset - start)
                    rows.append(own.rows[tile.key][first - tile.start : end - tile.start])
                    ends[places[-1]] = end * tile.whole
            if self._pair_axes is not None:
                axes.append(self._axes(own.request.tiles if own else (), start, count))
            offset += count
        if not (places or axes):
            return None
        return ImageBatch(
            np.concatenate(places) if places else np.empty(0, np.int32),
            np.concatenate(rows) if rows else np.empty((0, 0), np.float32),
            ends if ends.any() else None,
            self._vision.sees_ahead == "in windows",
            np.concatenate(axes, dtype=np.int32)[:, self._pair_axes] if axes else None,
        )

    def _axes(self, tiles: Sequence[Tile], start: int, count: int) -> np.ndarray:
        """Time, row and column. A tile takes up only as many positions as its longer side."""
        index = np.arange(start, start + count)
        axes, saved = index[:, None].repeat(3, 1), 0
        for tile in tiles:
            columns = tile.width // (self._vision.patch_size * self._vision.merge)
            first, end = np.clip([tile.start - start, tile.start + tile.count - start], 0, count)
            within = index[first:end] - tile.start
            axes[first:end] = tile.start - saved
            axes[first:end, 1:] += np.stack(np.divmod(within, columns), 1)
            gain = tile.count - max(columns, tile.count // columns)
            axes[end:] -= gain
            saved += gain
        return axes

    def _next_tiles(self) -> list[Tile]:
        """As many as one run holds, of the request that came first."""
        tiles, room = [], self._patches
        for tile in next(iter(self.waiting.values())).missing().values():
            if (room := room - tile.count * self._vision.merge**2) >= 0:
                tiles.append(tile)
        return tiles

    def _encode(self, tiles: list[Tile]) -> Iterator[object]:
        each = [
            self._vision.inputs(np.frombuffer(tile.pixels, np.uint8).reshape(-1, tile.width, 3))
            for tile in tiles
        ]
        lengths = np.array([len(own["patches"]) for own in each], np.int32)
        inputs = {name: np.concatenate([own[name] for own in each]) for name in each[0]}
        yield from self._encoder.run_in_slices(lengths, inputs)
        ends = np.cumsum([tile.count for tile in tiles])
        parts = np.split(self._encoder.output(int(ends[-1]))(), ends[:-1])
        self.encoded_tiles += len(tiles)
        for tile, rows in zip(tiles, map(np.copy, parts), strict=True):
            if rows.nbytes <= CACHED_BYTES:
                self._cache[tile.key] = rows
            for own in self.waiting.values():
                if tile.key in own.missing():
                    own.rows[tile.key] = rows
        yield True


class ImageEngine(Engine):
    takes_images = True
    images: ImageEncoder

    @property
    def busy(self) -> bool:
        return bool(self.images.waiting) or super().busy

    def stats(self) -> EngineStats:
        stats = super().stats()
        stats.waiting += len(self.images.waiting)
        return stats

    def add(self, request: Request) -> None:
        if not request.tiles:
            return super().add(request)
        self._check(request)
        self.images.add(request)

    def abort(self, request_id: int) -> None:
        super().abort(request_id)
        self.images.forget(request_id)

    def step(self) -> list[Update]:
        updates = []
        for request in self.images.work():
            try:
                super().add(request)
            except TandemError as error:
                updates.append(self._fail(request.id, str(error)))
        updates += super().step()
        for update in updates:
            if update.finish_reason:
                self.images.forget(update.id)
        return updates


class ImageAdapterEngine(ImageEngine, AdapterEngine):
    """A request waits for its images, and then for its adapter's slot."""
