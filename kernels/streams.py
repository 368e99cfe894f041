"""Side CUDA streams, for work beside the current one. Without a second stream, as on a CPU, work runs in turn."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache

import torch
from torch import Tensor

Side = torch.cuda.Stream | None
SHARING_TOKENS = 1024  # the most for which shared experts run beside routed ones. With more, each fills the card


def fork(side: Side) -> AbstractContextManager[object]:
    """What is launched within the context runs on `side`, after all that the current stream was given before this."""
    if not side:
        return nullcontext()
    side.wait_stream(torch.cuda.current_stream())
    return torch.cuda.stream(side)


def rejoin(side: Side) -> None:
    """Until this, keep alive whatever `side` reads of the current stream's tensors."""
    if side:
        torch.cuda.current_stream().wait_stream(side)


def for_shared_experts(x: Tensor) -> Side:
    return _urgent(x.device) if x.is_cuda and len(x) <= SHARING_TOKENS else None


@cache
def _urgent(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)
