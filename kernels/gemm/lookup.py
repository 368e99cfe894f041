"""Decodes the 4-bit codes that index a table of sixteen values, which are bitsandbytes' NF4 and FP4.

`prmt` picks four of eight bytes by four nibbles. So a table is held as its low and its high bytes, each in two halves,
and four codes are looked up at once. They are of two planes, and the assembler keeps one copy of what those share.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from loramux.kernels.gemm.packing import STORED_TABLES, TABLES

MIDDLE = 0x7F


def _bytes_of(code: str, bfloat: bool) -> Any:
    """The low bytes of the table's 16-bit values, and the high ones. A zero in the first half is negative."""
    table = [value or (-0.0 if n < 8 else 0.0) for n, value in enumerate(STORED_TABLES[code])]
    values = torch.tensor(table, dtype=torch.bfloat16 if bfloat else torch.float16, device="cpu")
    return values.view(torch.uint8).view(-1, 2).T.tolist()


def _pick(into: str, half: list[int], selector: str) -> list[str]:
    """A product with a 1 that the assembler cannot foresee stays in a register. A constant is copied for each use."""
    first, second = (int.from_bytes(bytes(half[n : n + 4]), "little") for n in (0, 4))
    return [f"mul.lo.u32 {into}, one, {first:#x}", f"prmt.b32 {into}, {into}, {second:#x}, {selector}"]


def _by_selection(rows: list[list[int]], late: bool) -> list[str]:
    """A code's low three bits pick from both halves, and its fourth picks between those."""
    lines = [
        "prmt.b32 t, $1, 0, 0x3120",  # the first two planes of both words, and then the last two
        "and.b32 place, t, 0x77777777",
        "shr.b32 other, t, 1",
        "lop3.b32 other, other, 0x44444444, 0x32103210, 0xea",
        *(["shr.b32 place, place, 16", "shr.b32 other, other, 16"] if late else []),
    ]
    for into, row in zip(("low", "high"), rows, strict=True):
        lines += [*_pick("first", row[:8], "place"), *_pick("second", row[8:], "place")]
        lines.append(f"prmt.b32 {into}, first, second, other")
    return lines


def _by_subtraction(rows: list[list[int]], late: bool) -> list[str]:
    """Leaves a third less to the unit that runs `prmt`, which bounds the GEMM, as another unit multiplies and adds.

    A nibble with its top bit set makes `prmt` give 0 or 255, by the top bit of the byte that it picks. So a code picks
    from the first half and its complement from the second, and only one of them gets a whole byte. The halves hold
    such bytes that the difference of the two results is the entry's distance from MIDDLE.
    """
    lines = ["neg.s32 minus, one", f"prmt.b32 place, $1, 0, {0x31 if late else 0x20:#x}"]
    lines.append("mad.lo.u32 other, place, minus, minus")
    for into, row in zip(("low", "high"), rows, strict=True):
        first, second = [(each - MIDDLE) % 255 for each in row[:8]], [(MIDDLE - each) % 255 for each in row[:7:-1]]
        lines += [*_pick("first", first, "place"), *_pick("second", second, "other")]
        lines += ["mad.lo.u32 t, second, minus, first", f"mad.lo.u32 {into}, t, one, {MIDDLE * 0x01010101:#x}"]
    return lines


def _assembly(code: str, bfloat: bool, n: int) -> str:
    """Subtraction needs the bytes of entries that are eight apart to lie on opposite sides of MIDDLE."""
    rows = _bytes_of(code, bfloat)
    pairs = [sorted(row[place::8]) for row in rows for place in range(8)]
    look_up = _by_subtraction if all(low < MIDDLE < high < 255 for low, high in pairs) else _by_selection
    lines = [
        ".reg .b32 one, minus, place, other, first, second, low, high, t",
        "mov.b32 one, %lanemask_eq",
        "popc.b32 one, one",
        *look_up(rows, n > 1),
        f"prmt.b32 $0, low, high, {0x7351 if n % 2 else 0x6240:#x}",
    ]
    return "{ " + "; ".join(lines) + "; }"


# As a constexpr, it is part of the key under which Triton caches a kernel.
_ASSEMBLY = tl.constexpr(
    {(code, bfloat): [_assembly(code, bfloat, n) for n in range(4)] for code in TABLES for bfloat in (False, True)}
)


@triton.constexpr_function
def is_lookup(code: str) -> bool:
    return code in TABLES


@triton.constexpr_function
def _entry(code: str, index: int) -> float:
    return STORED_TABLES[code][index]


@triton.constexpr_function
def lookup_assembly(code: str, n: int, bfloat: bool) -> str:
    """PTX that makes $0 the entries for plane n of the two words in $1. Each is a pair of 16 bits."""
    return str(_ASSEMBLY.value[code, bfloat][n])


@triton.constexpr_function
def scaling_assembly(bfloat: bool) -> str:
    """PTX that makes $0 of $1 times the sum of $2 and $3."""
    fma = "fma.rn.bf16x2" if bfloat else "fma.rn.f16x2"
    return f"{{ .reg .b32 t; mov.b32 t, 0x80008000; {fma} t, $1, $3, t; {fma} $0, $1, $2, t; }}"


@triton.jit
def entries(words: tl.tensor, n: tl.constexpr, CODE: tl.constexpr, DTYPE: tl.constexpr, PTX: tl.constexpr) -> Any:
    """The table's, in DTYPE, for plane n of words [rows, plane]."""
    if PTX:
        assembly: tl.constexpr = lookup_assembly(CODE, n, tl.bfloat16 == DTYPE)
        values = tl.inline_asm_elementwise(assembly, "=r,r", [words], tl.int16, True, 2).to(DTYPE, bitcast=True)
    else:
        code, exact = words >> 4 * n & 0xF, tl.zeros(words.shape, tl.float32)
        for index in tl.static_range(16):
            exact = tl.where(code == index, _entry(CODE, index), exact)
        values = exact.to(DTYPE)
    return values


@triton.jit
def look_up(
    words: tl.tensor, scale: tl.tensor, n: tl.constexpr, CODE: tl.constexpr, DTYPE: tl.constexpr, PTX: tl.constexpr
) -> Any:
    """Those times the float32 scale [rows, 1], which is taken as the sum of two DTYPEs so as not to be rounded too."""
    values = entries(words, n, CODE, DTYPE, PTX)
    if PTX:
        large = scale.to(DTYPE)
        small = (scale - large.to(tl.float32)).to(DTYPE)
        assembly: tl.constexpr = scaling_assembly(tl.bfloat16 == DTYPE)
        values = tl.inline_asm_elementwise(assembly, "=r,r,r,r", [values, large, small], large.dtype, True, 2)
    else:
        values = (values.to(tl.float32) * scale).to(DTYPE)
    return values
