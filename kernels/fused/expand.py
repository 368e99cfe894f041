"""An expand, fused with whatever reads the base product next, so that it costs no pass of its own.

Each takes the base's y and the A·x that `shrink` left in the scratch. `reference` shows what follows the expand.
"""

import triton
import triton.language as tl
from torch import Tensor

from loramux.kernels.chaining import await_inputs, chained
from loramux.kernels.fused.finishing import fetch, finish, gather_shrunk, open_slice
from loramux.kernels.fused.items import MAX_PARTS, Item, Workspace, open_item, share
from loramux.kernels.lookup import norm_weight
from loramux.kernels.operands import Placement
from loramux.kernels.rows import gated
from loramux.kernels.tuning import Options


def expand_add(
    space: Workspace, site: int, y: Tensor, hidden: Tensor, following: int, weight: Tensor, options: Options
) -> None:
    """Add the finished y to hidden, and leave stats for the norm before the site `following`, which has `weight`.

    Either site may be -1, for none.
    """
    expand_add_kernel[(len(space.work),)](
        *space, site, y, hidden, following, weight, WIDTH=y.shape[1], **options, **chained(y.device)
    )


def expand_activate(space: Workspace, site: int, y: Tensor, options: Options) -> Tensor:
    """Return silu(gate) * up of the finished y, and leave its stats."""
    out = y.new_empty(len(y), y.shape[1] // 2)
    expand_activate_kernel[(len(space.work),)](*space, site, y, out, WIDTH=out.shape[1], **options, **chained(y.device))
    return out


def expand_rotate(space: Workspace, site: int, y: Tensor, to: Placement, options: Options) -> None:
    """Rotate the queries and keys of the finished y, and store all three."""
    heads, (kv_heads, head_dim) = to.queries.shape[1], to.cache.shape[-2:]
    expand_rotate_kernel[(len(space.work),)](
        *space, site, y, to.angles, to.positions, to.slots, to.queries, *to.cache,
        Q=heads * head_dim, KV=kv_heads * head_dim, HALF=head_dim // 2, **options, **chained(y.device),
    )  # fmt: skip


@triton.jit
def _store_stat(item: Item, stats: tl.tensor, stat: tl.tensor, ROWS: tl.constexpr) -> None:
    row = tl.arange(0, ROWS)
    tl.store(stats + (item.first_row + row) * 2 * MAX_PARTS + item.part, stat, row < item.rows)


@triton.jit(do_not_specialize=["site", "following"])
def expand_add_kernel(
    work: tl.tensor, arena: tl.tensor, scratch: tl.tensor, stats: tl.tensor, site: tl.tensor,
    y: tl.tensor, hidden: tl.tensor, following: tl.tensor, weight: tl.tensor,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    item, row = open_item(work, arena, scratch), tl.arange(0, ROWS)[:, None]
    part = open_slice(item, site, 0, y, WIDTH, 0, WIDTH)
    weight = norm_weight(arena, item.adapter, following, weight)
    start, end = share(item, WIDTH)
    await_inputs(CHAINED)
    shrunk = gather_shrunk(item, part, ROWS)
    squares, peak = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS], tl.float32)
    for first in range(start, end, BLOCK):
        column = first + tl.arange(0, BLOCK)[None, :]
        inside = column < end
        at, live = hidden + (item.first_row + row) * WIDTH + column, (row < item.rows) & inside
        fetched = fetch(item, part, column, inside, ROWS)
        before, gain = tl.load(at, live, 0.0), tl.load(weight + column, inside, 0.0)
        after = (before.to(tl.float32) + finish(item, part, shrunk, fetched, column, inside, ROWS)).to(before.dtype)
        tl.store(at, after, live)
        x = after.to(tl.float32)
        squares += tl.sum(x * x, 1)
        peak = tl.maximum(peak, tl.max(tl.abs(x * gain.to(tl.float32)), 1))
    _store_stat(item, stats, squares, ROWS)
    _store_stat(item, stats + MAX_PARTS, peak, ROWS)


@triton.jit(do_not_specialize=["site"])
def expand_activate_kernel(
    work: tl.tensor, arena: tl.tensor, scratch: tl.tensor, stats: tl.tensor, site: tl.tensor,
    y: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    item, row = open_item(work, arena, scratch), tl.arange(0, ROWS)[:, None]
    gate = open_slice(item, site, 0, y, 2 * WIDTH, 0, WIDTH)
    up = open_slice(item, site, 1, y, 2 * WIDTH, WIDTH, WIDTH)
    start, end = share(item, WIDTH)
    await_inputs(CHAINED)
    shrunk_gate, shrunk_up = gather_shrunk(item, gate, ROWS), gather_shrunk(item, up, ROWS)
    peak = tl.zeros([ROWS], tl.float32)
    for first in range(start, end, BLOCK):
        column = first + tl.arange(0, BLOCK)[None, :]
        inside = column < end
        fetched_gate, fetched_up = fetch(item, gate, column, inside, ROWS), fetch(item, up, column, inside, ROWS)
        x = gated(
            finish(item, gate, shrunk_gate, fetched_gate, column, inside, ROWS),
            finish(item, up, shrunk_up, fetched_up, column, inside, ROWS),
        ).to(out.dtype.element_ty)
        tl.store(out + (item.first_row + row) * WIDTH + column, x, (row < item.rows) & inside)
        peak = tl.maximum(peak, tl.max(tl.abs(x.to(tl.float32)), 1))
    _store_stat(item, stats + MAX_PARTS, peak, ROWS)


@triton.jit(do_not_specialize=["site"])
def expand_rotate_kernel(
    work: tl.tensor, arena: tl.tensor, scratch: tl.tensor, stats: tl.tensor, site: tl.tensor,
    y: tl.tensor, angles: tl.tensor, positions: tl.tensor, slots: tl.tensor,
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, Q: tl.constexpr, KV: tl.constexpr, HALF: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    item = open_item(work, arena, scratch)
    row, live = item.first_row + tl.arange(0, ROWS)[:, None], tl.arange(0, ROWS)[:, None] < item.rows
    angles += tl.load(positions + row, live, 0) * 2 * HALF
    start, end = share(item, Q // 2 + KV)  # counted in pairs of columns that turn together
    await_inputs(CHAINED)
    for index in range(3):
        offset, width = tl.where(index == 0, 0, Q + (index - 1) * KV), tl.where(index == 0, Q, KV)
        left = tl.multiple_of(tl.maximum(start - offset // 2, 0), 8)
        right = tl.multiple_of(tl.minimum(end - offset // 2, width // 2), 8)
        if left < right:
            part = open_slice(item, site, index, y, Q + 2 * KV, offset, width)
            out = tl.where(index == 0, queries, tl.where(index == 1, keys, values))
            out += tl.where(index == 0, row, tl.load(slots + row, live, 0)).to(tl.int64) * width
            shrunk = gather_shrunk(item, part, ROWS)
            for first in range(left, right, BLOCK):
                pair = first + tl.arange(0, BLOCK)[None, :]
                column, inside = pair // HALF * 2 * HALF + pair % HALF, pair < right
                fetched_low = fetch(item, part, column, inside, ROWS)
                fetched_high = fetch(item, part, column + HALF, inside, ROWS)
                turns = live & inside & (index < 2)
                cos, sin = tl.load(angles + pair % HALF, turns, 1.0), tl.load(angles + HALF + pair % HALF, turns, 0.0)
                low = finish(item, part, shrunk, fetched_low, column, inside, ROWS)
                high = finish(item, part, shrunk, fetched_high, column + HALF, inside, ROWS)
                tl.store(out + column, (low * cos - high * sin).to(out.dtype.element_ty), live & inside)
                tl.store(out + column + HALF, (high * cos + low * sin).to(out.dtype.element_ty), live & inside)
