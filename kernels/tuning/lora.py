"""Launch settings of the LoRA kernels by the size of a step: from the table that `benchmarks/tune.py` writes."""

from functools import cache

from msgspec import Struct
from msgspec.structs import replace

from loramux.kernels.platform import Platform
from loramux.kernels.tuning.tables import load_table

INVARIANT_ROWS, INVARIANT_SLOTS, INVARIANT_BLOCK = 16, 32, 64
MEASURED = Platform(capability=(9, 0), sm_count=132)  # whose table serves the cards that have none
FEWEST_BLOCKS = 4  # which is what Triton's interpreter gets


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


def lora_tilings(platform: Platform) -> list[LoraTiling]:
    return load_table(platform.architecture, "lora", LoraTiling) or _scaled_tilings(platform.sm_count)


@cache
def _scaled_tilings(sm_count: int) -> list[LoraTiling]:
    """A Hopper's tiles, which are small enough for any card, with as many thread blocks for each SM as it has there."""

    def scaled(launch: LoraLaunch) -> LoraLaunch:
        return replace(launch, grid=max(launch.grid * sm_count // MEASURED.sm_count, FEWEST_BLOCKS))

    return [
        replace(tiling, launches={name: scaled(launch) for name, launch in tiling.launches.items()})
        for tiling in lora_tilings(MEASURED)
    ]


@cache
def invariant_tilings(platform: Platform) -> list[LoraTiling]:
    """The slots decide where an expand rounds, and a shrink's block where it turns to integers, so all share those."""

    def invariant(tiling: LoraTiling) -> LoraTiling:
        launches = tiling.launches
        shrinks = {name: replace(old, block=INVARIANT_BLOCK) for name, old in launches.items() if "shrink" in name}
        tile = {"tile_rows": INVARIANT_ROWS, "slots": INVARIANT_SLOTS, "prefill_rows": 0}
        return replace(tiling, **tile, launches=launches | shrinks, batch_invariant=True)

    return [invariant(tiling) for tiling in lora_tilings(platform)]


def tiling_for(platform: Platform, tokens: int, batch_invariant: bool = False) -> LoraTiling:
    tilings = invariant_tilings(platform) if batch_invariant else lora_tilings(platform)
    return next((tiling for tiling in tilings if tokens <= tiling.tokens), tilings[-1])
