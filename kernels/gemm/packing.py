"""The packed layout of a weight-only quantized matrix (W4A16, W8A16), and the plain torch GEMM with it.

A row's inputs are cut into chunks, and a chunk into planes: four for 4-bit codes, two for 8-bit ones. A chunk's n-th
16-bit word holds the n-th code of each plane, lowest bits first, so a shift and a mask give a run of neighbouring
inputs. All rows of a chunk lie together, so a thread block reads one stretch of memory at a time.
"""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from loramux.kernels.platform import Platform

Code = Literal["int4", "int8", "fp4", "mxfp4", "fp8", "nf4", "bnb_fp4"]  # "fp4" is NVFP4
PLANES = {"int4": 4, "int8": 2, "fp4": 4, "mxfp4": 4, "fp8": 2, "nf4": 4, "bnb_fp4": 4}
TABLES = {  # the values of the codes that are looked up, which are bitsandbytes' two
    "nf4": (
        -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
        -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725, 0.24611230194568634,
        0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
    ),
    "bnb_fp4": tuple(sign * value / 12 for sign in (1, -1) for value in (0, 0.0625, 8, 12, 4, 6, 2, 3)),
}  # fmt: skip
# The code that each of a word's nibbles stands for, where that is not itself. `lookup.py` decodes this order faster.
STORED_CODES = {"nf4": (0, 3, 4, 6, 1, 2, 5, 7, 9, 10, 13, 14, 8, 11, 12, 15)}
STORED_TABLES = {code: tuple(table[n] for n in STORED_CODES.get(code, range(16))) for code, table in TABLES.items()}
LONGEST_CHUNK, SHORTEST_PLANE = 128, 16
FP4_GROUP, MXFP4_GROUP = 16, 32
BLOCK_VALUES = 1 << 18  # a block in float32 stays in a core's cache


@dataclass(frozen=True)
class Packed:
    """A weight-only quantized matrix of [outputs, inputs].

    A word of `scales` is a float32. For integer codes its lowest byte is the zero point instead, which costs a
    16-bit scale nothing. For fp4 it is the four FP8 scales of a chunk, and `factors` multiplies them. For mxfp4 it is
    their four exponents, as a float32 has them.
    """

    code: Code
    inputs: int
    group: int  # inputs that share a scale: a power of two, so perhaps more than there are
    words: Tensor  # [chunks, outputs, plane] int16
    scales: Tensor  # [groups, outputs] int32
    factors: Tensor | None = None  # [outputs] float32
    order: Tensor | None = None  # [inputs] int32: the input that each column multiplies, if not its own

    @property
    def shape(self) -> tuple[int, int]:
        return self.words.shape[1], self.inputs

    @property
    def span(self) -> int:
        """How many inputs share a word of `scales`."""
        return self.group * (4 if self.code in ("fp4", "mxfp4") else 1)

    def most_tokens(self, platform: Platform) -> int:
        """Of one tile of a GEMM. In tensor memory, each plane's sum takes a column for each token."""
        return 64 if platform.has_tensor_memory and PLANES[self.code] == 4 else 128

    def rows(self, rows: slice) -> "Packed":
        factors = None if self.factors is None else self.factors[rows]
        return replace(self, words=self.words[:, rows], scales=self.scales[:, rows], factors=factors)

    def codes(self) -> Tensor:
        """[outputs, at least inputs] uint8."""
        planes, words = PLANES[self.code], self.words.transpose(0, 1)
        bits = 16 // planes
        stored = (torch.stack([words >> n * bits for n in range(planes)], 2).flatten(1) & (1 << bits) - 1).byte()
        return _translated(stored, STORED_CODES[self.code]) if self.code in STORED_CODES else stored

    def dequantized(self) -> Tensor:
        values = _dequantize(self)
        return values if self.order is None else torch.empty_like(values).index_copy_(1, self.order.long(), values)


def pack(code: Code, codes: Tensor, scales: Tensor, group: int, zeros: Tensor | int = 0) -> Packed:
    """codes are [outputs, inputs] uint8; scales and zeros are [outputs, groups]."""
    if code in STORED_CODES:
        codes = _translated(codes, tuple(map(STORED_CODES[code].index, range(16))))
    words = _pack_codes(codes, PLANES[code], group)
    bits = scales.float().contiguous().view(torch.int32)
    if code in ("int4", "int8"):
        bits = (bits + 0x80) & ~0xFF | zeros
    groups = -(-len(words) * words.shape[2] * PLANES[code] // group)
    return Packed(code, codes.shape[1], group, words, functional.pad(bits, (0, groups - bits.shape[1])).T.contiguous())


def pack_fp4(codes: Tensor, scales: Tensor, factor: Tensor) -> Packed:
    """codes are [outputs, inputs] uint8, scales [outputs, inputs / 16] FP8, and factor is one number."""
    factors = factor.float().reshape(1).expand(len(codes)).contiguous()
    return replace(_pack_by_planes("fp4", codes, scales, FP4_GROUP), factors=factors)


def pack_mxfp4(codes: Tensor, exponents: Tensor, group: int = MXFP4_GROUP) -> Packed:
    """codes are [outputs, inputs] uint8, and exponents [outputs, groups] uint8: a scale is 2^(exponent - 127)."""
    return _pack_by_planes("mxfp4", codes, exponents, group)


def _pack_by_planes(code: Code, codes: Tensor, scales: Tensor, group: int) -> Packed:
    """A plane is a group, whose scale is one byte. The last chunk is filled up with zeros."""
    words = _pack_codes(functional.pad(codes, (0, -codes.shape[1] % (4 * group))), 4, group)
    padded = functional.pad(scales.view(torch.uint8), (0, 4 * len(words) - scales.shape[1]))
    return Packed(code, codes.shape[1], group, words, padded.contiguous().view(torch.int32).T.contiguous())


def _translated(codes: Tensor, table: tuple[int, ...]) -> Tensor:
    return codes.new_tensor(table).index_select(0, codes.flatten().int()).view(codes.shape)


def _pack_codes(codes: Tensor, planes: int, group: int) -> Tensor:
    plane = min(group, LONGEST_CHUNK // planes)
    while plane > SHORTEST_PLANE and codes.shape[1] % (plane * planes):
        plane //= 2
    cut = functional.pad(codes, (0, -codes.shape[1] % (plane * planes))).unflatten(1, (-1, planes, plane))
    words: Tensor = cut[:, :, 0].short()
    for n in range(1, planes):
        words |= cut[:, :, n].short() << n * 16 // planes
    return words.transpose(0, 1).contiguous()


def table_of(code: Code, device: torch.device) -> Tensor:
    return torch.tensor(TABLES[code], dtype=torch.float32, device=device)


def fp8_over_256(values: Tensor) -> Tensor:
    """torch converts FP8 one value at a time. Its bits, moved into a float16, are the same number over 256."""
    bits = values.view(torch.int8).to(torch.int16).bitwise_left_shift_(7)
    return bits.bitwise_and_(~0x4000).view(torch.float16).float()  # clears the sign's copy in the exponent


def _dequantize(weight: Packed) -> Tensor:
    """[outputs, inputs] float32, with the columns as they are packed."""
    planes, words, scales = PLANES[weight.code], weight.words.transpose(0, 1), weight.scales.T.contiguous()
    bits = 16 // planes
    codes = torch.stack([words >> n * bits for n in range(planes)], 2).flatten(1).bitwise_and_((1 << bits) - 1)
    zeros = None
    if weight.code in ("fp4", "mxfp4"):
        values = ((codes & 7) << 9 | (codes & 8) << 12).view(torch.float16).float().mul_(1 << 14)
        scales = scales.flatten().view(torch.uint8).view(len(values), -1)
        if weight.factors is None:
            scales = (scales.int() << 23).view(torch.float32)
        else:
            scales = fp8_over_256(scales) * (256 * weight.factors[:, None])
    elif weight.code == "fp8":
        values, scales = fp8_over_256(codes.byte()), scales.view(torch.float32) * 256
    elif weight.code in TABLES:
        table = torch.tensor(STORED_TABLES[weight.code], dtype=torch.float32, device=codes.device)
        values = table.index_select(0, codes.flatten().int()).view(codes.shape)
        scales = scales.view(torch.float32)
    else:
        assert weight.code in ("int4", "int8")
        values, zeros, scales = codes.float(), (scales & 0xFF).float(), (scales & ~0xFF).view(torch.float32)
    group = min(weight.group, values.shape[1])
    if spare := -values.shape[1] % group:
        values = functional.pad(values, (0, spare))
    grouped = values.unflatten(1, (-1, group))
    if zeros is not None:
        grouped -= zeros[:, :, None]
    grouped *= scales[:, :, None]
    return values[:, : weight.inputs]


def packed_gemm(x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
    """x [tokens, inputs] times the weight, which is dequantized a block of rows at a time."""
    exact = (x if weight.order is None else x.index_select(1, weight.order)).float()
    step = max(1, BLOCK_VALUES // weight.inputs)
    blocks = (_dequantize(weight.rows(slice(n, n + step))) for n in range(0, weight.shape[0], step))
    y = torch.cat([functional.linear(exact, block) for block in blocks], 1)
    return (y if bias is None else y + bias).to(x.dtype)
