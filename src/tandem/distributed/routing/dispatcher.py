"""The front end's side of its engines: it keeps each request's tokens, so none dies with one.

A request may itself be what kills its engine, and its neighbours see the same crashes. So those
that have seen two are tried in turn on an engine that runs nothing else, and fail if that dies too.
"""

import asyncio
import itertools
import logging
import os
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Protocol

from tandem.distributed.routing.fleet import Fleet
from tandem.distributed.routing.handle import WorkerHandle
from tandem.distributed.routing.router import Replica, Route, Router
from tandem.distributed.workers.identity import check_agreement
from tandem.distributed.workers.protocol import (
    Abort,
    Add,
    Cached,
    FromWorker,
    Measured,
    Meet,
    Ping,
    Progress,
    Ready,
    StepSpan,
)
from tandem.errors import EngineError, FatalRequestError, OptionError
from tandem.messages import EngineInfo, EngineStats, Request, Update
from tandem.options import Placement

log = logging.getLogger(__name__)

_MAX_CRASHES = 3
_TRIAL_TOKENS = 8
"""A request that gains this many tokens did not cause the crashes before them."""


class UpdateReceiver(Protocol):
    def absorb(self, update: Update, now: float) -> None: ...

    def fail(self, error: EngineError) -> None: ...


@dataclass(slots=True, eq=False)
class _Open:
    request: Request
    receiver: UpdateReceiver
    route: Route | None = None
    """None while it waits for an engine."""
    generated: list[int] = field(default_factory=list)
    crashes: int = 0
    length_at_crash: int = 0

    def resumed(self) -> Request:
        if not self.generated:
            return self.request
        token_ids = [*self.request.token_ids, *self.generated]
        return replace(self.request, token_ids=token_ids, prompt_logprobs=None, group=None)

    def count_crash(self) -> None:
        gained = len(self.generated) - self.length_at_crash
        self.crashes = 1 if gained >= _TRIAL_TOKENS else self.crashes + 1
        self.length_at_crash = len(self.generated)


class Dispatcher:
    """Made anywhere, then used from one event loop at a time."""

    def __init__(self, fleet: Fleet, placement: Placement, prefix_caching: bool) -> None:
        """Takes a fleet that is ready."""
        self.fleet = fleet
        self.on_step: Callable[[str, StepSpan], None] | None = None
        self.on_route: Callable[[Route], None] | None = None
        self.generated_tokens = 0
        self.routed = Counter[tuple[str, str]]()
        """By engine and reason. A prefill worker's reason is `split`."""

        self.router = Router([], placement.router, placement.split, prefix_caching)
        self._replicas: dict[str, Replica] = {}
        self._workers: dict[str, WorkerHandle] = {}
        self._loop: asyncio.AbstractEventLoop | None = None
        self._open: dict[int, _Open] = {}
        self._waiting: dict[int, _Open] = {}
        self._suspects: dict[int, _Open] = {}
        """Those that wait for a trial, or are on it."""
        self._quarantine: Replica | None = None
        """Gets no other request while there are suspects."""
        self._on_trial: _Open | None = None
        self._closed = False
        self._process = os.getpid()
        engines = [worker for worker in fleet.workers if worker.up and worker.ready.info]
        self._first, self.identity = engines[0].name, engines[0].ready.identity
        self.info = _together([worker.ready.info for worker in engines if worker.ready.info])
        """Limits that hold on every engine, and the capacity of them all."""
        for worker in engines:
            self._enlist(worker)

    def __len__(self) -> int:
        return len(self._open)

    @property
    def ready(self) -> bool:
        return any(worker.up for worker in self._workers.values())

    @property
    def stats(self) -> EngineStats:
        """Of all engines together, with totals that carry on across restarts."""
        each = list(map(self._own_stats, self._workers.values()))
        sums = {name: sum(getattr(s, name) for s in each) for name in EngineStats.__struct_fields__}
        return EngineStats(**sums | {"generated_tokens": self.generated_tokens})

    def check_process(self) -> None:
        if os.getpid() != self._process:
            raise EngineError(
                "the workers belong to the process that forked this one: make a new LLM here"
            )

    def attach(self) -> None:
        """Listens to the workers from the running event loop."""
        self.check_process()
        loop = asyncio.get_running_loop()
        if loop is self._loop or self._closed:
            return
        if self._loop and self._loop.is_running():
            raise EngineError("the engine is in use by another thread's event loop")
        self._loop = loop
        self.fleet.attach(loop, self)

    def submit(self, requests: list[Request], receiver: UpdateReceiver) -> None:
        self.attach()
        if outage := self._outage():
            raise EngineError(outage)
        for request in requests:
            self._open[request.id] = self._waiting[request.id] = _Open(request, receiver)
        self._place()

    def abort(self, request_id: int) -> None:
        if entry := self._open.get(request_id):
            if entry.route:
                self._workers[entry.route.engine.name].send(Abort(request_id))
            self._forget(entry)
            if self._quarantine:
                self._place()

    def close(self) -> None:
        if os.getpid() != self._process:  # Its parent is still using the workers.
            return
        self._closed = True
        self.fleet.close()
        self._refuse_in_outage()

    def heard(self, worker: WorkerHandle, message: FromWorker) -> None:
        if isinstance(message, Progress):
            self._deliver(worker, message)
        elif isinstance(message, Measured):
            replica = self._replicas[worker.name]
            replica.cost = message.cost
            for other in self._workers.values():
                if link := message.links.get(other.ready.address or ""):
                    replica.links[other.name] = link.cost
        elif isinstance(message, Cached):
            for other in self._workers.values():
                if other is worker or message.prefill in other.addresses:
                    self._replicas[other.name].remember(message.keys)
        elif isinstance(message, Ping):
            self._begin_trial(worker, message.number)
        elif isinstance(message, Ready):
            if message.info:
                self._enlist(worker)
            waiting = len(self._waiting) + len(self._suspects)
            log.warning("%s is up; %d requests were waiting", worker, waiting)
            self._place()

    def lost(self, worker: WorkerHandle, ending: str, was_up: bool) -> None:
        replica = self._replicas.get(worker.name)
        entries = [e for e in self._open.values() if e.route and e.route.engine is replica]
        if was_up:
            level = logging.INFO if worker.draining and not entries else logging.ERROR
            log.log(level, "%s %s with %d open requests", worker, ending, len(entries))
        for entry in entries:
            self._release(entry)
            entry.count_crash()
            queue = self._suspects if entry.crashes >= _MAX_CRASHES - 1 else self._waiting
            queue[entry.request.id] = entry
        if replica:
            replica.up = False
            replica.pages.clear()
            self._count_rows()
        if replica is self._quarantine:
            culprit, self._on_trial = self._on_trial, None
            if culprit and culprit in entries:
                self._forget(culprit)
                cause = f"the engine {ending}, {culprit.crashes} times over with this request"
                culprit.receiver.fail(FatalRequestError(cause, culprit.request.id))
        self._place()
        self._refuse_in_outage()

    def _enlist(self, worker: WorkerHandle) -> None:
        ready, info, context = worker.ready, worker.ready.info, self.info.max_model_len
        assert info
        check_agreement(worker.name, ready.identity, self._first, self.identity)
        if info.max_model_len < context:
            raise OptionError(f"it holds a context of {info.max_model_len} tokens, not {context}")
        self._workers[worker.name] = worker
        self._replicas[worker.name] = Replica(
            name=worker.name,
            rows=info.max_num_seqs,
            step_tokens=info.max_num_batched_tokens,
            kv_pages=info.kv_pages,
            host_pages=info.host_pages,
            page_bytes=info.page_bytes,
            more_pages=info.more_pages,
            prefill_only=worker.spec.role == "prefill",
            cost=ready.cost,
        )
        self.router.replicas = list(self._replicas.values())
        self._count_rows()
        for other in self._workers.values():
            for engine, helper in (worker, other), (other, worker):
                if engine.up and helper.up and helper.ready.address and not engine.ready.address:
                    engine.send(Meet(helper.ready.address))

    def _count_rows(self) -> None:
        if rows := sum(replica.rows for replica in self._replicas.values() if replica.up):
            self.info = replace(self.info, max_num_seqs=rows)

    def _place(self) -> None:
        up = [replica for replica in self._replicas.values() if replica.up]
        up = [replica for replica in up if not self._workers[replica.name].draining] or up
        if not self._on_trial:
            self._prepare_trial(up if self._suspects else [])
        if among := [replica for replica in up if replica is not self._quarantine]:
            waiting, self._waiting = self._waiting, {}
            self._send([self._route(entry, entry.resumed(), among) for entry in waiting.values()])

    def _prepare_trial(self, up: list[Replica]) -> None:
        def load(replica: Replica) -> tuple[bool, int]:
            return replica.prefill_only, replica.requests + replica.foreign

        self._quarantine = replica = min(up, key=load, default=None)
        if replica and not replica.requests and not replica.splits:
            # The worker may be dead already, or about to die of a request that was aborted.
            self._on_trial = next(iter(self._suspects.values()))
            self._workers[replica.name].send(Ping(self._on_trial.request.id))

    def _begin_trial(self, worker: WorkerHandle, request_id: int) -> None:
        entry, replica = self._on_trial, self._replicas[worker.name]
        if (
            entry
            and entry.request.id == request_id
            and replica is self._quarantine
            and not entry.route
        ):
            most = min(len(entry.generated) + _TRIAL_TOKENS, entry.request.max_tokens)
            self._send([self._route(entry, replace(entry.resumed(), max_tokens=most), [replica])])

    def _route(self, entry: _Open, request: Request, among: list[Replica]) -> Route:
        entry.route = route = self.router.route(request, among)
        assert route
        self.routed[route.engine.name, route.reason] += 1
        if route.prefill:
            self.routed[route.prefill.name, "split"] += 1
        if self.on_route:
            self.on_route(route)
        return route

    def _send(self, routes: list[Route]) -> None:
        for (engine, prefill), run in itertools.groupby(routes, lambda r: (r.engine, r.prefill)):
            address = self._workers[prefill.name].ready.address if prefill else None
            self._workers[engine.name].send(Add.packed([route.request for route in run], address))

    def _forget(self, entry: _Open) -> None:
        for entries in self._open, self._waiting, self._suspects:
            entries.pop(entry.request.id, None)
        if entry is self._on_trial:
            self._on_trial = None
        if entry.route:
            self._release(entry)

    def _finish(self, entry: _Open, update: Update) -> None:
        on_trial = entry is self._on_trial
        self._forget(entry)
        cut_short = len(entry.generated) < entry.request.max_tokens
        if on_trial and cut_short and update.finish_reason == "length":
            update.finish_reason = None
            self._open[update.id] = self._waiting[update.id] = entry

    def _release(self, entry: _Open) -> None:
        assert entry.route
        earlier = len(entry.route.request.token_ids) - len(entry.request.token_ids)
        self.router.finish(entry.route, entry.generated[earlier:])
        entry.route = None

    def _deliver(self, worker: WorkerHandle, progress: Progress) -> None:
        now, find, tokens = time.monotonic(), self._open.get, len(progress.ids)
        for request_id, token in zip(progress.ids, progress.tokens, strict=True):
            if entry := find(request_id):
                entry.generated.append(token)
                entry.receiver.absorb(Update(request_id, [token]), now)
        for update in progress.other_updates:
            tokens += len(update.token_ids)
            if (entry := find(update.id)) and entry.route:
                entry.generated += update.token_ids
                if update.admission:
                    self.router.first_token(entry.route)
                if update.finish_reason:
                    self._finish(entry, update)
                entry.receiver.absorb(update, now)
        self.generated_tokens += tokens
        replica, stats = self._replicas[worker.name], progress.stats
        self.router.generated(replica, tokens)
        if worker.shared:
            own = replica.requests + replica.splits
            replica.foreign = max(stats.running + stats.waiting - own, 0)
        if self.on_step:
            for span in progress.spans:
                self.on_step(worker.name, span)
        if self._quarantine:
            self._place()

    def _own_stats(self, worker: WorkerHandle) -> EngineStats:
        """A split request is on two workers, and counts at its decoder alone."""
        stats, replica = worker.stats, self._replicas[worker.name]
        if replica.prefill_only:
            stats.running = min(stats.running, replica.requests)
            stats.waiting = min(stats.waiting, replica.requests - stats.running)
        return stats

    def _outage(self) -> str | None:
        """Why requests are refused. While a first restart is under way they wait instead."""
        if self._closed:
            return "the engine was shut down"
        if not all(problems := [worker.problem for worker in self._workers.values()]):
            return None
        return f"the engine stopped and could not be restarted: it {problems[0]}"

    def _refuse_in_outage(self) -> None:
        if outage := self._outage():
            entries = list(self._open.values())
            for entry in entries:
                self._forget(entry)
            for entry in entries:
                entry.receiver.fail(EngineError(outage))


def _together(infos: list[EngineInfo]) -> EngineInfo:
    return replace(
        infos[0],
        device=", ".join(info.device for info in infos),
        max_model_len=min(info.max_model_len for info in infos),
        max_num_seqs=sum(info.max_num_seqs for info in infos),
        kv_pages=sum(info.kv_pages for info in infos),
    )
