"""Write the tuning tables in kernels/tables, on a GPU: python -m benchmarks.tune [--shape …] [--tokens …].

Kernels overlap, so a setting is judged by the time of whole layers in a CUDA graph, over several mixes of adapters.
Settings change one at a time, starting from the tables as they are. The products of other shapes are kept.
"""

import argparse
from itertools import product
from statistics import geometric_mean
from typing import NamedTuple

import msgspec
import torch
from msgspec.structs import astuple, replace

from benchmarks.rig import LLAMA_8B, MIXES, RANKS, Rig, Shape, Timer, spread
from loramux.kernels.products import Fp8Products
from loramux.kernels.tuning import TABLES, Launch, Product, ProductChoice, Tiling, adapter_tables, product_choices

THIN = 128  # the most tokens for which our product is a candidate
SIZES = {  # up to so many tokens: the mixes, and (rows, slots) of a tile
    16: ([MIXES["solo"], MIXES["solo"], spread(8, range(8))], [(16, 32), (16, 64)]),
    32: ([spread(32, range(8)), spread(32, range(32))], [(16, 64)]),
    64: ([MIXES["eight"], MIXES["distinct"], MIXES["ranks"]], [(16, 32), (16, 64)]),
    128: ([spread(128, range(8)), spread(128, range(64))], [(16, 64), (32, 64)]),
    320: ([MIXES["crowd"]], [(16, 64), (32, 64)]),
    2048: ([MIXES["eight+prompt"], MIXES["distinct+prompt"]], [(32, 32), (32, 64), (64, 32), (64, 64)]),
    8192: ([MIXES["prefill"]], [(64, 0)]),
}
SETTINGS = [(64, 4, 3), (64, 4, 5), (128, 4, 2), (128, 4, 3), (128, 4, 4), (256, 4, 2)]  # block, warps, stages
GRIDS = [66, 132, 264, 396, 660]
FUSED_SETTINGS = [
    (32, 4, 1, 96),
    (32, 4, 1, 128),
    (64, 4, 1, 96),
    (64, 4, 1, 128),
    (64, 4, 3, 128),
    (64, 8, 1, 64),
    (128, 8, 3, 128),
]
FUSED_ITEMS = [528, 660, 792, 1056, 1584]
OVERLAPS = ["chain", "stream", "none"]


class Choice(NamedTuple):
    tiling: Tiling
    products: dict  # by the weight's shape; empty where the table's stand


def thin_products(outputs, inputs, tokens):
    for deep, splits in product((128, 256), (1, 2, 4)):
        if outputs % 64 == 0 and inputs % (deep * splits) == 0 and (splits == 1 or outputs // 64 * splits <= 300):
            depths = {
                min(memory // ((64 + tokens) * deep), 10) for memory in (54 << 10, 80 << 10, 108 << 10, 160 << 10)
            }
            if outputs // 64 * splits >= 90:
                yield from (Product(64, deep, splits, 512, 4, depth) for depth in sorted(depths) if depth >= 3)


class Tuner:
    def __init__(self, shape):
        device = torch.device("cuda", 0)
        self.timer, self.products = Timer(), Fp8Products(device)
        self.rig = Rig(shape, layers=4, ranks=RANKS, tokens=8192, device=device)
        self.shapes = list(dict.fromkeys((site.outputs, site.inputs) for site in self.rig.sites))

    def time(self, mix, tiling, products):
        def multiply(x, weight, *rest):
            how = products.get(weight.shape) or self.products.choose(len(x.values), weight.shape)
            return self.products.run(how, x, weight, *rest)

        return self.timer.microseconds(self.rig.forward(mix, tiling, multiply), repeats=3) / len(self.rig.layers)

    def best(self, label, mixes, choices):
        times = [[self.time(mix, *choice) for mix in mixes] for choice in choices]
        fastest = min(range(len(choices)), key=lambda n: geometric_mean(times[n]))
        print(
            f"  {label}: #{fastest}",
            *(f"{geometric_mean(each):.0f}" for each in times),
            "|",
            *(f"{t:.1f}" for t in times[fastest]),
        )
        return choices[fastest]

    def launches(self, mixes, choice, names):
        """The best launch for those kernels, all alike."""
        if choice.tiling.slots:
            launches = [Launch(*setting, grid) for setting, grid in product(SETTINGS, GRIDS)]
        else:
            launches = [Launch(block, warps, stages, 0, most) for block, warps, stages, most in FUSED_SETTINGS]
        tilings = [replace(choice.tiling, launches=choice.tiling.launches | dict.fromkeys(names, n)) for n in launches]
        return self.best(names[0], mixes, [choice, *(choice._replace(tiling=tiling) for tiling in tilings)])

    def thin(self, mixes, choice, tokens):
        for shape in self.shapes:
            hows = ["sgl-kernel", "torch", *thin_products(*shape, tokens)]
            choice = self.best(shape, mixes, [choice._replace(products=choice.products | {shape: how}) for how in hows])
        return choice

    def tune(self, start):
        tokens, (mixes, tiles) = start.tokens, SIZES[start.tokens]
        choice, found = Choice(start, {}), []
        if start.slots:
            for (tile_rows, slots), overlap in product(tiles, OVERLAPS if tokens <= THIN else OVERLAPS[1:]):
                print(tokens, tile_rows, slots, overlap)
                tried = Choice(replace(start, tile_rows=tile_rows, slots=slots, overlap=overlap), {})
                tried = self.thin(mixes, tried, tokens) if tokens <= THIN else tried
                for kind in ("shrink", "expand"):
                    tried = self.launches(mixes, tried, [name for name in start.launches if name.startswith(kind)])
                found.append(tried)
            choice = self.best("tiles", mixes, found)
        else:
            choice = self.best("items", mixes, [Choice(replace(start, items=n), {}) for n in FUSED_ITEMS])
        for name in start.launches:
            choice = self.launches(mixes, choice, [name])
        choice = self.thin(mixes, choice, tokens) if tokens <= THIN else choice
        print(tokens, "tokens, µs a layer (base, with adapters):", *(
            (round(self.time(mix, None, choice.products)), round(self.time(mix, *choice))) for mix in mixes
        ))  # fmt: skip
        return choice


def write(name, entries):
    lines = ",\n".join(msgspec.json.encode(entry).decode() for entry in entries)
    (TABLES / name).write_text(f"[\n{lines}\n]\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", nargs=5, type=int, default=LLAMA_8B, metavar=Shape._fields)
    parser.add_argument("--tokens", nargs="+", type=int, default=list(SIZES), choices=SIZES)
    args = parser.parse_args()
    tuner = Tuner(Shape(*args.shape))
    tilings = {tiling.tokens: tiling for tiling in adapter_tables()}
    products = {astuple(choice)[:3]: choice for choice in product_choices()}
    for tokens in args.tokens:
        tilings[tokens], found = tuner.tune(tilings[tokens])
        products |= {(*shape, tokens): ProductChoice(*shape, tokens, how) for shape, how in found.items()}
        write("adapters.json", tilings.values())
        write("products.json", [products[key] for key in sorted(products)])


if __name__ == "__main__":
    main()
