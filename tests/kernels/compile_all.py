"""Compile every kernel, with every tuned setting, for a GPU that need not be here: compile_all.py CAPABILITY."""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from loramux.kernels import rows
from loramux.kernels.operands import Input
from loramux.kernels.thin_product import thin_product
from loramux.kernels.tuning import Product, product_choices, tilings

CAPABILITY = int(sys.argv[1])
SHARED_MEMORY = {80: 99 << 10, 90: 227 << 10}[CAPABILITY]  # the least of the cards that run such code
FP8 = CAPABILITY >= 89
compiled = {}


class Target:
    """Stands where Triton asks the driver what to compile for."""

    def get_current_target(self):
        return GPUTarget("cuda", CAPABILITY, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_only(self, *args, grid, warmup, launch=JITFunction.run, **options):
    kernel = launch(self, *args, grid=grid, warmup=True, **options | {"CHAINED": CAPABILITY >= 90})
    assert kernel.asm["cubin"]
    assert kernel.metadata.shared <= SHARED_MEMORY, (kernel.name, options, kernel.metadata.shared)
    compiled[kernel.hash] = kernel


def main():
    from benchmarks.rig import LLAMA_8B, Rig

    triton.runtime.driver.set_active(Target())
    JITFunction.run = compile_only
    rig = Rig(LLAMA_8B, layers=1, ranks=[8], tokens=4, device=torch.device("cpu"), fp8=FP8)
    for tiling in tilings():
        for launch in rig.adapter_kernels([(4, 0)], tiling).values():
            launch(0)
    rows.add_norm(rig.hidden, rig.hidden, rig.norm, FP8)
    rows.activate(rig.products[2], FP8)
    rows.rotate(rig.products[0], rig.placement)
    if FP8:
        rows.quantize(rig.hidden)
        for choice in product_choices():
            if isinstance(choice.best, Product):
                x, weight = (
                    torch.empty(n, choice.inputs, dtype=torch.float8_e4m3fn) for n in (choice.tokens, choice.outputs)
                )
                scales, arrivals = torch.empty(choice.outputs), torch.empty(1, dtype=torch.int32)
                thin_product(Input(x, scales), weight, scales, None, torch.bfloat16, arrivals, choice.best)
    print(*sorted({kernel.name for kernel in compiled.values()}))


if __name__ == "__main__":
    main()
