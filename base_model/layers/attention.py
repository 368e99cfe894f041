"""The attention layer: causal attention over the paged KV cache."""

from typing import NamedTuple

import torch
from torch import Tensor

from loramux.base_model.layers.attention_backend import AttentionBackend, AttentionResources
from loramux.base_model.layers.base import LayerOutput, LoadContext, MixerLayer, Step
from loramux.base_model.layers.kv_cache import PagedState, cache_view, cached_width
from loramux.base_model.linear import Linear
from loramux.base_model.specs.layers import AttentionSpec
from loramux.kernels.attention import two_way
from loramux.kernels.attention.metadata import AttentionShape, CacheView
from loramux.kernels.attention.reference import TorchAttention
from loramux.kernels.operands import HeadLayout, Input, QkvTarget, values_of


class PagedBackendSpec(NamedTuple):
    """Chooses the backend of ordinary attention: torch, batch-invariant Triton, or Triton beside FlashInfer."""

    shape: AttentionShape

    def build(self, resources: AttentionResources) -> AttentionBackend:
        if resources.pages.is_cpu:
            return TorchAttention(self.shape, resources.page_size)
        if resources.batch_invariant:
            from loramux.kernels.attention.triton_backend import TritonAttention  # needs the `cuda` extra

            return TritonAttention(self.shape, resources.page_size, resources.tokens, resources.pages.device)
        from loramux.kernels.attention.auto_backend import AutoAttention

        return AutoAttention(self.shape, resources.page_size, resources.tokens, resources.workspace(self.shape))


class TwoWayBackendSpec(NamedTuple):
    """The same, for a layer in which an image's tokens see each other both ways."""

    causal: PagedBackendSpec

    def build(self, resources: AttentionResources) -> AttentionBackend:
        causal, shape = self.causal.build(resources), self.causal.shape
        if resources.pages.is_cpu:
            return two_way.TwoWayAttention(causal, shape, two_way.attend_runs)
        from loramux.kernels.attention import two_way_kernel  # needs the `cuda` extra

        return two_way.TwoWayAttention(causal, shape, two_way_kernel.attend_runs)


class AttentionLayer(MixerLayer):
    """The QKV GEMM, RoPE and the write to the KV cache, attention, and the output GEMM."""

    def __init__(
        self, spec: AttentionSpec, number: int, qkv: Linear, out: Linear, shape: AttentionShape, view: CacheView
    ) -> None:
        """`number` is that of the layer whose cache it reads."""
        self.spec, self.number, self.qkv, self.out, self.shape, self.view = spec, number, qkv, out, shape, view
        self.state = (
            None if spec.reads else PagedState(2, (shape.kv_heads, shape.width), shape.cache_dtype, shape.window)
        )
        self.backend_specs, self.window, self.rope = (PagedBackendSpec(shape),), shape.window, spec.rope
        if spec.two_way:
            self.backend_specs = (TwoWayBackendSpec(PagedBackendSpec(shape)),)
        scales = view.key_scale or 1.0, view.value_scale or 1.0
        self.heads = HeadLayout(spec.head_dim, spec.interleaved, *scales, qkv.spec.gated, spec.query_growth)

    def mix(self, last: LayerOutput, step: Step) -> Tensor:
        (batch, ops, attend), qkv, shape = step, self.qkv, self.shape
        queries = batch.buffer("queries", shape.heads, shape.width)
        attended, cache = batch.buffer("attended", shape.heads, shape.width), batch.states[self.number]
        y = qkv.matmul(self.qkv_input(last, step))
        own = cache if self.state else cache[..., :0, :]  # the heads that it writes
        slots = batch.window_slots if self.window else batch.slots
        ops.rope(
            qkv, y, self.heads, QkvTarget(batch.cos_sin_caches[self.spec.rope], batch.positions, slots, queries, own)
        )
        attend(self.backend_specs[0], queries, cache, attended, self.view)
        return self.merged(attended[..., : self.spec.head_dim], values_of(y), step)

    def qkv_input(self, last: LayerOutput, step: Step) -> Input:
        return step.ops.add_norm(*last, step.batch.hidden, self.qkv)

    def merged(self, attended: Tensor, y: Tensor, step: Step) -> Tensor:
        """The output projection's input, from the heads without their padding. y is the QKV GEMM's output."""
        return attended.flatten(1).contiguous()


def attention_shape(spec: AttentionSpec, context: LoadContext) -> AttentionShape:
    width, cached = cached_width(spec.head_dim, context.device), torch.float8_e4m3fn if context.fp8_cache else None
    return AttentionShape(
        spec.heads, spec.kv_heads, width, spec.window, spec.scale, context.dtype, cached or context.dtype
    )


def load_attention(
    spec: AttentionSpec, context: LoadContext, kind: type[AttentionLayer] = AttentionLayer
) -> AttentionLayer:
    (qkv, out), view = context.linears, cache_view(context.checkpoint, spec.reads or spec.at, context.fp8_cache)
    if spec.sinks:
        view = view._replace(
            sinks=context.checkpoint.vector(f"{spec.at}.sinks", spec.heads).to(context.device, copy=True)
        )
    number = context.number
    if spec.reads:
        earlier = enumerate(context.checkpoint.config.layer_specs)
        number = next(n for n, other in earlier if isinstance(other, AttentionSpec) and other.at == spec.reads)
    return kind(spec, number, qkv, out, attention_shape(spec, context), view)
