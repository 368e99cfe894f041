"""The ingress process's life: it listens, deploys the replicas, and when told to stop drains and stops them."""

import asyncio
import gc
import socket
import threading
import time

import structlog
import uvloop

from loramux.app.connections import Connections
from loramux.app.errors import Problem
from loramux.app.fleet.ingress import Ingress
from loramux.app.fleet.relay import open_session
from loramux.app.fleet.replicas import Replicas
from loramux.app.launch import CannotStart, OnReady
from loramux.app.registry.residency import connect
from loramux.app.server import ACCEPTS_A_TURN, BACKLOG, LAST_WORDS, TICK, Server, http_config, local_url
from loramux.app.settings import Settings

log = structlog.get_logger()


def run_fleet(settings: Settings, replicas: Replicas, listener: socket.socket, on_ready: OnReady | None) -> str | None:
    """Returns why it failed, or None if it was asked to stop."""
    try:
        if settings.redis_url:
            connect(settings.redis_url)  # only reads the URL
        listener.listen(BACKLOG)
    except Problem as problem:
        return problem.detail
    except OSError as error:
        return f"Cannot listen on {local_url(listener)}: {error}. Choose another --host or --port."
    return uvloop.run(serve(settings, replicas, listener, on_ready))


async def serve(
    settings: Settings, replicas: Replicas, listener: socket.socket, on_ready: OnReady | None
) -> str | None:
    url, loop = local_url(listener), asyncio.get_running_loop()
    failure: str | None = None

    def deploy() -> None:
        nonlocal failure
        try:
            replicas.deploy()
            gc.freeze()  # what is loaded by now stays, and walking it would stall every stream
            log.info("Ready", url=url, replicas=settings.replicas)
            if on_ready:
                asyncio.run_coroutine_threadsafe(asyncio.wait_for(on_ready(url), None), loop).result()
        except Exception as error:
            if not ingress.stopping:
                if not isinstance(error, CannotStart):
                    log.exception("Failed to start")
                failure, ingress.stopping = str(error), True

    async def end_requests() -> None:
        while not ingress.stopping:  # noqa: ASYNC110
            await asyncio.sleep(TICK)
        if ingress.open:
            log.info(f"Stopping. Open requests get {settings.drain_timeout:g} s, or until the next Ctrl-C")
        deadline = time.monotonic() + settings.drain_timeout
        while ingress.open and not server.hurry and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(TICK)
        await replicas.stop()  # each ends its streams with an error in their own protocol
        server.should_exit = True
        await asyncio.sleep(LAST_WORDS)
        server.force_exit = True

    async with open_session(settings) as session:
        ingress = Ingress(settings, replicas, session)
        connections = Connections(settings, ingress.buffers)
        server = Server(http_config(ingress, connections, settings), ingress)
        log.info("Listening", url=url)
        if not settings.redis_url:
            log.info("Without --redis-url, requests are routed by a hash of their adapter")
        threading.Thread(target=deploy, daemon=True).start()  # it cannot be cancelled, and must not delay an exit
        tasks = [*map(asyncio.create_task, (end_requests(), connections.sweep()))]
        await server.serve([listener, *(listener.dup() for _ in range(ACCEPTS_A_TURN - 1))])
        for task in tasks:
            task.cancel()
    return failure
