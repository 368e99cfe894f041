"""Copies between host and device that make neither wait."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(values: NDArray[Any], device: torch.device) -> Tensor:
    """A copy from pageable memory would wait for the running step. Torch keeps the pinned block until it is read."""
    tensor = torch.from_numpy(values)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def download(tensor: Tensor) -> Tensor:
    """Into pinned memory, which may be read once an event recorded after this call has passed."""
    return tensor.to("cpu", non_blocking=True)
