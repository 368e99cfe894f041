"""uvicorn, as a server and a fleet's ingress both run it: it accepts in bursts, and drains before it stops."""

import asyncio
import math
import signal
import socket
import time
from collections.abc import Awaitable, Callable
from functools import partial
from types import FrameType
from typing import Any, Protocol

import structlog
import uvicorn

from loramux.app.api.serving.buffers import Buffers
from loramux.app.common.settings import Settings
from loramux.app.server.connections import Connection, Connections
from loramux.app.server.cors import allow_origins

log = structlog.get_logger()

BACKLOG = 4096
# libuv accepts one connection from each descriptor in a turn of the loop, and a turn can write to every stream.
# With one descriptor, the last of a burst of clients would wait for as many steps as there are clients before it.
ACCEPTS_A_TURN = 64
LAST_WORDS = 1  # seconds for errors to reach clients, and for /health to fail, before the process exits
TICK = 0.1  # seconds between looks at what a signal handler sets


class Served(Protocol):
    """What the HTTP server needs of the service or the ingress behind it."""

    stopping: bool
    buffers: Buffers


class HttpServer(uvicorn.Server):
    """uvicorn's server, with bounded connections and a graceful drain."""

    def __init__(self, app: Any, served: Served, settings: Settings) -> None:
        self._connections = Connections(settings, served.buffers)
        config = uvicorn.Config(
            allow_origins(app, settings.cors_origins),
            http=partial(Connection, self._connections),  # type: ignore[arg-type]
            ws="none",
            lifespan="off",
            backlog=BACKLOG,
            timeout_keep_alive=math.ceil(settings.client_timeout),
            proxy_headers=False,
            server_header=False,
            access_log=False,
            log_config=None,
            ssl_certfile=settings.tls_cert,
            ssl_keyfile=settings.tls_key,
        )
        super().__init__(config)
        self.hurry = False  # open requests get no more time
        self._served, self._drain_timeout = served, settings.drain_timeout
        self._deadline = math.inf

    async def serve_on(self, listener: socket.socket, *beside: Awaitable[None]) -> None:
        """Serve until `should_exit`. Then cancel what runs `beside` it, and raise the first error of those."""
        tasks = [asyncio.ensure_future(each) for each in (*beside, self._connections.sweep())]
        await self.serve([listener, *(listener.dup() for _ in range(ACCEPTS_A_TURN - 1))])
        for task in tasks:
            task.cancel()
        for outcome in await asyncio.gather(*tasks, return_exceptions=True):
            if isinstance(outcome, Exception):
                raise outcome

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """uvicorn's own would close the port to probes, and on a second Ctrl-C drop requests without an answer."""
        self.hurry |= self._served.stopping and sig == signal.SIGINT
        self._served.stopping = True

    async def told_to_stop(self) -> None:
        while not (self._served.stopping or self.should_exit):  # noqa: ASYNC110
            await asyncio.sleep(TICK)

    async def drain(self, open_requests: Callable[[], int]) -> None:
        """Wait until no request is open or their time is up."""
        if open_requests() and not self.hurry:
            log.info(f"Stopping. Open requests get {self._drain_timeout:g} s, or until the next Ctrl-C")
        self._deadline = time.monotonic() + self._drain_timeout
        await self.linger(open_requests)

    async def linger(self, wanted: Callable[[], object] = lambda: True) -> None:
        """For what is left of the drain's time, at most."""
        while wanted() and not self.hurry and time.monotonic() < self._deadline:  # noqa: ASYNC110
            await asyncio.sleep(TICK)

    async def cut_off(self) -> None:
        """Close the port, and soon the connections of clients that are still sending, or do not read."""
        self.should_exit = True
        await asyncio.sleep(LAST_WORDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await asyncio.sleep(LAST_WORDS)
        self.force_exit = True


def listen(listener: socket.socket, settings: Settings) -> str | None:
    """Returns why it cannot. A port that is only bound can still be taken, as by a server started beside this one."""
    try:
        listener.listen(BACKLOG)
    except OSError as error:
        return f"Cannot listen on {local_url(listener, settings)}: {error}. Choose another --host or --port."
    return None


def local_url(listener: socket.socket, settings: Settings) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    scheme = "https" if settings.tls_cert else "http"
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
