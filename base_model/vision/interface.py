"""`Tower`, the interface of all vision towers, and what one is given."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from loramux.base_model.specs.vision import VisionSpec


class ModuleUpdate(NamedTuple):
    """What an adapter does to a module: its y, base bias included, becomes gain·(y + scale·B·A·x) + bias."""

    weight: Tensor | None = None  # in place of the base's
    a: Tensor | None = None  # [rank, inputs]
    b: Tensor | None = None  # [outputs, rank]
    scale: Tensor | None = None  # [1] float32
    gain: Tensor | None = None  # [outputs] float32
    bias: Tensor | None = None  # [outputs] float32

    def apply(self, x: Tensor, y: Tensor) -> None:
        if self.a is not None and self.b is not None and self.scale is not None:
            y.addmm_(functional.linear(x, self.a).mul_(self.scale), self.b.T)
        if self.gain is not None:
            y.mul_(self.gain)
        if self.bias is not None:
            y.add_(self.bias)

    def table(self, base: Tensor) -> Tensor:
        """In float32: the weight of an embedding, or of a module that takes no pair."""
        table = (base if self.weight is None else self.weight).float()
        if self.a is not None and self.b is not None and self.scale is not None:
            table = table + self.scale * (self.b.float() @ self.a.float()).T
        return table


ModuleUpdates = Mapping[str, ModuleUpdate]  # by module


class Image(NamedTuple):
    """One image's pixels, and the adapter that encodes it."""

    values: Tensor  # [height, width, CHANNELS] in `Tower.pixel_dtype`, normalized, in whole tokens
    updates: ModuleUpdates


class Tower(Protocol):
    """Turns images into the rows that stand for them in a prompt, each with its own adapter.

    `out` is [tokens, 1 + len(vision.deepstack), vision.outputs], and gets each image's tokens row by row.
    """

    vision: VisionSpec
    pixel_dtype: torch.dtype
    at_once: int | None  # the most images that `encode` should be given, if it takes them one by one

    def working_memory(self, kept: int, largest: int, whole: int, rank: int) -> int:
        """An upper estimate of the bytes in 16 bits, for `ImageLimits` of so many tokens and adapters of that rank."""

    def encode(self, images: Sequence[Image], out: Tensor) -> None: ...

    def encode_in_pieces(self, image: Image, out: Tensor, flops: float) -> Iterator[Literal[True]]:
        """Yields after about so many operations, if work is left. `image.updates` may be renewed meanwhile."""
