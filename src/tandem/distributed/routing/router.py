"""Which engine gets a request, and whether another computes its prompt.

It has no sockets and no clock, so a simulation can run it as a server does.
"""

import itertools
from collections import OrderedDict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from tandem.kvcache.keys import page_keys
from tandem.messages import PAGE_SIZE, Request
from tandem.timing.costs import LinkCost, StepCost, StepShape

Reason = Literal["only", "fastest", "queue", "prefix", "turn", "load"]

_DOUBT = 0.05
"""The share added to an engine's time for each time over that another out-produces it.

Overrating a slow device holds up requests, and underrating it loses only its small part.
"""
_SLOWER = 1.25
"""Engines that differ by less count as equals."""
_TAIL_REQUESTS = 32
_MOST_INDEXED_PAGES = 1 << 18
_UNMEASURED_LINK = LinkCost(1e-3, 1e9)


@dataclass(eq=False, kw_only=True)
class Replica:
    """A whole engine as the router sees it. Its owner keeps the first group of fields current."""

    name: str
    rows: int
    step_tokens: int
    kv_pages: int
    host_pages: int = 0
    page_bytes: int = 0
    more_pages: int = 0
    prefill_only: bool = False
    cost: StepCost = field(default_factory=StepCost)
    links: dict[str, LinkCost] = field(default_factory=dict)
    """From each prefill replica, by its name."""
    up: bool = True
    foreign: int = 0
    """Requests that other routers have sent here."""

    requests: int = 0
    streams: int = 0
    """Those of them that have had a token."""
    splits: int = 0
    """Prompts that it is computing for other replicas."""
    prefill_seconds: float = 0.0
    decode_tokens: float = 0.0
    context: float = 0.0
    pages: OrderedDict[bytes, None] = field(default_factory=OrderedDict)
    """Keys of what its cache probably holds, least recently used first."""

    def cached_tokens(self, keys: list[bytes]) -> int:
        return PAGE_SIZE * sum(1 for _ in itertools.takewhile(self.pages.__contains__, keys))

    def remember(self, keys: list[bytes]) -> None:
        pages = self.pages
        for key in reversed(keys):  # As in the pool, a prefix outlives its continuations.
            pages[key] = None
            pages.move_to_end(key)
        # The host tier also keeps copies of some pages that are in the pool.
        room = max(self.kv_pages, self.host_pages)
        for _ in range(len(pages) - min(room, _MOST_INDEXED_PAGES)):
            pages.popitem(last=False)

    def prompt_seconds(self, start: float, end: float) -> float:
        return self.cost.prefill_seconds(start, end, self.step_tokens)


@dataclass(eq=False, slots=True)
class Route:
    """A decision, with the figures behind it."""

    request: Request
    engine: Replica
    output_tokens: float
    """Expected."""
    keys: list[bytes]
    cached_tokens: int = 0
    prefill: Replica | None = None
    """Set if the request is split."""
    reason: Reason = "only"
    finish_seconds: dict[str, float] = field(default_factory=dict)
    """As predicted for the best few engines."""
    saving_seconds: float | None = None
    transfer_seconds: float | None = None
    prefill_seconds: float = 0.0
    started: bool = False


class Router:
    """Tell it of each route's `first_token`, if there is one, and then of its `finish`."""

    def __init__(
        self,
        replicas: list[Replica],
        policy: str = "finish-time",
        split: str = "auto",
        prefix_caching: bool = True,
    ) -> None:
        self.replicas = replicas
        self.policy, self.split, self._prefix_caching = policy, split, prefix_caching
        self._turns = itertools.count()
        self._usual_output = 128.0
        self._usual_prefill = 0.0
        self._recent_finishes = deque[float](maxlen=_TAIL_REQUESTS)

    def route(self, request: Request, among: list[Replica] | None = None) -> Route | None:
        """None if no replica is up. Prefill replicas decode only while no other can."""
        up = [replica for replica in (self.replicas if among is None else among) if replica.up]
        if not (engines := [replica for replica in up if not replica.prefill_only] or up):
            return None
        length = len(request.token_ids)
        output = max(request.max_tokens - (length - request.prompt_len), 1)
        expected = min(output, self._usual_output) if request.stop_token_ids else output
        keys = self._keys(request, request.token_ids[:-1])
        reason: Reason = "only"
        if len(engines) > 1 and self.policy == "round-robin":
            engines, reason = [engines[next(self._turns) % len(engines)]], "turn"
        elif len(engines) > 1 and self.policy == "least-loaded":
            engines, reason = [min(engines, key=lambda r: r.requests + r.foreign)], "load"

        routes = [Route(request, e, expected, keys, reason=reason) for e in engines]
        for route in routes:
            route.cached_tokens = route.engine.cached_tokens(keys)
            route.prefill_seconds = route.engine.prompt_seconds(route.cached_tokens, length)
        # Prompt logprobs need every position's logits, which pages do not carry. And a prefill
        # worker must start at once, which a request that waits for a slot or an encoder cannot.
        waits = request.adapter or request.tiles
        if self.split != "never" and request.prompt_logprobs is None and not waits:
            helpers = [r for r in up if r.prefill_only and not engines[0].prefill_only]
            self._consider_splits(routes, helpers)
        route = routes[0] if len(routes) == 1 else self._soonest(routes)
        self._book(route)
        return route

    def generated(self, replica: Replica, tokens: int) -> None:
        replica.decode_tokens -= tokens

    def first_token(self, route: Route) -> None:
        route.started = True
        route.engine.streams += 1
        self._end_prefill(route)
        if route.prefill:
            route.engine.remember(route.keys)

    def finish(self, route: Route, generated: Sequence[int]) -> None:
        """However it ended. `generated` are the tokens that it got on this route."""
        engine, request = route.engine, route.request
        if route.started:
            engine.streams -= 1
            rest = [*request.token_ids[len(route.keys) * PAGE_SIZE :], *generated[:-1]]
            engine.remember(route.keys + self._keys(request, rest, route.keys))
        else:
            self._end_prefill(route)
        engine.requests -= 1
        engine.decode_tokens -= route.output_tokens - len(generated)
        engine.context -= _mean_length(route)
        if not engine.requests:
            engine.decode_tokens = engine.context = 0.0
        if request.stop_token_ids and generated:
            # It leans to the long side, since a long answer on a slow device is the worse mistake.
            change = len(generated) - self._usual_output
            self._usual_output += change / (8 if change > 0 else 24)

    def _keys(
        self, request: Request, token_ids: Sequence[int], known: Sequence[bytes] = ()
    ) -> list[bytes]:
        """None where there is no choice to inform."""
        if len(self.replicas) == 1 or (not self._prefix_caching and request.group is None):
            return []
        return page_keys(request, token_ids, known, shared=self._prefix_caching)

    def _consider_splits(self, routes: list[Route], helpers: list[Replica]) -> None:
        if not helpers:
            return
        keys, length = routes[0].keys, len(routes[0].request.token_ids)
        own = {
            helper: helper.prompt_seconds(helper.cached_tokens(keys), length) for helper in helpers
        }
        helper = min(helpers, key=lambda helper: self._backlog(helper) + own[helper])
        there = self._backlog(helper) + own[helper] + helper.cost.seconds(StepShape(1, 0, 0))
        for route in routes:
            engine = route.engine
            if not (pages := (length - 1 - route.cached_tokens) // PAGE_SIZE):
                continue
            # Whatever is left of the last page is computed by the engine either way.
            moved = engine.prompt_seconds(
                route.cached_tokens, route.cached_tokens + pages * PAGE_SIZE
            )
            here = self._backlog(engine) + moved * (1 + self._streams(engine))
            link = engine.links.get(helper.name, _UNMEASURED_LINK)
            route.saving_seconds = here - there
            route.transfer_seconds = link.seconds((pages + helper.more_pages) * helper.page_bytes)
            if self.split == "always" or route.saving_seconds > route.transfer_seconds:
                route.prefill, route.prefill_seconds = helper, own[helper]

    def _soonest(self, routes: list[Route]) -> Route:
        most_cached = max(route.cached_tokens for route in routes)
        work = {route: _seconds_in_full_batch(route) for route in routes}
        least = min(work.values())
        finish, doubted, price = {}, {}, {}
        for route in routes:
            finish[route] = seconds = self._finish_seconds(route)
            doubted[route] = price[route] = seconds * (1 + _DOUBT * (work[route] / least - 1))
            if route.cached_tokens < most_cached and not route.prefill:
                # Computing what another engine has cached also stalls every stream here.
                waste = route.engine.prompt_seconds(route.cached_tokens, most_cached)
                price[route] += waste * self._streams(route.engine)
        ranked = sorted(routes, key=lambda route: (price[route], route.engine.requests))
        # Every request would rather join the fast engine's batch, and so leave a slow one idle.
        # One that spares the batch more than it loses goes there, if it lengthens no one's tail.
        self._recent_finishes.append(finish[ranked[0]])
        slow, tail = _SLOWER * work[ranked[0]], max(self._recent_finishes)
        if willing := [route for route in ranked if work[route] > slow and doubted[route] < tail]:
            kindest = min(ranked[0], *willing, key=lambda r: price[r] + self._delay_to_others(r))
            ranked.sort(key=lambda route: route is not kindest)
        best = ranked[0]
        best.finish_seconds = {route.engine.name: finish[route] for route in ranked[:3]}
        if best.cached_tokens > ranked[1].cached_tokens:
            best.reason = "prefix"
        else:
            best.reason = "fastest" if _SLOWER * work[best] < work[ranked[1]] else "queue"
        return best

    def _finish_seconds(self, route: Route) -> float:
        engine, own = route.engine, route.output_tokens
        first = self._backlog(route.prefill or engine) + route.prefill_seconds
        if route.prefill:
            first += route.transfer_seconds or 0
        others = engine.requests + engine.foreign
        left = max(engine.decode_tokens / engine.requests, 1) if engine.requests else own
        length = (engine.context + _mean_length(route)) / (engine.requests + 1)
        rows = max(min(engine.rows, engine.kv_pages / (length / PAGE_SIZE + engine.more_pages)), 1)
        batch = min(others + 1, rows)
        # It waits for a row while those ahead of it finish, a whole batch at a time.
        steps = own + (others + 1 - batch) / rows * left
        decode = steps * engine.cost.seconds(StepShape(batch, batch, batch * length))
        # In steady traffic a stream that ends is followed by a prompt, which stalls this one.
        prompts = self._streams(engine) * min(own / (2 * left), 1)
        return first + decode + prompts * engine.prompt_seconds(0, self._usual_prefill)

    def _delay_to_others(self, route: Route) -> float:
        engine = route.engine
        each_step = engine.cost.seconds(StepShape(2, 2, 2 * _mean_length(route)))
        each_step -= engine.cost.seconds(StepShape(1, 1, _mean_length(route)))
        stall = 0 if route.prefill else route.prefill_seconds
        others = min(engine.requests + engine.foreign, engine.rows)
        return others * (stall + route.output_tokens * each_step)

    def _backlog(self, replica: Replica) -> float:
        foreign = replica.foreign if replica.prefill_only else 0
        return replica.prefill_seconds + foreign * replica.prompt_seconds(0, replica.step_tokens)

    def _streams(self, replica: Replica) -> int:
        return min(replica.streams + replica.foreign, replica.rows)

    def _book(self, route: Route) -> None:
        engine, computes = route.engine, route.prefill or route.engine
        engine.requests += 1
        engine.decode_tokens += route.output_tokens
        engine.context += _mean_length(route)
        computes.prefill_seconds += route.prefill_seconds
        computes.splits += computes is not engine
        computes.remember(route.keys)
        stalling = 0 if route.prefill else len(route.request.token_ids) - route.cached_tokens
        self._usual_prefill += (stalling - self._usual_prefill) / 16

    def _end_prefill(self, route: Route) -> None:
        computes = route.prefill or route.engine
        computes.prefill_seconds = max(computes.prefill_seconds - route.prefill_seconds, 0.0)
        computes.splits -= computes is not route.engine


def _seconds_in_full_batch(route: Route) -> float:
    """The request's part of its engine's time, and so the inverse of that engine's throughput."""
    engine, rows, length = route.engine, route.engine.rows, len(route.request.token_ids)
    step = engine.cost.seconds(StepShape(rows, rows, rows * length))
    return max(engine.prompt_seconds(0, length) + route.output_tokens * step / rows, 1e-9)


def _mean_length(route: Route) -> float:
    return len(route.request.token_ids) + route.output_tokens / 2
