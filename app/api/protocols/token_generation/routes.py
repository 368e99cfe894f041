"""The route for tokens in and tokens out."""

from litestar import Router, post
from litestar.types import ASGIApp

from loramux.app.api.http.body import AnyRequest, read_json
from loramux.app.api.http.errors import errors_as
from loramux.app.api.http.reply import reply
from loramux.app.api.http.schema import documented
from loramux.app.api.protocols.openai.errors import error_body, openai_codes
from loramux.app.api.protocols.token_generation.body import TokensBody, translate
from loramux.app.api.protocols.token_generation.writer import TokensReply, TokensWriter
from loramux.app.api.serving.service import Service


def token_generation_router(service: Service) -> Router:
    settings = service.settings

    @post("/inference/v1/generate", status_code=200, opt=documented([TokensBody], [TokensReply], streams=True))
    async def generate_tokens(request: AnyRequest) -> ASGIApp:
        """vLLM's route for trainers: token ids in, and token ids out, with their logprobs and their version."""
        body = await read_json(request, TokensBody, settings)
        with openai_codes():
            generation = await service.generate([translate(body, settings)])
        return await reply(
            TokensWriter(generation, body, settings.served_model_name), bool(body.stream), request.receive
        )

    return Router("/", route_handlers=[generate_tokens], opt=errors_as(error_body))
