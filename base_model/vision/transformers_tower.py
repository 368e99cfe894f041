"""transformers' own vision towers, with our linear layers and our attention in place of theirs.

What an adapter replaces outside the linear layers, such as a norm, is copied over the base's weight for as long as a
piece runs.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn

from loramux.base_model.transformers_backend.loading import derive_buffers
from loramux.base_model.vision.features import image_features, keeps_every_layer
from loramux.base_model.vision.image_pass import ATTENTION, CURRENT, ImagePass, convolution_forward, linear_forward
from loramux.base_model.vision.interface import Image, ModuleUpdates
from loramux.base_model.vision.modules import skeleton_modules, tower_skeleton
from loramux.base_model.vision.pausing import Pause, in_pieces
from loramux.base_model.vision.weights import TowerWeights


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
                module.forward = partial(linear_forward if kind == "linear" else convolution_forward, name, module)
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
        earlier = CURRENT.set(ImagePass(image.updates, flops, pause))
        try:
            out[:, 0] = image_features(self._model, image.values, self.vision)
        finally:
            CURRENT.reset(earlier)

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
