"""SGLang's routes beside /generate."""

from typing import Annotated

from litestar import Router, get, post
from litestar.types import ASGIApp
from msgspec import Meta, Struct

from loramux.app.api.auth.access import ADMIN, OPEN
from loramux.app.api.http.body import AnyRequest, read_json
from loramux.app.api.http.errors import errors_as
from loramux.app.api.http.reply import finished, reply
from loramux.app.api.http.schema import documented
from loramux.app.api.protocols.sglang.bodies import SGLangInput, read_generate, translate
from loramux.app.api.protocols.sglang.errors import error_body
from loramux.app.api.protocols.sglang.writer import SGLangWriter
from loramux.app.api.protocols.shared.target import LoraName
from loramux.app.api.serving.adapters import Adapters
from loramux.app.api.serving.pooling import PoolingParams
from loramux.app.api.serving.request import GenerationRequest, Options
from loramux.app.api.serving.service import Service
from loramux.app.common.errors import Problem
from loramux.app.registry.views import AdapterRecord

LISTED = 100  # `loaded_adapters` names this many at most, so that loading costs the same with thousands


class LoadBody(LoraName):
    lora_path: str
    pinned: bool | None = None
    lora_id: None = None


class UnloadBody(LoraName):
    lora_id: None = None


class UpdateReply(Struct):
    success: bool
    error_message: str
    loaded_adapters: dict[str, str]


class EncodeBody(SGLangInput):
    dimensions: Annotated[int, Meta(ge=1)] | None = None


class EncodedInfo(Struct):
    id: str
    prompt_tokens: int


class Encoded(Struct):
    embedding: list[float]
    meta_info: EncodedInfo


class ModelInfo(Struct):
    model_path: str
    tokenizer_path: str
    is_generation: bool


async def generate(service: Service, request: AnyRequest, content: bytes) -> ASGIApp:
    body = read_generate(content)
    generation = await service.generate(translate(body, service.settings))
    return await reply(SGLangWriter(generation, body), body.stream, request.receive)


def sglang_routers(service: Service) -> list[Router]:
    settings = service.settings

    async def loaded(adapters: Adapters, *changed: AdapterRecord) -> UpdateReply:
        records = [*(await adapters.page(limit=LISTED)).adapters, *changed]
        return UpdateReply(True, "", {record.id: f"{record.id}@{record.version}" for record in records})

    def refuse(problem: Problem) -> UpdateReply:
        return UpdateReply(False, problem.detail, {})

    @post("/load_lora_adapter", status_code=200, opt=documented([LoadBody]))
    async def load_lora_adapter(request: AnyRequest) -> UpdateReply:
        """SGLang's way to register an adapter. Loading a name again makes its next version."""
        body = await read_json(request, LoadBody, settings)
        adapters = service.adapters()
        record = await adapters.load(body.lora_name, body.lora_path, body.pinned)
        return await loaded(adapters, record)

    @post("/unload_lora_adapter", status_code=200, opt=documented([UnloadBody]))
    async def unload_lora_adapter(request: AnyRequest) -> UpdateReply:
        """SGLang's way to stop serving an adapter. Versions that came by PUT stay in the store."""
        adapters = service.adapters()
        await adapters.unload((await read_json(request, UnloadBody, settings)).lora_name)
        return await loaded(adapters)

    @post("/encode", status_code=200, opt=documented([EncodeBody]))
    async def encode(request: AnyRequest) -> Encoded | list[Encoded]:
        """SGLang's embeddings: the last token's hidden state, normalized."""
        body = await read_json(request, EncodeBody, settings)
        pooling, user = PoolingParams(dimensions=body.dimensions), body.target(settings.served_model_name)["user"]
        requests = [
            GenerationRequest(
                input=input, adapters=adapters, user=user, options=Options(priority=body.priority), pooling=pooling
            )
            for input, adapters in body.prompts(settings)
        ]
        generation = await service.generate(requests)
        replies = [
            Encoded(choice.embedding.tolist(), EncodedInfo(id, len(choice.prompt.input_ids)))
            for choice, id in zip(await finished(generation, request.receive), body.reply_ids(generation), strict=True)
        ]
        return replies if body.batched else replies[0]

    @get(["/model_info", "/get_model_info"])
    async def model_info() -> ModelInfo:
        """The base model's name, as SGLang's clients ask for it."""
        return ModelInfo(settings.served_model_name, settings.served_model_name, is_generation=True)

    @get("/health_generate", opt=OPEN)
    async def health_generate() -> dict[str, str]:
        """SGLang's name for /ready."""
        service.check_ready()
        return {"status": "ready"}

    return [
        Router("/", route_handlers=[load_lora_adapter, unload_lora_adapter], opt=ADMIN | errors_as(refuse)),
        Router("/", route_handlers=[encode, model_info, health_generate], opt=errors_as(error_body)),
    ]
