"""The routes under /v1."""

from litestar import Router, get, post
from litestar.types import ASGIApp

from loramux.app.api.http.body import AnyRequest, path_after, read_json
from loramux.app.api.http.errors import errors_as
from loramux.app.api.http.reply import finished, reply
from loramux.app.api.http.schema import documented
from loramux.app.api.protocols.openai import chat, completions, embeddings
from loramux.app.api.protocols.openai.chat_writer import ChatCompletion, ChatWriter
from loramux.app.api.protocols.openai.completions_writer import Completion, CompletionWriter
from loramux.app.api.protocols.openai.errors import error_body, openai_codes
from loramux.app.api.protocols.openai.models import ModelCard, ModelList, drop_placeholder, list_models, show_model
from loramux.app.api.serving.service import Service


def openai_router(service: Service) -> Router:
    settings, base = service.settings, service.settings.served_model_name

    @post("/chat/completions", status_code=200, opt=documented([chat.ChatBody], [ChatCompletion], streams=True))
    async def chat_completions(request: AnyRequest) -> ASGIApp:
        """OpenAI's chat, with tool calls and reasoning. `model` is an adapter's id or the base's name."""
        body = await read_json(request, chat.ChatBody, settings)
        await drop_placeholder(body, service)
        with openai_codes():
            generation = await service.generate([chat.translate(body, settings)])
        return await reply(ChatWriter(generation, body, base), bool(body.stream), request.receive)

    @post("/completions", status_code=200, opt=documented([completions.CompletionBody], [Completion], streams=True))
    async def text_completions(request: AnyRequest) -> ASGIApp:
        """OpenAI's completions, of texts or token ids."""
        body = await read_json(request, completions.CompletionBody, settings)
        await drop_placeholder(body, service)
        with openai_codes():
            generation = await service.generate(completions.translate(body, settings))
        return await reply(CompletionWriter(generation, body, base), bool(body.stream), request.receive)

    @post("/embeddings", status_code=200, opt=documented([embeddings.EmbeddingBody], [embeddings.EmbeddingList]))
    async def embed(request: AnyRequest) -> embeddings.EmbeddingList:
        """OpenAI's embeddings: the last layer's hidden states, pooled."""
        body = await read_json(request, embeddings.EmbeddingBody, settings)
        with openai_codes():
            generation = await service.generate(embeddings.translate(body, settings))
        return embeddings.answer(await finished(generation, request.receive), body, base)

    @get("/models")
    async def models() -> ModelList:
        """The base model, then every adapter that this key can use."""
        return await list_models(service)

    @get("/models/{model:path}")
    async def one_model(request: AnyRequest, model: str) -> ModelCard:
        """The base model, or one adapter."""
        with openai_codes():
            return await show_model(service, path_after(request, "/models/"))

    handlers = [chat_completions, text_completions, embed, models, one_model]
    return Router("/v1", route_handlers=handlers, opt=errors_as(error_body))
