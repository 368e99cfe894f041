"""The lookup's assembly, which Triton's interpreter cannot run, on a model of its instructions and every word."""

import pytest
import torch

from loramux.kernels.gemm.packing import STORED_TABLES, TABLES

pytest.importorskip("triton", reason="Triton has no build for this platform")
from loramux.kernels.gemm.lookup import lookup_assembly, scaling_assembly

WORD = 0xFFFFFFFF


def prmt(a, b, selector):
    """Each of the four low nibbles picks one of eight bytes, or with its top bit that byte's sign."""
    nibbles = [selector >> 4 * n & 15 for n in range(4)]
    picked = [(a | b << 32) >> 8 * (nibble & 7) & 0xFF for nibble in nibbles]
    return sum(torch.where(nibbles[n] > 7, (picked[n] >> 7) * 0xFF, picked[n]) << 8 * n for n in range(4))


def lop3(a, b, c, truth):
    terms = [(a if n & 4 else ~a) & (b if n & 2 else ~b) & (c if n & 1 else ~c) for n in range(8) if truth >> n & 1]
    return sum(terms) & WORD


def halves(register, dtype):
    return register.reshape(-1).int().view(dtype).view(-1, 2)


def register_of(pairs):
    return pairs.contiguous().view(torch.int32).flatten().long() & WORD


def fma(dtype):
    def rounded_once(*operands):
        a, b, c = (halves(each, dtype).double() for each in operands)
        exact = a * b + c
        step = torch.exp2(exact.abs().clamp(min=torch.finfo(dtype).tiny).log2().floor()) * torch.finfo(dtype).eps
        return register_of(((exact / step).round() * step).to(dtype))

    return rounded_once


INSTRUCTIONS = {
    "mov.b32": lambda a: a,
    "popc.b32": lambda a: sum(a >> n & 1 for n in range(32)),
    "mul.lo.u32": lambda a, b: a * b & WORD,
    "mad.lo.u32": lambda a, b, c: (a * b + c) & WORD,
    "neg.s32": lambda a: -a & WORD,
    "and.b32": torch.bitwise_and,
    "shr.b32": torch.bitwise_right_shift,
    "lop3.b32": lop3,
    "prmt.b32": prmt,
    "fma.rn.bf16x2": fma(torch.bfloat16),
    "fma.rn.f16x2": fma(torch.float16),
}


def run(assembly, *inputs):
    declaration, *lines = assembly.strip("{ ;}").split("; ")
    declared = {"$0", *declaration.removeprefix(".reg .b32 ").split(", ")}
    registers = {f"${n}": each for n, each in enumerate(inputs, 1)} | {"%lanemask_eq": torch.tensor(1 << 19)}
    for line in lines:
        name, _, rest = line.partition(" ")
        into, *operands = rest.split(", ")
        assert into in declared
        values = [torch.tensor(int(each, 0)) if each[0].isdigit() else registers[each] for each in operands]
        registers[into] = INSTRUCTIONS[name](*values)
    return registers["$0"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("code", TABLES)
def test_every_word_in_either_half_gives_its_entry_times_its_scale(code, dtype):
    torch.manual_seed(0)
    words = torch.stack([torch.arange(1 << 16), torch.randperm(1 << 16)], 1)
    scales = torch.randn(words.shape).mul(2).exp() / 20 * torch.randn(words.shape).sign()
    scales = scales.clamp(-100, 100)
    large = scales.to(dtype)
    small = (scales - large.float()).to(dtype)
    table, packed, unit = torch.tensor(STORED_TABLES[code]), words[:, 0] | words[:, 1] << 16, torch.finfo(dtype)
    for n in range(4):
        entries, codes = run(lookup_assembly(code, n, dtype == torch.bfloat16), packed), words >> 4 * n & 15
        assert halves(entries, dtype).equal(table.to(dtype)[codes])
    scaling = scaling_assembly(dtype == torch.bfloat16)
    found = halves(run(scaling, entries, register_of(large), register_of(small)), dtype).float()
    least = 2 * unit.tiny * unit.eps  # steps below the normal numbers
    torch.testing.assert_close(found, table.to(dtype).float()[codes] * scales, rtol=0.51 * unit.eps, atol=least)
    torch.testing.assert_close(found, table[codes] * scales, rtol=unit.eps, atol=least)


def test_the_order_of_nf4_lets_bfloat16_take_the_shorter_way():
    assert lookup_assembly("nf4", 0, True).count("prmt") < lookup_assembly("nf4", 0, False).count("prmt")
