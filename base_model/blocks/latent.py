"""Multi-head latent attention, over a cache of latents."""

from typing import NamedTuple

from loramux.base_model.blocks.block import Block, Loading, Output, Step
from loramux.base_model.families.deepseek import LatentAttention
from loramux.base_model.state import Paged, Reader, Room
from loramux.kernels.attention.metadata import AttentionShape
from loramux.kernels.mla.reference import MLAWeights, TorchMLA
from loramux.kernels.operands import QkvTarget

NORM_EPS = 1e-6  # of both latents, whatever the config's rms_norm_eps


class PagedLatents(NamedTuple):
    shape: AttentionShape
    rank: int

    def start(self, room: Room) -> Reader:
        if room.pages.is_cpu:
            return TorchMLA(self.shape, room.page_size)
        from loramux.kernels.mla.flashinfer_backend import FlashInferMLA  # needs the `cuda` extra

        return FlashInferMLA(self.shape, self.rank, room.page_size, room.workspace)


class LatentBlock(Block):
    def __init__(self, part: LatentAttention, loading: Loading) -> None:
        self.part, self.number, self.rotary = part, loading.number, part.rotary
        self.first, *second, _, self.out = loading.projections
        self.second = second[0] if second else None  # makes the queries from their latent
        self.latent, self.width = _load_latent(part, loading), part.rank + part.rotary.dim
        self.state = Paged(1, (self.width,), loading.dtype)
        shape = AttentionShape(part.heads, 1, self.width, None, part.scale, loading.dtype, loading.dtype)
        self.readings = (PagedLatents(shape, part.rank),)

    def run(self, last: Output, step: Step) -> Output:
        (batch, ops, read), part, first, cache = step, self.part, self.first, step.batch.states[self.number]
        queries = batch.buffer("queries", part.heads, self.width)
        attended = batch.buffer("attended", part.heads, part.rank)
        to = QkvTarget(batch.angles[part.rotary], batch.positions, batch.slots, queries, cache)
        y = ops.mla_compress(first, first.matmul(ops.add_norm(*last, batch.hidden, first)), self.latent, to)
        ops.mla_absorb(*(step.linear(y, self.second) if self.second else Output(None, y)), self.latent, to)
        read(self.readings[0], queries, cache, attended)
        return step.linear(ops.mla_emit(attended, self.latent), self.out)


def _load_latent(part: LatentAttention, loading: Loading) -> MLAWeights:
    """The absorbed weight multiplies from either side, so it is held with no quantization left."""
    *_, before, absorbed, _ = loading.projections
    assert before.norm and absorbed.norm
    weight = loading.checkpoint.table(absorbed.site.slices[0].module, loading.dtype, loading.device)
    keys, values = weight.unflatten(0, (part.heads, -1)).split_with_sizes([part.key_width, part.value_width], 1)
    query_norm, norm = before.norm._replace(eps=NORM_EPS), absorbed.norm._replace(eps=NORM_EPS)
    matrices = keys.mT.contiguous(), values.contiguous()
    return MLAWeights(absorbed.site.index, query_norm if part.query_rank else None, norm, *matrices, part.interleaved)
