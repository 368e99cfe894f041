"""Gathers pages of the KV cache from all layers, or scatters them back, in one launch."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from loramux.kernels.kv_copy.reference import PageCopy

BLOCK = 8192  # bytes


@triton.jit(do_not_specialize=["record_bytes"])
def page_copy_kernel(
    table: tl.tensor, places: tl.tensor, records: tl.tensor, record_bytes: tl.tensor,
    GATHER: tl.constexpr, ALIGN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """table [parts, 4] int64: a part's address, the bytes between its rows, its offset in a record, and its bytes."""
    record, entry = tl.program_id(0), table + tl.program_id(1) * 4
    in_part = tl.load(entry) + tl.load(places + record).to(tl.int64) * tl.load(entry + 1)
    in_part = tl.multiple_of(in_part.to(tl.pointer_type(tl.uint8)), ALIGN)
    in_record = tl.multiple_of(records + record.to(tl.int64) * record_bytes + tl.load(entry + 2), ALIGN)
    size = tl.load(entry + 3).to(tl.int32) // ALIGN * ALIGN
    at = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    if GATHER:
        tl.store(in_record + at, tl.load(in_part + at, at < size), at < size)
    else:
        tl.store(in_part + at, tl.load(in_record + at, at < size), at < size)


class TritonPageCopy(PageCopy):
    """It keeps the parts' addresses. The records must be contiguous, and start at a multiple of 16 bytes."""

    def __init__(self, parts: list[Tensor]) -> None:
        super().__init__(parts)
        rows = [
            (part.data_ptr(), part.stride(0), at, part.shape[1]) for part, at in zip(parts, self._offsets, strict=True)
        ]
        self._table = torch.tensor(rows, dtype=torch.int64, device=parts[0].device)
        self._align = math.gcd(16, *(number for row in rows for number in row))
        self._grid = len(parts), triton.cdiv(max(part.shape[1] for part in parts), BLOCK)

    def gather(self, places: Tensor, records: Tensor) -> None:
        self._launch(places, records, gather=True)

    def scatter(self, places: Tensor, records: Tensor) -> None:
        self._launch(places, records, gather=False)

    def _launch(self, places: Tensor, records: Tensor, gather: bool) -> None:
        grid = len(places), *self._grid
        page_copy_kernel[grid](self._table, places, records, self.record_bytes, gather, self._align, BLOCK)
