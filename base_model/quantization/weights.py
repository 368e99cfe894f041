"""The forms that a linear layer's weight takes in memory. Each knows its own GEMM.

A checkpoint format that none of these can hold needs a subclass of `Weight` here, and a GEMM in `kernels.ops.Gemms`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from loramux.kernels.elementwise.reference import quantize
from loramux.kernels.gemm.dense import linear
from loramux.kernels.gemm.packing import LONGEST_CHUNK, Packed, fp8_over_256, pack
from loramux.kernels.gemm.reference import dequantize_blocks, quantize_int8
from loramux.kernels.moe.operands import Stack
from loramux.kernels.operands import FP8_BLOCK, Input, Product
from loramux.kernels.ops import Gemms
from loramux.kernels.platform import Platform

Matmul = Callable[[Input], Product]


class Weight(ABC):
    """A matrix of [outputs, inputs], quantized or not."""

    fp8_input = False  # whether its matmul takes an Input in FP8

    @property
    @abstractmethod
    def outputs(self) -> int: ...

    @abstractmethod
    def dequantized(self) -> Tensor:
        """In float32."""

    @abstractmethod
    def rows(self, rows: slice) -> Self:
        """A view of consecutive ones."""

    def row_norms(self) -> Tensor:
        """[outputs] float32."""
        norms: Tensor = torch.linalg.vector_norm(self.dequantized(), dim=1)
        return norms

    def times(self, x: Tensor) -> Tensor:
        """weight @ x.T in float32, for x in the model's dtype. Unlike `matmul`, it never rounds x."""
        return self.dequantized() @ x.float().T

    @abstractmethod
    def matmul(self, gemms: Gemms, bias: Tensor | None, dtype: torch.dtype) -> Matmul:
        """x -> x @ weight.T + bias, in that dtype."""

    @abstractmethod
    def concatenated(self, others: Sequence[Self]) -> Self:
        """With the others' rows below its own. Always a copy, so that on a CPU nothing stays a view of the file."""

    @abstractmethod
    def stacked(self, experts: list[list[Self]]) -> Stack:
        """For the MoE kernels: each expert's weights, which all have this one's form."""

    def for_platform(self, platform: Platform, dtype: torch.dtype) -> "Weight":
        """The same values, in a form that the platform multiplies."""
        return self

    def has_form_of(self, other: "Weight") -> bool:
        return type(self) is type(other)

    def concatenates(self, other: "Weight") -> bool:
        return self.has_form_of(other)


@dataclass(frozen=True)
class Unpacked(Weight):
    """A weight with one element of a tensor for each value."""

    values: Tensor
    scales: Tensor | None = None  # float32

    @property
    def outputs(self) -> int:
        return len(self.values)

    def rows(self, rows: slice) -> Self:
        return type(self)(self.values[rows], None if self.scales is None else self.scales[rows])

    def times(self, x: Tensor) -> Tensor:
        products = linear(self.values.to(x.dtype), x, torch.float32)  # 16 bits hold any value of 8
        return products if self.scales is None else products.mul_(self.scales[:, None])

    def concatenated(self, others: Sequence[Self]) -> Self:
        scales = [each.scales for each in (self, *others) if each.scales is not None]
        return type(self)(torch.cat([each.values for each in (self, *others)]), torch.cat(scales) if scales else None)

    def stacked(self, experts: list[list[Self]]) -> Stack:
        first, *others = (weight for own in experts for weight in own)
        whole = first.concatenated(others)
        return Stack(whole.values, whole.outputs // len(experts), whole.scales)


class Dense(Unpacked):
    """Not quantized."""

    def dequantized(self) -> Tensor:
        return self.values.float()

    def matmul(self, gemms: Gemms, bias: Tensor | None, dtype: torch.dtype) -> Matmul:
        gemm = gemms.dense(self.values, bias)
        return lambda x: gemm(x.values)

    def for_platform(self, platform: Platform, dtype: torch.dtype) -> Weight:
        return Dense(self.values.to(dtype))


class Fp8(Unpacked):
    """W8A8 in FP8, with a scale for each output and for each token."""

    scales: Tensor  # [outputs]
    fp8_input = True

    def dequantized(self) -> Tensor:
        return fp8_over_256(self.values).mul_(256 * self.scales[:, None])

    def matmul(self, gemms: Gemms, bias: Tensor | None, dtype: torch.dtype) -> Matmul:
        return lambda x: gemms.fp8(x, self.values, self.scales, bias, dtype)

    def for_platform(self, platform: Platform, dtype: torch.dtype) -> Weight:
        if platform.has_fp8:
            return self
        codes = self.values.view(torch.uint8)
        return WeightOnly(pack("fp8", codes, self.scales[:, None], whole_row(codes.shape[1])))


class BlockFp8(Unpacked):
    """W8A8 in FP8, with a scale for each square block of the weight, and for each token and block of the input."""

    scales: Tensor  # [blocks down, blocks across]

    def dequantized(self) -> Tensor:
        return dequantize_blocks(self.values, self.scales)

    def rows(self, rows: slice) -> Self:
        """They must be whole blocks."""
        return type(self)(self.values[rows], self.scales[rows.start // FP8_BLOCK : rows.stop // FP8_BLOCK])

    def times(self, x: Tensor) -> Tensor:
        return Weight.times(self, x)

    def matmul(self, gemms: Gemms, bias: Tensor | None, dtype: torch.dtype) -> Matmul:
        return lambda x: gemms.block_fp8(x.values, self.values, self.scales, bias)


class Int8(Unpacked):
    """W8A8 in INT8, with a scale for each output and for each token."""

    scales: Tensor  # [outputs]

    def dequantized(self) -> Tensor:
        return self.values.float().mul_(self.scales[:, None])

    def matmul(self, gemms: Gemms, bias: Tensor | None, dtype: torch.dtype) -> Matmul:
        return lambda x: gemms.int8(x.values, self.values, self.scales, bias)


@dataclass(frozen=True)
class WeightOnly(Weight):
    """W4A16 or W8A16: packed codes, multiplied with inputs that are not rounded."""

    packed: Packed

    @property
    def outputs(self) -> int:
        return self.packed.shape[0]

    def dequantized(self) -> Tensor:
        return self.packed.dequantized()

    def rows(self, rows: slice) -> Self:
        return type(self)(self.packed.rows(rows))

    def row_norms(self) -> Tensor:
        return Weight.row_norms(self._as_packed())

    def times(self, x: Tensor) -> Tensor:
        order = self.packed.order
        return Weight.times(self._as_packed(), x if order is None else x.index_select(1, order))

    def _as_packed(self) -> Self:
        """Without its order, which in a rank's part may name an input for several columns."""
        return type(self)(replace(self.packed, order=None))

    def matmul(self, gemms: Gemms, bias: Tensor | None, dtype: torch.dtype) -> Matmul:
        return lambda x: gemms.packed(x.values, self.packed, bias)

    def concatenated(self, others: Sequence[Self]) -> Self:
        parts = [each.packed for each in (self, *others)]
        words, scales = torch.cat([part.words for part in parts], 1), torch.cat([part.scales for part in parts], 1)
        factors = [part.factors for part in parts if part.factors is not None]
        return type(self)(
            replace(parts[0], words=words, scales=scales, factors=torch.cat(factors) if factors else None)
        )

    def stacked(self, experts: list[list[Self]]) -> Stack:
        first, *others = (weight for own in experts for weight in own)
        whole, orders = replace(first.concatenated(others).packed, order=None), [own[0].packed.order for own in experts]
        stack = Stack(whole, whole.shape[0] // len(experts))
        if all(order is None for order in orders):
            return stack
        same = torch.arange(whole.inputs, dtype=torch.int32, device=whole.words.device)
        return stack._replace(orders=torch.stack([same if order is None else order for order in orders]))

    def has_form_of(self, other: Weight) -> bool:
        own = self.packed
        return isinstance(other, WeightOnly) and (own.code, own.group) == (other.packed.code, other.packed.group)

    def concatenates(self, other: Weight) -> bool:
        """They must also take their inputs in one order."""
        if not (isinstance(other, WeightOnly) and self.has_form_of(other)):
            return False
        own, theirs = self.packed.order, other.packed.order
        return own is theirs or (own is not None and theirs is not None and own.equal(theirs))


def quantized(weight: Dense, form: str) -> Weight:
    """What `--quantize` makes of it."""
    return Int8(*quantize_int8(weight.values)) if form == "int8" else Fp8(*quantize(weight.values))


def whole_row(inputs: int) -> int:
    """The group of a `Packed` weight that has one scale for each output."""
    return max(1 << (inputs - 1).bit_length(), LONGEST_CHUNK)


def merge(parts: Sequence[Weight]) -> list[Weight]:
    """The fewest weights whose outputs are those of the parts, side by side."""
    runs: list[list[Weight]] = []
    for part in parts:
        if runs and runs[-1][0].concatenates(part):
            runs[-1].append(part)
        else:
            runs.append([part])
    return [first.concatenated(others) for first, *others in runs]
