"""The arrays that come with a reply's tokens, in the forms that protocols give them."""

import base64
import io
from typing import Any, cast

import msgspec
import numpy as np
from msgspec import UNSET, Raw, Struct, UnsetType
from numpy.typing import NDArray

from loramux.app.api.serving.choice import Choice
from loramux.app.common.messages import IMPOSSIBLE, Logprob


class RawExperts(Struct):
    """Routed experts, as prime-rl's and SkyRL's own servers send them. prime-rl expects `data` to come first."""

    data: str  # base64
    shape: tuple[int, ...]
    start: int
    dtype: str


def npy_base64(array: NDArray[Any]) -> str:
    """As vLLM sends an array: a whole .npy file, which has the shape and the type."""
    np.save(file := io.BytesIO(), array, allow_pickle=False)
    return base64.b64encode(file.getbuffer()).decode()


def sampling_mask(score: Logprob) -> list[int]:
    """Already as JSON, since a whole reply's masks would take ten times their bytes as Python's integers."""
    return cast("list[int]", Raw(msgspec.json.encode(np.frombuffer(score.sampling_mask, np.int32).tolist())))


def named_logprobs(score: Logprob) -> list[float]:
    """Those of the ids that the request named for this position, in its order."""
    logprobs: list[float] = np.frombuffer(score.named, np.float32).clip(min=IMPOSSIBLE).tolist()
    return logprobs


def experts_as_npy(choice: Choice) -> str | UnsetType:
    """vLLM's form."""
    return UNSET if (experts := choice.routed_experts) is None else npy_base64(experts)


def experts_as_int32(choice: Choice) -> str | None:
    """SGLang's form, whose reader must know the shape."""
    return None if (experts := choice.routed_experts) is None else _base64(experts.astype(np.int32))


def experts_as_raw(choice: Choice) -> RawExperts | UnsetType:
    """SkyRL takes only the narrowest of its types that holds the values."""
    if (experts := choice.routed_experts) is None or not choice.prompt.routed:
        return UNSET
    dtype = "uint8" if experts.max(initial=0) < 256 else "int16"
    return RawExperts(_base64(experts.astype(dtype)), experts.shape, choice.prompt.routed.start, dtype)


def _base64(array: NDArray[Any]) -> str:
    return base64.b64encode(array.tobytes()).decode()
