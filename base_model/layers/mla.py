"""The multi-head latent attention (MLA) layer, over a paged cache of latents."""

from typing import NamedTuple

from torch import Tensor

from loramux.base_model.layers.attention_backend import AttentionBackend, AttentionResources
from loramux.base_model.layers.base import LayerOutput, LoadContext, MixerLayer, Step
from loramux.base_model.layers.kv_cache import PagedState
from loramux.base_model.models.deepseek import MLASpec
from loramux.kernels.attention.metadata import AttentionShape
from loramux.kernels.mla.reference import MLAWeights, TorchMLA
from loramux.kernels.operands import QkvTarget

NORM_EPS = 1e-6  # of both latents, whatever the config's rms_norm_eps


def padded_heads(heads: int) -> int:
    """On a GPU, queries of zeros follow the model's. FlashInfer masks wrongly where a token's heads span two tiles."""
    return 1 << (heads - 1).bit_length()


class MLABackendSpec(NamedTuple):
    shape: AttentionShape
    rank: int

    def build(self, resources: AttentionResources) -> AttentionBackend:
        if resources.pages.is_cpu:
            return TorchMLA(self.shape, resources.page_size)
        from loramux.kernels.mla.flashinfer_backend import FlashInferMLA  # needs the `cuda` extra

        return FlashInferMLA(self.shape, self.rank, resources.page_size, resources.workspace())


class MLALayer(MixerLayer):
    """MLA with kv_b_proj absorbed, in prefill and decode alike. `kernels.mla.reference` has the steps."""

    def __init__(self, spec: MLASpec, context: LoadContext) -> None:
        self.spec, self.number, self.rope = spec, context.number, spec.rope
        self.first, *second, _, self.out = context.linears
        self.second = second[0] if second else None  # makes the queries from their latent
        self.mla, self.width = _load_mla(spec, context), spec.rank + spec.rope.dim
        self.state = PagedState(1, (self.width,), context.dtype)
        self.heads = spec.heads if context.device.type == "cpu" else padded_heads(spec.heads)
        shape = AttentionShape(self.heads, 1, self.width, None, spec.scale, context.dtype, context.dtype)
        self.backend_specs = (MLABackendSpec(shape, spec.rank),)

    def mix(self, last: LayerOutput, step: Step) -> Tensor:
        (batch, ops, attend), spec, first, cache = step, self.spec, self.first, step.batch.states[self.number]
        queries = batch.buffer("queries", self.heads, self.width)
        attended = batch.buffer("attended", self.heads, spec.rank)
        to = QkvTarget(batch.cos_sin_caches[spec.rope], batch.positions, batch.slots, queries[:, : spec.heads], cache)
        y = ops.mla_compress(first, first.matmul(ops.add_norm(*last, batch.hidden, first)), self.mla, to)
        ops.mla_absorb(*(step.linear(y, self.second) if self.second else LayerOutput(None, y)), self.mla, to)
        attend(self.backend_specs[0], queries, cache, attended)
        return ops.mla_emit(attended[:, : spec.heads], self.mla)


def _load_mla(spec: MLASpec, context: LoadContext) -> MLAWeights:
    """The absorbed weight multiplies from either side, so it is held with no quantization left."""
    *_, before, absorbed, _ = context.linears
    assert before.norm and absorbed.norm
    weight = context.checkpoint.table(absorbed.spec.slices[0].module, context.dtype, context.device)
    keys, values = weight.unflatten(0, (spec.heads, -1)).split_with_sizes([spec.key_width, spec.value_width], 1)
    query_norm, norm = before.norm._replace(eps=NORM_EPS), absorbed.norm._replace(eps=NORM_EPS)
    matrices = keys.mT.contiguous(), values.contiguous()
    return MLAWeights(absorbed.spec.index, query_norm if spec.query_rank else None, norm, *matrices, spec.interleaved)
