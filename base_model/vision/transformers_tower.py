"""transformers' own vision towers, with our linear layers and our attention in place of theirs.

Those two take their rows in runs, between any two of which an image can pause, and the linear layers apply its adapter.
What else the adapter replaces, such as a norm, is copied over the base's weight for as long as a piece runs.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from itertools import groupby, pairwise
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface

from loramux.base_model.transformers_backend.loading import derive_buffers
from loramux.base_model.vision.features import image_features, keeps_every_layer
from loramux.base_model.vision.interface import Image, ModuleUpdate, ModuleUpdates
from loramux.base_model.vision.modules import skeleton_modules, tower_skeleton
from loramux.base_model.vision.pausing import Pause, in_pieces
from loramux.base_model.vision.weights import TowerWeights

# To an implementation with "flash" in its name, a tower gives its windows' bounds, and builds no mask of all patches.
ATTENTION = "loramux_flash"
MOST_ROWS = 16384  # of a run, which bounds the memory for its result
MOST_RUNS = 500  # of a piece. Small ones cost the host's time, not the device's


class _ImagePass:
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


_PASS: ContextVar[_ImagePass] = ContextVar("image pass")  # transformers gives a linear layer only its input


class TransformersTower:
    """The `Tower` of every type that has none of our own. It takes images one by one."""

    at_once: int | None = 4

    def __init__(self, weights: TowerWeights, dtype: torch.dtype, device: torch.device) -> None:
        self.vision, self._modules = weights.vision, weights.modules
        # Gemma 4 moves its pixels to another range before it rounds them.
        self.pixel_dtype = torch.float32 if self.vision.model_type == "gemma4" else dtype
        self._model = model = tower_skeleton(self.vision, dtype)
        derive_buffers(model)
        self._weights, self._biases = weights.load(dtype, device)
        for name, module, attribute, (kind, _, has_bias) in list(skeleton_modules(model)):
            setattr(module, attribute, nn.Parameter(self._weights[name], requires_grad=False))
            if has_bias:
                module.bias = nn.Parameter(self._biases[name], requires_grad=False)
            if kind in ("linear", "convolution"):
                module.forward = partial(_linear if kind == "linear" else _convolution, name, module)
        AttentionInterface.register(ATTENTION, _attend)
        for module in model.to(device).modules():
            if hasattr(module, "config"):
                module.config._attn_implementation = ATTENTION

    def working_memory(self, kept: int, largest: int, whole: int, rank: int) -> int:
        """An image that has paused holds its activations. One that runs also has some of them in float32."""
        vision, patches = self.vision, self.vision.merge**2
        every_layer = vision.depth if keeps_every_layer(vision) else 0
        activations = max(8 * vision.hidden, 3 * vision.hidden + 2 * vision.intermediate) + every_layer * vision.hidden
        held = 2 * activations + 3 * self.pixel_dtype.itemsize * vision.patch_values
        pooling = 17 * largest if vision.model_type == "gemma4" else 0  # by a matrix of patches times tokens
        running = 20 * vision.hidden + 2 * vision.intermediate + 2 * rank + pooling
        return (kept * held + largest * running) * patches + (kept + 3 * largest) * vision.outputs * 2

    def encode(self, images: Sequence[Image], out: Tensor) -> None:
        sizes = [image.values[..., 0].numel() // self.vision.side**2 for image in images]
        for image, own in zip(images, out.split_with_sizes(sizes), strict=True):
            with self._replaced(image.updates):
                self._run(image, own, math.inf, None, lambda: None)

    def encode_in_pieces(self, image: Image, out: Tensor, flops: float) -> Iterator[Literal[True]]:
        stream = torch.cuda.current_stream() if out.is_cuda else None
        pieces = in_pieces(partial(self._run, image, out, flops, stream))
        while True:
            with self._replaced(image.updates):
                if not next(pieces, False):
                    return
            yield True

    @torch.inference_mode()
    def _run(self, image: Image, out: Tensor, flops: float, stream: torch.cuda.Stream | None, pause: Pause) -> None:
        """In the caller's thread or in one of its own, which has to be told the stream."""
        if stream:
            torch.cuda.set_stream(stream)
        earlier = _PASS.set(_ImagePass(image.updates, flops, pause))
        try:
            out[:, 0] = image_features(self._model, image.values, self.vision)
        finally:
            _PASS.reset(earlier)

    @contextmanager
    def _replaced(self, updates: ModuleUpdates) -> Iterator[None]:
        changes: list[tuple[Tensor, Tensor]] = []
        for name, update in updates.items():
            if self._modules[name].kind not in ("linear", "convolution"):
                changes.append((self._weights[name], update.table(self._weights[name])))
                if update.bias is not None:
                    changes.append((self._biases[name], self._biases[name] + update.bias))
        bases = [(tensor, tensor.clone()) for tensor, _ in changes]
        _assign(changes)
        try:
            yield
        finally:
            _assign(bases)


@torch.inference_mode()
def _assign(changes: list[tuple[Tensor, Tensor]]) -> None:
    for tensor, values in changes:
        tensor.copy_(values)


def _linear(name: str, module: Any, x: Tensor) -> Tensor:
    current, rows = _PASS.get(), x.reshape(-1, x.shape[-1])
    y = rows.new_empty(len(rows), len(module.weight))
    for run in current.runs(len(rows), 2 * module.weight.numel()):
        update = current.updates.get(name, ModuleUpdate())  # for each run, as the adapter may move during a pause
        y[run] = functional.linear(rows[run], module.weight if update.weight is None else update.weight, module.bias)
        update.apply(rows[run], y[run])
    return y.view(*x.shape[:-1], -1)


def _convolution(name: str, module: Any, x: Tensor) -> Tensor:
    """Its windows do not overlap, so it is a GEMM, which needs no kernel for each size of image."""
    axes = len(module.kernel_size)
    for axis, size in enumerate(module.kernel_size, 2):
        x = x.unfold(axis, size, size)
    return _linear(name, module, x.movedim(1, 1 + axes).flatten(1 + axes)).movedim(-1, 1)


def _attend(
    module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor | None, *, scaling: float,
    cu_seq_lens_q: Tensor | None = None, **_: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    """From [1, heads, patches, head size] to [1, patches, heads, head size]. A patch sees all of its window."""
    current, (heads, patches, width), end = _PASS.get(), q.shape[1:], 0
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
