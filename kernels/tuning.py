"""Launch settings by size, from the tables that `benchmarks/tune.py` writes."""

from functools import cache
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

TABLES = Path(__file__).parent / "tables"
ORDERED_ROWS, ORDERED_SLOTS, ORDERED_BLOCK = 16, 32, 64
THIN = 64  # the most tokens for which our own FP8 product wins without tuning

Options = dict[str, int | None]  # of a launch


class Launch(Struct, frozen=True, omit_defaults=True):
    """Of one adapter kernel."""

    block: int  # columns at a time
    warps: int
    stages: int
    grid: int = 0  # of a kernel that is not fused
    registers: int | None = None  # at most, for each thread: fewer let more thread blocks share an SM
    least: int = 0  # inputs to a shrink's thread block: each ends in atomic adds, which cost more than a short loop

    def options(self) -> Options:
        return {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": self.registers}


class Tiling(Struct, frozen=True, omit_defaults=True):
    """Of the adapter kernels, for steps of up to so many tokens. The table's last is that of the fused ones."""

    tokens: int
    tile_rows: int
    launches: dict[str, Launch]
    slots: int = 0
    tall_rows: int = 0  # of a tile for an adapter with more rows than `tile_rows`. It needs a launch for `activate`
    items: int = 0  # of the fused kernels
    priority: int = -1  # of the stream that the others run on, beside the base product
    ordered: bool = False  # whether a row's result must be the same beside any others

    def options(self, name: str) -> Options:
        launch = self.launches[name]
        return launch.options() | {"ROWS": self.tile_rows, "BLOCK": launch.block}


class Product(Struct, frozen=True):
    """Of our FP8 product."""

    block_outputs: int
    block_inputs: int
    splits: int
    ahead: int  # inputs of each row to prefetch
    warps: int
    stages: int


class ProductChoice(Struct, frozen=True):
    """The fastest FP8 product for a shape, up to so many tokens: ours, or a library's."""

    outputs: int
    inputs: int
    tokens: int
    best: Product | str


@cache
def adapter_tables() -> list[Tiling]:
    return msgspec.json.decode((TABLES / "adapters.json").read_bytes(), type=list[Tiling])


@cache
def ordered_tilings() -> list[Tiling]:
    """The slots decide where an expand rounds, and a shrink's block where it turns to integers, so all share those."""

    def ordered(tiling: Tiling) -> Tiling:
        shrinks = {name: replace(old, block=ORDERED_BLOCK) for name, old in tiling.launches.items() if "shrink" in name}
        tile = {"tile_rows": ORDERED_ROWS, "slots": ORDERED_SLOTS, "tall_rows": 0}
        return replace(tiling, **tile, launches=tiling.launches | shrinks, ordered=True)

    return [ordered(tiling) for tiling in adapter_tables()[:-1]]


def tiling_for(tokens: int, ordered: bool = False) -> Tiling:
    """Of the kernels that are not fused."""
    tilings = ordered_tilings() if ordered else adapter_tables()[:-1]
    return next((tiling for tiling in tilings if tokens <= tiling.tokens), tilings[-1])


def default_product(outputs: int, inputs: int, tokens: int) -> Product | None:
    """For a shape that is not in the table, what wins for those that are: the fewest splits that fill the card."""
    if tokens > THIN or outputs % 64 or inputs % 128:
        return None
    possible = [splits for splits in (1, 2, 4) if inputs % (128 * splits) == 0]
    splits = next((splits for splits in possible if outputs // 64 * splits >= 80), possible[-1])
    deep = 256 if inputs % (256 * splits) == 0 else 128
    return Product(64, deep, splits, ahead=512, warps=4, stages=4)


@cache
def product_choices() -> list[ProductChoice]:
    return msgspec.json.decode((TABLES / "products.json").read_bytes(), type=list[ProductChoice])
