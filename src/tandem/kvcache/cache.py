"""All cache groups on one pool: where a request can resume, and what it holds on its way.

Full attention can resume after any cached block. A window needs the blocks just before that, and a
state needs a snapshot exactly there. Those are large, so they are kept where reuse happens: near
the end of each prompt and answer, where two prompts part, and now and then in a long prompt.
"""

import itertools
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from tandem.kvcache.groups import CacheGroups, KvGroup, blocks_for
from tandem.kvcache.keys import PageKeys, kv_keys, state_keys
from tandem.kvcache.pool import PagePool
from tandem.kvcache.tables import Change, KvPages, StatePages
from tandem.messages import PAGE_SIZE

# In blocks. A snapshot in a prompt costs a step of its own, so it must save some tokens.
_LEAST_GAIN = 3
_ANSWER_INTERVAL = 4
_PROMPT_INTERVAL = 256
_ENDLESS = 1 << 40


@dataclass(slots=True)
class Needs:
    """What a request asks of its cache, besides room."""

    prompt_len: int
    shared: bool = True
    """Whether another request could ever find its pages."""
    undo: bool = False
    """It may have to take a step back."""
    guesses: bool = False
    """It runs on ahead for some steps, and then comes back."""
    pinned_end: int = 0
    """When it ends, someone takes all that is needed to resume at this block."""


@dataclass(slots=True)
class Delivery:
    """The pages that a request lacks to resume at some block, in the order of `keys_to_resume`."""

    numbers: list[int] = field(default_factory=list)
    """Their places in that order."""
    keys: list[bytes] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    found: list[int] = field(default_factory=list)
    """Those that the pool has already, which are held until the rest have come."""


class Cache:
    def __init__(
        self, pages: int, groups: CacheGroups | None = None, keep_released: bool = True
    ) -> None:
        self.pool, self.groups = PagePool(pages, keep_released), groups or CacheGroups()
        self.is_dense, self.keep_released = self.groups.is_dense, keep_released
        self.has_full = self.groups.has_full
        self.promises: dict[bytes, tuple[int, int]] = {}
        """Snapshots that running requests will take, by the key of the block before: the request's
        serial number, and the block."""
        self._serials = itertools.count()

    def state_keys(self, keys: PageKeys, block: int) -> list[bytes]:
        groups = self.groups
        return state_keys(keys(block - 1, block)[0], groups.state_table, groups.state_pages)

    def keys_to_resume(self, keys: PageKeys, block: int) -> list[bytes]:
        """In the order of `CacheGroups.tables_to_resume`."""
        if not block:
            return []
        found: list[bytes] = []
        for group in self.groups.kv:
            own = keys(group.first_block(block * PAGE_SIZE), block)
            for table in group.tables:
                found += kv_keys(own, range(table, table + 1))
        return found + self.state_keys(keys, block)

    def furthest(
        self, keys: PageKeys, first: int, limit: int, has: Callable[[bytes], bool] | None = None
    ) -> int:
        """The last block up to `limit` at which all groups can resume. It is at `first` now."""
        has, groups = has or self.pool.has, self.groups
        if not groups.kv and not groups.state_pages:
            return first
        block = self._matched(keys, first, limit, has) if self.has_full else limit
        if self.is_dense or block <= first:
            return max(block, first)
        chain, table = keys(0, block), groups.state_table
        while block > first:
            if groups.state_pages and not (
                has(state_keys(chain[block - 1], table, 1)[0])
                and all(map(has, self.state_keys(keys, block)))
            ):
                block -= 1
                continue
            windows = groups.kv[self.has_full :]
            gap = max((_last_gap(chain, group, block, has) for group in windows), default=-1)
            if gap < 0:
                break
            block = gap
        return max(block, first)

    def open(
        self, keys: PageKeys, length: int, limit: int, needs: Needs, rivals: Iterable[PageKeys] = ()
    ) -> tuple["RequestCache", int] | None:
        """Pages for a request, and the position at which it resumes, no later than block `limit`.

        Full attention gets room for `length` tokens, and a window for as many as it sees. `rivals`
        come soon after, and may share a prefix.
        """
        own = RequestCache(self, keys, needs, next(self._serials))
        block = self.furthest(keys, 0, limit)
        if not own.begin(block, length):
            own.release(0)
            return None
        if not self.is_dense:
            parts = [self._matched(keys, block, limit, self.pool.has)] * self.has_full
            parts += (_common_blocks(keys, rival, limit) for rival in rivals)
            own.plan_resumes(block, length, parts)
        return own, block * PAGE_SIZE

    def _matched(self, keys: PageKeys, first: int, limit: int, has: Callable[[bytes], bool]) -> int:
        return first + sum(itertools.takewhile(bool, map(has, keys(first, limit))))


class RequestCache:
    """Before each step the owner calls `extend`, unless it ends by `ready`, and then `changes`."""

    def __init__(self, cache: Cache, keys: PageKeys, needs: Needs, serial: int) -> None:
        self._cache, self._pool, self._keys = cache, cache.pool, keys
        self._needs, self._serial = needs, serial
        self.ready = 0
        self.changed = True
        """Whether `changes` may have some."""
        self._kv = [KvPages(cache.pool, group) for group in cache.groups.kv]
        self._windows = self._kv[cache.has_full :]
        self._state: StatePages | None = None
        self._length = self._start = 0
        """At admission, and of the last step."""
        self._resumes: list[int] = []
        """Blocks at which some request is likely to resume, in order."""
        self._last_snapshot = self._passing_snapshot = self._keep_at = 0
        self._kept: list[int] = []
        self._scratch: list[int] = []

    def begin(self, block: int, length: int) -> bool:
        pool, groups, self._length = self._pool, self._cache.groups, length
        wanted = groups.state_pages * (1 + self._needs.guesses)
        for kv in self._kv:
            kv.skip_to(self._keys, block)
            wanted += (self._least_end(kv) - block) * kv.width
        snapshot = self._match_snapshot(block) if block and groups.state_pages else []
        if wanted > pool.available:
            pool.release(snapshot)
            return False
        for kv in self._kv:
            kv.grow(self._least_end(kv))
        if size := groups.state_pages:
            self._state = StatePages(pool, groups.state_table, pool.reserve(size) or [])
            self._scratch = pool.reserve(size * self._needs.guesses) or []
            if snapshot:
                self._state.skip_to(block * PAGE_SIZE, snapshot)
        self._last_snapshot = block
        return True

    def plan_resumes(self, block: int, length: int, parts: list[int]) -> None:
        """`parts` are blocks at which other prompts leave this one."""
        cache, needs = self._cache, self._needs
        last = cache.groups.last_resume(needs.prompt_len)
        wanted = {part for part in parts if part > block + _ANSWER_INTERVAL}
        wanted = {part for part in wanted if part <= last - _LEAST_GAIN}
        if last >= block + _LEAST_GAIN or not self._state:
            wanted.add(last)
        wanted = wanted if needs.shared else set()
        if needs.undo:  # So that the step that it may take back is a short one.
            wanted |= {cache.groups.last_resume(length)} - set(range(block + _LEAST_GAIN))
        # Without a prefix cache, the other choices of a call find only what this one holds.
        self._keep_at = needs.pinned_end or last * (needs.shared and not cache.keep_released)
        self._resumes = sorted({block, needs.pinned_end, *wanted} - {0})
        for resume in self._resumes if self._state and needs.shared else ():
            if resume > block:
                key = self._keys(resume - 1, resume)[0]
                cache.promises.setdefault(key, (self._serial, resume))

    def catch_up(self, position: int, limit: int) -> int:
        """Skips what others have published meanwhile, and returns the position after that."""
        first = position // PAGE_SIZE
        if (block := self._cache.furthest(self._keys, first, limit)) == first:
            return position
        self.publish(position)
        for kv in self._kv:
            kv.skip_to(self._keys, block)
        if self._state:
            self._state.skip_to(block * PAGE_SIZE, self._match_snapshot(block))
        self._resumes = sorted({*self._resumes, block})
        self._last_snapshot, self.ready, self.changed = block, 0, True
        return block * PAGE_SIZE

    def should_wait(self, position: int, limit: int) -> bool:
        """For a snapshot that an earlier request is about to take. Keys and values can be read in
        the step that computes them, but a state only after it."""
        return any(
            serial < self._serial
            and position + PAGE_SIZE < block * PAGE_SIZE <= limit * PAGE_SIZE
            and self._keys(block - 1, block) == [key]
            for key, (serial, block) in self._cache.promises.items()
        )

    def chunk_end(self, start: int, end: int, length: int) -> int:
        """Where a step that could go on to `end` must stop, to leave a snapshot."""
        if not self._state:
            return end
        for block in self._resumes:
            if start < block * PAGE_SIZE < end:
                return block * PAGE_SIZE
        block = end // PAGE_SIZE
        if end < length and start < block * PAGE_SIZE and self._snapshot_is_due(block):
            return block * PAGE_SIZE
        return end

    def most_drafts(self, position: int, slack: int = 0) -> int:
        """After a step that ends here, or up to `slack` later. The next computes the right ones
        again, and would leave no snapshot if that took it past the place for one."""
        for block in range(position // PAGE_SIZE + 1, (position + slack) // PAGE_SIZE + 2):
            if self._state and self._snapshot_is_due(block):
                return block * PAGE_SIZE - position - slack - 1
        return _ENDLESS

    def extend(self, start: int, end: int) -> int:
        """Readies a step from `start`, and says how far towards `end` there is room."""
        self._start, ready = start, _ENDLESS
        if not self._cache.is_dense:
            self.trim(start)
            ready = (start // PAGE_SIZE + 1) * PAGE_SIZE
            if state := self._state:
                if not self._ready_state(state, start):
                    self.ready = 0
                    return start
                ready = start + 1 if state.forked or self._needs.undo else ready
            for kv in self._windows:
                kv.grow(self._least_end(kv))
        room = self.grow(end)
        self.ready = ready if ready < room else room
        return end if end < room else room

    def grow(self, end: int) -> int:
        """Lengthens a step that is ready. Returns where the room for keys and values ends."""
        self.changed, room = True, _ENDLESS
        for kv in self._kv:
            if kv.end * PAGE_SIZE < end:
                kv.grow(blocks_for(end))
            if kv.end < room:
                room = kv.end
        return room * PAGE_SIZE

    def trim(self, start: int) -> None:
        """Lets go of all that no step from `start` on will read."""
        self.publish(start)
        if self._state:
            self._state.move_to(start)
        if self._keep_at and start <= self._needs.prompt_len:
            start = min(start, self._keep_at * PAGE_SIZE)
        for kv in self._kv:
            kv.trim(start, (*self._resumes, self._last_snapshot))
        self.changed = True

    def changes(self) -> list[Change]:
        self.changed, found = False, []
        for kv in self._kv:
            found += kv.changes()
        if self._state:
            found += self._state.changes()
        return found

    def changes_to_guess(self, depth: int) -> Iterator[Change]:
        """For the steps, counted from 1, that follow a real one and must leave its state alone."""
        if state := self._state:
            self.changed = True
            yield from state.changes(self._scratch if depth > 1 else state.target, self._scratch)

    def undo(self, position: int) -> int:
        """From where to compute again, so as to get the last step's last logits once more."""
        assert self._needs.undo
        return self._start if self._state else position - 1

    def publish(self, position: int) -> None:
        """The steps that are planned so far compute all before this, from tokens that are known."""
        if self._state and self._needs.undo:
            position = min(position, self._start)
        for kv in self._kv:
            kv.publish(self._keys, position // PAGE_SIZE)

    def expect(self, end: int) -> Delivery | None:
        """Holds a place for each page that must come from elsewhere, if the pool has the room."""
        pool, delivery = self._pool, Delivery()
        full = self._kv[0] if self._cache.has_full else None
        keys = self._cache.keys_to_resume(self._keys, end)
        for number in range(full.published if full else 0, len(keys)):
            if found := pool.match(keys[number : number + 1]):
                delivery.found += found
            else:
                delivery.numbers.append(number)
                delivery.keys.append(keys[number])
        own = [full.pages[number] for number in delivery.numbers if number < end] if full else []
        if (others := pool.reserve(len(delivery.keys) - len(own))) is None:
            pool.release(delivery.found)
            return None
        delivery.pages = pool.hold(own) + others
        return delivery

    def pinned_pages(self, ended_at: int = 0) -> list[int]:
        """In the order of `keys_to_resume`: full attention's so far, and the rest once it ends."""
        end, groups = self._needs.pinned_end, self._cache.groups
        pages = self._kv[0].pages[: min(self._kv[0].published, end)] if groups.has_full else []
        if ended_at > end * PAGE_SIZE:
            for kv in self._windows:
                window = kv.between(kv.group.first_block(end * PAGE_SIZE), end)
                pages += (page for index in range(kv.width) for page in window[index :: kv.width])
            pages += self._kept
        return pages

    def release(self, position: int) -> None:
        """Full attention goes last, since the rest is of no use without it."""
        self.publish(position)
        if self._state:
            self._withdraw_promises(_ENDLESS)
            self._state.release()
            self._pool.release(self._kept + self._scratch)
        if self._resumes:  # It has aged during the answer, but the next turn starts from there.
            block = min(self._resumes[-1], position // PAGE_SIZE)
            keys = self._cache.keys_to_resume(self._keys, block)
            self._pool.touch(keys[block * self._cache.has_full :])
        for kv in reversed(self._kv):
            kv.release()

    def _least_end(self, kv: KvPages) -> int:
        """A window keeps its room while it moves through a prompt, or newcomers would take it."""
        return min(kv.first + kv.group.most_blocks(self._length), blocks_for(self._length))

    def _ready_state(self, state: StatePages, start: int) -> bool:
        block, within = divmod(start, PAGE_SIZE)
        keeps = block > 0 and not within and block == self._keep_at and not self._kept
        needed = (self._needs.undo and start > 0) or (keeps and self._needs.pinned_end)
        if needed and not state.fork(start):
            return False
        planned = block in self._resumes
        if not within and not state.is_snapshot and (planned or self._snapshot_is_due(block)):
            if self._passing_snapshot:
                self._pool.discard(self._cache.state_keys(self._keys, self._passing_snapshot))
            if state.fork(start):
                state.publish(self._cache.state_keys(self._keys, block))
                in_answer = start >= self._needs.prompt_len and not planned
                self._last_snapshot, self._passing_snapshot = block, block * in_answer
        if keeps and state.is_snapshot:
            self._kept = self._pool.hold(state.source)
        if self._cache.promises:
            self._withdraw_promises(block)
        return True

    def _snapshot_is_due(self, block: int) -> bool:
        in_answer = block * PAGE_SIZE >= self._needs.prompt_len
        interval = _ANSWER_INTERVAL if in_answer else _PROMPT_INTERVAL
        return self._cache.keep_released and block >= self._last_snapshot + interval

    def _match_snapshot(self, block: int) -> list[int]:
        return self._pool.match(self._cache.state_keys(self._keys, block))

    def _withdraw_promises(self, reached: int) -> None:
        promises = self._cache.promises
        for key, (serial, block) in list(promises.items()):
            if serial == self._serial and block <= reached:
                del promises[key]


def _last_gap(chain: list[bytes], group: KvGroup, end: int, has: Callable[[bytes], bool]) -> int:
    """The last block of the window before `end` that is not cached, or -1."""
    for block in reversed(range(group.first_block(end * PAGE_SIZE), end)):
        if not all(map(has, kv_keys(chain[block : block + 1], group.tables))):
            return block
    return -1


def _common_blocks(ours: PageKeys, theirs: PageKeys, limit: int) -> int:
    """Keys are chained, so they agree up to some block and never after it."""
    return bisect_left(range(limit), True, key=lambda n: ours(n, n + 1) != theirs(n, n + 1))
