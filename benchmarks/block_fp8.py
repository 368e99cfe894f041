"""Time the block FP8 GEMM at Llama-3.1-8B's shapes: ours, cuBLAS's, and the weight-only one. Rounding x is included.

python -m benchmarks.block_fp8 [--tokens 1 64 128 256 576 2048] [--sweep]
"""

import argparse
import itertools

import torch

from benchmarks.rig import DTYPE, Timer
from benchmarks.weight_only import COLD_BYTES, SHAPES, copies, warm_time
from loramux.kernels.gemm.block_fp8 import choose_tiles, quantize_blocks, with_cublas
from loramux.kernels.gemm.split_k import new_semaphores
from loramux.kernels.gemm.tiled import tiled_gemm
from loramux.kernels.gemm.weight_only import packed_gemm
from loramux.kernels.operands import FP8_BLOCK
from loramux.kernels.pdl import pdl_options


def measure(timer, weights, packed, tokens, sweep):
    (outputs, inputs), semaphores = weights[0].shape, new_semaphores(weights[0].device)
    x, scales = torch.randn(tokens, inputs, dtype=DTYPE), torch.rand(outputs // FP8_BLOCK, inputs // FP8_BLOCK)

    def ours(tiles):
        def launch(weight):
            tiled_gemm(quantize_blocks(x), weight, scales, None, DTYPE, tiles, semaphores, **pdl_options(x.device))

        return warm_time(timer, launch, weights)

    chosen = choose_tiles(tokens, weights[0])
    line = (
        f"ours {ours(chosen):6.1f}  cuBLAS {warm_time(timer, lambda w: with_cublas(x, w, scales, None), weights):6.1f}"
    )
    line += f"  weight-only {warm_time(timer, lambda w: packed_gemm(x, w, None, semaphores), packed):6.1f}"
    if sweep:
        times = {}
        for width, splits, stages in itertools.product((64, 128), (1, 2, 4), (4, 6)):
            tiles = chosen._replace(outputs=width, splits=splits, stages=stages)
            across, down, _ = tiles.grid(tokens, outputs)
            if splits == 1 or across * down * splits <= len(semaphores):
                times[width, splits, stages] = ours(tiles)
        line += "".join(f"  {each} {times[each]:.1f}" for each in sorted(times, key=times.get))
    return line


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 64, 128, 256, 576, 2048])
    parser.add_argument("--sweep", action="store_true", help="try other outputs, splits and stages too")
    args = parser.parse_args()
    torch.set_default_device("cuda")
    timer = Timer()
    print(f"{torch.cuda.get_device_name()}, microseconds")
    for name, (outputs, inputs) in SHAPES.items():
        count = -(-COLD_BYTES // (outputs * inputs))
        weights = [torch.randn(outputs, inputs).to(torch.float8_e4m3fn) for _ in range(count)]
        packed = copies("fp8", outputs, inputs)
        for tokens in args.tokens:
            print(f"{name:8}{tokens:5} tokens  {measure(timer, weights, packed, tokens, args.sweep)}")


if __name__ == "__main__":
    main()
