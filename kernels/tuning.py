"""Launch settings by size, from the tables that `benchmarks/tune.py` writes."""

from functools import cache
from pathlib import Path

import msgspec
from msgspec import Struct

TABLES = Path(__file__).parent / "tables"


class Launch(Struct, frozen=True):
    """Of one adapter kernel."""

    tile_rows: int
    block: int  # columns at a time
    lone_block: int  # the same, for a tile of one row
    ahead: int  # columns of adapter weights to prefetch
    warps: int
    stages: int
    registers: int = 255  # for each thread: fewer let more thread blocks share an SM

    def options(self) -> dict[str, int]:
        sizes = {"TILE_ROWS": self.tile_rows, "BLOCK": self.block, "LONE_BLOCK": self.lone_block, "ahead": self.ahead}
        return sizes | {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": self.registers}


class Tiling(Struct, frozen=True):
    """Of the adapter kernels, for steps of up to so many tokens."""

    tokens: int
    tile_rows: int
    items: int
    launches: dict[str, Launch]


class Product(Struct, frozen=True):
    """Of our FP8 product."""

    block_outputs: int
    block_inputs: int
    splits: int
    ahead: int
    warps: int
    stages: int


class ProductChoice(Struct, frozen=True):
    """The fastest FP8 product for a shape, up to so many tokens: ours, or a library's."""

    outputs: int
    inputs: int
    tokens: int
    best: Product | str


@cache
def tilings() -> list[Tiling]:
    return msgspec.json.decode((TABLES / "adapters.json").read_bytes(), type=list[Tiling])


@cache
def product_choices() -> list[ProductChoice]:
    return msgspec.json.decode((TABLES / "products.json").read_bytes(), type=list[ProductChoice])


def tiling_for(tokens: int) -> Tiling:
    return next((tiling for tiling in tilings() if tokens <= tiling.tokens), tilings()[-1])
