"""Time a layer's fused experts on a GPU, and tune their tiles for this card.

python -m benchmarks.moe [--shape qwen3-30b] [--form fp8] [--tokens 1 64 576] [--tune]

Each time is of the whole MoE layer, router included, replayed as a CUDA graph. `--tune` changes one GEMM's settings
at a time, for each height of tile, and writes the best to kernels/tuning/sm_XX/moe.json. Other entries are kept.
"""

import argparse
import math
from itertools import product

import torch
from msgspec.structs import astuple, replace
from triton.runtime.errors import OutOfResources

from benchmarks.rig import DTYPE, Timer, spread
from loramux.app.doctor.checks.random_experts import MoERig, MoESizes, PairRanks
from loramux.app.doctor.checks.random_weights import FORMS
from loramux.kernels.gemm.packing import Packed
from loramux.kernels.moe import tuning
from loramux.kernels.platform import Platform
from loramux.kernels.tuning.tables import save_table

SHAPES = {
    "qwen3-30b": MoESizes(2048, 768, 128, 8),
    "mixtral-8x7b": MoESizes(4096, 14336, 8, 2),
    "granite-1b": MoESizes(1024, 512, 32, 8),
    "glm-4.5-air": MoESizes(4096, 1408, 128, 8),
    "gpt-oss-20b": MoESizes(2880, 2880, 32, 4, "clamped", biases=True),
}
DECODING, PROMPT = 64, 512
TURNS = 16  # inputs that are used in turn, so that a few tokens do not find their experts in the L2 cache
LORA_LAUNCHES = [tuning.ExpertLoraLaunch(*each) for each in product((128, 256), (1, 2, 4), (3, 4), (264, 528, 1056))]
TIED = 1.01  # a setting must be this much faster to replace another


def time_if_it_fits(timer, launches):
    try:
        launches[0]()
    except OutOfResources:
        return math.inf
    return timer.microseconds(lambda n: launches[n](), len(launches))


def base_time(timer, rig, inputs, tiling=None):
    return time_if_it_fits(timer, [lambda x=x: rig.base(x, tiling) for x in inputs])


def chosen_bytes(rig, inputs):
    """Of the weights of the experts that a step chooses, on average, without their scales."""
    weights = [stack.weight for stacks in rig.moe.experts.weights.gemms for stack in stacks]
    total = sum((weight.words if isinstance(weight, Packed) else weight).nbytes for weight in weights)
    chosen = sum(len(rig.logits(x).topk(rig.shape.top).indices.unique()) for x in inputs) / len(inputs)
    return total * chosen / rig.shape.experts


def candidates(rows, packed):
    row_bytes = [128] if packed or rows > 32 else [128, 256]  # a packed weight ignores it
    outputs = (64, 128) if rows <= 32 or packed else (128, 256)
    for width, size, stages in product(outputs, row_bytes, (3, 5)):
        yield tuning.GroupedGemmLaunch(
            outputs=width, row_bytes=size, warps=8 if width * rows >= 128 * 128 else 4, stages=stages
        )


def race_mix(tokens, adapters):
    """Decoding rows of all the adapters, and then prompts."""
    prompts = [(min(PROMPT, tokens - at), n % adapters) for n, at in enumerate(range(DECODING, tokens, PROMPT))]
    return spread(min(tokens, DECODING), range(adapters)) + prompts


def tune(timer, rig, inputs):
    weights = rig.moe.experts.weights
    best = default = tuning.default_tiling(weights, len(inputs[0]) * rig.shape.top, Platform.of(rig.device))
    least = base_time(timer, rig, inputs, best)
    for rows in [rows for rows in (16, 32, 64, 128) if default.rows // 2 <= rows <= default.rows * 2]:
        launches = list(candidates(rows, isinstance(weights.down[0].weight, Packed)))
        tiling = tuning.MoETiling(rows=rows, gate_up=launches[0], down=launches[0])
        for field in "gate_up", "down":
            times = {each: base_time(timer, rig, inputs, replace(tiling, **{field: each})) for each in launches}
            tiling, time = replace(tiling, **{field: min(times, key=times.get)}), min(times.values())
            print(f"  {rows} rows, {field}:", *(f"{astuple(each)} {found:.1f}" for each, found in times.items()))
        if time * TIED < least:
            best, least = tiling, time
    return best


def write_entry(platform, entry):
    key = entry.shape, entry.assignments
    kept = [old for old in tuning.tuned(platform) if (old.shape, old.assignments) != key]
    save_table(platform.architecture, "moe", [*kept, entry])


def measure(timer, rig, tokens, retune):
    inputs = [rig.normal(tokens) for _ in range(TURNS if tokens * rig.shape.top < 4 * rig.shape.experts else 2)]
    mix = race_mix(tokens, len(rig.residents))

    def adapted_time(tiling=None):
        if tiling:
            platform = Platform.of(rig.device)
            shape = tuning.shape_of(rig.moe.experts.weights, platform.name)
            write_entry(platform, tuning.TunedTiling(shape, tokens * rig.shape.top, tiling))
        return time_if_it_fits(timer, [rig.adapted(x, mix) for x in inputs])

    best = None
    if retune:
        tuned = tune(timer, rig, inputs)
        times = {each: adapted_time(replace(tuned, lora=each)) for each in LORA_LAUNCHES}
        ranked = sorted(times, key=times.get)
        print("  adapters:", *(f"{astuple(each)} {times[each]:.1f}" for each in ranked[:5]))
        best = replace(tuned, lora=ranked[0])
    adapted, base = adapted_time(best), base_time(timer, rig, inputs)
    operations = 6 * tokens * rig.shape.top * rig.shape.hidden * rig.shape.width
    return (
        f"{tokens:6} tokens {base:9.1f} µs, {chosen_bytes(rig, inputs) / base / 1e3:5.0f} GB/s of weights, "
        f"{operations / base / 1e6:5.0f} TFLOP/s; with adapters {adapted:9.1f} µs"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    shapes = parser.add_mutually_exclusive_group()
    shapes.add_argument("--shape", choices=SHAPES, default="qwen3-30b")
    shapes.add_argument("--sizes", type=int, nargs=4, metavar=("HIDDEN", "WIDTH", "EXPERTS", "TOP"))
    parser.add_argument("--form", choices=FORMS, default="fp8")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16, 64, 256, 576, 2048, 8192])
    parser.add_argument("--adapters", type=int, default=4)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--tune", action="store_true")
    args = parser.parse_args()
    shape, device = MoESizes(*args.sizes) if args.sizes else SHAPES[args.shape], torch.device("cuda", 0)
    ranks = [PairRanks(0, args.rank, args.rank, args.rank)] * args.adapters
    rig, timer = MoERig(shape, args.form, ranks, max(args.tokens), device, DTYPE), Timer()
    print(f"{Platform.of(device).name}, {shape}, {args.form}, {args.adapters} adapters of rank {args.rank}")
    for tokens in args.tokens:
        print(measure(timer, rig, tokens, args.tune), flush=True)


if __name__ == "__main__":
    main()
