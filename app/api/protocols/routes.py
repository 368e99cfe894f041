"""The routes of every protocol, and which of them a POST /generate is in."""

from litestar import Router, post
from litestar.types import ASGIApp
from msgspec import Raw

from loramux.app.api.http.body import AnyRequest, decode_json, read_body
from loramux.app.api.http.errors import answer_as
from loramux.app.api.http.reply import reply
from loramux.app.api.http.schema import documented
from loramux.app.api.protocols.admin import admin_router
from loramux.app.api.protocols.anthropic.routes import anthropic_router
from loramux.app.api.protocols.control import control_routers
from loramux.app.api.protocols.native import GenerateBody, GenerateReply, NativeWriter, translate
from loramux.app.api.protocols.openai.routes import openai_router
from loramux.app.api.protocols.responses.routes import responses_router
from loramux.app.api.protocols.scores.routes import scores_router
from loramux.app.api.protocols.server_info import server_info_router
from loramux.app.api.protocols.sglang import bodies as sglang_bodies
from loramux.app.api.protocols.sglang import errors as sglang_errors
from loramux.app.api.protocols.sglang import routes as sglang_routes
from loramux.app.api.protocols.sglang.writer import SGLangReply
from loramux.app.api.protocols.sleep import sleep_routers
from loramux.app.api.protocols.tgi import bodies as tgi_bodies
from loramux.app.api.protocols.tgi import errors as tgi_errors
from loramux.app.api.protocols.tgi import routes as tgi_routes
from loramux.app.api.protocols.tgi.writer import TGIReply
from loramux.app.api.protocols.token_generation.routes import token_generation_router
from loramux.app.api.protocols.tokenize import tokens_router
from loramux.app.api.protocols.tokenizer_info import tokenizer_info_router
from loramux.app.api.protocols.vllm import vllm_router
from loramux.app.api.serving.service import Service

SHAPES = documented(
    takes=[GenerateBody, sglang_bodies.SGLangBody, tgi_bodies.TGIBody],
    gives=[GenerateReply, list[GenerateReply], SGLangReply, list[SGLangReply], TGIReply],
    streams=True,
    errors=[sglang_errors.SGLangError, tgi_errors.TGIError],
)


def protocol_routers(service: Service) -> list[Router]:
    @post("/generate", status_code=200, opt=SHAPES)
    async def generate(request: AnyRequest) -> ASGIApp:
        """Generate with the base model, an adapter or a mix. A body with SGLang's or TGI's fields gets their reply."""
        content = await read_body(request, service.settings)
        names = decode_json(content, dict[str, Raw]).keys()
        if names.isdisjoint(("prompt", "messages")):
            if not names.isdisjoint(sglang_bodies.OWN_FIELDS):
                answer_as(request, sglang_errors.error_body)
                return await sglang_routes.generate(service, request, content)
            if not names.isdisjoint(tgi_bodies.OWN_FIELDS):
                answer_as(request, tgi_errors.error_body)
                return await tgi_routes.generate(service, request, content)
        body = decode_json(content, GenerateBody)
        generation = await service.generate([translate(body, service.settings)])
        return await reply(NativeWriter(generation, body), bool(body.stream), request.receive)

    return [
        admin_router(service),
        Router("/", route_handlers=[generate]),
        openai_router(service),
        responses_router(service),
        anthropic_router(service),
        scores_router(service),
        vllm_router(service),
        server_info_router(service),
        *control_routers(service),
        *sleep_routers(service),
        *sglang_routes.sglang_routers(service),
        tgi_routes.tgi_router(service),
        tokens_router(service),
        tokenizer_info_router(service),
        token_generation_router(service),
    ]
