"""The linear layers and the attention that stand in for those of transformers' towers.

They take their rows in runs, between any two of which an image can pause, and the linear layers apply its adapter.
"""

from collections.abc import Iterator
from contextvars import ContextVar
from itertools import groupby, pairwise
from typing import Any

from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface

from loramux.base_model.vision.interface import ModuleUpdate, ModuleUpdates
from loramux.base_model.vision.pausing import Pause

# To an implementation with "flash" in its name, a tower gives its windows' bounds, and builds no mask of all patches.
ATTENTION = "loramux_flash"
MOST_ROWS = 16384  # of a run, which bounds the memory for its result
MOST_RUNS = 500  # of a piece. Small ones cost the host's time, not the device's


class ImagePass:
    """One image on its way through the tower."""

    def __init__(self, updates: ModuleUpdates, flops: float, pause: Pause) -> None:
        """It pauses whenever it has done so many operations."""
        self.updates, self._flops, self._pause, self._spent = updates, flops, pause, 0.0
        self._windows: dict[Tensor, list[int]] = {}

    def runs(self, rows: int, flops_each: int) -> Iterator[slice]:
        step = max(int(min(self._flops / flops_each, MOST_ROWS)), 1)
        for start in range(0, rows, step):
            yield slice(start, start + step)
            self._spent += max(min(step, rows - start) * flops_each, self._flops / MOST_RUNS)
            if self._spent >= self._flops:
                self._spent = 0.0
                self._pause()

    def window_lengths(self, bounds: Tensor) -> list[int]:
        if bounds not in self._windows:  # host-device sync, once for all layers
            self._windows[bounds] = [end - start for start, end in pairwise(bounds.tolist())]
        return self._windows[bounds]


CURRENT: ContextVar[ImagePass] = ContextVar("image pass")  # transformers gives a linear layer only its input


def linear_forward(name: str, module: Any, x: Tensor) -> Tensor:
    current, rows = CURRENT.get(), x.reshape(-1, x.shape[-1])
    y = rows.new_empty(len(rows), len(module.weight))
    for run in current.runs(len(rows), 2 * module.weight.numel()):
        update = current.updates.get(name, ModuleUpdate())  # for each run, as the adapter may move during a pause
        y[run] = functional.linear(rows[run], module.weight if update.weight is None else update.weight, module.bias)
        update.apply(rows[run], y[run])
    return y.view(*x.shape[:-1], -1)


def convolution_forward(name: str, module: Any, x: Tensor) -> Tensor:
    """Its windows do not overlap, so it is a GEMM, which needs no kernel for each size of image."""
    axes = len(module.kernel_size)
    for axis, size in enumerate(module.kernel_size, 2):
        x = x.unfold(axis, size, size)
    return linear_forward(name, module, x.movedim(1, 1 + axes).flatten(1 + axes)).movedim(-1, 1)


def attention_forward(
    module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor | None, *, scaling: float,
    cu_seq_lens_q: Tensor | None = None, **_: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    """From [1, heads, patches, head size] to [1, patches, heads, head size]. A patch sees all of its window."""
    current, (heads, patches, width), end = CURRENT.get(), q.shape[1:], 0
    out = q.new_empty(1, patches, heads, width)
    for length, equal in groupby([patches] if cu_seq_lens_q is None else current.window_lengths(cu_seq_lens_q)):
        own = slice(end, end := end + length * len(list(equal)))  # neighbouring windows of one length run as a batch
        queries, keys, values = (x[0, :, own].unflatten(1, (-1, length)).transpose(0, 1) for x in (q, k, v))
        into = out[0, own].unflatten(0, (-1, length)).transpose(1, 2)
        for run in current.runs(length, 4 * queries.numel()):
            with sdpa_kernel(SDPBackend.FLASH_ATTENTION):  # cuDNN's would be compiled for each size of image
                into[:, :, run] = functional.scaled_dot_product_attention(
                    queries[:, :, run], keys, values, scale=scaling, enable_gqa=k.shape[1] < heads
                )
    return out, None


AttentionInterface.register(ATTENTION, attention_forward)
