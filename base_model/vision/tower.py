"""From images to the rows that stand for them in a prompt. Images of any sizes and adapters share a pass."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from loramux.base_model.config import ModelRejected
from loramux.base_model.vision.shape import CHANNELS, MERGER, PATCHES, POSITIONS
from loramux.base_model.vision.weights import TowerWeights

EPS = 1e-6
GELUS = {"gelu_pytorch_tanh": "tanh", "gelu": "none"}


class Change(NamedTuple):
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


Changes = Mapping[str, Change]  # by module


class Image(NamedTuple):
    values: Tensor  # [height, width, CHANNELS], normalized, in whole tokens
    changes: Changes


class _Run(NamedTuple):
    """Neighbouring images with one adapter."""

    start: int  # in tokens
    end: int
    changes: Changes


class Tower:
    def __init__(self, weights: TowerWeights, dtype: torch.dtype, device: torch.device) -> None:
        self.vision = vision = weights.vision
        if vision.activation not in GELUS:
            raise ModelRejected(
                f"The vision tower's activation {vision.activation!r} is not supported. Serve text with --max-images 0."
            )
        self._weights, self._biases = weights.load(dtype, device)
        half = vision.hidden // vision.heads // 2
        self._frequencies = (1 / vision.rope_theta ** (torch.arange(0, half, 2).float() / half)).to(device)

    def working_memory(self, tokens: int, rank: int) -> int:
        """An upper estimate of a pass's bytes in 16 bits. Attention takes none for its scores."""
        vision = self.vision
        patch = 24 * vision.hidden + 4 * vision.intermediate + 4 * vision.products[PATCHES][1] + 2 * rank
        return tokens * vision.merge**2 * patch

    def encode(self, images: Sequence[Image]) -> tuple[Tensor, ...]:
        """[tokens, outputs] for each image, row by row. Does not wait for the device."""
        vision = self.vision
        grids = [(len(image.values) // vision.patch, image.values.shape[1] // vision.patch) for image in images]
        lengths = [rows * columns for rows, columns in grids]
        tokens = [length // vision.merge**2 for length in lengths]
        runs: list[_Run] = []
        for image, (start, end) in zip(images, pairwise([0, *accumulate(tokens)]), strict=True):
            joins = runs and runs[-1].changes is image.changes
            runs.append(_Run(runs.pop().start if joins else start, end, image.changes))

        x = self._module(PATCHES, torch.cat([self._patches(image.values) for image in images]), runs)
        for rows, image, grid in zip(x.split_with_sizes(lengths), images, grids, strict=True):
            rows.add_(self._learned_positions(grid, image.changes.get(POSITIONS, Change())))
        angles = torch.cat([self._angles(*grid) for grid in grids])[:, None]
        cos, sin = angles.cos(), angles.sin()
        for at in vision.blocks:
            y = self._module(f"{at}.attn.qkv", self._module(f"{at}.norm1", x, runs), runs)
            y = self._attend(y, cos, sin, lengths)
            x += self._module(f"{at}.attn.proj", y, runs)
            y = self._module(f"{at}.norm2", x, runs)
            x += self._mlp(f"{at}.mlp", y, GELUS[vision.activation], runs)
        merged = self._module(f"{MERGER}.norm", x, runs).view(sum(tokens), -1)
        return tuple(self._mlp(MERGER, merged, "none", runs).split_with_sizes(tokens))

    def _mlp(self, at: str, x: Tensor, gelu: str, runs: list[_Run]) -> Tensor:
        y = functional.gelu(self._module(f"{at}.linear_fc1", x, runs), approximate=gelu)
        return self._module(f"{at}.linear_fc2", y, runs)

    def _module(self, name: str, x: Tensor, runs: list[_Run]) -> Tensor:
        """A product or a norm, with each row's adapter."""

        def run(x: Tensor, weight: Tensor) -> Tensor:
            if weight.ndim == 1:
                return functional.layer_norm(x, weight.shape, weight, self._biases[name], EPS)
            return functional.linear(x, weight, self._biases[name])

        y, per_token = run(x, self._weights[name]), len(x) // runs[-1].end
        for start, end, changes in runs:
            if change := changes.get(name):
                rows = slice(start * per_token, end * per_token)
                if change.weight is not None:
                    y[rows] = run(x[rows], change.weight)
                change.apply(x[rows], y[rows])
        return y

    def _attend(self, qkv: Tensor, cos: Tensor, sin: Tensor, lengths: list[int]) -> Tensor:
        """Each patch sees all of its own image."""
        qkv = qkv.view(len(qkv), 3, self.vision.heads, -1)
        _rotate(qkv[:, 0], cos, sin)
        _rotate(qkv[:, 1], cos, sin)
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):  # cuDNN's would be compiled for each size of image
            each = [
                functional.scaled_dot_product_attention(*image.permute(1, 2, 0, 3)[:, None])[0].transpose(0, 1)
                for image in qkv.split_with_sizes(lengths)
            ]
        return (torch.cat(each) if len(each) > 1 else each[0]).flatten(1)

    def _by_token(self, grid: Tensor) -> Tensor:
        """From [rows, columns, ...] to [patches, ...], with each token's patches together."""
        merge = self.vision.merge
        return torch.unflatten(grid.unflatten(1, (-1, merge)), 0, (-1, merge)).transpose(1, 2).flatten(0, 3)

    def _patches(self, values: Tensor) -> Tensor:
        side = self.vision.patch
        grid = values.unflatten(1, (-1, side)).unflatten(0, (-1, side)).permute(0, 2, 4, 1, 3)
        patches = self._by_token(grid).reshape(-1, CHANNELS, 1, side * side)
        return patches.expand(-1, -1, self.vision.frames, -1).flatten(1)

    def _learned_positions(self, grid: tuple[int, int], change: Change) -> Tensor:
        """The square of learned positions, stretched over the image."""
        table = (self._weights[POSITIONS] if change.weight is None else change.weight).float()
        if change.a is not None and change.b is not None and change.scale is not None:
            table = table + change.scale * (change.b.float() @ change.a.float()).T
        side = math.isqrt(len(table))
        square = table[: side * side].view(1, side, side, -1).permute(0, 3, 1, 2)
        stretched = functional.interpolate(square, grid, mode="bilinear", align_corners=True)
        return self._by_token(stretched[0].permute(1, 2, 0))

    def _angles(self, rows: int, columns: int) -> Tensor:
        """[patches, pairs]: half of a head's pairs turn by the row, and half by the column."""
        down, across = (torch.arange(n, device=self._frequencies.device) for n in (rows, columns))
        places = self._by_token(torch.stack(torch.meshgrid(down, across, indexing="ij"), 2))
        return (places[:, :, None] * self._frequencies).flatten(1)


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> None:
    """In place, computed in float32."""
    first, second = heads.chunk(2, dim=2)
    turned = (first * cos).addcmul_(second, sin, value=-1)
    second.copy_((second * cos).addcmul_(first, sin))
    first.copy_(turned)
