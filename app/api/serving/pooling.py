"""Embeddings as requests ask for them, and as the model's defaults complete them."""

from typing import Literal

import numpy as np
from msgspec import Struct

from loramux.app.common.errors import Problem
from loramux.app.tokenizer.sentence_layers import Layer, Vector, normalize


class PoolingParams(Struct, kw_only=True):
    """How to make one vector of a prompt. None is the model's default."""

    method: Literal["last", "mean"] | None = None
    normalize: bool | None = None
    dimensions: int | None = None  # only so many of the first are kept, before normalizing
    prompt_name: str | None = None  # of one of the model's saved prompts
    max_tokens: int | None = None  # the input is cut to so many, or with -1 to the context
    truncation_side: Literal["left", "right"] | None = None

    # Only a sentence-transformers model sets these.
    start: int = 0  # the tokens before it are left out of the mean
    scale: float = 1.0
    layers: tuple[Layer, ...] = ()
    truncate_dim: int | None = None  # only so many of the first are kept, after normalizing


def shape_embedding(pooled: Vector, pooling: PoolingParams) -> Vector:
    with np.errstate(all="ignore"):
        vector = pooled * np.float32(pooling.scale)
        for layer in pooling.layers:
            vector = layer(vector)
    if not np.isfinite(vector).all():
        raise Problem("no_valid_embedding", "The adapter's modules overflow on this input. Check their weights.")
    vector = vector[: pooling.dimensions]
    return (normalize(vector) if pooling.normalize else vector)[: pooling.truncate_dim]
