"""POST /v1/embeddings."""

import base64
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from loramux.app.api.protocols.native import AdapterVersion, adapter_version
from loramux.app.api.protocols.openai.pooled import PooledInputs
from loramux.app.api.protocols.shared.fields import Unsupported
from loramux.app.api.serving.choice import Choice
from loramux.app.api.serving.request import GenerationRequest
from loramux.app.common.settings import Settings


class EmbeddingBody(PooledInputs, kw_only=True):
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, Meta(ge=1)] | None = None
    pooling: Literal["last", "mean"] | None = None
    normalize: bool | None = None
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
    given = [each for each in (body.normalize, body.use_activation) if each is not None]
    asked = {"method": body.pooling, "dimensions": body.dimensions, "use_activation": all(given) if given else None}
    return [body.request(input, settings, **asked) for input in body.inputs(settings)]


def spelt(values: NDArray[np.floating], format: str | None) -> list[Any] | str:
    return base64.b64encode(values.astype("<f4").tobytes()).decode() if format == "base64" else values.tolist()


def answer(choices: list[Choice], body: EmbeddingBody, base: str) -> EmbeddingList:
    tokens = sum(len(choice.prompt.input_ids) for choice in choices)
    return EmbeddingList(
        data=[Embedding(index=each.index, embedding=spelt(each.embedding, body.encoding_format)) for each in choices],
        model=body.model or base,
        adapter=adapter_version(choices[0].prompt),
        usage=EmbeddingUsage(tokens, tokens),
    )
