"""Embeddings and scores as requests ask for them, and as the model's defaults complete them."""

import math
from typing import Any, Literal

import numpy as np
from msgspec import Struct

from loramux.app.common.errors import Problem
from loramux.app.common.heads import Head
from loramux.app.common.messages import Pooling
from loramux.app.tokenizer.sentence_layers import Layer, Vector, normalize

# `score` is `classify` with a single label, and `entities` is `token_classify` by a head that was trained for it.
Task = Literal["embed", "classify", "score", "token_classify", "entities"]


class Query(Struct):
    """The first half of a pair. The request's input is the document."""

    text: str | list[int]
    instruction: str | None = None
    template_kwargs: dict[str, Any] = {}
    max_tokens: int | None = None  # None and 0 leave it whole
    max_document_tokens: int | None = None


class PoolingParams(Struct, kw_only=True):
    """What to make of a prompt's hidden states. None is the model's default."""

    task: Task | None = "embed"
    use_activation: bool | None = None  # an embedding is normalized, and scores go through their head's activation
    prompt_name: str | None = None  # of one of the model's saved prompts
    max_tokens: int | None = None  # the input is cut to so many, or with -1 to the context
    truncation_side: Literal["left", "right"] | None = None

    # For scores.
    query: Query | None = None
    step_tag_id: int | None = None  # of each token's scores, only this token's are wanted
    head: Head | None = None  # known once the adapter's version is

    # For an embedding.
    method: Literal["last", "mean"] | None = None
    dimensions: int | None = None  # only so many of the first are kept, before normalizing

    # Only a sentence-transformers model sets these.
    start: int = 0  # the tokens before it are left out of the mean
    by_root: bool = False  # the sum is divided by the square root of the count
    layers: tuple[Layer, ...] = ()
    truncate_dim: int | None = None  # only so many of the first are kept, after normalizing

    @property
    def each_token(self) -> bool:
        return self.task in ("token_classify", "entities")

    def for_engine(self, ids: list[int]) -> Pooling:
        head, end = self.head, len(ids)
        if head is None:
            return Pooling(self.start if self.method == "mean" else end - 1, end)
        if self.each_token:
            return Pooling(0, end, score_head=True)
        # As in transformers: the last token that is not the pad token, or the first if all are.
        last = next((n for n in reversed(range(end)) if ids[n] != head.pad_token_id), 0)
        return Pooling(last, last + 1, score_head=not head.token_ids, logits_of=head.token_ids)


def shape_embedding(pooled: Vector, pooling: PoolingParams, tokens: int) -> Vector:
    with np.errstate(all="ignore"):
        vector = pooled * np.float32(math.sqrt(tokens - pooling.start) if pooling.by_root else 1)
        for layer in pooling.layers:
            vector = layer(vector)
    if not np.isfinite(vector).all():
        raise Problem("no_valid_embedding", "The adapter's modules overflow on this input. Check their weights.")
    vector = vector[: pooling.dimensions]
    return (normalize(vector) if pooling.use_activation else vector)[: pooling.truncate_dim]
