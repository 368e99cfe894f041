"""TGI's and LoRAX's routes."""

from litestar import Router, get, post
from litestar.types import ASGIApp
from msgspec import Struct

from loramux.app.api.http.body import AnyRequest, decode_json, read_body, read_json
from loramux.app.api.http.errors import errors_as
from loramux.app.api.http.reply import finished, reply
from loramux.app.api.http.schema import documented
from loramux.app.api.protocols.tgi.bodies import EmbedBody, TGIBody, translate, translate_embed
from loramux.app.api.protocols.tgi.errors import error_body, tgi_statuses
from loramux.app.api.protocols.tgi.writer import TGIReply, TGIWriter
from loramux.app.api.serving.service import Service


class EmbedReply(Struct):
    embeddings: list[float]


class TGIInfo(Struct, kw_only=True):
    model_id: str
    max_concurrent_requests: int
    max_best_of: int
    max_stop_sequences: int
    max_input_tokens: int
    max_input_length: int  # the same, by LoRAX's name
    max_total_tokens: int
    router: str = "loramux"


async def generate(
    service: Service, request: AnyRequest, content: bytes, streamed: bool = False, listed: bool = False
) -> ASGIApp:
    with tgi_statuses():
        body = decode_json(content, TGIBody)
        stream = streamed or bool(body.stream)
        generation = await service.generate([translate(body, stream, service.settings)])
        return await reply(TGIWriter(generation, body, listed), stream, request.receive)


def tgi_router(service: Service) -> Router:
    settings = service.settings

    @post("/", status_code=200, opt=documented([TGIBody], [list[TGIReply]], streams=True))
    async def generate_listed(request: AnyRequest) -> ASGIApp:
        """TGI's and LoRAX's generation, as their clients call it. A whole reply is a list of one."""
        return await generate(service, request, await read_body(request, settings), listed=True)

    @post("/generate_stream", status_code=200, opt=documented([TGIBody], streams=True))
    async def generate_stream(request: AnyRequest) -> ASGIApp:
        """TGI's and LoRAX's stream."""
        return await generate(service, request, await read_body(request, settings), streamed=True)

    @post("/embed", status_code=200, opt=documented([EmbedBody]))
    async def embed(request: AnyRequest) -> EmbedReply:
        """LoRAX's embedding: the last token's hidden state, normalized."""
        with tgi_statuses():
            body = await read_json(request, EmbedBody, settings)
            generation = await service.generate([translate_embed(body, settings)])
        return EmbedReply((await finished(generation, request.receive))[0].embedding.tolist())

    @get("/info")
    async def info() -> TGIInfo:
        """The base model's name and the limits, as TGI and LoRAX give them."""
        return TGIInfo(
            model_id=settings.served_model_name,
            max_concurrent_requests=settings.max_queue,
            max_best_of=settings.max_choices,
            max_stop_sequences=settings.max_stop_strings,
            max_input_tokens=service.max_context - 1,
            max_input_length=service.max_context - 1,
            max_total_tokens=service.max_context,
        )

    return Router("/", route_handlers=[generate_listed, generate_stream, embed, info], opt=errors_as(error_body))
