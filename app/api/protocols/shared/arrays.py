"""The arrays that come with a reply's tokens, in the forms that protocols give them."""

import base64
import io
from typing import Any

import numpy as np
from numpy.typing import NDArray

from loramux.app.common.messages import IMPOSSIBLE, Logprob


def npy_base64(array: NDArray[Any]) -> str:
    """As vLLM sends an array: a whole .npy file, which has the shape and the type."""
    np.save(file := io.BytesIO(), array, allow_pickle=False)
    return base64.b64encode(file.getbuffer()).decode()


def sampling_mask(score: Logprob) -> list[int]:
    ids: list[int] = np.frombuffer(score.sampling_mask, np.int32).tolist()
    return ids


def named_logprobs(score: Logprob) -> list[float]:
    """Those of the ids that the request named for this position, in its order."""
    logprobs: list[float] = np.frombuffer(score.named, np.float32).clip(min=IMPOSSIBLE).tolist()
    return logprobs
