"""What vLLM's replies with scores have in common."""

import time
from typing import Generic, Literal, TypeVar

from msgspec import UNSET, Struct, UnsetType

from loramux.app.api.protocols.native import AdapterVersion, adapter_version
from loramux.app.api.serving.generation import Generation

T = TypeVar("T")


class CachedPromptTokens(Struct):
    cached_tokens: int


class ScoringUsage(Struct):
    prompt_tokens: int
    total_tokens: int
    completion_tokens: int
    prompt_tokens_details: CachedPromptTokens


class ScoredList(Struct, Generic[T], kw_only=True):
    """One item for each input, in their order."""

    id: str
    object: Literal["list"] = "list"
    created: int
    model: str
    adapter: AdapterVersion | None
    labels: tuple[str, ...] | UnsetType = UNSET  # the names of an item's scores. An embedding has none
    data: list[T]
    usage: ScoringUsage


def usage_of(generation: Generation) -> ScoringUsage:
    tokens = sum(len(prompt.input_ids) for prompt in generation.prompts)
    return ScoringUsage(tokens, tokens, 0, CachedPromptTokens(sum(each.cached_tokens for each in generation.choices)))


def listed(data: list[T], prefix: str, generation: Generation, model: str) -> ScoredList[T]:
    pooling = generation.prompts[0].request.pooling
    return ScoredList(
        id=f"{prefix}-{generation.id}",
        created=int(time.time()),
        model=model,
        adapter=adapter_version(generation.prompts[0]),
        labels=pooling.head.labels if pooling and pooling.head else UNSET,
        data=data,
        usage=usage_of(generation),
    )
