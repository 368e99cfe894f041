"""The routes of every protocol, and which of them a POST /generate is in."""

from litestar import Router, post
from litestar.types import ASGIApp
from msgspec import Raw

from loramux.app.api.auth.callers import caller
from loramux.app.api.http.body import AnyRequest, decode_json, read_body
from loramux.app.api.http.errors import answer_as
from loramux.app.api.http.reply import reply
from loramux.app.api.http.schema import documented
from loramux.app.api.protocols import native
from loramux.app.api.protocols.openai.routes import openai_router
from loramux.app.api.protocols.sglang import generate as sglang
from loramux.app.api.protocols.sglang.routes import sglang_routers
from loramux.app.api.protocols.tgi import bodies as tgi_bodies
from loramux.app.api.protocols.tgi import errors as tgi_errors
from loramux.app.api.protocols.tgi import routes as tgi_routes
from loramux.app.api.protocols.tgi.writer import TGIReply
from loramux.app.api.protocols.tokenize import tokens_router
from loramux.app.api.protocols.vllm import vllm_router
from loramux.app.api.serving.service import Service

SHAPES = documented(
    takes=[native.GenerateBody, sglang.SGLangBody, tgi_bodies.TGIBody],
    gives=[
        native.GenerateReply,
        list[native.GenerateReply],
        sglang.SGLangReply,
        list[sglang.SGLangReply],
        TGIReply,
    ],
    streams=True,
    errors=[sglang.SGLangError, tgi_errors.TGIError],
)


def protocol_routers(service: Service) -> list[Router]:
    settings = service.settings

    @post("/generate", status_code=200, opt=SHAPES)
    async def generate(request: AnyRequest) -> ASGIApp:
        """Generate with the base model, an adapter or a mix. A body with SGLang's or TGI's fields gets their reply."""
        content = await read_body(request, settings)
        names = decode_json(content, dict[str, Raw]).keys()
        if names.isdisjoint(("prompt", "messages")):
            if not names.isdisjoint(sglang.OWN_FIELDS):
                answer_as(request, sglang.error_body)
                theirs = sglang.read_generate(content)
                generation = await service.generate(sglang.translate(theirs, settings), caller(request))
                return await reply(generation, sglang.SGLangWriter(generation, theirs), theirs.stream, request.receive)
            if not names.isdisjoint(tgi_bodies.OWN_FIELDS):
                answer_as(request, tgi_errors.error_body)
                return await tgi_routes.generate(service, request, content)
        body = decode_json(content, native.GenerateBody)
        generation = await service.generate([native.translate(body, settings)], caller(request))
        return await reply(generation, native.NativeWriter(generation, body), bool(body.stream), request.receive)

    return [
        Router("/", route_handlers=[generate]),
        openai_router(service),
        vllm_router(service),
        *sglang_routers(service),
        tgi_routes.tgi_router(service),
        tokens_router(service),
    ]
