"""The routes under /v1/messages."""

from litestar import Router, post
from litestar.types import ASGIApp
from msgspec import Struct

from loramux.app.api.http.body import AnyRequest, read_json
from loramux.app.api.http.errors import errors_as
from loramux.app.api.http.reply import reply
from loramux.app.api.http.schema import documented
from loramux.app.api.protocols.anthropic.body import CountBody, MessagesBody, translate
from loramux.app.api.protocols.anthropic.errors import error_body
from loramux.app.api.protocols.anthropic.writer import MessageReply, MessagesWriter
from loramux.app.api.protocols.openai.errors import openai_codes
from loramux.app.api.protocols.tokenize import count_tokens
from loramux.app.api.serving.service import Service


class TokenCount(Struct):
    input_tokens: int


def anthropic_router(service: Service) -> Router:
    settings = service.settings

    @post("/", status_code=200, opt=documented([MessagesBody], [MessageReply], streams=True))
    async def create_message(request: AnyRequest) -> ASGIApp:
        """Anthropic's Messages API. `model` is an adapter's id or the base's name."""
        body = await read_json(request, MessagesBody, settings)
        with openai_codes():
            generation = await service.generate([translate(body, settings)])
        writer = MessagesWriter(generation, body, settings.served_model_name)
        return await reply(writer, bool(body.stream), request.receive)

    @post("/count_tokens", status_code=200, opt=documented([CountBody]))
    async def count_message_tokens(request: AnyRequest) -> TokenCount:
        """The number of tokens in the prompt that this body would get."""
        body = await read_json(request, CountBody, settings)
        return TokenCount(await count_tokens(service, translate(body, settings)))

    return Router("/v1/messages", route_handlers=[create_message, count_message_tokens], opt=errors_as(error_body))
