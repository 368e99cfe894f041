"""Our routing beside sgl-kernel's, and our grouped GEMMs beside DeepGEMM's: python -m benchmarks.moe_peers.

Needs a Hopper GPU, and the sgl-deep-gemm package. DeepGEMM is given its rows already rounded, gathered and padded,
and its result is not scattered back, so its times leave out passes that ours include or do not need.
"""

import deep_gemm
import sgl_kernel
import torch

from benchmarks.moe import SHAPES
from benchmarks.rig import DTYPE, Timer
from loramux.app.doctor.checks.random_experts import MoERig
from loramux.kernels.elementwise.quantization import quantize
from loramux.kernels.moe.grouped_gemm import grouped_gemm
from loramux.kernels.moe.routing import partial_logits, route
from loramux.kernels.moe.sorting import sort_assignments
from loramux.kernels.moe.tuning import choose_tiling
from loramux.kernels.platform import Platform

SHAPE, TOKENS, BLOCK = SHAPES["qwen3-30b"], (64, 576, 8192), 128


def tiling_of(rig, tokens):
    return choose_tiling(rig.moe.experts.weights, tokens * SHAPE.top, Platform.of(rig.device))


def our_routing(rig, partials):
    counts = torch.empty(2, dtype=torch.int32)
    chosen = route(partials, rig.moe.experts.routing, counts).chosen
    return chosen, sort_assignments(chosen, SHAPE.experts, counts, tiling_of(rig, len(chosen)).rows)[0]


def their_routing(logits, height):
    weights, chosen = torch.empty(len(logits), SHAPE.top), torch.empty(len(logits), SHAPE.top, dtype=torch.int32)
    padded = chosen.numel() + (SHAPE.experts + 1) * (height - 1)
    lists = [torch.empty(size, dtype=torch.int32) for size in (padded, -(-padded // height), 1, SHAPE.experts + 2)]
    sgl_kernel.topk_softmax(weights, chosen, logits, True)
    sgl_kernel.moe_align_block_size(chosen, SHAPE.experts + 1, height, *lists, True)


def our_gemms(rig, partials):
    (chosen, tiles), tokens, calls = our_routing(rig, partials), partials.shape[1], []
    tiling, sizes = tiling_of(rig, tokens), [(tokens, SHAPE.hidden), (tokens * SHAPE.top, SHAPE.width)]
    for stacks, size, launch in zip(rig.moe.experts.weights.gemms, sizes, (tiling.gate_up, tiling.down), strict=True):
        x, y = torch.randn(size, dtype=DTYPE), torch.empty(chosen.numel(), stacks[0].outputs, dtype=DTYPE)
        calls.append((quantize(x, stacks[0].span), chosen, stacks, y, tiles, launch))
    return lambda *_: [grouped_gemm(*call) for call in calls]


def their_gemms(rig, partials):
    counts = our_routing(rig, partials)[0].flatten().bincount(minlength=SHAPE.experts).int()
    height, mean, calls = -(-int(counts.max()) // BLOCK) * BLOCK, int(counts.float().mean().ceil()), []
    for [stack] in rig.moe.experts.weights.gemms:
        weight = stack.weight.unflatten(0, (SHAPE.experts, -1))
        experts, outputs, inputs = weight.shape
        x = torch.randn(experts, height, inputs, dtype=DTYPE).to(weight.dtype)
        scales = torch.ones(experts, inputs // BLOCK, height).mT, torch.ones(experts, outputs // BLOCK, inputs // BLOCK)
        calls.append(((x, scales[0]), (weight, scales[1]), torch.empty(experts, height, outputs, dtype=DTYPE)))
    return lambda *_: [deep_gemm.fp8_m_grouped_gemm_nt_masked(*call, counts, mean) for call in calls]


def times(timer, channel, block, tokens):
    partials = partial_logits(channel.normal(tokens), channel.moe.experts.router)
    logits, height = partials.sum(0), tiling_of(channel, tokens).rows
    routings = lambda *_: our_routing(channel, partials), lambda *_: their_routing(logits, height)
    for launch in (
        *routings,
        our_gemms(channel, partials),
        our_gemms(block, partials),
        their_gemms(channel, partials),
    ):
        launch()
        yield timer.microseconds(launch, 8)


def main():
    device, timer = torch.device("cuda", 0), Timer()
    rigs = [MoERig(SHAPE, form, [], 1, device, DTYPE) for form in ("fp8", "block fp8")]
    print("| Tokens | Route and sort | sgl-kernel | GEMMs, FP8 | Block FP8 | DeepGEMM |\n" + "|---" * 6 + "|")
    with device:
        for tokens in TOKENS:
            print(f"| {tokens} |", *(f"{time:.1f} |" for time in times(timer, *rigs, tokens)), flush=True)


if __name__ == "__main__":
    main()
