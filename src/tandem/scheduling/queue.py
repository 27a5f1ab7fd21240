"""The requests that wait for a row, in order of rank and in order of size."""

import heapq
import itertools
from collections.abc import Callable, Iterator

from tandem.scheduling.state import RequestState

Key = tuple[int, ...]


class _Heap:
    """One that leaves stays in the list until it surfaces, or until half of them have left."""

    def __init__(self) -> None:
        self._tickets = itertools.count()
        self._items: list[tuple[Key, int, RequestState]] = []
        self._present: dict[RequestState, int] = {}

    def push(self, state: RequestState, key: Key) -> None:
        self._present[state] = ticket = next(self._tickets)
        heapq.heappush(self._items, (key, ticket, state))

    def remove(self, state: RequestState) -> None:
        self._present.pop(state, None)
        if len(self._items) > 2 * len(self._present):
            self._items = [item for item in self._items if self._present.get(item[2]) == item[1]]
            heapq.heapify(self._items)
        while self._items and self._present.get(self._items[0][2]) != self._items[0][1]:
            heapq.heappop(self._items)

    def first(self) -> RequestState | None:
        return self._items[0][2] if self._items else None

    def leaders(self) -> Iterator[RequestState]:
        """The first, and a few that come soon after it."""
        return (state for _, ticket, state in self._items[:7] if self._present.get(state) == ticket)


class WaitingQueue(_Heap):
    """Neither order may change while a request waits. Its size is asked only if that is needed."""

    def __init__(self) -> None:
        super().__init__()
        self._by_size, self._unsized = _Heap(), set[RequestState]()

    def push(self, state: RequestState, key: Key) -> None:
        super().push(state, key)
        self._unsized.add(state)

    def remove(self, state: RequestState) -> None:
        super().remove(state)
        self._by_size.remove(state)
        self._unsized.discard(state)

    def outranks(self, rank: Key) -> bool:
        return bool(self._items) and self._items[0][0] < rank

    def smallest(self, size: Callable[[RequestState], Key]) -> Iterator[RequestState]:
        """In order, for as long as the caller removes each."""
        while self._unsized:
            self._by_size.push(new := self._unsized.pop(), size(new))
        last = None
        while (state := self._by_size.first()) and state is not last:
            yield (last := state)
