"""The Litestar app: every route, behind one guard."""

from typing import Any

from litestar import Litestar, Router, get, route
from litestar.connection import ASGIConnection
from litestar.handlers import BaseRouteHandler
from msgspec import Struct

from loramux.app.api.access import ADMIN, OPEN, check_access
from loramux.app.api.admin import admin_router
from loramux.app.api.problems import answer_error
from loramux.app.api.protocols import protocol_routers
from loramux.app.api.schema import openapi_config
from loramux.app.api.service import Service
from loramux.app.console.routes import console_routes


class Status(Struct):
    model: str
    max_context: int
    vocab_size: int
    sequences: int
    waiting: int
    running: int
    used_pages: int
    device_adapter_bytes: int
    host_adapter_bytes: int
    preemptions: int
    steps: int
    store_reachable: bool
    stale_reads: int


def create_app(service: Service) -> Litestar:
    settings, registry = service.settings, service.registry

    async def guard(connection: ASGIConnection[Any, Any, Any, Any], handler: BaseRouteHandler) -> None:
        access = handler.opt.get("access")
        connection.scope["state"]["caller"] = check_access(connection, access, settings)
        if access != "open":
            service.check_ready()

    @route("/health", http_method=["GET", "HEAD"], opt=OPEN)
    async def health() -> dict[str, str]:
        """200 while the engine is loading or working, 503 once it is dead or stuck."""
        service.check_alive()
        return {"status": "alive"}

    @route("/ready", http_method=["GET", "HEAD"], opt=OPEN)
    async def ready() -> dict[str, str]:
        """200 once requests are served."""
        service.check_ready()
        return {"status": "ready"}

    @get("/status")
    async def status() -> Status:
        """The model, and how busy this replica is."""
        load = service.engine.load
        return Status(
            model=settings.served_model_name,
            max_context=service.max_context,
            vocab_size=service.codecs.base.model_vocab_size,
            sequences=service.admission.sequences,
            waiting=load.waiting,
            running=load.running,
            used_pages=load.used_pages,
            device_adapter_bytes=load.adapter_bytes,
            host_adapter_bytes=registry.residents.host.extents.used,
            preemptions=load.preemptions,
            steps=load.steps,
            store_reachable=registry.store.reachable,
            stale_reads=registry.store.stale_reads,
        )

    return Litestar(
        [
            health,
            ready,
            status,
            Router("/", route_handlers=[admin_router(service)], opt=ADMIN),
            *protocol_routers(service),
            *console_routes(),
        ],
        guards=[guard],
        exception_handlers={Exception: answer_error},
        openapi_config=openapi_config(),
        request_max_body_size=None,  # each route bounds its own
        logging_config=None,
    )
