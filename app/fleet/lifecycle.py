"""The ingress process's life: it listens, deploys the replicas, and when told to stop drains and stops them."""

import asyncio
import gc
import socket
import threading

import structlog
import uvloop

from loramux.app.common.errors import Problem
from loramux.app.common.settings import Settings
from loramux.app.common.startup import CannotStart
from loramux.app.common.tracer import close_tracer
from loramux.app.fleet.ingress import Ingress
from loramux.app.fleet.relay import open_session
from loramux.app.fleet.replicas import Replicas
from loramux.app.registry.cache.residency import connect
from loramux.app.server.hangup import reloader
from loramux.app.server.hooks import OnReady
from loramux.app.server.http_server import HttpServer, listen, local_url

log = structlog.get_logger()


def run_fleet(settings: Settings, replicas: Replicas, listener: socket.socket, on_ready: OnReady | None) -> str | None:
    """Returns why it failed, or None if it was asked to stop."""
    try:
        if settings.redis_url:
            connect(settings.redis_url)  # only reads the URL
    except Problem as problem:
        return problem.detail
    return listen(listener, settings) or uvloop.run(serve(settings, replicas, listener, on_ready))


async def serve(
    settings: Settings, replicas: Replicas, listener: socket.socket, on_ready: OnReady | None
) -> str | None:
    url, loop = local_url(listener, settings), asyncio.get_running_loop()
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
        await server.told_to_stop()
        resuming = asyncio.create_task(ingress.controller.resume())
        await server.drain(lambda: ingress.open)
        resuming.cancel()
        await replicas.stop()  # each ends its streams with an error in their own protocol
        await server.cut_off()

    async with open_session(settings) as session:
        ingress = Ingress(settings, replicas, session)
        server = HttpServer(ingress, ingress, settings)
        log.info("Listening", url=url)
        if not settings.redis_url:
            log.info("Without --redis-url, requests are routed by a hash of their adapter")
        threading.Thread(target=deploy, daemon=True).start()  # it cannot be cancelled, and must not delay an exit
        await server.serve_on(listener, end_requests(), reloader.follow(ingress.replace_keys))
    close_tracer()
    return failure
