"""The Litestar app: every route, behind one guard."""

from typing import Any

from litestar import Litestar
from litestar.connection import ASGIConnection
from litestar.handlers import BaseRouteHandler

from loramux.app.api.auth.access import NOBODY, OPEN
from loramux.app.api.http.access_log import AccessLog
from loramux.app.api.http.errors import answer_error
from loramux.app.api.http.schema import openapi_config
from loramux.app.api.metrics.routes import monitoring_router
from loramux.app.api.metrics.usage import UsageMetrics
from loramux.app.api.protocols.routes import protocol_routers
from loramux.app.api.protocols.server_info import AWAIT_LOAD
from loramux.app.api.serving.context import current_context
from loramux.app.api.serving.service import Service
from loramux.app.common.priority import PRIORITY_HEADER
from loramux.app.console.routes import console_routes


def create_app(service: Service) -> AccessLog:
    keys, usage = service.access, UsageMetrics(service.settings.max_adapter_labels, service.registry.has_seen)

    async def guard(connection: ASGIConnection[Any, Any, Any, Any], handler: BaseRouteHandler) -> None:
        access, context = handler.opt.get("access"), current_context.get()
        context.caller = caller = keys.identify(connection, access)
        if caller is not NOBODY:
            connection.scope["state"]["peer"].caller = caller
        context.uses_model = access is None and connection.scope.get("method") == "POST"
        keys.check(caller, access)
        if context.uses_model:
            context.priority_header = connection.headers.get(PRIORITY_HEADER)
        if access not in ("open", "metrics"):
            if connection.scope["path"] in AWAIT_LOAD:
                await service.loaded()
            service.check_ready()

    app = Litestar(
        [monitoring_router(service, usage), *protocol_routers(service), *console_routes(OPEN)],
        guards=[guard],
        exception_handlers={Exception: answer_error},
        openapi_config=openapi_config(),
        request_max_body_size=None,  # each route bounds its own
        logging_config=None,
    )
    return AccessLog(app, service, usage)
