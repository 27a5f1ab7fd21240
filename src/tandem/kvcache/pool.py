"""The KV pool and its prefix cache, as page numbers."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import islice


class PagePool:
    """A page is in use (held by requests), cached (published, held by none) or free.

    A published page is full and is never written again, so any number of requests may hold it.
    """

    def __init__(self, size: int, keep_released: bool = True) -> None:
        self.size, self.in_use = size, 0
        self.evicted: list[tuple[bytes, int]] | None = None
        """If set, it is given the key and number of each cached page that is taken for reuse."""
        self._keep_released = keep_released
        # Grows with the highest page handed out. Freed pages go out again before new ones, so a
        # CPU pool touches no more memory than it must.
        self._holders: list[int] = []
        self._freed: list[int] = []
        self._least_recent_first: OrderedDict[int, None] = OrderedDict()
        self._cold: dict[int, None] = {}
        """Cached, but unlikely to be asked for. They go before any others, the newest first."""
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self.has = self._page_of.__contains__
        """Whether a page is published under a key."""

    @property
    def free(self) -> int:
        return self.size - len(self._holders) + len(self._freed)

    @property
    def cached(self) -> int:
        return len(self._least_recent_first) + len(self._cold)

    @property
    def available(self) -> int:
        return self.size - self.in_use

    def match(self, keys: Iterable[bytes]) -> list[int]:
        """Takes hold of the pages published under `keys`, up to the first that is missing."""
        pages, holders, cold, recent = [], self._holders, self._cold, self._least_recent_first
        before = len(cold) + len(recent)
        for page in map(self._page_of.get, keys):
            if page is None:
                break
            if holders[page]:
                holders[page] += 1
            else:
                del (cold if cold and page in cold else recent)[page]
                holders[page] = 1
            pages.append(page)
        self.in_use += before - len(cold) - len(recent)
        return pages

    def hold(self, pages: list[int]) -> list[int]:
        """Takes one more hold of pages that are in use."""
        for page in pages:
            self._holders[page] += 1
        return pages

    def next_evictions(self, reserved: int) -> list[tuple[bytes, int]]:
        """The cached pages, with their keys, that reserving so many would take."""
        pages = islice(self._least_recent_first, max(reserved - self.free - len(self._cold), 0))
        return [(self._key_of[page], page) for page in pages]

    def reserve(self, count: int) -> list[int] | None:
        """Takes `count` pages to write to, evicting cached ones if need be, or takes none."""
        if count > self.size - self.in_use:
            return None
        self.in_use += count
        return [self._take()] if count == 1 else [self._take() for _ in range(count)]

    def publish(self, keys: Iterable[bytes], pages: Iterable[int]) -> None:
        for key, page in zip(keys, pages, strict=True):
            other = self._page_of.setdefault(key, page)
            if other != page and not self._holders[other]:  # The twin that is in use lasts longer.
                self.discard([key])
                other = self._page_of[key] = page
            if other == page:
                self._key_of[page] = key

    def touch(self, keys: Iterable[bytes]) -> None:
        """Counts whichever of them are cached as just used."""
        for key in keys:
            self.release(self.match([key]))

    def discard(self, keys: Iterable[bytes]) -> None:
        """Frees whichever of them are cached."""
        for page in map(self._page_of.get, keys):
            if page is not None and not self._holders[page]:
                self._uncache(page)
                self._forget(page)
                self._freed.append(page)

    def release(self, pages: Sequence[int], cold: bool = False) -> None:
        cached = self._cold if cold else self._least_recent_first
        holders, kept = self._holders, self._key_of if self._keep_released else ()
        before = len(cached) + len(self._freed)
        # Last page first, so that a prefix outlives its continuations.
        for page in reversed(pages):
            holders[page] = left = holders[page] - 1
            if left:
                continue
            if page in kept:
                cached[page] = None
            else:
                self._forget(page)
                self._freed.append(page)
        self.in_use -= len(cached) + len(self._freed) - before

    def _take(self) -> int:
        if self._freed:
            page = self._freed.pop()
        elif len(self._cold) > self.size // 8 * (len(self._holders) < self.size):
            page, _ = self._cold.popitem()
            self._forget(page)
        elif len(self._holders) < self.size:
            page = len(self._holders)
            self._holders.append(0)
        else:
            page, _ = self._least_recent_first.popitem(last=False)
            if self.evicted is not None:
                self.evicted.append((self._key_of[page], page))
            self._forget(page)
        self._holders[page] = 1
        return page

    def _uncache(self, page: int) -> None:
        del (self._cold if page in self._cold else self._least_recent_first)[page]

    def _forget(self, page: int) -> None:
        if (key := self._key_of.pop(page, None)) is not None:
            del self._page_of[key]
