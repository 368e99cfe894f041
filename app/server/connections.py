"""Bounds on what a client can hold by stalling. uvicorn has none on headers, unread replies or idle connections."""

import asyncio
import resource
import time
from collections import Counter, OrderedDict
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from loramux.app.api.auth.callers import Caller
from loramux.app.api.serving.buffers import Buffers, Peer
from loramux.app.common.settings import Settings

MAX_HEAD = 64 << 10  # bytes of a request's line and headers
SPARE_CONNECTIONS = 1024
SWEEP = 0.5  # seconds


def most_connections(settings: Settings) -> int:
    """Of one replica."""
    return 2 * (settings.max_queue + settings.engine.max_running) + SPARE_CONNECTIONS


class Connections:
    """All open client connections. It drops those that stall, and at its limit the longest idle."""

    def __init__(self, settings: Settings, buffers: Buffers) -> None:
        self.all: set[Connection] = set()
        self.awaited: OrderedDict[Connection, None] = OrderedDict()  # whose client's turn it is, the longest so first
        self._timeout, self._buffers = settings.client_timeout, buffers
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = settings.replicas * most_connections(settings)
        room = files * 7 // 8 // min(settings.replicas, 2)  # the store needs some, and an ingress two for each client
        self._limit = wanted if files == resource.RLIM_INFINITY else min(wanted, room)

    def add(self, connection: "Connection") -> None:
        self.all.add(connection)
        self.awaited[connection] = None
        if len(self.all) > self._limit:
            next(iter(self.awaited)).drop()

    def remove(self, connection: "Connection") -> None:
        self.all.discard(connection)
        self.awaited.pop(connection, None)

    async def sweep(self) -> None:
        while True:
            await asyncio.sleep(SWEEP)
            now, unsent = time.monotonic(), Counter[Caller]()
            for connection in list(self.all):
                if connection.stalled_for(now) > self._timeout:
                    connection.drop()
                elif connection.unsent:
                    unsent[connection.peer.caller] += connection.unsent
            self._buffers.count_unsent(unsent)


class Connection(HttpToolsProtocol):
    """uvicorn's HTTP protocol for one client, with a bound on its headers and a clock on its stalls."""

    def __init__(self, pool: Connections, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.unsent, self.peer = 0, Peer()
        self.app_state = {"peer": self.peer}  # each request's scope gets a copy of the dict
        self._moved = time.monotonic()  # when it was last seen not to stall
        self._pool = pool
        self._head: int | None = None  # bytes of a head that has not ended

    def stalled_for(self, now: float) -> float:
        """Seconds without a request, or with a reply unread. Those who read a body time that themselves."""
        before, self.unsent = self.unsent, self.transport.get_write_buffer_size()
        answering = self.cycle and not self.cycle.response_complete
        if self.unsent != before or (answering and not self.unsent):
            self._moved = now
        return now - self._moved

    def drop(self) -> None:
        self._pool.remove(self)
        self.transport.abort()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._pool.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._pool.remove(self)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._head is not None:
            self._head += len(data)
        super().data_received(data)
        if self._head and self._head > MAX_HEAD and not self.transport.is_closing():
            self.send_400_response(f"The request's headers are over {MAX_HEAD:,} bytes.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._head = 0

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        self._head = None

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        if self in self._pool.awaited:
            self._pool.awaited.move_to_end(self)

    def on_message_complete(self) -> None:
        super().on_message_complete()
        if not self.cycle.response_complete:
            self._pool.awaited.pop(self, None)

    def on_response_complete(self) -> None:
        self._moved = time.monotonic()
        if not self.pipeline and self in self._pool.all:
            self._pool.awaited[self] = None
        super().on_response_complete()
