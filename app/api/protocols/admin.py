"""The routes under /admin/adapters."""

import re
from collections.abc import AsyncIterator
from typing import Annotated, Literal, cast

from litestar import Response, Router, delete, get, put
from litestar.exceptions import InternalServerException
from litestar.params import Parameter
from litestar.response.streaming import ASGIStreamingResponse
from litestar.types import ASGIApp, Receive, Scope, Send
from msgspec import Meta, Struct

from loramux.app.api.auth.access import ADMIN
from loramux.app.api.http.body import AnyRequest, client_timeout, path_after, read_json
from loramux.app.api.http.schema import documented
from loramux.app.api.serving.context import current_context
from loramux.app.api.serving.service import Service
from loramux.app.common.errors import Problem, invalid
from loramux.app.common.settings import Settings
from loramux.app.registry.export import Archive
from loramux.app.registry.metadata import MAX_LABELS, Edits
from loramux.app.registry.sources.limits import too_large
from loramux.app.registry.sources.upload import FRAMING
from loramux.app.registry.store.records import Tagged
from loramux.app.registry.views import AdapterDetail, AdapterPage, AdapterRecord
from loramux.app.tokenizer.templates import as_files

MAX_PAGE = 1000
_ETAG = re.compile(r'\*|"([^"]*)"|([0-9.]+)')


class PutAdapter(Struct, forbid_unknown_fields=True):
    """New content from `source`, or an earlier `version` again, or neither. Null removes a tag or a label."""

    source: str | None = None
    version: Annotated[int, Meta(ge=1)] | None = None
    pinned: bool | None = None
    tags: dict[str, Tagged | None] | None = None
    labels: dict[str, str | None] | None = None


def _if_match(request: AnyRequest) -> set[str] | None:
    values = request.headers.getall("if-match", [])
    etags = [_ETAG.fullmatch(etag.strip()) for etag in ",".join(values).split(",")]
    if values and not all(etags):
        raise Problem("invalid_if_match", 'If-Match takes ETags in quotes, as in "3" or "3.1", or *.')
    return {etag[1] or etag[0] for etag in etags if etag} if values else None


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


def _export(service: Service, reference: str) -> ASGIApp:
    context = current_context.get()

    async def chunks(archive: Archive) -> AsyncIterator[bytes]:
        async for chunk in archive.chunks():
            context.check_key()
            yield chunk

    async def respond(scope: Scope, receive: Receive, send: Send) -> None:
        async with service.adapters().export(reference, as_files(service.tokenizers.base.saved_template)) as archive:
            context.check_key()
            entry = archive.entry
            headers = {
                "content-length": str(archive.size),
                "content-disposition": f'attachment; filename="{re.sub("[/:]", "_", entry.id)}@{entry.version}.tar"',
                "etag": f'"{entry.version}"',
            }
            stream = ASGIStreamingResponse(iterator=chunks(archive), headers=headers, media_type="application/x-tar")
            try:
                await stream(scope, receive, send)
            except* Problem as raised:  # the connection then closes short of its length, which every client notices
                context.refusal = cast(Problem, raised.exceptions[0]).code

    return respond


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
        given = await read_json(request, PutAdapter, settings)
        edits = Edits(given.tags or {}, given.labels or {})
        match given:
            case PutAdapter(source=str(source), version=None, pinned=pinned):
                return await adapters.put(id, source, pinned, if_match, create_only, edits)
            case _ if create_only:
                raise invalid("If-None-Match is for a new id. Give `source`, or upload files.")
            case PutAdapter(source=None, version=int(version), pinned=pinned):
                return await adapters.roll_back(id, version, pinned, if_match, edits), False
            case PutAdapter(source=None, version=None, pinned=pinned) if given != PutAdapter():
                return await adapters.amend(id, pinned, if_match, edits), False
        raise invalid("Give either `source` or `version`, or only `pinned`, `tags` or `labels`, or upload files.")

    @put("/{id:path}", request_max_body_size=None, opt=documented(takes=[PutAdapter], uploads=True))
    async def put_adapter(request: AnyRequest, id: str) -> Response[AdapterRecord]:
        """Register {"source"} or multipart parts named `files`, roll back to {"version"}, or set tags and labels."""
        record, created = await change(request)
        return Response(record, status_code=201 if created else 200, headers={"ETag": f'"{record.etag}"'})

    @get("/")
    async def list_adapters(
        prefix: Annotated[str, Parameter(max_length=128)] = "",
        cursor: Annotated[str, Parameter(max_length=128)] = "",
        limit: Annotated[int, Parameter(ge=1, le=MAX_PAGE)] = 100,
        label: Annotated[list[str] | None, Parameter(max_items=MAX_LABELS)] = None,
    ) -> AdapterPage:
        """List adapters in order of id, with each `label` (NAME=VALUE or NAME). Pass `next` as `cursor` for more."""
        return await service.adapters().page(prefix, cursor, limit, label or ())

    @get("/{id:path}", opt=documented(gives=[AdapterDetail], archives=True))
    async def get_adapter(request: AnyRequest, id: str, format: Literal["json", "tar"] = "json") -> ASGIApp:
        """Show ID, ID@VERSION or ID@TAG, with the kept versions and where they are. `tar` gives its files instead."""
        reference = path_after(request, "/adapters/")
        if format == "tar":
            return _export(service, reference)
        detail = await service.adapters().describe(reference)
        response = Response(detail, headers={"ETag": f'"{detail.etag}"'}, media_type="application/json")
        return response.to_asgi_response(None, request)

    @delete("/{id:path}")
    async def delete_adapter(request: AnyRequest, id: str) -> None:
        """Delete every version. Running requests finish."""
        await service.adapters().delete(path_after(request, "/adapters/"), _if_match(request))

    return Router(
        "/admin/adapters", route_handlers=[put_adapter, list_adapters, get_adapter, delete_adapter], opt=ADMIN
    )
