"""The path of every HTTP request: find the route, check access, prepare, generate, log."""

import asyncio
import logging
import re
import time
import traceback
from contextlib import ExitStack
from functools import partial
from typing import Any
from urllib.parse import quote

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tandem.api.generation import Generation
from tandem.api.service import Service
from tandem.server import openapi
from tandem.server.access import check_api_key, check_host, check_origin, private_salt
from tandem.server.capacity import Capacity, Share
from tandem.server.errors import ApiError, as_api_error
from tandem.server.exchange import Exchange, new_id
from tandem.server.lanes import SMALL_BYTES, off_loop, return_freed_memory
from tandem.server.metrics import Metrics
from tandem.server.models import ModelPool, ServedModel
from tandem.server.ollama.request import OllamaBody
from tandem.server.options import ServerOptions
from tandem.server.placement import PlacementView
from tandem.server.respond import CLIENT_LEFT, Responder, send_json
from tandem.server.routes import (
    NEVER_OFFERED,
    Convert,
    Endpoint,
    Generate,
    Get,
    Inspect,
    Post,
    make_routes,
)
from tandem.server.trace import Trace
from tandem.server.wire import encode, json_response, parse_body, read_body

log = logging.getLogger(__name__)

_REQUEST_ID = re.compile(r"[!-~]{1,128}")
_WORTH_RETURNING_BYTES = 1 << 20


class App:
    """A bare ASGI application: each layer of middleware would cost time on every token."""

    def __init__(self, models: ModelPool, options: ServerOptions, trace: Trace | None) -> None:
        self._models = models
        self._options = options
        self._trace = trace
        self._capacity = Capacity(options)
        self._metrics = Metrics(models, self._capacity)
        self._view = PlacementView(models, trace)
        models.on_load = self._view.watch
        for model, service in models.loaded():
            self._view.watch(model, service)
        self._routes = make_routes(models, self._metrics)
        self._routes["/placement"] = Get(
            "Workers, links and the latest routes", lambda _: json_response(self._view.describe())
        )
        self._routes["/openapi.json"] = Get(
            "This description", lambda _: json_response(openapi.describe(self._routes))
        )
        self._most_held = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._capacity.share() as share, ExitStack() as held:
            await self._answer(Request(scope, receive), send, share, held)
            self._most_held = max(self._most_held, share.measure())

    def tidy(self) -> None:
        """To be called every second."""
        self._capacity.recount()
        self._models.tidy()
        if self._most_held > _WORTH_RETURNING_BYTES:
            self._most_held = 0
            return_freed_memory()

    async def _answer(self, request: Request, send: Send, share: Share, held: ExitStack) -> None:
        scope, receive, started = request.scope, request.receive, time.monotonic()
        # The caller's id is only ever a label, so it need not be unique.
        given_id = request.headers.get("x-request-id", "")
        headers = {"x-request-id": given_id if _REQUEST_ID.fullmatch(given_id) else new_id("req_")}
        model, exchange, status, cause = None, None, 200, ""
        try:
            route, argument, key = self._find_route(request)
            if isinstance(route, Get):
                response = route.answer(argument)
                response = response if isinstance(response, Response) else await response
                response.headers.update(headers)
                await response(scope, receive, send)
            elif isinstance(route, Convert):
                body, size = await self._read(route, request, key, share)
                answer = await off_loop("page", size, lambda: encode(route.answer(body)))
                await send_json(send, answer, headers)
                return  # The page asks several times a second, which would drown the log.
            else:
                body, size = await self._read(route, request, key, share)
                model, left = await self._models.look_up(body.model), scope["state"]["left"]
                prepared = await self._prepare(route, body, size, model, left, held)
                if isinstance(prepared, bytes):
                    self._capacity.hold(share, len(prepared))
                    await send_json(send, prepared, headers)
                else:
                    prepared.arrived_at = started
                    exchange = self._start(prepared, model, share)
                    responder = Responder(exchange, left, send, share.measure)
                    status = await responder.run(headers)
                    cause = responder.cause
        except ClientDisconnect:
            status = CLIENT_LEFT
        except Exception as error:
            refusal = as_api_error(error)
            status, cause, said = refusal.status, refusal.cause, refusal.body_for(scope["path"])
            await json_response(said, status, {**headers, **refusal.headers})(scope, receive, send)
            # Its frames hold the request, in a cycle that would wait for a full collection.
            del refusal
            traceback.clear_frames(error.__traceback__)
        # Health checks and scrapes would drown the rest.
        if request.method not in ("GET", "HEAD") or 400 <= status < 500:
            self._record(request, status, cause, headers["x-request-id"], started, model, exchange)

    def _find_route(self, request: Request) -> tuple[Endpoint, str, str | None]:
        """With what stands for the route's `{...}`, and the caller's API key."""
        path = request.scope["path"].rstrip("/") or "/"
        route, argument, key = self._routes.get(path), "", None
        if route is None:
            for pattern, candidate in self._routes.items():
                prefix, brace, _ = pattern.partition("{")
                if brace and path.startswith(prefix):
                    route, argument = candidate, path.removeprefix(prefix)

        if path != "/health":
            check_host(request.headers, self._options)
        if not isinstance(route, Get) or route.needs_key:
            check_origin(request.headers, self._options)
            key = check_api_key(request.headers, self._options.api_keys)
        if route is None and NEVER_OFFERED.fullmatch(path):
            message = "a request cannot change this server's models: its operator can, with "
            raise ApiError(403, message + "`tandem pull` or `ollama pull`")
        if route is None:
            raise ApiError(404, f"there is no route {path[:200]!r}", code="unknown_url")
        methods = ("GET", "HEAD") if isinstance(route, Get) else ("POST",)
        if request.method not in methods:
            raise ApiError(
                405, f"this route takes {methods[0]}", headers={"Allow": ", ".join(methods)}
            )
        return route, argument, key

    async def _read(
        self,
        route: Post | Generate | Inspect | Convert,
        request: Request,
        key: str | None,
        share: Share,
    ) -> tuple[Any, int]:
        """The body, and its size."""
        raw = await read_body(request, partial(self._capacity.hold_body, share))
        if request.scope["state"]["is_surplus"]():
            message = "the server has as many connections as its limit on open files allows"
            headers = {"Retry-After": "1", "Connection": "close"}
            raise ApiError(503, message, code="too_many_connections", headers=headers)
        parse = partial(parse_body, raw, route.body)
        body = parse() if len(raw) <= SMALL_BYTES else await off_loop("request", len(raw), parse)
        if key and isinstance(route, Generate):
            body.cache_salt = private_salt(key, body.cache_salt)
        return body, len(raw)

    async def _prepare(
        self,
        route: Post | Generate | Inspect,
        body: Any,
        size: int,
        model: ServedModel,
        left: asyncio.Future[None],
        held: ExitStack,
    ) -> Exchange | bytes:
        """Templates and tokenizing run on threads, so that streams flow on."""
        if isinstance(route, Inspect):
            return encode(await route.answer(body, model))
        seconds, empty = None, None
        if isinstance(body, OllamaBody):
            seconds, empty = body.keep_seconds(), body.empty_answer()
        if seconds is not None:
            held.callback(self._models.keep, model, seconds)
        if empty and seconds == 0:
            return encode(empty)

        def work(service: Service) -> Exchange | bytes:
            if empty:
                return encode(empty)
            if adapter := model.adapter_named(body.model):
                service = service.with_adapter(adapter)
            if isinstance(route, Post):
                return encode(route.answer(body, service))
            return route.exchange(body, service, adapter or model.name)

        queue = model.service.dispatcher if model.service and isinstance(route, Generate) else None
        with self._capacity.preparing(model.name, queue):
            service = await self._use(model, left, held)
            return await off_loop("request", size, partial(work, service))

    async def _use(
        self, model: ServedModel, left: asyncio.Future[None], held: ExitStack
    ) -> Service:
        """The model stays loaded until `held` ends."""
        held.callback(self._models.release, model, claim := self._models.acquire(model))
        if not claim.done():
            either: list[asyncio.Future[Any]] = [claim, left]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if left.done():
                raise ClientDisconnect
        return claim.result()

    def _start(self, exchange: Exchange, model: ServedModel, share: Share) -> Exchange:
        assert model.service
        dispatcher = model.service.dispatcher
        self._capacity.admit(share, exchange.choices, dispatcher)
        exchange.generation = share.generation = Generation(
            dispatcher, exchange.choices, self._metrics.of(model), exchange.grammar_param
        )
        return exchange

    def _record(
        self,
        request: Request,
        status: int,
        cause: str,
        request_id: str,
        started: float,
        model: ServedModel | None,
        exchange: Exchange | None,
    ) -> None:
        """The line has counts and times, and nothing from a prompt or an answer."""
        self._metrics.responses[str(status)] += 1
        line = f"{request.method} {quote(request.scope['path'][:200])}"
        line += f" {status} id={request_id} time={time.monotonic() - started:.3f}s"
        if model and self._models.several:
            line += f" model={model.name}"
        if model and exchange:
            run = exchange.generation
            self._metrics.of(model).ended(run)
            if self._trace:
                self._trace.request(request_id, exchange)
            reasons = {choice.finish_reason or "abort" for choice in exchange.choices}
            line += f" prompt={exchange.prompt_tokens} cached={exchange.cached_tokens}"
            line += f" output={exchange.output_tokens}"
            line += f" finish={'error' if run.error else ','.join(sorted(reasons))}"
            if run.first_update_at:
                line += f" queued={run.queued_seconds:.3f}s"
                line += f" ttft={run.first_update_at - started:.3f}s"
            line += f" response={exchange.id}"
        if cause:
            line += f' error="{cause}"'
        if self._options.log_requests:
            log.info("%s", line)
