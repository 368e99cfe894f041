"""Time the weight-only GEMM at Llama-3.1-8B's shapes, beside sgl-kernel's GPTQ GEMM and a read of the weights.

python -m benchmarks.weight_only [--code int4] [--tokens 1 16 64 256 2048] [--sweep]
"""

import argparse
import itertools
from dataclasses import replace

import torch

from benchmarks.rig import DTYPE, Timer
from loramux.kernels.gemm.packing import pack
from loramux.kernels.gemm.split_k import new_semaphores
from loramux.kernels.gemm.weight_only import MANY_TOKENS, choose_tiles, fused_dequantize_gemm, packed_gemm, scales_sums

SHAPES = {"qkv": (6144, 4096), "out": (4096, 4096), "gate_up": (28672, 4096), "down": (4096, 14336)}
GROUP = 128
COLD_BYTES = 200 << 20  # so many bytes of weights are used in turn, that none is still in the L2 cache


def copies(code, outputs, inputs):
    codes = torch.randint(16, (outputs, inputs), dtype=torch.uint8)
    group = 64 if code == "nf4" else GROUP
    weight = pack(code, codes, torch.rand(outputs, inputs // group) / 100, group, 8)
    count = -(-COLD_BYTES // weight.words.nbytes)
    return [replace(weight, words=weight.words.clone(), scales=weight.scales.clone()) for _ in range(count)]


def time_gptq_gemm(timer, x, weights):
    """It takes float16 only. Random words do as well as real ones."""
    from sgl_kernel import gptq_gemm

    outputs, inputs = weights[0].shape
    words = [weight.words.view(torch.int32).view(-1, outputs) for weight in weights]
    zeros, scales = words[0][: inputs // GROUP, : outputs // 8].contiguous(), x.new_ones(inputs // GROUP, outputs)
    no_order = torch.empty(0, dtype=torch.int32)
    return warm_time(timer, lambda each: gptq_gemm(x, each, zeros, scales, no_order, True, 4), words)


def warm_time(timer, launch, weights):
    launch(weights[0])
    return timer.microseconds(lambda n: launch(weights[n]), len(weights))


def measure(timer, weights, tokens, sweep):
    x, semaphores = torch.randn(tokens, weights[0].inputs, dtype=DTYPE), new_semaphores(torch.device("cuda"))
    line = f"ours {warm_time(timer, lambda weight: packed_gemm(x, weight, None, semaphores), weights):7.1f}"
    if weights[0].code == "int4":
        line += f"  gptq_gemm {time_gptq_gemm(timer, x.half(), weights):7.1f}"
    if sweep and tokens <= MANY_TOKENS:
        chosen, times = choose_tiles(tokens, weights[0]), {}
        late = scales_sums(tokens, weights[0])
        depths = (4, 6, 8) if tokens <= 32 else (3, 4)
        for outputs, splits, stages in itertools.product((64, 128), (1, 2, 4, 8), depths):
            tiles = chosen._replace(outputs=outputs, splits=splits, stages=stages)
            across, down, _ = tiles.grid(tokens, weights[0].shape[0])
            if splits == 1 or across * down <= len(semaphores):
                times[tiles] = warm_time(
                    timer, lambda w, t=tiles: fused_dequantize_gemm(x, w, None, semaphores, t, late), weights
                )
        line += f"  best {min(times.values()):7.1f} with {min(times, key=times.get)}"
    return line


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--code", choices=["int4", "int8", "fp8", "nf4"], default="int4")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16, 64, 256, 2048])
    parser.add_argument("--sweep", action="store_true", help="try other tiles too")
    args = parser.parse_args()
    torch.set_default_device("cuda")
    timer = Timer()
    print(f"{torch.cuda.get_device_name()}, microseconds")
    for name, shape in SHAPES.items():
        weights = copies(args.code, *shape)
        read = warm_time(timer, lambda weight: weight.words.view(torch.float32).sum(), weights)
        for tokens in args.tokens:
            print(f"{name:8}{tokens:5} tokens  read {read:6.1f}  {measure(timer, weights, tokens, args.sweep)}")


if __name__ == "__main__":
    main()
