"""The API process's life: it serves HTTP for as long as its engine lives."""

import asyncio
import gc
import socket
from pathlib import Path

import structlog
import uvloop

from loramux.app.api.app import create_app
from loramux.app.api.serving.service import SHUTTING_DOWN, Service
from loramux.app.common.errors import Problem
from loramux.app.common.settings import Settings
from loramux.app.common.tracer import close_tracer
from loramux.app.engine.client import EngineClient
from loramux.app.registry.packer.client import Packer
from loramux.app.registry.registry import Registry
from loramux.app.server.hangup import reloader
from loramux.app.server.hooks import OnReady, Wrap
from loramux.app.server.http_server import LAST_WORDS, HttpServer, listen, local_url
from loramux.app.tokenizer.group import TokenizerGroup

log = structlog.get_logger()


def run_server(
    settings: Settings,
    listener: socket.socket,
    arena: int,
    engine: EngineClient,
    packer: Packer,
    on_ready: OnReady | None,
    wrap: Wrap | None,
) -> str | None:
    """Returns why it failed, or None if it was asked to stop."""
    try:
        tokenizers = TokenizerGroup(Path(settings.engine.model_folder), settings.chat_template)
    except ValueError as error:
        return f"Cannot serve {settings.model}: {error}. Name a folder that transformers saved, with its tokenizer."

    async def main() -> str | None:
        registry = Registry(settings, arena, engine, packer)
        try:
            return await serve(Service(settings, engine, registry, tokenizers), listener, on_ready, wrap)
        finally:
            await registry.close()

    try:
        return uvloop.run(main())
    except Problem as problem:
        return problem.detail


async def serve(service: Service, listener: socket.socket, on_ready: OnReady | None, wrap: Wrap | None) -> str | None:
    engine, settings = service.engine, service.settings
    app = create_app(service)
    server = HttpServer(wrap(app, service) if wrap else app, service, settings)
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
        await server.told_to_stop()
        service.stop()
        await server.drain(lambda: len(service.open_requests))
        server.should_exit = True  # closes the port, and ends `serve_on` once the replies have been read
        await server.linger()
        watcher.cancel()
        engine.stop(SHUTTING_DOWN)
        await server.cut_off()

    url = local_url(listener, settings)
    if refusal := listen(listener, settings):
        return refusal
    log.info("A replica listens" if wrap else "Listening", url=url)
    watcher = asyncio.create_task(watch_engine())
    watcher.add_done_callback(lambda _: setattr(server, "should_exit", True))
    await server.serve_on(listener, watcher, start(), end_requests(), reloader.follow(service.replace_keys))
    close_tracer()
    return failure
