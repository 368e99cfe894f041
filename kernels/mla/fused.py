"""The Triton kernels around multi-head latent attention (MLA). `reference` has the same functions, with shapes.

An adapter on the keys' and values' matrices is absorbed with them, in the same two kernels. With that head's rows of W,
B and the gain, a query becomes (W + scale·B·A)ᵀ·(gain·q), and a mean of latents gain·(W + scale·B·A)·c + bias. A bias
on the keys adds the same to all of a query's scores, so it has no effect.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from loramux.kernels.lora.epilogue import NO_LORA, Epilogue, LoraRow, clear_shrunk, load_finished, open_row
from loramux.kernels.lora.lookup import BIAS, GAIN, RANK_STEP, locate, norm_weight, read_field
from loramux.kernels.lora.row_slots import AdapterRuns, GatheredSlots, gather, open_runs
from loramux.kernels.mla.reference import MLAWeights
from loramux.kernels.operands import QkvTarget
from loramux.kernels.pdl import await_inputs, pdl_options
from loramux.kernels.platform import Platform


class MLATiles(NamedTuple):
    """What a thread block of `absorb` or `emit` takes of one head."""

    rows: int
    outputs: int
    step: int  # of the inputs at a time
    slots: int  # ranks at a time, of all the adapters of its rows
    warps: int = 4
    stages: int = 3


WIDEST_STEP = 128  # up to which `absorb` takes all of a query at once
MANY = MLATiles(rows=64, outputs=128, step=64, slots=32)
ABSORBING = {256: MLATiles(rows=16, outputs=128, step=128, slots=64, warps=8), math.inf: MANY}  # up to so many tokens
EMITTING = {
    256: MLATiles(rows=16, outputs=64, step=64, slots=64, stages=5),
    1024: MLATiles(rows=16, outputs=64, step=64, slots=32, stages=4),
    math.inf: MANY,
}


def compress(y: Tensor, mla: MLAWeights, to: QkvTarget, epilogue: Epilogue = NO_LORA) -> Tensor:
    rank, rotary = mla.keys.shape[1], to.cos_sin.shape[1]
    width = y.shape[1] - rank - rotary
    queries, block = y.new_empty(len(y), width) if mla.query_norm else y[:, :width], triton.next_power_of_2(width)
    compress_kernel[(len(y),)](
        *epilogue[:5], mla.linear, y, queries, mla.query_norm.weight if mla.query_norm else None, *mla.norm,
        to.cos_sin, to.positions, to.slots, to.cache,
        QUERIES=width, STRIDE=queries.stride(0), LATENT=rank, HALF=rotary // 2, INTERLEAVED=mla.interleaved,
        BLOCK=block, num_warps=min(max(block // 512, 4), 32), **pdl_options(y.device),
    )  # fmt: skip
    return queries


def absorb(queries: Tensor, mla: MLAWeights, to: QkvTarget, epilogue: Epilogue = NO_LORA) -> None:
    """Of `epilogue`, this and `emit` read only whose each row is."""
    _heads_gemm(queries.unflatten(1, (len(mla.keys), -1)), mla, to.queries, to, epilogue)


def emit(attended: Tensor, mla: MLAWeights, epilogue: Epilogue = NO_LORA) -> Tensor:
    out = attended.new_empty(len(attended), *mla.values.shape[:2])
    _heads_gemm(attended, mla, out, None, epilogue)
    return out.flatten(1)


def _heads_gemm(x: Tensor, mla: MLAWeights, out: Tensor, to: QkvTarget | None, epilogue: Epilogue) -> None:
    weight, sizes = (mla.keys, ABSORBING) if to else (mla.values, EMITTING)
    tiles = next(tiles for tokens, tiles in sizes.items() if len(x) <= tokens)
    heads, outputs, inputs = weight.shape
    columns, step = min(tiles.outputs, outputs), min(tiles.step, inputs & -inputs)
    if to and inputs & (inputs - 1) == 0 and inputs <= WIDEST_STEP:
        step = inputs
    elif to and tiles is MANY and not Platform.of(x.device).has_large_shared_memory:
        tiles = MANY._replace(stages=2)  # with three, GLM-4.7-Flash's keys take 112 KiB
    options = pdl_options(x.device) | ({} if to else {"launch_pdl": False})  # attention must end before `emit` starts
    heads_kernel[triton.cdiv(len(x), tiles.rows), heads, outputs // columns](
        epilogue.header, epilogue.arena, mla.linear, x, weight, out, len(x), *(to[:2] if to else (None, None)),
        HEADS=heads, INPUTS=inputs, OUTPUTS=outputs, WIDTH=mla.keys.shape[2] + mla.values.shape[1],
        HALF=(x.shape[2] - inputs) // 2, INTERLEAVED=mla.interleaved, STRIDE=x.stride(0), OUT_STRIDE=out.stride(0),
        ROWS=tiles.rows, COLUMNS=columns, STEP=step, SLOTS=tiles.slots,
        num_warps=tiles.warps, num_stages=tiles.stages, **options,
    )  # fmt: skip


@triton.jit
def _normalized(
    x: tl.tensor, weight: tl.tensor, eps: float, column: tl.tensor, lora: LoraRow, arena: tl.tensor, linear: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if arena is not None:
        weight = norm_weight(arena, lora.adapter, linear, weight)
    return x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * tl.load(weight + column, column < WIDTH, 0.0)


@triton.jit
def _store_rope(out: tl.tensor, low: tl.tensor, high: tl.tensor, cos_at: tl.tensor, mask: tl.tensor) -> None:
    HALF: tl.constexpr = low.shape[-1]
    cos, sin = tl.load(cos_at), tl.load(cos_at + HALF)
    tl.store(out, (low * cos - high * sin).to(out.dtype.element_ty), mask)
    tl.store(out + HALF, (high * cos + low * sin).to(out.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["linear", "absorbed"])
def compress_kernel(
    header: tl.tensor, arena: tl.tensor, shrunk: tl.tensor, delta: tl.tensor, linear: tl.tensor, absorbed: tl.tensor,
    y: tl.tensor, queries: tl.tensor, query_weight: tl.tensor, weight: tl.tensor, eps: float,
    cos_sin: tl.tensor, positions: tl.tensor, slots: tl.tensor, cache: tl.tensor,
    QUERIES: tl.constexpr, STRIDE: tl.constexpr, LATENT: tl.constexpr, HALF: tl.constexpr, INTERLEAVED: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    OUTPUTS: tl.constexpr = QUERIES + LATENT + 2 * HALF
    APART: tl.constexpr = 1 if INTERLEAVED else HALF
    row, place, pair = tl.program_id(0), tl.arange(0, LATENT), tl.arange(0, HALF)
    lora, cos_at = open_row(header), cos_sin + tl.load(positions + row) * 2 * HALF + pair
    cached = cache + tl.load(slots + row).to(tl.int64) * (LATENT + 2 * HALF)
    await_inputs(PDL)
    latent, _ = load_finished(y, delta, QUERIES + place, 0, place < LATENT, lora, arena, linear, OUTPUTS)
    first = QUERIES + LATENT + pair * (2 if INTERLEAVED else 1)
    low, high = load_finished(y, delta, first, APART, pair < HALF, lora, arena, linear, OUTPUTS)
    if delta is not None or query_weight is not None:
        column = tl.arange(0, BLOCK)
        x, _same = load_finished(y, delta, column, 0, column < QUERIES, lora, arena, linear, OUTPUTS)
        if query_weight is not None:
            x = _normalized(x, query_weight, eps, column, lora, arena, absorbed - 1, QUERIES)
        tl.store(queries + row * STRIDE + column, x.to(queries.dtype.element_ty), column < QUERIES)
    latent = _normalized(latent, weight, eps, place, lora, arena, absorbed, LATENT)
    tl.store(cached + place, latent.to(cache.dtype.element_ty))
    _store_rope(cached + LATENT + pair, low, high, cos_at, pair < HALF)
    clear_shrunk(shrunk, lora)


@triton.jit
def _vectors(arena: tl.tensor, adapter: tl.tensor, offset: tl.tensor, column: tl.tensor, absent: float) -> tl.tensor:
    """[rows, columns] of each row's gain or bias."""
    return tl.load(locate(arena, adapter, offset, tl.float32)[:, None] + column[None, :], offset[:, None] != 0, absent)


class LoraPass(NamedTuple):
    """So many slots of a block's adapters, for one head."""

    slots: GatheredSlots
    down: tl.tensor  # [1, slots], pointers to the factor that the inputs meet first
    up: tl.tensor  # [slots, columns] of the other


@triton.jit
def _open_pass(
    runs: AdapterRuns, arena: tl.tensor, linear: tl.tensor, slot: tl.tensor, own: tl.tensor, column: tl.tensor,
    LATENT: tl.constexpr, EXPANDED: tl.constexpr, KEYS: tl.constexpr, DTYPE: tl.constexpr,
) -> LoraPass:  # fmt: skip
    most = tl.maximum(runs.most, 1)  # the first pass is opened even if no row has a pair
    slots = gather(AdapterRuns(runs.adapter, runs.run, most, runs.slots), arena, linear, slot, LATENT, EXPANDED, DTYPE)
    down, up = slots.b + own if KEYS else slots.a, slots.a if KEYS else slots.b + own
    return LoraPass(slots, down[None, :], tl.load(up[:, None] + column[None, :], slots.used[:, None], 0.0))


@triton.jit
def _load_down(part: LoraPass, inner: tl.tensor) -> tl.tensor:
    return tl.load(part.down + inner[:, None], part.slots.used[None, :], 0.0)


@triton.jit
def _expand(part: LoraPass, shrunk: tl.tensor, total: tl.tensor) -> tl.tensor:
    scaled = tl.where(part.slots.member, shrunk * part.slots.scale[None, :], 0.0)
    return tl.dot(scaled.to(part.up.dtype), part.up, total)


@triton.jit(do_not_specialize=["linear", "tokens"])
def heads_kernel(
    header: tl.tensor, arena: tl.tensor, linear: tl.tensor, x: tl.tensor, weight: tl.tensor, out: tl.tensor,
    tokens: tl.tensor, cos_sin: tl.tensor, positions: tl.tensor,
    HEADS: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, WIDTH: tl.constexpr, HALF: tl.constexpr,
    INTERLEAVED: tl.constexpr, STRIDE: tl.constexpr, OUT_STRIDE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr, SLOTS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """With `cos_sin` it is `absorb`, which goes through B and then A, and else `emit`. A head has WIDTH rows of B.

    Latency bounds it, so the adapters' first pass, which is mostly the only one, shares the base's loop.
    """
    DTYPE: tl.constexpr = x.dtype.element_ty
    KEYS: tl.constexpr = cos_sin is not None
    ONCE: tl.constexpr = KEYS and STEP == INPUTS
    LATENT: tl.constexpr = OUTPUTS if KEYS else INPUTS
    row, head, inner = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1), tl.arange(0, STEP)
    column, live = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS), (row < tokens)[:, None]
    rows = x + row.to(tl.int64)[:, None] * STRIDE + head * (INPUTS + 2 * HALF)
    weights = weight + (head * OUTPUTS + column[None, :]) * INPUTS + inner[:, None]
    own, total = head * WIDTH + (0 if KEYS else WIDTH - OUTPUTS), tl.zeros([ROWS, COLUMNS], tl.float32)
    if ONCE:  # loads both weights while the kernel before still runs
        matrix = tl.load(weights)
    if header is not None:
        runs, slot = open_runs(header, arena, linear, row, tokens, RANK_STEP), tl.arange(0, SLOTS)
        adapter, gain = runs.adapter, read_field(arena, runs.adapter, linear, GAIN)
        early = _open_pass(runs, arena, linear, slot, own, column, LATENT, HEADS * WIDTH, KEYS, DTYPE)
        shrunk = tl.zeros([ROWS, SLOTS], tl.float32)
        if ONCE:
            down = _load_down(early, inner)
    await_inputs(PDL)
    if ONCE:
        queries = tl.load(rows + inner[None, :], live, 0.0)
    if ONCE and header is not None:  # noqa: SIM102, as only this condition is known when compiling
        if tl.max(gain) != 0:
            queries = (queries * _vectors(arena, adapter, gain, own + inner, 1.0)).to(DTYPE)
    for at in range(0, INPUTS, STEP):
        inputs = queries if ONCE else tl.load(rows + at + inner[None, :], live, 0.0)
        if KEYS and not ONCE and header is not None:
            inputs = (inputs * _vectors(arena, adapter, gain, own + at + inner, 1.0)).to(DTYPE)
        total = tl.dot(inputs, matrix if ONCE else tl.load(weights + at), total)
        if header is not None:
            shrunk = tl.dot(inputs, down if ONCE else _load_down(early, at + inner), shrunk)
    if header is not None:
        total = _expand(early, shrunk, total)
        for first in tl.range(SLOTS, runs.slots, SLOTS, num_stages=1, disable_licm=True):
            more = _open_pass(runs, arena, linear, first + slot, own, column, LATENT, HEADS * WIDTH, KEYS, DTYPE)
            rest = tl.zeros([ROWS, SLOTS], tl.float32)
            for at in range(0, INPUTS, STEP):
                again = queries if ONCE else tl.load(rows + at + inner[None, :], live, 0.0)
                if KEYS and not ONCE:
                    again = (again * _vectors(arena, adapter, gain, own + at + inner, 1.0)).to(DTYPE)
                rest = tl.dot(again, _load_down(more, at + inner), rest)
            total = _expand(more, rest, total)
        if not KEYS:
            bias = read_field(arena, adapter, linear, BIAS)
            if tl.max(gain) != 0:
                total *= _vectors(arena, adapter, gain, own + column, 1.0)
            if tl.max(bias) != 0:
                total += _vectors(arena, adapter, bias, own + column, 0.0)
    results = out + row.to(tl.int64)[:, None] * OUT_STRIDE + head * (OUTPUTS + 2 * HALF)
    tl.store(results + column[None, :], total.to(DTYPE), live)
    if KEYS:  # noqa: SIM102, as only the first is known when compiling
        if tl.program_id(2) == 0:
            pair = tl.arange(0, HALF)[None, :]
            pairs = rows + INPUTS + pair * (2 if INTERLEAVED else 1)
            low, high = tl.load(pairs, live, 0.0), tl.load(pairs + (1 if INTERLEAVED else HALF), live, 0.0)
            cos_at = cos_sin + tl.load(positions + row[:, None], live, 0) * 2 * HALF + pair
            _store_rope(results + OUTPUTS + pair, low, high, cos_at, live)
