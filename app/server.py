"""The API process's life: it serves HTTP for as long as its engine lives."""

import asyncio
import gc
import math
import signal
import socket
import time
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any, Protocol

import structlog
import uvicorn
import uvloop

from loramux.app.api.app import create_app
from loramux.app.api.service import SHUTTING_DOWN, Service
from loramux.app.connections import Connection, Connections
from loramux.app.engine_client import EngineClient
from loramux.app.errors import Problem
from loramux.app.launch import OnReady, Wrap
from loramux.app.registry.registry import Registry
from loramux.app.settings import Settings
from loramux.app.text.codecs import Codecs

log = structlog.get_logger()

BACKLOG = 4096
# libuv accepts one connection from each descriptor in a turn of the loop, and a turn can write to every stream.
# With one descriptor, the last of a burst of clients would wait for as many steps as there are clients before it.
ACCEPTS_A_TURN = 64
LAST_WORDS = 1  # seconds for errors to reach clients, and for /health to fail, before the process exits
TICK = 0.1  # seconds between looks at what a signal handler sets


class Stoppable(Protocol):
    stopping: bool


class Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, service: Stoppable) -> None:
        super().__init__(config)
        self.hurry = False  # open requests get no more time
        self._service = service

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """uvicorn's own would close the port to probes, and on a second Ctrl-C drop requests without an answer."""
        self.hurry |= self._service.stopping and sig == signal.SIGINT
        self._service.stopping = True


def http_config(app: Any, connections: Connections, settings: Settings) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        http=partial(Connection, connections),  # type: ignore[arg-type]
        ws="none",
        lifespan="off",
        backlog=BACKLOG,
        timeout_keep_alive=math.ceil(settings.client_timeout),
        proxy_headers=False,
        server_header=False,
        access_log=False,
        log_config=None,
    )


def run_server(
    settings: Settings,
    listener: socket.socket,
    arena: int,
    engine: EngineClient,
    on_ready: OnReady | None,
    wrap: Wrap | None,
) -> str | None:
    """Returns why it failed, or None if it was asked to stop."""
    try:
        codecs = Codecs(Path(settings.engine.model_folder), settings.chat_template)
    except ValueError as error:
        return f"Cannot serve {settings.model}: {error}. Name a folder that transformers saved, with its tokenizer."

    async def main() -> str | None:
        registry = Registry(settings, arena, engine)
        try:
            return await serve(Service(settings, engine, registry, codecs), listener, on_ready, wrap)
        finally:
            await registry.close()

    try:
        return uvloop.run(main())
    except Problem as problem:
        return problem.detail


async def serve(service: Service, listener: socket.socket, on_ready: OnReady | None, wrap: Wrap | None) -> str | None:
    engine, settings = service.engine, service.settings
    connections = Connections(settings, service.buffers)
    app = create_app(service)
    config = http_config(wrap(app, service) if wrap else app, connections, settings)
    server = Server(config, service)
    failure: str | None = None

    async def start() -> None:
        nonlocal failure
        try:
            await service.start()
            gc.collect()
            gc.freeze()  # what is loaded by now stays, and walking it would stall every stream
            log.info("A replica is ready" if wrap else "Ready", url=url, max_context=service.max_context)
            if on_ready:
                await on_ready(url)
        except Exception as error:
            if service.stopping or server.should_exit:  # the stop is the cause
                return
            if not isinstance(error, Problem):
                log.exception("Failed to start")
            failure, server.should_exit = str(error), True

    async def watch_engine() -> None:
        nonlocal failure
        failure = (await engine.run(settings.engine_timeout)).detail
        if service.max_context:
            await asyncio.sleep(LAST_WORDS)
        server.hurry = True

    async def end_requests() -> None:
        while not (service.stopping or server.should_exit):  # noqa: ASYNC110
            await asyncio.sleep(TICK)
        if service.usage.open and not server.hurry:
            log.info(f"Stopping. Open requests get {settings.drain_timeout:g} s, or until the next Ctrl-C")
        deadline = time.monotonic() + settings.drain_timeout
        while not server.hurry and time.monotonic() < deadline:
            server.should_exit |= not service.usage.open  # closes the port, and waits for replies to be read
            await asyncio.sleep(TICK)
        server.should_exit = True
        watcher.cancel()
        engine.stop(SHUTTING_DOWN)
        await asyncio.sleep(LAST_WORDS)
        for connection in list(server.server_state.connections):  # clients that are still sending, or do not read
            connection.transport.abort()
        await asyncio.sleep(LAST_WORDS)
        server.force_exit = True

    url = local_url(listener)
    try:
        listener.listen(BACKLOG)
    except OSError as error:  # a port that is only bound can still be taken, as by a server started beside this one
        return f"Cannot listen on {url}: {error}. Choose another --host or --port."
    log.info("A replica listens" if wrap else "Listening", url=url)
    watcher = asyncio.create_task(watch_engine())
    tasks = [watcher, *map(asyncio.create_task, (start(), end_requests(), connections.sweep()))]
    watcher.add_done_callback(lambda _: setattr(server, "should_exit", True))
    await server.serve([listener, *(listener.dup() for _ in range(ACCEPTS_A_TURN - 1))])
    for task in tasks:
        task.cancel()
    for outcome in await asyncio.gather(*tasks, return_exceptions=True):
        if isinstance(outcome, Exception):
            raise outcome
    return failure


def local_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
