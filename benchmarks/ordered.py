"""Candidates for the launch settings of `--deterministic`, beside the kernels that run without it, on a GPU.

python -m benchmarks.ordered
"""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch

from benchmarks.rig import DTYPE, LLAMA_8B, MIXES, RANKS, Rig, Timer, tokens_of
from loramux.kernels import ordered_products, reference
from loramux.kernels.attention_reference import AttentionShape, CacheView, Sequences
from loramux.kernels.ordered_attention import Launch, OrderedAttention, choose_launch
from loramux.kernels.splitting import Tiles
from loramux.kernels.tuning import tiling_for

LAYERS = 6
TOKENS = [1, 32, 64, 128, 256, 576, 1024, 2048, 8192]
CANDIDATES = sorted(
    {ordered_products.LARGEST, *(tiles for pair in ordered_products.TILES.values() for tiles in pair)}
    | {Tiles(32, 64, 1, 4, 7, 256), Tiles(64, 64, 1, 4, 3, 256)}
    | {Tiles(64, 128, 1, 4, 4, 128), Tiles(128, 128, 1, 4, 3, 128), Tiles(128, 256, 1, 8, 4, 128)}
)
ATTENDING = [Launch(64, keys, 128, *rest) for keys, *rest in [(32, 5, 168), (32, 7, 255), (64, 3, 255), (64, 5, 255)]]
DECODING = [(1, 384 + 6 * n) for n in range(64)]
STEPS = {  # (new tokens, length) for each sequence
    "1 decoding": [(1, 640)],
    "64 decoding": DECODING,
    "and a prompt of 512": [*DECODING, (512, 512)],
    "2 prompts of 4,096": [(4096, 4096)] * 2,
}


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


def time_products(rig, timer, default):
    print("FP8 products in microseconds. Tiles are (tokens, outputs, splits, warps, stages, row bytes).")
    for site in rig.sites[:4]:
        weights = [
            getattr(block, site.kind).weight for block in rig.blocks if getattr(block, site.kind, None) is not None
        ]

        def multiply(product, x, n=0, weights=weights):
            return product(x, weights[n].values, weights[n].scales, None, DTYPE)

        products = {tiles: partial(ordered_products.product, tiles=tiles) for tiles in CANDIDATES}
        one = reference.quantize(rig.normal(1, site.inputs))
        compile_together(*(partial(multiply, product, one) for product in products.values()))
        for tokens in TOKENS:
            x = reference.quantize(rig.normal(tokens, site.inputs))
            chosen, count = ordered_products.choose_tiles(tokens, site.outputs), LAYERS if tokens <= 1024 else 2
            fitting = [t for t in CANDIDATES if t == chosen or min(tokens / 8, 128) <= t.tokens <= max(tokens, 16)]
            times = {tiles: timed(timer, partial(multiply, products[tiles], x), count) for tiles in fitting}
            best = ", ".join(f"{tuple(tiles)} {times[tiles]:.1f}" for tiles in sorted(times, key=times.get)[:3])
            without = timed(timer, partial(multiply, default, x), count)
            print(f"{site.kind} {tokens}: without {without:.1f}, chosen {times[chosen]:.1f}; {best}")


def time_attention(rig, timer):
    _, _, heads, kv_heads, width = LLAMA_8B
    shape = AttentionShape(heads, kv_heads, width, None, width**-0.5, DTYPE, DTYPE)
    caches, queries = rig.normal(LAYERS, 2, 4096, 16, kv_heads, width), rig.normal(8192, heads, width)
    pages, out = torch.randperm(4096, device=rig.device).int(), torch.empty_like(queries)
    readers = {launch: OrderedAttention(shape, 16, len(queries), rig.device, launch) for launch in ATTENDING}

    def attend(reader, n=0):
        reader.run(queries, caches[n], out, CacheView())

    print(f"\nAttention in microseconds, by (keys, stages). Chosen: {choose_launch(width, hopper=True)}")
    for name, step in STEPS.items():
        new, lengths = np.array(step, np.int32).T
        for reader in readers.values():
            reader.plan(Sequences(0, new, lengths, np.cumsum([0, *-(-lengths // 16)]), pages), fixed=False)
        compile_together(*(partial(attend, reader) for reader in readers.values()))
        times = [f"({by.keys}, {by.stages}) {timed(timer, partial(attend, each)):.1f}" for by, each in readers.items()]
        print(f"{name}, {lengths.sum() * kv_heads * width * 4 / 1e6:.0f} MB of cache:", ", ".join(times))


def time_layers(rig, timer, default):
    print("\nA layer without attention, in microseconds.")
    for name in ("eight", "distinct", "eight+prompt"):
        mix, times = MIXES[name], []
        for ordered, product in ((False, default), (True, ordered_products.product)):
            times.append(timed(timer, rig.forward(mix, tiling_for(tokens_of(mix), ordered), product), 1) / LAYERS)
        print(f"{name}: without {times[0]:.0f}, with {times[1]:.0f}")


def main():
    from loramux.kernels.products import Fp8Products  # the tests import this module without sgl-kernel

    timer, device = Timer(), torch.device("cuda", 0)
    rig, default = Rig(LLAMA_8B, LAYERS, RANKS[:64], tokens=1024, device=device), Fp8Products(device)
    time_attention(rig, timer)
    time_products(rig, timer, default)
    time_layers(rig, timer, default)


if __name__ == "__main__":
    main()
