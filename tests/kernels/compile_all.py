"""Compile every kernel, with every tuned setting, for a GPU that need not be here: compile_all.py CAPABILITY."""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from benchmarks.rig import DTYPE, LLAMA_8B, Rig
from loramux.kernels.operands import Input
from loramux.kernels.sampling_cuda import gumbel_argmax
from loramux.kernels.thin_product import thin_product
from loramux.kernels.tuning import Product, adapter_tables, product_choices

SHARED_MEMORY = {80: 99 << 10, 90: 227 << 10}  # the least of the cards that run such code


class Target:
    """Stands where Triton asks the driver what to compile for."""

    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_instead_of_launching(capability):
    """Return the kernels that are compiled from now on, by their hash."""
    compiled, launch = {}, JITFunction.run
    chained = {"CHAINED": True, "launch_pdl": True} if capability >= 90 else {}

    def compile_only(self, *args, grid, warmup, **options):
        kernel = launch(self, *args, grid=grid, warmup=True, **options | (chained if "CHAINED" in options else {}))
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= SHARED_MEMORY[capability], (kernel.name, options, kernel.metadata.shared)
        compiled[kernel.hash] = kernel

    triton.runtime.driver.set_active(Target(capability))
    JITFunction.run = compile_only
    return compiled


def no_product(x, weight, *rest):
    return torch.empty(len(x.values), len(weight), dtype=DTYPE)


def launch_product(outputs, inputs, tokens, launch):
    x, weight = (torch.empty(n, inputs, dtype=torch.float8_e4m3fn) for n in (tokens, outputs))
    scales = torch.empty(outputs)
    thin_product(Input(x, scales), weight, scales, None, DTYPE, torch.empty(1, dtype=torch.int32), launch)


def main():
    capability = int(sys.argv[1])
    compiled, fp8 = compile_instead_of_launching(capability), capability >= 89
    rig = Rig(LLAMA_8B, layers=1, ranks=[8], tokens=4, device=torch.device("cpu"), fp8=fp8)
    for tiling in [None, *adapter_tables()]:
        rig.forward([(4, 0)], tiling, no_product)()
    gumbel_argmax(torch.empty(1, 8), torch.empty(1, dtype=torch.int64))
    for choice in product_choices() if fp8 else []:
        if isinstance(choice.best, Product):
            launch_product(choice.outputs, choice.inputs, choice.tokens, choice.best)
    print(*sorted({kernel.name for kernel in compiled.values()}))


if __name__ == "__main__":
    main()
