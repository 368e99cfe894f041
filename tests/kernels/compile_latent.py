"""Launches the kernels of latent attention for `compile_all`."""

from loramux.kernels import latent as kernels
from loramux.kernels.changes import NO_CHANGES
from loramux.kernels.latent_reference import Latent
from loramux.kernels.operands import Norm, Placement
from loramux.kernels.tuning import adapter_tables


def launch_latent(rig):
    """DeepSeek's widths: few rows without a latent for the queries, and many with one."""
    batch, heads = rig.batch, 16
    adapted = rig.joints([(4, 0)], adapter_tables()[0])._changes(None, batch.hidden)
    norm, matrices = Norm(rig.normal(1536), 1e-6), (rig.normal(heads, 512, 128), rig.normal(heads, 128, 512))
    steps = (4, None, NO_CHANGES), (4, None, adapted), (300, None, adapted), (1100, norm, adapted)
    for tokens, query_norm, changes in steps:
        latent, y = Latent(2, query_norm, norm, *matrices, True), rig.normal(tokens, heads * 192)
        to = Placement(rig.normal(4, 64).float(), batch.positions, batch.slots, y, y)
        kernels.compress(rig.normal(tokens, (1536 if query_norm else heads * 192) + 576), latent, to, changes)
        kernels.absorb(y, latent, to, changes)
        kernels.emit(rig.normal(tokens, heads, 512), latent, changes)
