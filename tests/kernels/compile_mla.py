"""Launches the kernels of latent attention for `compile_all`."""

from loramux.kernels.lora.epilogue import NO_LORA
from loramux.kernels.mla import fused as kernels
from loramux.kernels.mla.reference import MLAWeights
from loramux.kernels.operands import Norm, QkvTarget
from loramux.kernels.tuning.lora import lora_tilings


def launch_mla(rig):
    """DeepSeek's widths: few rows without a latent for the queries, and many with one."""
    batch, heads = rig.batch, 16
    adapted = rig.ops([(4, 0)], lora_tilings()[0])._epilogue(None, batch.hidden)
    norm, matrices = Norm(rig.normal(1536), 1e-6), (rig.normal(heads, 512, 128), rig.normal(heads, 128, 512))
    steps = (4, None, NO_LORA), (4, None, adapted), (300, None, adapted), (1100, norm, adapted)
    for tokens, query_norm, epilogue in steps:
        mla, y = MLAWeights(2, query_norm, norm, *matrices, True), rig.normal(tokens, heads * 192)
        to = QkvTarget(rig.normal(4, 64).float(), batch.positions, batch.slots, y, y)
        kernels.compress(rig.normal(tokens, (1536 if query_norm else heads * 192) + 576), mla, to, epilogue)
        kernels.absorb(y, mla, to, epilogue)
        kernels.emit(rig.normal(tokens, heads, 512), mla, epilogue)
