"""Candidates for the GEMMs of `--deterministic`, beside the kernels that run without it, on a GPU.

python -m benchmarks.batch_invariant
"""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from benchmarks.rig import DTYPE, LLAMA_8B, MIXES, RANKS, Rig, Timer, tokens_of
from loramux.kernels.elementwise import reference
from loramux.kernels.gemm import batch_invariant
from loramux.kernels.gemm.split_k import GemmTiles
from loramux.kernels.platform import Platform
from loramux.kernels.tuning.lora import tiling_for

LAYERS = 6
TOKENS = [1, 32, 64, 128, 256, 576, 1024, 2048, 8192]
CANDIDATES = sorted(
    {batch_invariant.LARGEST, *(tiles for pair in batch_invariant.TILES.values() for tiles in pair)}
    | {
        GemmTiles(tokens=32, outputs=64, warps=4, stages=7, row_bytes=256),
        GemmTiles(tokens=64, outputs=64, warps=4, stages=3, row_bytes=256),
    }
    | {
        GemmTiles(tokens=64, outputs=128, warps=4, stages=4),
        GemmTiles(tokens=128, outputs=128, warps=4, stages=3),
        GemmTiles(tokens=128, outputs=256, warps=8, stages=4),
    }
)


def compile_together(first, *others):
    """The first sets Triton up."""
    first()
    torch.cuda.synchronize()  # the threads have another stream
    with ThreadPoolExecutor(len(others)) as threads:
        list(threads.map(lambda launch: launch(), others))
    torch.cuda.synchronize()


def timed(timer, launch, count=LAYERS):
    launch(0)  # outside the capture
    return timer.microseconds(launch, count, repeats=3)


def time_gemms(rig, timer, default):
    print("FP8 GEMMs in microseconds. Tiles are (tokens, outputs, warps, stages, splits, row bytes).")
    for spec in rig.linear_specs[:4]:
        weights = rig.weights[spec.index :: 4]

        def multiply(gemm, x, n=0, weights=weights):
            return gemm(x, weights[n].values, weights[n].scales, None, DTYPE)

        gemms = {tiles: partial(batch_invariant.gemm, tiles=tiles) for tiles in CANDIDATES}
        one = reference.quantize(rig.normal(1, spec.inputs))
        compile_together(*(partial(multiply, gemm, one) for gemm in gemms.values()))
        for tokens in TOKENS:
            x = reference.quantize(rig.normal(tokens, spec.inputs))
            chosen, count = batch_invariant.choose_tiles(tokens, spec.outputs), LAYERS if tokens <= 1024 else 2
            fitting = [t for t in CANDIDATES if t == chosen or min(tokens / 8, 128) <= t.tokens <= max(tokens, 16)]
            times = {tiles: timed(timer, partial(multiply, gemms[tiles], x), count) for tiles in fitting}
            best = ", ".join(f"{tuple(tiles)} {times[tiles]:.1f}" for tiles in sorted(times, key=times.get)[:3])
            without = timed(timer, partial(multiply, default, x), count)
            print(f"{spec.kind} {tokens}: without {without:.1f}, chosen {times[chosen]:.1f}; {best}")


def time_layers(rig, timer, default):
    print("\nA layer without attention, in microseconds.")
    for name in ("eight", "distinct", "eight+prompt"):
        mix, times = MIXES[name], []
        for invariant, gemm in ((False, default), (True, batch_invariant.gemm)):
            tiling = tiling_for(Platform.of(rig.device), tokens_of(mix), invariant)
            times.append(timed(timer, rig.forward(mix, tiling, gemm), 1) / LAYERS)
        print(f"{name}: without {times[0]:.0f}, with {times[1]:.0f}")


def main():
    from loramux.kernels.gemm.fp8 import Fp8Gemm  # the tests import this module without sgl-kernel

    timer, device = Timer(), torch.device("cuda", 0)
    rig, default = Rig(LLAMA_8B, LAYERS, RANKS[:64], tokens=1024, device=device), Fp8Gemm(device)
    time_gemms(rig, timer, default)
    time_layers(rig, timer, default)


if __name__ == "__main__":
    main()
