"""Decodes the 4-bit codes that index a table of sixteen values, which are bitsandbytes' NF4 and FP4."""

from typing import Any

import torch
import triton
import triton.language as tl

from loramux.kernels.gemm.packing import TABLES


def _bytes_of(table: tuple[float, ...], bfloat: bool) -> Any:
    """The low bytes of a table's 16-bit values in four words, and the high ones in four more."""
    values = torch.tensor(table, dtype=torch.bfloat16 if bfloat else torch.float16, device="cpu")
    return values.view(torch.uint8).view(-1, 2).T.contiguous().view(torch.uint32).tolist()


_BYTES = {(code, bfloat): _bytes_of(table, bfloat) for code, table in TABLES.items() for bfloat in (False, True)}


@triton.constexpr_function
def is_lookup(code: str) -> bool:
    return code in TABLES


@triton.constexpr_function
def _entry(code: str, index: int) -> float:
    return TABLES[code][index]


@triton.constexpr_function
def lookup_assembly(code: str, n: int, bfloat: bool) -> str:
    """PTX that makes $0 of plane n of the two words in $1, times the sum of $2 and $3. Each is a pair of 16 bits.

    `prmt` picks four of eight bytes by four nibbles. So the table is held as its low and its high bytes, a code's low
    three bits pick from both halves of each, and its fourth picks between those. Four codes are looked up at once, of
    two planes, and the assembler keeps one copy of what the planes have in common.

    Half of the table is multiplied by a 1 that the assembler cannot foresee. It then stays in registers, where
    constants would be copied in again for every `prmt`.
    """
    lines = [
        ".reg .b32 one, codes, place, half, first, second, low, high, t, small, nought",
        "mov.b32 one, %lanemask_eq",
        "popc.b32 one, one",
        "prmt.b32 codes, $1, 0, 0x3120",  # the first two planes of both words, and then the last two
        "and.b32 place, codes, 0x77777777",
        "shr.b32 half, codes, 1",
        "lop3.b32 half, half, 0x44444444, 0x32103210, 0xea",
        *(["shr.b32 place, place, 16", "shr.b32 half, half, 16"] if n > 1 else []),
    ]
    for into, row in zip(("low", "high"), _BYTES[code, bfloat], strict=True):
        lines += [f"mul.lo.u32 first, one, {row[0]:#x}", f"prmt.b32 first, first, {row[1]:#x}, place"]
        lines += [f"mul.lo.u32 second, one, {row[2]:#x}", f"prmt.b32 second, second, {row[3]:#x}, place"]
        lines.append(f"prmt.b32 {into}, first, second, half")
    pair = "bf16x2" if bfloat else "f16x2"
    lines.append(f"prmt.b32 t, low, high, {0x7351 if n % 2 else 0x6240:#x}")
    lines += ["mov.b32 nought, 0x80008000", f"fma.rn.{pair} small, t, $3, nought", f"fma.rn.{pair} $0, t, $2, small"]
    return "{ " + "; ".join(lines) + "; }"


@triton.jit
def look_up(
    words: tl.tensor, scale: tl.tensor, n: tl.constexpr, CODE: tl.constexpr, DTYPE: tl.constexpr, PTX: tl.constexpr
) -> Any:
    """Plane n of words [rows, plane], times the float32 scale [rows, 1].

    With PTX the table is in DTYPE. The scale is the sum of two such numbers, so that it is not rounded as well.
    """
    if PTX:
        large = scale.to(DTYPE)
        small = (scale - large.to(tl.float32)).to(DTYPE)
        assembly: tl.constexpr = lookup_assembly(CODE, n, tl.bfloat16 == DTYPE)
        values = tl.inline_asm_elementwise(assembly, "=r,r,r,r", [words, large, small], large.dtype, True, 2)
    else:
        code, entries = words >> 4 * n & 0xF, tl.zeros(words.shape, tl.float32)
        for index in tl.static_range(16):
            entries = tl.where(code == index, _entry(CODE, index), entries)
        values = (entries * scale).to(DTYPE)
    return values
