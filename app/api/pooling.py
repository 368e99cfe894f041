"""Embeddings as requests ask for them."""

from typing import Literal

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from loramux.app.errors import Problem


class Pooling(Struct, kw_only=True):
    """How to make one vector of a prompt's hidden states."""

    method: Literal["last", "mean"] = "last"
    normalize: bool = True
    dimensions: int | None = None  # only so many of the first are kept, before normalizing
    start: int = 0  # the tokens before it are left out of the mean


def check_pooling(pooling: Pooling | None, width: int) -> None:
    if pooling and pooling.dimensions is not None and not 0 < pooling.dimensions <= width:
        detail = f"`dimensions` is {pooling.dimensions}, and this model's embeddings have {width}. Give 1 to {width}."
        raise Problem(400, "invalid_request", detail)


def shape_embedding(raw: bytes, pooling: Pooling) -> NDArray[np.float32]:
    vector = np.frombuffer(raw, np.float32)[: pooling.dimensions]
    length = np.linalg.norm(vector.astype(np.float64)) if pooling.normalize else 0
    return (vector / length).astype(np.float32) if length else vector
