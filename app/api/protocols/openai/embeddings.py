"""POST /v1/embeddings."""

import base64
from typing import Annotated, Literal

from msgspec import Meta, Struct

from loramux.app.api.protocols.native import AdapterVersion, adapter_version
from loramux.app.api.protocols.openai.models import Named
from loramux.app.api.protocols.shared.fields import Ignored, Prompts, Salt, Unsupported, batch, refuse_unsupported
from loramux.app.api.serving.choice import Choice
from loramux.app.api.serving.pooling import PoolingParams
from loramux.app.api.serving.request import GenerationRequest, Options, Priority
from loramux.app.common.settings import Settings


class EmbeddingBody(Named, kw_only=True):
    input: Prompts
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, Meta(ge=1)] | None = None
    pooling: Literal["last", "mean"] | None = None
    normalize: bool | None = None
    prompt_name: str | None = None  # of a prompt that sentence-transformers saved

    # vLLM's and SGLang's
    use_activation: bool | None = None  # its later name for `normalize`
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None
    truncation_side: Literal["left", "right"] | None = None
    cache_salt: Salt | None = None
    request_id: Ignored = None
    rid: Ignored = None
    priority: Priority | None = None
    embed_dtype: Unsupported = "float32"


class Embedding(Struct, kw_only=True):
    object: Literal["embedding"] = "embedding"
    index: int
    embedding: list[float] | str


class EmbeddingUsage(Struct):
    prompt_tokens: int
    total_tokens: int


class EmbeddingList(Struct, kw_only=True):
    object: Literal["list"] = "list"
    data: list[Embedding]
    model: str
    adapter: AdapterVersion | None
    usage: EmbeddingUsage


def translate(body: EmbeddingBody, settings: Settings) -> list[GenerationRequest]:
    refuse_unsupported(body)
    given = [each for each in (body.normalize, body.use_activation) if each is not None]
    pooling = PoolingParams(
        method=body.pooling,
        normalize=all(given) if given else None,
        dimensions=body.dimensions,
        prompt_name=body.prompt_name,
        max_tokens=body.truncate_prompt_tokens,
        truncation_side=body.truncation_side,
    )
    return [
        GenerationRequest(
            input=text,
            **body.target(settings.served_model_name),
            options=Options(cache_salt=body.cache_salt, priority=body.priority),
            add_special_tokens=body.add_special_tokens is not False,
            pooling=pooling,
        )
        for text in batch(body.input, "input", settings)
    ]


def spelt(choice: Choice, format: str | None) -> list[float] | str:
    vector = choice.embedding.astype("<f4")
    return base64.b64encode(vector.tobytes()).decode() if format == "base64" else vector.tolist()


def answer(choices: list[Choice], body: EmbeddingBody, base: str) -> EmbeddingList:
    tokens = sum(len(choice.prompt.input_ids) for choice in choices)
    return EmbeddingList(
        data=[Embedding(index=choice.index, embedding=spelt(choice, body.encoding_format)) for choice in choices],
        model=body.model or base,
        adapter=adapter_version(choices[0].prompt),
        usage=EmbeddingUsage(tokens, tokens),
    )
