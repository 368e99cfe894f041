"""Shrink and expand beside the time to move their bytes, on a GPU: python -m benchmarks.adapter_kernels."""

import time
from functools import partial

import torch

from benchmarks.rig import LLAMA_8B, MIXES, RANKS, Rig, Timer, tokens_of
from loramux.kernels.gemm.fp8 import Fp8Gemm
from loramux.kernels.lora.sgmv import expand, shrink
from loramux.kernels.platform import Platform
from loramux.kernels.tuning.lora import tiling_for
from loramux.lora.backends.flashinfer_backend import FlashInferBackend

LAYERS = 32


def alone(rig, timer, mix, tiling):
    """Microseconds for a layer's four shrinks, and for its four expands, with nothing beside them."""
    plan, tokens = rig.ops(mix, tiling).plan, tokens_of(mix)
    operands = {
        spec.kind: (rig.normal(tokens, spec.inputs), rig.normal(tokens, spec.outputs)) for spec in rig.linear_specs[:4]
    }

    def launch(kernel, name, n):
        spec = rig.linear_specs[n]
        x, delta = operands[spec.kind]
        arguments = (len(spec.slices), x) if kernel is shrink else (spec.widths, delta)
        kernel(plan, n, *arguments, tiling, tiling.launches[f"{name}_{spec.kind}"])

    return [4 * timer.microseconds(partial(launch, k, k.__name__), len(rig.linear_specs)) for k in (shrink, expand)]


def with_flashinfer(rig, backend, mix, gemms):
    """Microseconds for a layer, launches included, since that backend runs outside CUDA graphs."""
    forward, seconds = rig.forward(mix, None, gemms, backend.prepare(rig.segments(mix), tokens_of(mix))), []
    for _ in range(2):
        torch.cuda.synchronize()
        started = time.perf_counter()
        forward()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    return min(seconds) * 1e6 / LAYERS


def main():
    timer, device = Timer(), torch.device("cuda", 0)
    source, target = torch.randn(2, 1 << 28, device=device)
    speed = 2 * source.nbytes / timer.microseconds(lambda _: target.copy_(source), 4)
    rig, gemms = Rig(LLAMA_8B, LAYERS, RANKS, tokens=8192, device=device), Fp8Gemm(device)
    rig.forward(MIXES["crowd"], None, gemms)()  # the libraries set themselves up outside a capture
    grouped = FlashInferBackend(rig.decoder, rig.arena)
    a, b = (
        sum(widths) * 2
        for widths in zip(*((s.inputs * len(s.slices), s.outputs) for s in rig.linear_specs[:4]), strict=True)
    )
    print(f"Microseconds a layer. Bytes: the adapters' A or B at {speed / 1e6:.2f} TB/s, the speed of a large copy.\n")
    print("| Mix | Shrinks | Bytes | Expands | Bytes | Base layer | Triton | FlashInfer |\n" + "|---" * 8 + "|")
    for name, mix in MIXES.items():
        tokens, ranks = tokens_of(mix), sum(RANKS[n] for n in {n for _, n in mix})
        tiling = tiling_for(Platform.of(device), tokens)
        shrinks, expands = [f"{t:.1f}" for t in alone(rig, timer, mix, tiling)]
        base, adapted = (timer.microseconds(rig.forward(mix, t, gemms), repeats=3) / LAYERS for t in (None, tiling))
        cells = (
            shrinks,
            f"{a * ranks / speed:.1f}",
            expands,
            f"{b * ranks / speed:.1f}",
            f"{base:.1f}",
            f"{adapted:.1f}",
            f"{with_flashinfer(rig, grouped, mix, gemms):.0f}",
        )
        print(f"| {name} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
