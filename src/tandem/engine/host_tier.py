"""Keeps evicted pages in host memory, and brings them back when that beats recomputing.

The memory is a ring, so pages that leave together lie together and move in a few long copies.
"""

import math
import mmap
import time
import weakref
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from tandem import host
from tandem.backends.pages import COPY_BYTES, DONE, Copy, PageStore
from tandem.errors import OptionError
from tandem.kvcache.keys import table_of
from tandem.kvcache.ring import PageRing
from tandem.messages import PAGE_SIZE, EngineInfo
from tandem.scheduling.plan import StepPlan
from tandem.scheduling.scheduler import Scheduler
from tandem.scheduling.state import RequestState
from tandem.scheduling.transfers import PendingTransfer
from tandem.timing.estimator import CostEstimator

_LEAST_TIMED_PAGES = 16
_TRIAL_SECONDS = 0.05


@dataclass(slots=True)
class RestoreCosts:
    """Seconds."""

    fixed: float
    per_page: float
    per_computed_token: float = math.inf

    def worth_restoring(self, pages: int, blocks: int) -> bool:
        return self.fixed + pages * self.per_page < blocks * PAGE_SIZE * self.per_computed_token

    def lower_to(self, pages: int, seconds: float) -> None:
        """For a copy that took no longer than this."""
        if 0 < seconds < (expected := self.fixed + pages * self.per_page):
            self.fixed *= seconds / expected
            self.per_page *= seconds / expected


class HostTier:
    def __init__(self, scheduler: Scheduler, store: PageStore, info: EngineInfo, size: int) -> None:
        # The scheduler holds the tier, and a cycle would keep all memory past the engine's end.
        self._scheduler: Scheduler = weakref.proxy(scheduler)
        self._store = store
        # A pool in host memory takes its share only as it fills.
        pool_bytes = info.kv_pages * info.page_bytes if info.device == "cpu" else 0
        self._memory = _reserve(size, info.page_bytes, pool_bytes)
        if info.backend == "cuda":
            _touch(self._memory)
        store.pin(self._memory)
        self._longest_copy = max(COPY_BYTES // info.page_bytes, 1)
        self._ahead = min(info.max_num_batched_tokens // PAGE_SIZE, len(self._memory) // 4)
        self.costs = self._measure(min(self._longest_copy, info.kv_pages, len(self._memory)))
        self.restored_tokens = 0
        self.behind = False
        """Whether `save_ahead` has work."""

        self._ring = PageRing(len(self._memory))
        self._evicted: list[tuple[bytes, int]] = []
        self._evictions = self._refusals = 0
        self._steps, self._step_tokens = CostEstimator(), info.max_num_batched_tokens
        self._timed: tuple[Copy, int, float] | None = None
        """A restore's last copy, its pages and when it began."""
        self._pending: list[PendingTransfer] = []
        self._restoring: list[tuple[PendingTransfer, Copy]] = []
        scheduler.pool.evicted = self._evicted
        scheduler.seats.sources = (self,)

    @property
    def pages(self) -> int:
        return len(self._ring)

    def offer(self, state: RequestState, first: int) -> int:
        cache, ring, keys = self._scheduler.cache, self._ring, state.page_keys

        def has(key: bytes) -> bool:
            return ring.has(key) or cache.pool.has(key)

        if (end := cache.furthest(keys, first, state.skippable_pages, has)) == first:
            return first
        count = sum(not cache.pool.has(key) for key in cache.keys_to_resume(keys, end))
        if self.costs.worth_restoring(count, end - first):
            return end
        if count < _LEAST_TIMED_PAGES:
            return first
        # Copies were timed at start-up, perhaps while others held the device or its link. So some
        # pages come back all the same, ever more seldom, and are timed.
        self._refusals += 1
        if self._refusals.bit_count() > 1:
            return first
        affordable = int(_TRIAL_SECONDS / max(self.costs.per_page, 1e-9))
        return cache.furthest(
            keys, first, min(first + max(affordable, _LEAST_TIMED_PAGES), end), has
        )

    def start(self, pending: PendingTransfer) -> None:
        self._pending.append(pending)

    def exchange(self) -> None:
        """Between a plan and its launch, which writes over the pages that the plan evicted."""
        if self._evicted:
            self._evictions += len(self._evicted)
            self._save(self._evicted)
            self._evicted.clear()
        while self._pending:
            self._restore(self._pending.pop(0))
        if self._timed and self._timed[0].query():
            (_, pages, started), self._timed = self._timed, None
            self.costs.lower_to(pages, self._scheduler.clock() - started)
        # A step that uses the pages waits for them, which is no loss if nothing else can run.
        while self._restoring and (self._scheduler.stalled or self._restoring[0][1].query()):
            self._scheduler.seats.finish(self._restoring.pop(0)[0])

    def observe(self, plan: StepPlan, seconds: float) -> None:
        """Learns a prompt token's cost, in a full step, from the steps that have prompts."""
        if max(plan.counts) >= PAGE_SIZE and not plan.includes_drafter:
            self._steps.record(sum(plan.counts), seconds)
            self.costs.per_computed_token = (
                self._steps.seconds(self._step_tokens) / self._step_tokens
            )
        self.behind |= not len(self._scheduler)

    def save_ahead(self, launched_tokens: int) -> None:
        """A page that is saved early, beside the steps, holds up no step when its turn comes.

        Starting a copy takes the host some time, so it starts no more than the step can hide.
        """
        if self.behind or 4 * self._evictions > self._ahead:
            most = max(2 * self._longest_copy, launched_tokens // PAGE_SIZE)
            pages = self._scheduler.pool.next_evictions(self._ahead)
            pages = [(key, page) for key, page in pages if not self._ring.will_last(key)]
            self._save(pages[:most])
            self.behind, self._evictions = len(pages) > most, 0

    def _save(self, pages: Iterable[tuple[bytes, int]]) -> None:
        ring = self._ring
        by_table = sorted((table_of(key), n, key, page) for n, (key, page) in enumerate(pages))
        page_for = {
            ring.add(key): (page, table)
            for table, _, key, page in by_table
            if not ring.will_last(key)
        }
        for run, memory, table in self._runs(page_for):
            self._store.export_pages(run, memory, table)

    def _restore(self, pending: PendingTransfer) -> None:
        copy, started = DONE, self._scheduler.clock()
        if pending.open:
            # Those that the ring has lost since the offer are computed.
            keys, first = pending.delivery.keys, pending.first
            slots = self._ring.match(keys)
            places = zip(pending.missing, map(table_of, keys), strict=True)
            for run, memory, table in self._runs(dict(zip(slots, places, strict=False))):
                copy = self._store.import_pages(run, memory, self._store.kv_dtype, table)
            self._scheduler.seats.receive(pending, len(slots), cached=pending.end)
            self.restored_tokens += (pending.first - first) * PAGE_SIZE
            if len(slots) >= _LEAST_TIMED_PAGES and not self._timed:
                self._timed = copy, len(slots), started
        self._restoring.append((pending, copy))

    def _runs(
        self, page_for: dict[int, tuple[int, int]]
    ) -> Iterator[tuple[list[int], np.ndarray, int]]:
        """The pages of consecutive slots and one table, with those slots' memory and that table."""
        run: list[int] = []
        for slot in sorted(page_for):
            page, table = page_for[slot]
            run.append(page)
            if page_for.get(slot + 1, (0, None))[1] != table or len(run) == self._longest_copy:
                yield run, self._memory[slot + 1 - len(run) : slot + 1].reshape(-1), table
                run = []

    def _measure(self, most: int) -> RestoreCosts:
        store, memory = self._store, self._memory[:most].reshape(-1)
        store.export_pages(range(most), memory).synchronize()

        def seconds(count: int) -> float:
            started, data = time.perf_counter(), self._memory[:count].reshape(-1)
            store.import_pages(range(count), data, store.kv_dtype).synchronize()
            return time.perf_counter() - started

        one, many = (min(seconds(count) for _ in range(3)) for count in (1, most))
        return RestoreCosts(one, max(many - one, 0) / max(most - 1, 1))


def _reserve(size: int, page_bytes: int, pool_bytes: int) -> np.ndarray:
    available = max(host.available_memory() - pool_bytes, 0)
    if not page_bytes <= size <= available:
        raise OptionError(
            f"kv_offload_size is {size:,} bytes, but must be from one page's {page_bytes:,} to the "
            f"{available:,} that this machine has free beside the KV cache"
        )
    memory = mmap.mmap(-1, size // page_bytes * page_bytes, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # Huge pages are several times quicker to pin.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8).reshape(-1, page_bytes)


def _touch(memory: np.ndarray) -> None:
    """Pinning spends most of its time on each page's first use, and has one thread for that."""
    parts = np.array_split(memory.reshape(-1)[:: mmap.PAGESIZE], host.usable_cores())
    with ThreadPoolExecutor(len(parts)) as threads:
        list(threads.map(lambda part: np.copyto(part, 0), parts))
