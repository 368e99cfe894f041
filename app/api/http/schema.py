"""GET /schema. Routes read their own bodies, to bound them, so Litestar has to be told what those are."""

from collections.abc import Sequence
from typing import Any, get_type_hints

import msgspec
from litestar import Request, Router
from litestar.connection import ASGIConnection
from litestar.exceptions import NotFoundException
from litestar.handlers import BaseRouteHandler
from litestar.openapi import OpenAPIConfig
from litestar.openapi.plugins import JsonRenderPlugin
from litestar.routes import HTTPRoute

from loramux.app.api.http.errors import ProblemDetails, details

Types = Sequence[Any]
API_VERSION = "1"
UPLOAD = {
    "type": "object",
    "properties": {"files": {"type": "array", "items": {"contentMediaType": "application/octet-stream"}}},
}


def documented(
    takes: Types = (),
    gives: Types = (),
    streams: bool = False,
    errors: Types = (),
    uploads: bool = False,
    archives: bool = False,
) -> dict[str, Any]:
    """For a route's `opt`: the types of its bodies, of replies that it writes itself, and of `answer_as` errors."""
    return {
        "takes": takes,
        "gives": gives,
        "streams": streams,
        "errors": errors,
        "uploads": uploads,
        "archives": archives,
    }


class CompletedSchema(JsonRenderPlugin):
    def render(self, request: Request[Any, Any, Any], openapi_schema: dict[str, Any]) -> bytes:
        components = openapi_schema["components"]
        for route in request.app.routes:
            if isinstance(route, HTTPRoute):
                for method, operation in openapi_schema["paths"].get(route.path_format, {}).items():
                    complete(operation, route.route_handler_map[method.upper()][0].opt, components["schemas"])
        components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        openapi_schema["security"] = [{"key": []}, {}]
        # Litestar writes a union as `oneOf`, which refuses a value that fits two of its members.
        return msgspec.json.encode(openapi_schema).replace(b'"oneOf":', b'"anyOf":')


def complete(operation: dict[str, Any], opt: dict[str, Any], known: dict[str, Any]) -> None:
    def content(types: Types, media_type: str = "application/json") -> dict[str, Any]:
        if not types:
            return {}
        schemas, components = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
        known.update(components)
        return {media_type: {"schema": {"anyOf": schemas} if len(schemas) > 1 else schemas[0]}}

    route, responses = documented() | opt, operation["responses"]
    if route["takes"]:
        upload = {"multipart/form-data": {"schema": UPLOAD}} if route["uploads"] else {}
        operation["requestBody"] = {"required": True, "content": content(route["takes"]) | upload}
    if route["gives"] or route["streams"]:
        events: dict[str, Any] = {"text/event-stream": {}} if route["streams"] else {}
        responses["200"] = {"description": "The reply.", "content": content(route["gives"]) | events}
    if route["archives"]:
        responses["200"]["content"]["application/x-tar"] = {}
    if route["uploads"]:
        responses["201"] = responses["200"] | {"description": "The id is new."}
    errors = [get_type_hints(opt.get("shape", details))["return"], *route["errors"]]
    problems = [error for error in errors if isinstance(error, type) and issubclass(error, ProblemDetails)]
    others = [error for error in errors if error not in problems]
    responses.pop("400", None)  # Litestar's own shape, which is never sent
    responses["default"] = {
        "description": "What went wrong.",
        "content": content(problems, "application/problem+json") | content(others),
    }


async def refuse_other_pages(connection: ASGIConnection[Any, Any, Any, Any], handler: BaseRouteHandler) -> None:
    """Litestar would answer /schema/swagger and the like with an HTML page of its own."""
    if connection.path_params:
        raise NotFoundException


def openapi_config() -> OpenAPIConfig:
    router = Router("/schema", route_handlers=[], include_in_schema=False, guards=[refuse_other_pages])
    return OpenAPIConfig(
        "loramux", API_VERSION, use_handler_docstrings=True, render_plugins=[CompletedSchema()], openapi_router=router
    )
