"""Causal attention over paged keys and values."""

from typing import NamedTuple

import torch
from torch import Tensor

from loramux.base_model.blocks.block import Block, Loading, Output, Step
from loramux.base_model.cache import cache_view, cached_width
from loramux.base_model.parts import Attention
from loramux.base_model.projection import Projection
from loramux.base_model.state import Paged, Reader, Room
from loramux.kernels.attention.metadata import AttentionShape, CacheView
from loramux.kernels.attention.reference import TorchAttention
from loramux.kernels.operands import HeadLayout, QkvTarget


class PagedHeads(NamedTuple):
    shape: AttentionShape

    def start(self, room: Room) -> Reader:
        if room.pages.is_cpu:
            return TorchAttention(self.shape, room.page_size)
        if room.ordered:
            from loramux.kernels.attention.triton_backend import (
                TritonAttention,  # this and the next need the `cuda` extra
            )

            return TritonAttention(self.shape, room.page_size, room.tokens, room.pages.device)
        from loramux.kernels.attention.auto_backend import select_attention

        return select_attention(self.shape, room.page_size, room.pages, room.workspace, room.tokens)


class AttentionBlock(Block):
    def __init__(
        self, part: Attention, number: int, qkv: Projection, out: Projection, shape: AttentionShape, view: CacheView
    ) -> None:
        """`number` is that of the block whose cache it reads."""
        self.part, self.number, self.qkv, self.out, self.shape, self.view = part, number, qkv, out, shape, view
        self.state = None if part.reads else Paged(2, (shape.kv_heads, shape.width), shape.cache_dtype, shape.window)
        self.readings, self.window, self.rotary = (PagedHeads(shape),), shape.window, part.rotary
        scales = view.key_scale or 1.0, view.value_scale or 1.0
        self.heads = HeadLayout(part.head_dim, part.interleaved, *scales, qkv.site.gated)

    def run(self, last: Output, step: Step) -> Output:
        (batch, ops, read), qkv, shape = step, self.qkv, self.shape
        queries = batch.buffer("queries", shape.heads, shape.width)
        attended, cache = batch.buffer("attended", shape.heads, shape.width), batch.states[self.number]
        y = qkv.matmul(ops.add_norm(*last, batch.hidden, qkv))
        own = cache if self.state else cache[..., :0, :]  # the heads that it writes
        slots = batch.window_slots if self.window else batch.slots
        ops.rope(qkv, y, self.heads, QkvTarget(batch.angles[self.part.rotary], batch.positions, slots, queries, own))
        read(self.readings[0], queries, cache, attended, self.view)
        return step.linear(self.merged(attended[..., : self.part.head_dim], y, step), self.out)

    def merged(self, attended: Tensor, y: Tensor, step: Step) -> Tensor:
        """The output projection's input, from the heads without their padding. y is the QKV GEMM's output."""
        return attended.flatten(1).contiguous()


def attention_shape(part: Attention, loading: Loading) -> AttentionShape:
    width, cached = cached_width(part.head_dim, loading.device), torch.float8_e4m3fn if loading.fp8_cache else None
    return AttentionShape(
        part.heads, part.kv_heads, width, part.window, part.scale, loading.dtype, cached or loading.dtype
    )


def load_attention(part: Attention, loading: Loading, kind: type[AttentionBlock] = AttentionBlock) -> AttentionBlock:
    (qkv, out), view = loading.projections, cache_view(loading.checkpoint, part.reads or part.at, loading.fp8_cache)
    if part.sinks:
        view = view._replace(
            sinks=loading.checkpoint.vector(f"{part.at}.sinks", part.heads).to(loading.device, copy=True)
        )
    number = loading.number
    if part.reads:
        earlier = enumerate(loading.checkpoint.config.parts)
        number = next(n for n, other in earlier if isinstance(other, Attention) and other.at == part.reads)
    return kind(part, number, qkv, out, attention_shape(part, loading), view)
