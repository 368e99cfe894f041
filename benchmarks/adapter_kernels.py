"""Each shrink and expand beside the time to move its bytes, on a GPU: python -m benchmarks.adapter_kernels."""

import torch

from benchmarks.rig import LLAMA_8B, MIXES, RANKS, Rig, Timer, tokens_of
from loramux.kernels.tuning import tiling_for


def bytes_moved(sites):
    """By kernel: for each rank of each adapter, and for each token. Each is read or written once."""
    qkv, out, gate_up, down = sites[:4]
    return {
        "shrink_qkv": (6 * qkv.inputs, 3 * qkv.inputs),
        "rotate": (2 * qkv.outputs, 4 * qkv.outputs),
        "shrink_out": (2 * out.inputs, 2 * out.inputs),
        "add": (2 * out.outputs, 6 * out.outputs),
        "shrink_gate_up": (4 * gate_up.inputs, 3 * gate_up.inputs),
        "activate": (2 * gate_up.outputs, 3 * gate_up.outputs),
        "shrink_down": (2 * down.inputs, 3 * down.inputs),
    }


def main():
    timer, device = Timer(), torch.device("cuda", 0)
    source, target = torch.randn(2, 1 << 28, device=device)
    speed = 2 * source.nbytes / timer.microseconds(lambda _: target.copy_(source), 4)
    rig = Rig(LLAMA_8B, layers=32, ranks=RANKS, tokens=8192, device=device)
    moved = bytes_moved(rig.sites)
    print(f"Microseconds: measured / to move the bytes at {speed / 1e6:.2f} TB/s, as a large copy does.\n")
    print("| Mix |", " | ".join(moved), "|\n" + "|---" * (len(moved) + 1) + "|")
    for name, mix in MIXES.items():
        tokens, ranks = tokens_of(mix), sum(RANKS[n] for n in {n for _, n in mix})
        cells = [
            f"{timer.microseconds(launch, rig.layers):.1f} / {(moved[k][0] * ranks + moved[k][1] * tokens) / speed:.1f}"
            for k, launch in rig.adapter_kernels(mix, tiling_for(tokens)).items()
        ]
        print(f"| {name} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
