"""The vision tower of Qwen3-VL and Qwen3.5.

Images of any sizes and adapters share a pass. A pass runs in parts, a run of tokens in half a layer each, so that it
can pause between any two.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from loramux.base_model.config import ModelRejected
from loramux.base_model.vision.interface import Image, ModuleUpdate, ModuleUpdates
from loramux.base_model.vision.modules import MERGER, PATCHES, POSITIONS, QWEN, deepstack_merger
from loramux.base_model.vision.patches import by_token, qwen_patches
from loramux.base_model.vision.weights import TowerWeights

EPS = 1e-6
MOST_PART_TOKENS = 4096  # which bounds the memory for a GEMM's result
GELUS = {"gelu_pytorch_tanh": "tanh", "gelu": "none"}


class _Run(NamedTuple):
    """Neighbouring images with one adapter."""

    start: int  # in patches, from the start of its part
    end: int
    updates: ModuleUpdates


class QwenTower:
    """A `Tower` that never waits for the device: the vision encoder (ViT) and its patch mergers."""

    at_once: int | None = None

    def __init__(self, weights: TowerWeights, dtype: torch.dtype, device: torch.device) -> None:
        self.vision, self.pixel_dtype, stated = weights.vision, dtype, weights.vision.stated.vision_config
        if stated.hidden_act not in GELUS:
            raise ModelRejected(
                f"The vision tower's activation {stated.hidden_act!r} is not supported. Serve text with --max-images 0."
            )
        self._weights, self._biases = weights.load(dtype, device)
        self._heads, self._gelu = int(stated.num_heads), GELUS[stated.hidden_act]
        half, theta = self.vision.hidden // self._heads // 2, stated.rope_parameters["rope_theta"]
        self._frequencies: Tensor = (1 / theta ** (torch.arange(0, half, 2).float() / half)).to(device)

    def working_memory(self, kept: int, largest: int, whole: int, rank: int) -> int:
        """Attention stores no scores."""
        vision, inputs, part = self.vision, self.vision.patch_values, max(whole, min(largest, MOST_PART_TOKENS))
        under_way = kept * (8 * vision.hidden + inputs + 8 * vision.hidden // self._heads)
        starting = largest * (8 * vision.hidden + 4 * inputs)  # pixels and learned positions in float32
        running = part * (16 * vision.hidden + 4 * vision.intermediate + 2 * rank)
        results = kept * (1 + len(vision.deepstack)) * vision.outputs * 2
        return (under_way + max(starting, running)) * vision.merge**2 + results

    def encode(self, images: Sequence[Image], out: Tensor) -> None:
        list(self._in_parts(images, out, len(out)))

    def encode_in_pieces(self, image: Image, out: Tensor, flops: float) -> Iterator[Literal[True]]:
        part_tokens = min(max(int(flops / self.vision.layer_flops(len(out))), 1), MOST_PART_TOKENS)
        parts = self._in_parts([image], out, part_tokens)
        while any(spent >= flops for spent in accumulate(parts)):
            yield True

    def _in_parts(self, images: Sequence[Image], out: Tensor, part_tokens: int) -> Iterator[float]:
        """Pauses after each part, and yields about how many operations that took. No update is held over a pause."""
        vision, per_token = self.vision, self.vision.merge**2
        grids = [(len(image.values) // vision.patch, image.values.shape[1] // vision.patch) for image in images]
        extents = [slice(*ends) for ends in pairwise([0, *accumulate(rows * columns for rows, columns in grids)])]
        total, size = extents[-1].stop, part_tokens * per_token
        parts = [_part(slice(at, min(at + size, total)), images, extents) for at in range(0, total, size)]
        gemms = part_tokens * vision.layer_flops(0) / 2  # half of a layer's. The first and last GEMMs are like them
        attention = part_tokens * (vision.layer_flops(total // per_token) - vision.layer_flops(0))

        patches = torch.cat([qwen_patches(image.values, vision) for image in images])
        x = patches.new_empty(total, vision.hidden)
        for rows, runs in parts:
            x[rows] = self._module(PATCHES, patches[rows], runs)
            yield gemms
        del patches
        for rows, image, grid in zip(extents, images, grids, strict=True):
            x[rows].add_(self._learned_positions(grid, image.updates.get(POSITIONS, ModuleUpdate())))
        angles = torch.cat([self._angles(*grid) for grid in grids])[:, None]
        cos, sin = angles.cos(), angles.sin()
        qkv = x.new_empty(total, 3, self._heads, vision.hidden // self._heads)

        def merge(at: str, level: int) -> Iterator[float]:
            """DeepStack's mergers normalize a token's patches together, and the last one each by itself."""
            for (rows, runs), own in zip(parts, out.split(part_tokens), strict=True):
                normed = self._module(f"{at}.norm", x[rows].view(len(own), -1) if level else x[rows], runs)
                own[:, level] = self._mlp(at, normed.view(len(own), -1), "none", runs)
                yield gemms

        for block in range(vision.depth):
            at = f"{QWEN}.blocks.{block}"
            for rows, runs in parts:
                self._project(at, x[rows], runs, cos[rows], sin[rows], qkv[rows])
                yield gemms
            for rows, runs in parts:
                x[rows].add_(self._module(f"{at}.attn.proj", _attend(qkv, rows, extents), runs))
                x[rows].add_(self._mlp(f"{at}.mlp", self._module(f"{at}.norm2", x[rows], runs), self._gelu, runs))
                yield attention + gemms
            if block in vision.deepstack:
                level = 1 + sorted(vision.deepstack).index(block)
                yield from merge(deepstack_merger(vision.deepstack.index(block)), level)
        yield from merge(MERGER, 0)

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

    def _learned_positions(self, grid: tuple[int, int], update: ModuleUpdate) -> Tensor:
        """The square of learned positions, stretched over the image."""
        table = update.table(self._weights[POSITIONS])
        side = math.isqrt(len(table))
        square = table[: side * side].view(1, side, side, -1).permute(0, 3, 1, 2)
        stretched = functional.interpolate(square, grid, mode="bilinear", align_corners=True)
        return by_token(stretched[0].permute(1, 2, 0), self.vision.merge)

    def _angles(self, rows: int, columns: int) -> Tensor:
        """[patches, pairs]: half of a head's pairs rotate by the row, and half by the column."""
        down, across = (torch.arange(n, device=self._frequencies.device) for n in (rows, columns))
        places = by_token(torch.stack(torch.meshgrid(down, across, indexing="ij"), 2), self.vision.merge)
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
