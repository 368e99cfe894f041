"""Launch settings by size, from the tables that `benchmarks/tune.py` writes."""

from functools import cache
from pathlib import Path

import msgspec
from msgspec import Struct

TABLES = Path(__file__).parent / "tables"


class Launch(Struct, frozen=True, omit_defaults=True):
    """Of one adapter kernel."""

    block: int  # columns at a time
    warps: int
    stages: int
    grid: int = 0  # of a kernel that is not fused
    registers: int = 255  # for each thread: fewer let more thread blocks share an SM


class Tiling(Struct, frozen=True, omit_defaults=True):
    """Of the adapter kernels, for steps of up to so many tokens. The table's last is that of the fused ones."""

    tokens: int
    tile_rows: int
    launches: dict[str, Launch]
    slots: int = 0
    items: int = 0  # of the fused kernels
    priority: int = -1  # of the stream that the others run on, beside the base product

    def options(self, name: str) -> dict[str, int]:
        launch = self.launches[name]
        sizes = {"ROWS": self.tile_rows, "BLOCK": launch.block}
        return sizes | {"num_warps": launch.warps, "num_stages": launch.stages, "maxnreg": launch.registers}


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


def tiling_for(tokens: int) -> Tiling:
    """Of the kernels that are not fused."""
    *tilings, _ = adapter_tables()
    return next((tiling for tiling in tilings if tokens <= tiling.tokens), tilings[-1])


@cache
def product_choices() -> list[ProductChoice]:
    return msgspec.json.decode((TABLES / "products.json").read_bytes(), type=list[ProductChoice])
