"""Launch settings of the LoRA kernels by the size of a step, from the table that `benchmarks/tune.py` writes."""

from functools import cache

from msgspec import Struct
from msgspec.structs import replace

from loramux.kernels.tuning.tables import load_table

INVARIANT_ROWS, INVARIANT_SLOTS, INVARIANT_BLOCK = 16, 32, 64


class LoraLaunch(Struct, frozen=True, omit_defaults=True):
    """The launch settings of one LoRA kernel."""

    block: int  # columns at a time
    warps: int
    stages: int
    grid: int
    registers: int | None = None  # at most, for each thread: fewer let more thread blocks share an SM
    least: int = 0  # inputs to a shrink's thread block: each ends in atomic adds, which cost more than a short loop

    def options(self) -> dict[str, int | None]:
        return {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": self.registers}


class LoraTiling(Struct, frozen=True, omit_defaults=True):
    """The settings of all LoRA kernels, for steps of up to so many tokens. The table's last serves larger ones too."""

    tokens: int
    tile_rows: int  # of a decode tile
    launches: dict[str, LoraLaunch]
    slots: int
    prefill_rows: int = 0  # of a tile for an adapter with more rows than that. It needs a launch for `activate`
    priority: int = -1  # of the stream that the kernels run on, beside the base GEMM
    batch_invariant: bool = False  # whether a row's result must be the same beside any others


def lora_tilings() -> list[LoraTiling]:
    return load_table("lora", LoraTiling)


@cache
def invariant_tilings() -> list[LoraTiling]:
    """The slots decide where an expand rounds, and a shrink's block where it turns to integers, so all share those."""

    def invariant(tiling: LoraTiling) -> LoraTiling:
        launches = tiling.launches
        shrinks = {name: replace(old, block=INVARIANT_BLOCK) for name, old in launches.items() if "shrink" in name}
        tile = {"tile_rows": INVARIANT_ROWS, "slots": INVARIANT_SLOTS, "prefill_rows": 0}
        return replace(tiling, **tile, launches=launches | shrinks, batch_invariant=True)

    return [invariant(tiling) for tiling in lora_tilings()]


def tiling_for(tokens: int, batch_invariant: bool = False) -> LoraTiling:
    tilings = invariant_tilings() if batch_invariant else lora_tilings()
    return next((tiling for tiling in tilings if tokens <= tiling.tokens), tilings[-1])
