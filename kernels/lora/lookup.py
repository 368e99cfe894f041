"""How kernels read the table of an adapter in the arena. An adapter is named by its offset; -1 is none."""

import triton
import triton.language as tl

from loramux.kernels.lora import table

# Triton reads only globals that are constexpr.
ALIGNMENT, UNIT, FIELDS, RANK_STEP = map(tl.constexpr, (table.ALIGNMENT, table.UNIT, table.FIELDS, table.RANK_STEP))
A, NORM, GAIN, BIAS = map(tl.constexpr, (table.A, table.NORM, table.GAIN, table.BIAS))
SLICES, SLICE_FIELDS, MAX_SLICES = map(tl.constexpr, (table.SLICES, table.SLICE_FIELDS, table.MAX_SLICES))
B, RANK, FIRST, SCALE = map(tl.constexpr, (table.B, table.RANK, table.FIRST, table.SCALE))


@triton.jit
def read_field(arena: tl.tensor, adapter: tl.tensor, linear: tl.tensor, field: tl.tensor) -> tl.tensor:
    """0 where the adapter or the linear layer is -1."""
    row = arena.to(tl.pointer_type(tl.int32)) + adapter.to(tl.int64) * (ALIGNMENT // 4) + linear * FIELDS
    return tl.load(row + field, (adapter >= 0) & (linear >= 0), 0)


@triton.jit
def locate(arena: tl.tensor, adapter: tl.tensor, offset: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    units = adapter.to(tl.int64) * (ALIGNMENT // UNIT) + offset
    return arena.to(tl.pointer_type(dtype)) + units * (UNIT * 8 // dtype.primitive_bitwidth)


@triton.jit
def norm_weight(
    arena: tl.tensor, adapter: tl.tensor, linear: tl.tensor, base: tl.tensor, START: tl.constexpr = 0
) -> tl.tensor:
    """The weight of one of the linear layer's norms: from START in the adapter's norm vector, or else the base's."""
    offset = read_field(arena, adapter, linear, NORM)
    return tl.where(offset != 0, locate(arena, adapter, offset, base.dtype.element_ty) + START, base)
