"""How the transformers backend refuses a model."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from loramux.base_model.config import ModelRejected
from loramux.base_model.loader.transformers_config import refusal

LAYERS_IN_HEAD = "it has further layers between its decoder and its head, as BERT has"
NOT_CAUSAL = "attends to later tokens too, as an encoder does"
NO_INTERFACE = "it mixes tokens by code of its own, such as ALiBi or a recurrence, and not by the attention interface"


class Unreproducible(Exception):
    """The model does something that the backend cannot. The message is a clause that says what."""


@contextmanager
def refusing(model_type: str, doing: str) -> Iterator[None]:
    """Around transformers' code, which may raise anything where it meets what it was not written for."""
    try:
        yield
    except (ModelRejected, MemoryError, torch.OutOfMemoryError):
        raise
    except Unreproducible as error:
        raise refusal(model_type, str(error)) from error
    except Exception as error:
        detail = " ".join(str(error).split())[:200].rstrip(".")
        raise refusal(model_type, f"{doing} fails with {type(error).__name__}: {detail}") from error
