"""Write this GPU's tuning tables in kernels/tuning: python -m benchmarks.tune [--shape …] [--tokens …].

Kernels overlap, so a setting is judged by the time of whole layers in a CUDA graph, over several mixes of adapters.
Settings change one at a time, starting from the tables as they are. The GEMMs of other shapes are kept.
"""

import argparse
import math
from functools import partial
from itertools import product
from statistics import geometric_mean
from typing import NamedTuple

import torch
from msgspec.structs import astuple, replace
from triton.runtime.errors import OutOfResources

from benchmarks.rig import LLAMA_8B, MIXES, RANKS, Rig, Shape, Timer, spread
from loramux.app.engine.runner.cuda_graphs import PIECEWISE_SIZES
from loramux.kernels.gemm.fp8 import Fp8Gemm
from loramux.kernels.platform import Platform
from loramux.kernels.tuning.fp8_gemm import Fp8Choice, Fp8Launch, fp8_choices
from loramux.kernels.tuning.lora import LoraTiling, lora_tilings, tiling_for
from loramux.kernels.tuning.tables import save_table

DECODE_TOKENS = 128  # the most tokens for which our GEMM is a candidate
DECODE, PREFILL = (16, 64, 0), (16, 64, 64)  # a tile's rows and slots, and a prefill one's rows
SIZES = {  # up to so many tokens: the mixes, and the tiles
    16: ([MIXES["solo"], spread(8, range(8))], [DECODE]),
    32: ([spread(32, range(8)), spread(32, range(32))], [DECODE]),
    64: ([MIXES["eight"], MIXES["distinct"], MIXES["ranks"]], [DECODE]),
    128: ([spread(128, range(8)), spread(128, range(64))], [DECODE]),
    320: ([MIXES["crowd"]], [(16, 32, 0), DECODE]),
    2048: ([MIXES[f"{mix}+prompt"] for mix in ("eight", "distinct", "ranks")], [PREFILL]),
    8192: ([MIXES["prefill"]], [PREFILL]),
}
FIELDS = "block", "warps", "stages", "registers"
SETTINGS = [
    (64, 4, 2, 96),
    (64, 4, 3, None),
    (64, 4, 3, 128),
    (64, 4, 5, None),
    (64, 8, 3, 128),
    (128, 4, 2, 168),
    (128, 4, 3, None),
]
BLOCKS_PER_SM = [1, 2, 3, 4, 6, 8]
LEAST = [0, 128, 256, 512]
AHEAD = [0, 512, 1024, 2048, 4096]
LIBRARIES = ["torch", "unscaled", "sgl-kernel"]
TIED = 1.01  # another library must make a layer this much faster to replace torch
STREAMS = [{"priority": -1}, {"priority": 0}]


class Choice(NamedTuple):
    tiling: LoraTiling
    gemms: dict  # by the weight's shape; empty where the table's stand


def beside_prompt(tokens, adapters):
    return [*spread(64, range(adapters)), (tokens - 64, 0)]


def decode_launches(outputs, inputs, tokens):
    for deep, splits in product((128, 256), (1, 2, 4)):
        if outputs % 64 == 0 and inputs % (deep * splits) == 0 and (splits == 1 or outputs // 64 * splits <= 300):
            depths = {min(memory // ((64 + tokens) * deep), 10) for memory in (72 << 10, 108 << 10, 160 << 10)}
            if outputs // 64 * splits >= 90:
                yield from (
                    Fp8Launch(block_outputs=64, block_inputs=deep, splits=splits, ahead=512, warps=4, stages=depth)
                    for depth in sorted(depths)
                    if depth >= 3
                )


class Tuner:
    def __init__(self, shape):
        device = torch.device("cuda", 0)
        self.timer, self.gemms = Timer(), Fp8Gemm(device)
        self.platform = Platform.of(device)
        self.grids = [blocks * self.platform.sm_count for blocks in BLOCKS_PER_SM]
        self.rig = Rig(shape, layers=4, ranks=RANKS, tokens=8192, device=device)
        self.shapes = list(dict.fromkeys((spec.outputs, spec.inputs) for spec in self.rig.linear_specs))
        self.outputs = {shape: self.rig.normal(8192, shape[0]) for shape in self.shapes}
        for how in LIBRARIES:  # they set themselves up outside a capture
            self.rig.forward(MIXES["crowd"], None, partial(self.gemms.run, how))()

    def time(self, mix, tiling, gemms):
        def multiply(x, weight, *rest):
            if len(x.values) > 2048:  # such GEMMs heat the card, and its clock would then decide
                return self.outputs[weight.shape]
            how = gemms.get(weight.shape) or self.gemms.choose(len(x.values), weight.shape)
            return self.gemms.run(how, x, weight, *rest)

        layers = self.rig.forward(mix, tiling, multiply)
        if not self.platform.has_large_shared_memory:
            try:
                layers()
            except OutOfResources:
                self.rig.backend._shrunk.zero_()  # as the kernels that did not run would have left it
                return math.inf
        return self.timer.microseconds(layers, repeats=3) / self.rig.depth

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

    def launches(self, mixes, choice, names, changes):
        """The best of those changes to the launches of those kernels, all alike."""
        old = choice.tiling.launches
        tilings = [
            replace(choice.tiling, launches=old | {n: replace(old[n], **change) for n in names}) for change in changes
        ]
        return self.best(
            f"{names[0]} {list(changes[0])}", mixes, [choice._replace(tiling=tiling) for tiling in tilings]
        )

    def vary(self, mixes, choice, changes):
        return self.best(
            list(changes[0]), mixes, [choice._replace(tiling=replace(choice.tiling, **c)) for c in changes]
        )

    def decode_gemms(self, mixes, choice, tokens):
        def best(choice, shape, hows):
            return self.best(shape, mixes, [choice._replace(gemms=choice.gemms | {shape: how}) for how in hows])

        for shape in self.shapes:
            choice = best(choice, shape, ["sgl-kernel", "torch", *decode_launches(*shape, tokens)])
            if isinstance(how := choice.gemms[shape], Fp8Launch):
                choice = best(choice, shape, [replace(how, ahead=ahead) for ahead in AHEAD])
        return choice

    def libraries(self):
        """The best library for each shape and each size of graph above THIN. Equal neighbours are one entry.

        One that leaves SMs idle can win, as the adapters run on those.
        """
        found = {shape: [] for shape in self.shapes}
        for tokens in [size for size in PIECEWISE_SIZES if size > DECODE_TOKENS]:
            mixes, chosen = [beside_prompt(tokens, n) for n in (8, 64)], dict.fromkeys(self.shapes, "torch")
            tiling = tiling_for(self.platform, tokens)
            for shape, entries in found.items():
                times = {
                    how: geometric_mean(self.time(mix, tiling, chosen | {shape: how}) for mix in mixes)
                    for how in LIBRARIES
                }
                print(" ", shape, tokens, *(f"{how} {each:.1f}" for how, each in times.items()))
                chosen[shape] = best = min(times, key=lambda how: times[how] * (1 if how == "torch" else TIED))
                if entries and entries[-1].best == best:
                    entries.pop()
                entries.append(Fp8Choice(*shape, tokens, best))
        return [entry for entries in found.values() for entry in entries]

    def shortest_shares(self, mixes, choice):
        for name in choice.tiling.launches:
            if name.startswith("shrink"):
                choice = self.launches(mixes, choice, [name], [{"least": n} for n in LEAST])
        return choice

    def lora(self, start, mixes, tiles):
        shapes = [dict(zip(FIELDS, each, strict=True), grid=grid) for each, grid in product(SETTINGS, self.grids)]
        found = []
        for tile in tiles:
            print(start.tokens, tile)
            choice = Choice(replace(start, **dict(zip(("tile_rows", "slots", "prefill_rows"), tile, strict=True))), {})
            for kind in ("activate", "shrink", "expand"):
                if names := [name for name in start.launches if name.startswith(kind)]:
                    choice = self.launches(mixes, choice, names, shapes)
            found.append(self.vary(mixes, choice, STREAMS))
        choice = self.best("tiles", mixes, found)
        for name in start.launches:
            choice = self.launches(mixes, choice, [name], [{"grid": n} for n in self.grids])
        choice = self.shortest_shares(mixes, choice)
        return self.decode_gemms(mixes, choice, start.tokens) if start.tokens <= DECODE_TOKENS else choice

    def tune(self, start):
        tokens, (mixes, tiles) = start.tokens, SIZES[start.tokens]
        choice = self.lora(start, mixes, tiles)
        print(tokens, "tokens, µs a layer (base, with adapters):", *(
            (round(self.time(mix, None, choice.gemms)), round(self.time(mix, *choice))) for mix in mixes
        ))  # fmt: skip
        return choice


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", nargs=5, type=int, default=LLAMA_8B, metavar=Shape._fields[:5])
    parser.add_argument("--tokens", nargs="+", type=int, default=list(SIZES), choices=SIZES)
    args = parser.parse_args()
    tuner = Tuner(Shape(*args.shape))
    tilings = {tiling.tokens: tiling for tiling in lora_tilings(tuner.platform)}
    gemms = {astuple(choice)[:3]: choice for choice in fp8_choices(tuner.platform)}
    if max(args.tokens) > DECODE_TOKENS:
        gemms = {key: choice for key, choice in gemms.items() if key[:2] not in tuner.shapes or key[2] <= DECODE_TOKENS}
        gemms |= {astuple(choice)[:3]: choice for choice in tuner.libraries()}
    for tokens in args.tokens:
        tilings[tokens], found = tuner.tune(tilings[tokens])
        gemms |= {(*shape, tokens): Fp8Choice(*shape, tokens, how) for shape, how in found.items()}
        save_table(tuner.platform.architecture, "lora", tilings.values())
        save_table(tuner.platform.architecture, "fp8_gemm", [gemms[key] for key in sorted(gemms)])


if __name__ == "__main__":
    main()
