"""The routes under /v1/responses."""

from litestar import HttpMethod, Router, post, route
from litestar.types import ASGIApp

from loramux.app.api.http.body import AnyRequest, read_json
from loramux.app.api.http.errors import errors_as
from loramux.app.api.http.reply import reply
from loramux.app.api.http.schema import documented
from loramux.app.api.protocols.openai.errors import openai_codes
from loramux.app.api.protocols.responses.body import ResponsesBody, translate
from loramux.app.api.protocols.responses.errors import error_body
from loramux.app.api.protocols.responses.items import needs_storage
from loramux.app.api.protocols.responses.reply import InputTokens, ResponseObject
from loramux.app.api.protocols.responses.writer import ResponsesWriter
from loramux.app.api.protocols.tokenize import count_tokens
from loramux.app.api.serving.service import Service


def responses_router(service: Service) -> Router:
    settings = service.settings

    @post("/", status_code=200, opt=documented([ResponsesBody], [ResponseObject], streams=True))
    async def create_response(request: AnyRequest) -> ASGIApp:
        """OpenAI's Responses API. Nothing is stored, so `input` has the whole conversation."""
        body = await read_json(request, ResponsesBody, settings)
        with openai_codes():
            generation = await service.generate([translate(body, settings)])
        writer = ResponsesWriter(generation, body, settings.served_model_name)
        return await reply(writer, bool(body.stream), request.receive)

    @post("/input_tokens", status_code=200, opt=documented([ResponsesBody]))
    async def input_tokens(request: AnyRequest) -> InputTokens:
        """The number of tokens in the prompt that this body would get."""
        body = await read_json(request, ResponsesBody, settings)
        return InputTokens(await count_tokens(service, translate(body, settings)))

    @route("/{rest:path}", http_method=[HttpMethod.GET, HttpMethod.POST, HttpMethod.DELETE], include_in_schema=False)
    async def stored_response() -> None:
        raise needs_storage("Retrieving, cancelling, compacting or deleting a response")

    handlers = [create_response, input_tokens, stored_response]
    return Router("/v1/responses", route_handlers=handlers, opt=errors_as(error_body))
