"""The routes for tokens in and tokens out."""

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

SHAPES = documented([TokensBody], [TokensReply], streams=True)


def token_generation_router(service: Service) -> Router:
    settings = service.settings

    async def generate(request: AnyRequest, body: TokensBody) -> ASGIApp:
        with openai_codes():
            generation = await service.generate([translate(body, settings)])
        writer = TokensWriter(generation, body, settings.served_model_name)
        return await reply(writer, bool(body.stream), request.receive)

    @post("/inference/v1/generate", status_code=200, opt=SHAPES)
    async def generate_tokens(request: AnyRequest) -> ASGIApp:
        """vLLM's route for trainers: token ids in, and token ids out, with their logprobs and their version."""
        return await generate(request, await read_json(request, TokensBody, settings))

    @post("/skyrl/v1/generate", status_code=200, opt=SHAPES)
    async def generate_for_skyrl(request: AnyRequest) -> ASGIApp:
        """The same, with the routed experts in the form that SkyRL reads."""
        body = await read_json(request, TokensBody, settings)
        body.sampling_params.return_routed_experts, body.sampling_params.routed_experts_format = True, "raw"
        return await generate(request, body)

    return Router("/", route_handlers=[generate_tokens, generate_for_skyrl], opt=errors_as(error_body))
