"""Launch settings of the experts' products: from the table that `benchmarks/experts.py` writes, or else by rule."""

from msgspec import Struct

from loramux.kernels.gemm.packing import Packed
from loramux.kernels.moe.operands import ExpertWeights
from loramux.kernels.tuning.tables import load_table

REACH = 4


class Launch(Struct, frozen=True):
    outputs: int  # of a thread block
    row_bytes: int  # of the weight, read at a time. A packed weight is read a chunk at a time instead
    warps: int
    stages: int


class Adapting(Struct, frozen=True):
    block: int = 128  # inputs or outputs at a time
    warps: int = 2
    stages: int = 4
    grid: int = 528  # at most


class Tiling(Struct, frozen=True):
    rows: int  # visits to a tile
    gate_up: Launch
    down: Launch
    adapting: Adapting = Adapting()


class Shape(Struct, frozen=True):
    card: str
    code: str
    experts: int
    hidden: int
    width: int


class Tuned(Struct, frozen=True):
    shape: Shape
    visits: int  # in a step. It serves those that it is the nearest to, up to REACH times more or fewer
    tiling: Tiling


# For steps of any size, so that a row's sums run in the same order in every batch.
INVARIANT_TILING = Tiling(32, Launch(64, 256, warps=4, stages=4), Launch(64, 256, warps=4, stages=4))


def tuned() -> list[Tuned]:
    return load_table("moe", Tuned)


def shape_of(weights: ExpertWeights, card: str) -> Shape:
    code = " and ".join(sorted({stack.code for stacks in weights.products for stack in stacks}))
    return Shape(card, code, weights.experts, weights.down[0].outputs, weights.down[0].weight.shape[1])


def choose_tiling(weights: ExpertWeights, visits: int, card: str) -> Tiling:
    shape = shape_of(weights, card)
    near = {max(e.visits / visits, visits / e.visits): e.tiling for e in tuned() if e.shape == shape}
    return near[min(near)] if near and min(near) <= REACH else default_tiling(weights, visits)


def default_tiling(weights: ExpertWeights, visits: int) -> Tiling:
    """A tile holds about twice the mean expert's visits, so that most experts' weights are read once."""
    mean = visits / weights.experts
    rows = 16 if mean <= 8 else 32 if mean <= 16 else 64 if mean <= 64 else 128
    if rows <= 32:  # only streams the weights: narrow blocks fill the card, and long reads keep its memory busy
        packed = isinstance(weights.down[0].weight, Packed)  # but decoding those is shared better by wide ones
        launch = Launch(128, 128, warps=4, stages=3) if packed and mean >= 1 else Launch(64, 256, warps=4, stages=3)
        return Tiling(rows, launch, launch)
    launch = Launch(128, 128, warps=4 if rows == 64 else 8, stages=3)
    return Tiling(rows, launch, launch, Adapting(grid=1056))
