"""The routes under /admin/adapters."""

import re
from collections.abc import AsyncIterator
from typing import Annotated

from litestar import Response, Router, delete, get, put
from litestar.exceptions import InternalServerException
from litestar.params import Parameter
from msgspec import Meta, Struct

from loramux.app.api.auth.access import ADMIN
from loramux.app.api.http.body import AnyRequest, client_timeout, path_after, read_json
from loramux.app.api.http.schema import documented
from loramux.app.api.serving.context import current_context
from loramux.app.api.serving.service import Service
from loramux.app.common.errors import Problem, invalid
from loramux.app.common.settings import Settings
from loramux.app.registry.sources.limits import too_large
from loramux.app.registry.sources.upload import FRAMING
from loramux.app.registry.views import AdapterDetail, AdapterPage, AdapterRecord

MAX_PAGE = 1000
_TAG = re.compile(r'\*|"([^"]*)"|([0-9]+)')


class PutAdapter(Struct, forbid_unknown_fields=True):
    """New content from `source`, or an earlier `version` again, or only a change of `pinned`."""

    source: str | None = None
    version: Annotated[int, Meta(ge=1)] | None = None
    pinned: bool | None = None


def _if_match(request: AnyRequest) -> set[str] | None:
    values = request.headers.getall("if-match", [])
    tags = [_TAG.fullmatch(tag.strip()) for tag in ",".join(values).split(",")]
    if values and not all(tags):
        raise Problem("invalid_if_match", 'If-Match takes versions in quotes, as in "3", or *.')
    return {tag[1] or tag[0] for tag in tags if tag} if values else None


def _create_only(request: AnyRequest) -> bool:
    values = request.headers.getall("if-none-match", [])
    if any(value.strip() != "*" for value in values):
        raise Problem("invalid_if_match", "If-None-Match takes only *, which refuses an id that is registered.")
    return bool(values)


async def _body(request: AnyRequest, settings: Settings) -> AsyncIterator[bytes]:
    chunks = request.stream()
    try:
        while True:
            async with client_timeout(settings, "The upload's next bytes"):
                chunk = await anext(chunks, None)
            current_context.get().check_key()
            if chunk is None:
                return
            yield chunk
    except InternalServerException as error:  # how Litestar reports that the client has gone
        raise Problem("invalid_upload", "The connection closed during the upload. Repeat it.") from error


def admin_router(service: Service) -> Router:
    settings = service.settings

    async def change(request: AnyRequest) -> tuple[AdapterRecord, bool]:
        id, if_match, adapters = path_after(request, "/adapters/"), _if_match(request), service.adapters()
        (media_type, options), create_only = request.content_type, _create_only(request)
        if media_type.lower() == "multipart/form-data":
            if (request.content_length or 0) > settings.max_adapter_bytes + FRAMING:
                raise too_large(settings.max_adapter_bytes)
            body, boundary = _body(request, settings), options.get("boundary", "")
            return await adapters.upload(id, body, boundary, if_match, create_only)
        match await read_json(request, PutAdapter, settings):
            case PutAdapter(source=str(source), version=None, pinned=pinned):
                return await adapters.put(id, source, pinned, if_match, create_only)
            case _ if create_only:
                raise invalid("If-None-Match is for a new id. Give `source`, or upload files.")
            case PutAdapter(source=None, version=int(version), pinned=pinned):
                return await adapters.roll_back(id, version, pinned, if_match), False
            case PutAdapter(source=None, version=None, pinned=bool(pinned)):
                return await adapters.set_pinned(id, pinned, if_match), False
        raise invalid("Give either `source` or `version`, or only `pinned`, or upload files.")

    @put("/{id:path}", request_max_body_size=None, opt=documented(takes=[PutAdapter], uploads=True))
    async def put_adapter(request: AnyRequest, id: str) -> Response[AdapterRecord]:
        """Register content from {"source"} or from multipart parts named `files`, or roll back to {"version"}."""
        record, created = await change(request)
        return Response(record, status_code=201 if created else 200, headers={"ETag": f'"{record.version}"'})

    @get("/")
    async def list_adapters(
        prefix: Annotated[str, Parameter(max_length=128)] = "",
        cursor: Annotated[str, Parameter(max_length=128)] = "",
        limit: Annotated[int, Parameter(ge=1, le=MAX_PAGE)] = 100,
    ) -> AdapterPage:
        """List adapters in order of id. Pass `next` as `cursor` for the following page."""
        return await service.adapters().page(prefix, cursor, limit)

    @get("/{id:path}")
    async def get_adapter(request: AnyRequest, id: str) -> Response[AdapterDetail]:
        """Show ID or ID@VERSION, with the versions that are kept and the replicas that hold them."""
        detail = await service.adapters().describe(path_after(request, "/adapters/"))
        return Response(detail, headers={"ETag": f'"{detail.version}"'})

    @delete("/{id:path}")
    async def delete_adapter(request: AnyRequest, id: str) -> None:
        """Delete every version. Running requests finish."""
        await service.adapters().delete(path_after(request, "/adapters/"), _if_match(request))

    return Router(
        "/admin/adapters", route_handlers=[put_adapter, list_adapters, get_adapter, delete_adapter], opt=ADMIN
    )
