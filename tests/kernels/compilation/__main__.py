"""Compile every kernel, with every setting that a card is given, and check that it fits. This needs no GPU.

Each setting is compiled until its memory is laid out, and one of each variant of a kernel on to machine code.
"""

import argparse
import sys

from loramux.kernels.platform import Platform
from tests.kernels.compilation.builds import builds_of
from tests.kernels.compilation.launches import launch_all
from tests.support.kernels.sources import kernel_names

CARDS = [  # the last number is the most shared memory that CUDA gives a thread block on that architecture
    Platform("NVIDIA A100", (8, 0), 108, 163 << 10),
    Platform("NVIDIA A10G", (8, 6), 80, 99 << 10),
    Platform("NVIDIA L4", (8, 9), 58, 99 << 10),
    Platform("NVIDIA H100 80GB HBM3", (9, 0), 132, 227 << 10),
    Platform("NVIDIA B200", (10, 0), 148, 227 << 10),
    Platform("NVIDIA GeForce RTX 5090", (12, 0), 170, 99 << 10),
]
TENSOR_MEMORY = 512  # columns
FOR_FP8 = {"quantize_kernel", "quantize_blocks_kernel", "grouped_blocks_kernel", "rescale_kernel"}


def faults_of(card, assemble_all, verbose):
    builds = builds_of(card, launch_all)
    unused = (set() if card.has_fp8 else FOR_FP8) | (set() if card.is_hopper else {"fp8_decode_kernel"})
    for name in sorted(kernel_names() - unused - {build.source.name for build in builds}):
        yield f"{name} is not launched by launches.py"
    assembled, most = {build.variant: build for build in builds}, (0, 0)  # the last has the largest tiles
    for build in builds:
        try:
            footprint = build.assemble() if assemble_all or assembled[build.variant] is build else build.allocate()
        except Exception as error:
            yield f"{build} does not compile: {error}"
            continue
        needs = "{} needs {} bytes of shared memory and {} columns of tensor memory".format(build, *footprint)
        if footprint.shared_memory > card.shared_memory or footprint.tensor_memory > TENSOR_MEMORY:
            yield needs
        elif verbose:
            print(f"{card.architecture}: {needs}")
        most = tuple(map(max, most, footprint))
    control = next(build for build in assembled.values() if build.source.name == "grouped_kernel")
    if control.allocate() != control.assemble():
        yield "Triton lays out memory in other passes than builds.py runs"
    print("{}: {} builds, of at most {} bytes and {} columns".format(card.architecture, len(builds), *most))


def main():
    cards = {card.architecture: card for card in CARDS}
    parser = argparse.ArgumentParser("python -m tests.kernels.compilation", description=__doc__)
    parser.add_argument("architectures", nargs="+", choices=cards)
    parser.add_argument("--assemble-all", action="store_true", help="compile every setting to machine code")
    parser.add_argument("--verbose", action="store_true", help="also list the builds that fit")
    args, failed = parser.parse_args(), False
    for name in args.architectures:
        for fault in faults_of(cards[name], args.assemble_all, args.verbose):
            print(f"FAULT on {name}: {fault}", flush=True)
            failed = True
    sys.exit(failed)


if __name__ == "__main__":
    main()
