"""The adapters' changes to the final norm and the LM head. Each kernel serves all of a step's adapters in one launch.

Tiles have one size, and no sum is split, so a row's result is the same in any batch.
"""

import triton
import triton.language as tl
from torch import Tensor

from loramux.kernels.lora.lookup import RANK_STEP, locate
from loramux.kernels.lora.row_lists import RANKS, ROWS, Changes, list_tiles, open_tile

COLUMNS = 256  # of the hidden state for each step of a shrink, and of the logits for a thread block of an expand
REPLACED_ROWS, REPLACED_TOKENS, REPLACED_INPUTS = 64, 128, 64  # a GEMM's tile, as an adapter may hold a whole head


def replace_norms(changes: Changes, arena: Tensor, hidden: Tensor, eps: float, normed: Tensor) -> None:
    """Overwrite those rows of normed with the RMSNorm of hidden by their adapters' weights."""
    tiles, width = list_tiles(changes, arena.device), hidden.shape[1]
    head_norm_kernel[len(tiles), ROWS](
        tiles, arena, hidden, eps, normed, HIDDEN=width, ROWS=ROWS, BLOCK=triton.next_power_of_2(width), num_warps=8
    )


def replace_logits(changes: Changes, arena: Tensor, normed: Tensor, logits: Tensor) -> None:
    """Overwrite the logits of the tokens for which those rows' adapters have their own rows of the head."""
    tiles, most = list_tiles(changes, arena.device, REPLACED_ROWS), max(change.replaced for change, _ in changes)
    head_replace_kernel[len(tiles), triton.cdiv(most, REPLACED_TOKENS)](
        tiles, arena, normed, logits, logits.stride(0), HIDDEN=normed.shape[1], ROWS=REPLACED_ROWS,
        TOKENS=REPLACED_TOKENS, BLOCK=REPLACED_INPUTS, num_stages=3,
    )  # fmt: skip


def finish_logits(changes: Changes, arena: Tensor, normed: Tensor, logits: Tensor, base_vocab: int) -> None:
    """In place on those rows: gain·(logits + scale·B·A·x) + bias, and -inf past the adapter's vocabulary."""
    tiles, blocks = list_tiles(changes, arena.device), triton.cdiv(max(change.rank for change, _ in changes), RANKS)
    shrunk, sizes = normed.new_empty(len(normed), blocks * RANKS), {"ROWS": ROWS, "RANKS": RANKS, "BLOCK": COLUMNS}
    head_shrink_kernel[len(tiles), blocks](
        tiles, arena, normed, shrunk, blocks * RANKS, HIDDEN=normed.shape[1], **sizes, num_stages=5
    )
    head_expand_kernel[len(tiles), triton.cdiv(logits.shape[1], COLUMNS)](
        tiles, arena, shrunk, blocks * RANKS, logits, logits.shape[1], base_vocab, **sizes, num_stages=1
    )


@triton.jit
def head_norm_kernel(
    tiles: tl.tensor, arena: tl.tensor, hidden: tl.tensor, eps: float, normed: tl.tensor,
    HIDDEN: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    DTYPE: tl.constexpr = normed.dtype.element_ty
    change, row = open_tile(tiles, tl.program_id(1), ROWS)
    column = tl.arange(0, BLOCK)
    inside = (column < HIDDEN) & (row >= 0)
    x = tl.load(hidden + row * HIDDEN + column, inside, 0.0).to(tl.float32)
    weight = tl.load(locate(arena, change.adapter, change.norm, DTYPE) + column, inside, 0.0)
    tl.store(normed + row * HIDDEN + column, (x * tl.rsqrt(tl.sum(x * x) / HIDDEN + eps) * weight).to(DTYPE), inside)


@triton.jit
def _multiply(
    weights: tl.tensor, used: tl.tensor, normed: tl.tensor, row: tl.tensor, HIDDEN: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """[outputs, rows], for the pointers [outputs, 1] to the weights' rows, and `row` of [1, rows]."""
    total = tl.zeros([weights.shape[0], row.shape[1]], tl.float32)
    for start in range(0, HIDDEN, BLOCK):
        across, down = start + tl.arange(0, BLOCK)[None, :], start + tl.arange(0, BLOCK)[:, None]
        x = tl.load(normed + row * HIDDEN + down, (row >= 0) & (down < HIDDEN), 0.0)
        total = tl.dot(tl.load(weights + across, used & (across < HIDDEN), 0.0), x, total)
    return total


@triton.jit
def head_replace_kernel(
    tiles: tl.tensor, arena: tl.tensor, normed: tl.tensor, logits: tl.tensor, width: tl.tensor,
    HIDDEN: tl.constexpr, ROWS: tl.constexpr, TOKENS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    change, row = open_tile(tiles, tl.arange(0, ROWS)[None, :], ROWS)
    if tl.program_id(1) * TOKENS < change.replaced:
        place = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)[:, None]
        weights = locate(arena, change.adapter, change.rows, normed.dtype.element_ty) + place.to(tl.int64) * HIDDEN
        used = place < change.replaced
        total = _multiply(weights, used, normed, row, HIDDEN, BLOCK)
        token = tl.load(locate(arena, change.adapter, change.ids, tl.int64) + place, used, 0)
        tl.store(logits + row * width + token, total.to(logits.dtype.element_ty), used & (row >= 0))


@triton.jit
def head_shrink_kernel(
    tiles: tl.tensor, arena: tl.tensor, normed: tl.tensor, shrunk: tl.tensor, stride: tl.tensor,
    HIDDEN: tl.constexpr, ROWS: tl.constexpr, RANKS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """It pads an adapter's ranks with zeros, to a multiple of RANKS."""
    DTYPE: tl.constexpr = normed.dtype.element_ty
    change, row = open_tile(tiles, tl.arange(0, ROWS)[None, :], ROWS)
    if tl.program_id(1) * RANKS < change.rank:
        rank = tl.program_id(1) * RANKS + tl.arange(0, RANKS)[:, None]
        a = locate(arena, change.adapter, change.a, DTYPE) + rank * HIDDEN
        total = _multiply(a, rank < change.rank, normed, row, HIDDEN, BLOCK)
        tl.store(shrunk + row * stride + rank, total.to(DTYPE), row >= 0)


@triton.jit
def _expand(
    sums: tl.tensor, live: tl.tensor, b: tl.tensor, column: tl.tensor, own: tl.tensor, ranks: tl.tensor,
    RANKS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[rows, columns] of B·A·x, for the pointers [rows, 1] to A·x."""
    total = tl.zeros([sums.shape[0], column.shape[1]], tl.float32)
    for first in range(0, ranks, RANKS):
        across, down = first + tl.arange(0, RANKS)[None, :], first + tl.arange(0, RANKS)[:, None]
        weights = tl.load(b + column * ranks + down, own & (down < ranks), 0.0)
        total = tl.dot(tl.load(sums + across, live, 0.0), weights, total)
    return total


@triton.jit
def head_expand_kernel(
    tiles: tl.tensor, arena: tl.tensor, shrunk: tl.tensor, stride: tl.tensor, logits: tl.tensor, width: tl.tensor,
    base_vocab: tl.tensor, ROWS: tl.constexpr, RANKS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    change, row = open_tile(tiles, tl.arange(0, ROWS)[:, None], ROWS)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    at, live, own = logits + row * width + column, row >= 0, column < change.vocab
    x = tl.load(at, live & (column < width), 0.0).to(tl.float32)
    x = tl.where((column < base_vocab) | (change.replaced > 0), x, 0.0)  # added tokens have rows of their own, or none
    if change.rank > 0:
        sums, b = shrunk + row * stride, locate(arena, change.adapter, change.b, shrunk.dtype.element_ty)
        scale = tl.load(locate(arena, change.adapter, change.scale, tl.float32))
        if change.rank % RANK_STEP == 0:  # the division tells the compiler that B's rows are aligned
            x += scale * _expand(sums, live, b, column, own, change.rank // RANK_STEP * RANK_STEP, RANKS)
        else:
            x += scale * _expand(sums, live, b, column, own, change.rank, RANKS)
    if change.gain != 0:
        x *= tl.load(locate(arena, change.adapter, change.gain, tl.float32) + column, own, 0.0)
    if change.bias != 0:
        x += tl.load(locate(arena, change.adapter, change.bias, tl.float32) + column, own, 0.0)
    tl.store(at, tl.where(own, x, -float("inf")).to(logits.dtype.element_ty), live & (column < width))
