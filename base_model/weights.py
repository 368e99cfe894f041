"""The forms that a projection's weight takes in memory. Each is [outputs, inputs]."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from loramux.kernels import reference
from loramux.kernels.packing import LONGEST_CHUNK, Packed, fp8_over_256, pack


@dataclass(frozen=True)
class Dense:
    values: Tensor

    def dequantized(self) -> Tensor:
        return self.values.float()


@dataclass(frozen=True)
class Fp8:
    """Multiplied with inputs that are rounded to FP8 too, with a scale for each token."""

    values: Tensor
    scales: Tensor  # [outputs] float32

    def dequantized(self) -> Tensor:
        return fp8_over_256(self.values).mul_(256 * self.scales[:, None])


@dataclass(frozen=True)
class BlockFp8:
    """Multiplied with inputs that are rounded to FP8 too, with a scale for each token and block."""

    values: Tensor
    scales: Tensor  # [blocks down, blocks across] float32

    def dequantized(self) -> Tensor:
        return reference.decode_blocks(self.values, self.scales)


@dataclass(frozen=True)
class Int8:
    """Multiplied with inputs that are rounded to INT8 too, with a scale for each token."""

    values: Tensor
    scales: Tensor  # [outputs] float32

    def dequantized(self) -> Tensor:
        return self.values.float().mul_(self.scales[:, None])


Weight = Dense | Fp8 | BlockFp8 | Int8 | Packed


def quantized(weight: Dense, form: str) -> Fp8 | Int8:
    if form == "int8":
        return Int8(*reference.quantize_int8(weight.values))
    values, scales = reference.quantize(weight.values)
    assert scales is not None
    return Fp8(values, scales)


def whole_row(inputs: int) -> int:
    """The group of a `Packed` weight that has one scale for each output."""
    return max(1 << (inputs - 1).bit_length(), LONGEST_CHUNK)


def weight_only(weight: Fp8) -> Packed:
    return pack("fp8", weight.values.view(torch.uint8), weight.scales[:, None], whole_row(weight.values.shape[1]))


def stack(parts: Sequence[Weight]) -> list[Weight]:
    """The fewest weights whose outputs are those of the parts, side by side."""
    runs: list[list[Weight]] = []
    for part in parts:
        if runs and alike(runs[-1][0], part):
            runs[-1].append(part)
        else:
            runs.append([part])
    return [join(run) for run in runs]


def alike(one: Weight, other: Weight) -> bool:
    """Whether they can be joined."""
    if not (isinstance(one, Packed) and isinstance(other, Packed)):
        return type(one) is type(other)
    if (one.code, one.group) != (other.code, other.group):
        return False
    if one.order is None or other.order is None:
        return one.order is other.order
    return one.order is other.order or one.order.equal(other.order)


def join(run: list[Weight]) -> Weight:
    """Always a copy, so that on a CPU nothing stays a view of the file."""

    def joined(field: str, dim: int = 0) -> Tensor:
        return torch.cat([getattr(part, field) for part in run], dim)

    first = run[0]
    if isinstance(first, Packed):
        factors = None if first.factors is None else joined("factors")
        return replace(first, words=joined("words", 1), scales=joined("scales", 1), factors=factors)
    return Dense(joined("values")) if isinstance(first, Dense) else type(first)(joined("values"), joined("scales"))
