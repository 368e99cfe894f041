"""The vision tower: from images to the rows that stand for them in a prompt.

Images of any sizes and adapters share a pass. A pass runs in parts, a run of tokens in half a layer each, so that it
can pause between any two.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from loramux.base_model.config import ModelRejected
from loramux.base_model.specs.vision import CHANNELS, MERGER, PATCHES, POSITIONS
from loramux.base_model.vision.weights import TowerWeights

EPS = 1e-6
GELUS = {"gelu_pytorch_tanh": "tanh", "gelu": "none"}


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


ModuleUpdates = Mapping[str, ModuleUpdate]  # by module


class Image(NamedTuple):
    """One image's pixels, and the adapter that encodes it."""

    values: Tensor  # [height, width, CHANNELS], normalized, in whole tokens
    updates: ModuleUpdates


class _Run(NamedTuple):
    """Neighbouring images with one adapter."""

    start: int  # in patches, from the start of its part
    end: int
    updates: ModuleUpdates


class Tower:
    """The vision encoder (ViT) and its patch merger, with each image's own adapter."""

    def __init__(self, weights: TowerWeights, dtype: torch.dtype, device: torch.device) -> None:
        self.vision = vision = weights.vision
        if vision.activation not in GELUS:
            raise ModelRejected(
                f"The vision tower's activation {vision.activation!r} is not supported. Serve text with --max-images 0."
            )
        self._weights, self._biases = weights.load(dtype, device)
        half = vision.hidden // vision.heads // 2
        self._frequencies = (1 / vision.rope_theta ** (torch.arange(0, half, 2).float() / half)).to(device)

    def working_memory(self, kept: int, largest: int, part: int, rank: int) -> int:
        """An upper estimate of the bytes in 16 bits, with `kept` tokens under way. Attention stores no scores."""
        vision, inputs = self.vision, self.vision.linears[PATCHES][1]
        under_way = kept * (8 * vision.hidden + inputs + 8 * vision.hidden // vision.heads)
        starting = largest * (8 * vision.hidden + 4 * inputs)  # pixels and learned positions in float32
        running = part * (16 * vision.hidden + 4 * vision.intermediate + 2 * rank)
        return (under_way + max(starting, running)) * vision.merge**2 + kept * vision.outputs * 2

    def layer_flops(self, tokens: int) -> float:
        """What one token of an image of that many costs in one layer."""
        vision, patches = self.vision, self.vision.merge**2
        return patches * 4.0 * vision.hidden * (2 * vision.hidden + vision.intermediate + tokens * patches)

    def flops(self, tokens: int) -> float:
        """About what an image of that many tokens costs."""
        return self.vision.depth * tokens * self.layer_flops(tokens)

    def encode(self, images: Sequence[Image], out: Tensor, part_tokens: int) -> Iterator[float]:
        """Fill out [tokens, outputs] with each image's tokens, row by row. Does not wait for the device.

        It pauses after each part, and yields about how many operations that took. No update is held over a pause.
        """
        vision, per_token = self.vision, self.vision.merge**2
        grids = [(len(image.values) // vision.patch, image.values.shape[1] // vision.patch) for image in images]
        extents = [slice(*ends) for ends in pairwise([0, *accumulate(rows * columns for rows, columns in grids)])]
        total, size = extents[-1].stop, part_tokens * per_token
        parts = [_part(slice(at, min(at + size, total)), images, extents) for at in range(0, total, size)]
        gemms = part_tokens * self.layer_flops(0) / 2  # half of a layer's. The first and last GEMMs are like them
        attention = part_tokens * (self.layer_flops(total // per_token) - self.layer_flops(0))

        patches = torch.cat([self._patches(image.values) for image in images])
        x = patches.new_empty(total, vision.hidden)
        for rows, runs in parts:
            x[rows] = self._module(PATCHES, patches[rows], runs)
            yield gemms
        del patches
        for rows, image, grid in zip(extents, images, grids, strict=True):
            x[rows].add_(self._learned_positions(grid, image.updates.get(POSITIONS, ModuleUpdate())))
        angles = torch.cat([self._angles(*grid) for grid in grids])[:, None]
        cos, sin = angles.cos(), angles.sin()
        qkv = x.new_empty(total, 3, vision.heads, vision.hidden // vision.heads)
        for at in vision.blocks:
            for rows, runs in parts:
                self._project(at, x[rows], runs, cos[rows], sin[rows], qkv[rows])
                yield gemms
            for rows, runs in parts:
                x[rows].add_(self._module(f"{at}.attn.proj", _attend(qkv, rows, extents), runs))
                x[rows].add_(
                    self._mlp(f"{at}.mlp", self._module(f"{at}.norm2", x[rows], runs), GELUS[vision.activation], runs)
                )
                yield attention + gemms
        for (rows, runs), own in zip(parts, out.split(part_tokens), strict=True):
            own.copy_(self._mlp(MERGER, self._module(f"{MERGER}.norm", x[rows], runs).view(len(own), -1), "none", runs))
            yield gemms

    def _project(self, at: str, x: Tensor, runs: list[_Run], cos: Tensor, sin: Tensor, qkv: Tensor) -> None:
        """Fill qkv [patches, 3, heads, head size]."""
        qkv.flatten(1).copy_(self._module(f"{at}.attn.qkv", self._module(f"{at}.norm1", x, runs), runs))
        _rope(qkv[:, 0], cos, sin)
        _rope(qkv[:, 1], cos, sin)

    def _mlp(self, at: str, x: Tensor, gelu: str, runs: list[_Run]) -> Tensor:
        y = functional.gelu(self._module(f"{at}.linear_fc1", x, runs), approximate=gelu)
        return self._module(f"{at}.linear_fc2", y, runs)

    def _module(self, name: str, x: Tensor, runs: list[_Run]) -> Tensor:
        """A GEMM or a norm, with each row's adapter."""

        def run(x: Tensor, weight: Tensor) -> Tensor:
            if weight.ndim == 1:
                return functional.layer_norm(x, weight.shape, weight, self._biases[name], EPS)
            return functional.linear(x, weight, self._biases[name])

        y, patches_a_row = run(x, self._weights[name]), runs[-1].end // len(x)
        for start, end, updates in runs:
            if update := updates.get(name):
                rows = slice(start // patches_a_row, end // patches_a_row)
                if update.weight is not None:
                    y[rows] = run(x[rows], update.weight)
                update.apply(x[rows], y[rows])
        return y

    def _by_token(self, grid: Tensor) -> Tensor:
        """From [rows, columns, ...] to [patches, ...], with each token's patches together."""
        merge = self.vision.merge
        return torch.unflatten(grid.unflatten(1, (-1, merge)), 0, (-1, merge)).transpose(1, 2).flatten(0, 3)

    def _patches(self, values: Tensor) -> Tensor:
        side = self.vision.patch
        grid = values.unflatten(1, (-1, side)).unflatten(0, (-1, side)).permute(0, 2, 4, 1, 3)
        patches = self._by_token(grid).reshape(-1, CHANNELS, 1, side * side)
        return patches.expand(-1, -1, self.vision.frames, -1).flatten(1)

    def _learned_positions(self, grid: tuple[int, int], update: ModuleUpdate) -> Tensor:
        """The square of learned positions, stretched over the image."""
        table = (self._weights[POSITIONS] if update.weight is None else update.weight).float()
        if update.a is not None and update.b is not None and update.scale is not None:
            table = table + update.scale * (update.b.float() @ update.a.float()).T
        side = math.isqrt(len(table))
        square = table[: side * side].view(1, side, side, -1).permute(0, 3, 1, 2)
        stretched = functional.interpolate(square, grid, mode="bilinear", align_corners=True)
        return self._by_token(stretched[0].permute(1, 2, 0))

    def _angles(self, rows: int, columns: int) -> Tensor:
        """[patches, pairs]: half of a head's pairs rotate by the row, and half by the column."""
        down, across = (torch.arange(n, device=self._frequencies.device) for n in (rows, columns))
        places = self._by_token(torch.stack(torch.meshgrid(down, across, indexing="ij"), 2))
        return (places[:, :, None] * self._frequencies).flatten(1)


def _overlap(one: slice, other: slice) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))


def _part(rows: slice, images: Sequence[Image], extents: list[slice]) -> tuple[slice, list[_Run]]:
    """Some of a pass's patches, with their adapters."""
    runs: list[_Run] = []
    for image, extent in zip(images, extents, strict=True):
        if own := _overlap(rows, extent):
            joins = runs and runs[-1].updates is image.updates
            start = runs.pop().start if joins else own.start - rows.start
            runs.append(_Run(start, own.stop - rows.start, image.updates))
    return rows, runs


def _attend(qkv: Tensor, rows: slice, extents: list[slice]) -> Tensor:
    """[patches, hidden] for those rows. Each patch sees all of its own image."""
    q, k, v = qkv.permute(1, 2, 0, 3)[:, None]
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):  # cuDNN's would be compiled for each size of image
        each = [
            functional.scaled_dot_product_attention(q[:, :, own.start : own.stop], k[:, :, image], v[:, :, image])
            for image in extents
            if (own := _overlap(rows, image))
        ]
    return torch.cat([heads[0].transpose(0, 1) for heads in each]).flatten(1)


def _rope(heads: Tensor, cos: Tensor, sin: Tensor) -> None:
    """In place, computed in float32."""
    first, second = heads.chunk(2, dim=2)
    turned = (first * cos).addcmul_(second, sin, value=-1)
    second.copy_((second * cos).addcmul_(first, sin))
    first.copy_(turned)
