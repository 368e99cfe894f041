"""For each size of step, the tiling and launch settings with which the adapter kernels take least over its mixes."""

from itertools import product
from statistics import geometric_mean

import torch
from msgspec.structs import astuple, replace

from benchmarks.rig import MIXES, RANKS, Rig
from loramux.kernels.tuning import Launch, Tiling

DEVICE = torch.device("cuda", 0)
SIZES = [  # up to so many tokens: mixes, rows in a tile, items, columns to prefetch
    (16, ["solo"], [16], [528], [0, 4096]),
    (128, ["one", "eight", "distinct", "distinct", "ranks"], [16], [264, 396, 528, 1056], [0, 512, 4096]),
    (320, ["crowd"], [16], [396, 528, 1056], [0, 512]),
    (2048, ["eight+prompt", "distinct+prompt"], [16, 32], [528, 1056], [0, 512]),
    (8192, ["prefill"], [32, 64], [1056, 2112, 4224], [0]),
]
SHRINKS = {"shrink_qkv": 64, "shrink_gate_up": 32, "shrink_out": 16, "shrink_down": 16}  # ranks at a time
EXPANDS = ["rotate", "add", "activate"]
SHRINK_SETTINGS = {  # block, lone block, warps, stages
    16: [(64, 128, 2, 3), (128, 128, 4, 3), (128, 256, 4, 3), (128, 256, 2, 4), (256, 256, 4, 3), (256, 256, 4, 1),
         (256, 256, 8, 3), (256, 512, 4, 3), (512, 512, 4, 2), (512, 1024, 4, 1)],
    32: [(64, 128, 4, 3), (64, 128, 2, 3), (128, 128, 4, 3), (128, 256, 4, 3), (128, 256, 4, 1), (256, 256, 4, 2)],
    64: [(64, 128, 4, 3), (64, 128, 4, 1), (128, 128, 4, 3), (128, 128, 4, 1), (128, 256, 8, 3)],
}  # fmt: skip
EXPAND_SETTINGS = {
    16: [(64, 128, 2, 1), (64, 256, 2, 1), (128, 256, 2, 1), (128, 512, 2, 1), (64, 256, 4, 1), (128, 256, 4, 1),
         (128, 512, 4, 1), (128, 512, 4, 3), (256, 512, 4, 1), (256, 1024, 4, 1), (256, 1024, 8, 1)],
    32: [(64, 256, 2, 1), (64, 256, 4, 1), (128, 512, 4, 1), (256, 512, 4, 1), (128, 512, 8, 1), (256, 1024, 8, 1)],
    64: [(32, 256, 4, 1), (64, 256, 4, 1), (128, 512, 4, 1), (64, 512, 8, 1), (128, 512, 8, 1)],
}  # fmt: skip
SHARED_MEMORY = 99 << 10  # so that the table also runs on the smallest cards


def candidates(shape):
    return [
        (name, Launch(rows, block, lone, 0, warps, stages, registers))
        for name in [*SHRINKS, *EXPANDS]
        for rows, settings in (SHRINK_SETTINGS if name in SHRINKS else EXPAND_SETTINGS).items()
        for block, lone, warps, stages in settings
        for registers in ((128, 168) if name in EXPANDS and warps == 4 else (128,) if warps > 2 else (168,))
        if name in EXPANDS or 2 * stages * max((SHRINKS[name] + rows) * block, SHRINKS[name] * lone) <= SHARED_MEMORY
    ]


def _kernel(rig, mix, items, name, launch):
    return rig.adapter_kernels(mix, Tiling(0, launch.tile_rows, items, {name: launch}))[name]


def compile_all(shape, share):
    rig = Rig(shape, layers=1, ranks=[16], tokens=4, device=DEVICE)
    for name, launch in share:
        _kernel(rig, [(4, 0)], 8, name, launch)(0)
        torch.cuda.synchronize()
    return share


def tune(shape, fitting, timer):
    rig = Rig(shape, layers=24, ranks=RANKS, tokens=8192, device=DEVICE)
    return [_tune_size(rig, fitting, timer, *size) for size in SIZES]


def _tune_size(rig, fitting, timer, tokens, mixes, tile_rows, item_counts, aheads):
    layers, totals = rig.layers if tokens <= 2048 else 4, []

    def time(name, launch, items):
        times = {}
        for mix in set(mixes):
            times[mix] = timer.microseconds(_kernel(rig, MIXES[mix], items, name, launch), layers, repeats=3)
        return [times[mix] for mix in mixes]

    for rows, items in product(tile_rows, item_counts):
        best, total = {}, [0.0] * len(mixes)
        for name in [*SHRINKS, *EXPANDS]:
            times = {
                launch: time(name, launch, items) for n, launch in fitting if (n, launch.tile_rows) == (name, rows)
            }
            for launch, ahead in product(sorted(times, key=lambda n: geometric_mean(times[n]))[:2], aheads[1:]):
                times[replace(launch, ahead=ahead)] = time(name, replace(launch, ahead=ahead), items)
            best[name] = min(times, key=lambda n: geometric_mean(times[n]))
            total = [a + b * (2 if name == "add" else 1) for a, b in zip(total, times[best[name]], strict=True)]
            for launch, each in times.items():
                print(
                    "*" if launch == best[name] else " ",
                    tokens,
                    items,
                    name,
                    astuple(launch),
                    *(f"{t:.1f}" for t in each),
                )
        print("A layer:", tokens, rows, items, *(f"{mix}={t:.1f}" for mix, t in zip(mixes, total, strict=True)))
        totals.append((geometric_mean(total), Tiling(tokens, rows, items, best)))
    return min(totals, key=lambda entry: entry[0])[1]
