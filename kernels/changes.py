"""How a kernel that takes a token each finishes a product: gain·(y + delta) + bias, for the token's adapter."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from loramux.kernels import tiles
from loramux.kernels.lookup import BIAS, GAIN, MAX_SLICES, locate, read_field

HEADER, STRIDE = tl.constexpr(tiles.HEADER), tl.constexpr(tiles.STRIDE)


class Changes(NamedTuple):
    """What the adapters make of one site's product. Either site may be -1, for none."""

    header: Tensor | None  # as in `low_rank.Plan`
    arena: Tensor | None
    shrunk: Tensor | None
    delta: Tensor | None  # shaped as the product
    site: int
    following: int  # whose norm, if it has one, comes next


NO_CHANGES = Changes(None, None, None, None, -1, -1)


class Change(NamedTuple):
    adapter: tl.tensor
    gain: tl.tensor  # offsets in the adapter
    bias: tl.tensor
    sums: tl.tensor  # how many the row has in `shrunk`


@triton.jit
def open_change(header: tl.tensor, arena: tl.tensor, site: tl.tensor) -> Change:
    change = Change(site, site, site, site)  # never read without a header
    if header is not None:
        adapter = tl.load(header + HEADER + tl.program_id(0))
        gain, bias = read_field(arena, adapter, site, GAIN), read_field(arena, adapter, site, BIAS)
        change = Change(adapter, gain, bias, tl.load(header + STRIDE) * MAX_SLICES)
    return change


@triton.jit
def load_sum(
    y: tl.tensor, delta: tl.tensor, column: tl.tensor, inside: tl.tensor, change: Change,
    site: tl.tensor, OUTPUTS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """y + delta in float32, for those columns of this block's row."""
    at = tl.program_id(0) * OUTPUTS + column
    out = tl.load(y + at, inside, 0.0).to(tl.float32)
    if delta is not None:
        out += tl.load(delta + at, inside & (change.adapter >= 0) & (site >= 0), 0.0).to(tl.float32)
    return out


@triton.jit
def apply_vectors(x: tl.tensor, column: tl.tensor, inside: tl.tensor, change: Change, arena: tl.tensor) -> tl.tensor:
    if arena is not None:
        if change.gain != 0:
            x *= tl.load(locate(arena, change.adapter, change.gain, tl.float32) + column, inside, 0.0)
        if change.bias != 0:
            x += tl.load(locate(arena, change.adapter, change.bias, tl.float32) + column, inside, 0.0)
    return x


@triton.jit
def clear_shrunk(shrunk: tl.tensor, change: Change) -> None:
    """Ready the row's sums for the next shrink."""
    if shrunk is not None:
        for start in range(0, change.sums, 256):
            at = start + tl.arange(0, 256)
            tl.store(shrunk + tl.program_id(0) * change.sums + at, 0, at < change.sums)
