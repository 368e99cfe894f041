"""Launch settings of the MoE kernels: from the table that `benchmarks/moe.py` writes, or else by rule."""

from msgspec import Struct

from loramux.kernels.gemm.packing import Packed
from loramux.kernels.moe.operands import ExpertWeights
from loramux.kernels.platform import Platform
from loramux.kernels.tuning.tables import load_table

REACH = 4


class GroupedGemmLaunch(Struct, frozen=True):
    outputs: int  # of a thread block
    row_bytes: int  # of the weight, read at a time. A packed weight is read a chunk at a time instead
    warps: int
    stages: int


class ExpertLoraLaunch(Struct, frozen=True):
    block: int = 128  # inputs or outputs at a time
    warps: int = 2
    stages: int = 4
    grid: int = 528  # at most


class MoETiling(Struct, frozen=True):
    rows: int  # assignments to a tile
    gate_up: GroupedGemmLaunch
    down: GroupedGemmLaunch
    lora: ExpertLoraLaunch = ExpertLoraLaunch()


class MoEShape(Struct, frozen=True):
    card: str
    code: str
    experts: int
    hidden: int
    width: int


class TunedTiling(Struct, frozen=True):
    shape: MoEShape
    assignments: int  # in a step. It serves those that it is the nearest to, up to REACH times more or fewer
    tiling: MoETiling


# For steps of any size, so that a row's sums run in the same order in every batch.
_INVARIANT = GroupedGemmLaunch(outputs=64, row_bytes=256, warps=4, stages=4)
INVARIANT_TILING = MoETiling(rows=32, gate_up=_INVARIANT, down=_INVARIANT)


def tuned(platform: Platform) -> list[TunedTiling]:
    return load_table(platform.architecture, "moe", TunedTiling)


def shape_of(weights: ExpertWeights, card: str) -> MoEShape:
    code = " and ".join(sorted({stack.code for stacks in weights.gemms for stack in stacks}))
    return MoEShape(card, code, weights.experts, weights.down[0].outputs, weights.down[0].weight.shape[1])


def choose_tiling(weights: ExpertWeights, assignments: int, platform: Platform) -> MoETiling:
    shape = shape_of(weights, platform.name)
    own = [entry for entry in tuned(platform) if entry.shape == shape]
    near = {max(e.assignments / assignments, assignments / e.assignments): e.tiling for e in own}
    return near[min(near)] if near and min(near) <= REACH else default_tiling(weights, assignments, platform)


def default_tiling(weights: ExpertWeights, assignments: int, platform: Platform) -> MoETiling:
    """A tile holds about twice the mean expert's assignments, so that most experts' weights are read once."""
    mean = assignments / weights.experts
    rows = 16 if mean <= 8 else 32 if mean <= 16 else 64 if mean <= 64 else 128
    for stack in (*weights.gate_up, *weights.down):
        if isinstance(stack.weight, Packed):
            rows = min(rows, stack.weight.most_tokens(platform))
    if rows <= 32:  # only streams the weights: narrow blocks fill the card, and long reads keep its memory busy
        packed = isinstance(weights.down[0].weight, Packed)  # but dequantizing those is shared better by wide ones
        outputs, row_bytes = (128, 128) if packed and mean >= 1 else (64, 256)
        launch = GroupedGemmLaunch(outputs, row_bytes, warps=4, stages=3)
        return MoETiling(rows=rows, gate_up=launch, down=launch)
    launch = GroupedGemmLaunch(outputs=128, row_bytes=128, warps=4 if rows == 64 else 8, stages=3)
    return MoETiling(rows=rows, gate_up=launch, down=launch, lora=ExpertLoraLaunch(grid=1056))
