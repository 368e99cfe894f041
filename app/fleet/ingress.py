"""The fleet's one address. It finds a request's adapter and a replica for it. The replica judges it, and its key."""

import asyncio
from contextlib import ExitStack, suppress
from typing import Any

import aiohttp
import msgspec
import structlog
from litestar.connection import ASGIConnection

from loramux.app.api.auth.access import Access
from loramux.app.api.http.body import client_timeout
from loramux.app.api.http.errors import headers_of, media_type_of, status_of
from loramux.app.api.protocols.declared import DeclaredRoutes
from loramux.app.api.protocols.server_info import AWAIT_LOAD
from loramux.app.api.serving.buffers import Buffers
from loramux.app.api.serving.service import LOAD_POLL, SHUTTING_DOWN
from loramux.app.common.errors import Problem
from loramux.app.common.keys import Key
from loramux.app.common.settings import Settings
from loramux.app.engine.client import as_problem
from loramux.app.fleet.control import WHOLE_FLEET, FleetController
from loramux.app.fleet.ingress_span import traced
from loramux.app.fleet.relay import NotTaken, ProxyExchange
from loramux.app.fleet.replicas import Replicas, no_replica
from loramux.app.fleet.totals import total_metrics, total_splits, total_status

log = structlog.get_logger()

TOTALS = {"/status": total_status, "/metrics": total_metrics, "/admin/splits": total_splits}
PROBES = "/ready", "/health_generate"
PROBE_WAIT = 2.0  # seconds
TOTALS_WAIT = 10.0
PAUSE = 0.1  # before a replica that did not take a request is asked again


class Ingress:
    """The ASGI app in front of the replicas: a reverse proxy that routes by adapter."""

    def __init__(self, settings: Settings, replicas: Replicas, session: aiohttp.ClientSession) -> None:
        self._settings, self._replicas, self._session = settings, replicas, session
        self._access, self._routes = Access(settings), DeclaredRoutes(settings)
        self.controller = FleetController(replicas, session, settings.keys)
        self.buffers = Buffers(settings)
        self.stopping = False
        self.open = 0

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        exchange = ProxyExchange(scope, receive, send)
        self.open += 1
        try:
            with traced(exchange):
                await self._answer(exchange)
        finally:
            self.open -= 1

    async def replace_keys(self, keys: dict[str, Key]) -> None:
        await self._replicas.replace_keys(keys)
        self._access.replace_keys(keys)
        self.controller.keys = keys

    async def _answer(self, exchange: ProxyExchange) -> None:
        try:
            await self._serve(exchange)
        except Problem as problem:
            exchange.refusal = problem.code
            if problem.code in ("replica_lost", "no_replica"):
                log.warning("A request failed at the ingress", outcome=problem.code)
            if not exchange.status:  # otherwise the connection closes in mid-reply, which every client notices
                body = self._routes.error_shape(exchange.scope["method"], exchange.scope["path"])(problem)
                headers = {"Content-Type": media_type_of(body)} | headers_of(problem)
                encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
                await exchange.answer(status_of(problem), encoded, msgspec.json.encode(body))

    async def _serve(self, exchange: ProxyExchange) -> None:
        method, path = exchange.scope["method"], exchange.scope["path"].rstrip("/")
        if path == "/health" and method in ("GET", "HEAD"):
            return await exchange.answer(200, [(b"content-type", b"application/json")], b'{"status":"alive"}')
        if path in AWAIT_LOAD and not self._replicas.deployed:
            self._check_key(exchange)
            while not (self._replicas.deployed or self.stopping):  # noqa: ASYNC110
                await asyncio.sleep(LOAD_POLL)
        if self.stopping:
            raise as_problem(SHUTTING_DOWN)
        if not self._replicas.deployed:
            raise Problem("not_ready", "The replicas are still loading. Try again once GET /ready answers 200.")
        if method == "GET" and path in TOTALS and exchange.whole:
            return await self._total(exchange, path)
        with ExitStack() as held:
            adapter = await self._read_adapter(exchange, held)
            if path in WHOLE_FLEET and self._routes.access(method, path):  # otherwise the method is wrong
                self._check_key(exchange)
                return await self.controller.serve(exchange, path)
            wait = PROBE_WAIT if path in PROBES else max(PROBE_WAIT, self._settings.engine.max_queue_wait)
            until = asyncio.get_running_loop().time() + wait
            failed: set[str] = set()
            while True:
                async with self._replicas.one(adapter, method == "POST", failed, until) as replica:
                    exchange.replica = replica["name"]
                    with suppress(NotTaken):
                        if method == "POST":
                            await self.controller.catch_up(replica)
                        return await exchange.relay(self._session, replica["url"])
                if replica["name"] in failed:
                    await asyncio.sleep(PAUSE)
                failed = failed | {replica["name"]}

    def _check_key(self, exchange: ProxyExchange) -> None:
        """For a request that costs more than one replica's refusal."""
        access = self._routes.access(exchange.scope["method"], exchange.scope["path"])
        self._access.check(self._access.identify(ASGIConnection(exchange.scope), access), access)

    async def _read_adapter(self, exchange: ProxyExchange, held: ExitStack) -> str | None:
        """No body is kept for a caller without a key, and no id is looked up for one that may not see it."""
        settings, scope = self._settings, exchange.scope
        try:
            caller = scope["state"]["peer"].caller = self._access.identify(ASGIConnection(scope), None)
        except Problem:
            return None
        taken = 0

        def hold(size: int) -> None:
            nonlocal taken
            self.buffers.take(caller, size)
            taken += size

        held.callback(lambda: self.buffers.give(caller, taken))
        is_upload = exchange.is_multipart and self._routes.takes_uploads(scope["method"], scope["path"])
        if exchange.declared <= settings.max_body_bytes and not is_upload:
            async with client_timeout(settings, "The body"):
                await exchange.read_ahead(settings.max_body_bytes, hold)
        ids = self._routes.adapter_ids(scope["method"], scope["path"], exchange.body)
        return "+".join(filter(caller.sees, ids)) or None

    async def _total(self, exchange: ProxyExchange, path: str) -> None:
        replies: dict[str, tuple[aiohttp.ClientResponse, bytes]] = {}

        async def ask(replica: dict[str, str]) -> None:
            with suppress(NotTaken, Problem, aiohttp.ClientError, TimeoutError):
                async with asyncio.timeout(TOTALS_WAIT), await exchange.ask(self._session, replica["url"]) as reply:
                    replies[replica["name"]] = reply, await reply.read()

        # The first says whether the key will do, and only then are the others asked.
        waiting = await self._replicas.all()
        while waiting and not replies:
            await ask(waiting.pop())
        if not replies:
            raise no_replica()
        [(first, body)] = replies.values()
        if first.ok:
            await asyncio.gather(*map(ask, waiting))
            good = {name: content for name, (reply, content) in replies.items() if reply.ok}
            body = await asyncio.to_thread(TOTALS[path], good)
        kept = [header for header in first.raw_headers if header[0].lower() not in (b"content-length", b"date")]
        await exchange.answer(first.status, kept, body)
