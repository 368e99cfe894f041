"""Compile every kernel, with every tuned setting, for a GPU that need not be here: compile_all.py CAPABILITY."""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from benchmarks.moe_rig import MoERig, Ranks, Shape
from benchmarks.rig import DTYPE, LLAMA_8B, Rig
from loramux.kernels.attention.metadata import AttentionShape, CacheView
from loramux.kernels.attention.sinks import apply_sinks
from loramux.kernels.attention.triton_backend import TritonAttention, choose_launch
from loramux.kernels.elementwise.activation import activate
from loramux.kernels.elementwise.norm import add_norm, finish
from loramux.kernels.elementwise.rope import rope
from loramux.kernels.gemm import batch_invariant
from loramux.kernels.gemm.block_fp8 import block_fp8_gemm
from loramux.kernels.gemm.fp8_decode import fp8_decode_gemm
from loramux.kernels.gemm.int8 import int8_gemm
from loramux.kernels.gemm.packing import pack, pack_fp4
from loramux.kernels.gemm.rescale import rescale
from loramux.kernels.gemm.weight_only import packed_gemm
from loramux.kernels.lora.epilogue import NO_LORA
from loramux.kernels.lora.prefill_activation import activate_prefill
from loramux.kernels.lora.sgmv import shrink
from loramux.kernels.operands import HeadLayout, Input, Norm, OutputNorm, QkvTarget
from loramux.kernels.platform import Platform
from loramux.kernels.sampling.cuda import gumbel_argmax
from loramux.kernels.tuning.fp8_gemm import Fp8Launch, fp8_choices
from loramux.kernels.tuning.lora import lora_tilings, tiling_for
from tests.kernels.compile_gdn import launch_gdn
from tests.kernels.compile_mla import launch_mla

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

    def compile_only(self, *args, grid, warmup, **options):
        kernel = launch(self, *args, grid=grid, warmup=True, **options)
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= SHARED_MEMORY[capability], (kernel.name, options, kernel.metadata.shared)
        compiled[kernel.hash] = kernel

    triton.runtime.driver.set_active(Target(capability))
    Platform.of = lambda _: Platform("", divmod(capability, 10), 132, SHARED_MEMORY[capability])
    JITFunction.run = compile_only
    return compiled


def no_gemm(x, weight, *rest):
    return torch.empty(len(x.values), len(weight), dtype=DTYPE)


def launch_fp8_gemm(outputs, inputs, tokens, launch):
    x, weight = (torch.empty(n, inputs, dtype=torch.float8_e4m3fn) for n in (tokens, outputs))
    scales = torch.empty(outputs)
    fp8_decode_gemm(Input(x, scales), weight, scales, None, DTYPE, torch.empty(1, dtype=torch.int32), launch)


def launch_families(rig, fp8):
    """Qwen3's and Gemma's norms and GELU, Phi-3's narrow heads, GLM's pairs, gates, and an FP8 cache."""
    batch, y, ops = rig.batch, rig.normal(4, 48 * 128), rig.ops([(4, 0)], lora_tilings()[-1])
    head_norm, row_norm = OutputNorm(rig.normal(2, 128), 1e-6, (32, 8), start=4096), OutputNorm(y[:1], 1e-6, start=4096)
    to = QkvTarget(
        *batch.cos_sin_caches.values(), batch.positions, batch.slots, rig.normal(4, 32, 128), batch.states[0]
    )
    for epilogue in NO_LORA, ops._epilogue(rig.layers[0].qkv, y):
        finish(y, head_norm, epilogue)
        add_norm(y, row_norm, y, Norm(y[0], 1e-6), fp8, epilogue)
        rope(y, head_norm._replace(bare=8), HeadLayout(128), to, epilogue)
    finish(y, None, epilogue)
    finish(y, row_norm, ops._owners(0))
    activate(y, "gelu_pytorch_tanh", fp8)
    activate_prefill(ops.plan, 2, y, "gelu_pytorch_tanh", rig.normal(4, 24 * 128), lora_tilings()[-1])
    rope(y, None, HeadLayout(96), to._replace(cos_sin=torch.empty(4, 48)))
    rope(y, None, HeadLayout(128, interleaved=True), to._replace(cos_sin=torch.empty(4, 64)))
    rope(y, head_norm, HeadLayout(128, gated=True), to._replace(cos_sin=torch.empty(4, 32)), epilogue)
    rope(y, None, HeadLayout(128), to._replace(cache=to.cache[..., :0, :]))
    if fp8:
        rope(y, None, HeadLayout(128, False, 0.5, 2.0), to._replace(cache=to.cache.to(torch.float8_e4m3fn)))


def launch_quantized_gemms(fp8):
    """Each kind of code, both 16-bit types and the largest tiles, though not every combination."""
    codes, ones = torch.zeros(128, 1024, dtype=torch.uint8), torch.ones(128, 8)
    x, semaphores = torch.empty(300, 1024, dtype=DTYPE), torch.empty(1, dtype=torch.int32)
    packed_gemm(x[:1], pack("int4", codes, ones, 128), x[0], semaphores)
    packed_gemm(x.half(), pack("int4", codes, ones, 128), None, semaphores)
    packed_gemm(x.repeat(4, 1), pack("int4", codes, ones, 128), None, semaphores)
    packed_gemm(x[:64], pack("int8", codes, ones, 128), None, semaphores)
    packed_gemm(x[:32], pack("fp8", codes, ones, 128), None, semaphores)
    packed_gemm(x[:1], pack_fp4(codes, codes[:, :64], ones[0, 0]), None, semaphores)
    int8_gemm(x, codes.view(torch.int8), ones[0], None, semaphores)
    if fp8:
        block_fp8_gemm(x, codes.view(torch.float8_e4m3fn), ones[:1], None, semaphores)


def launch_experts(fp8):
    """Each kind of code, the smallest and the largest tiles, and each way to route, though not every combination."""
    shape, cpu = Shape(hidden=512, width=272, experts=4, top=2), torch.device("cpu")
    grouped = {"sigmoid": True, "groups": 2, "correction": torch.empty(4)}
    rig = MoERig(shape, ["16 bits", "shuffled", "fp8" if fp8 else "packed fp8"], [Ranks(8, 8, 8, 8)], 160, cpu, DTYPE)
    rig.adapted(rig.normal(160), [(160, 0)])()
    rig = MoERig(shape, ["int8", "packed int8", "packed fp4"], [], 1, cpu, DTYPE, **grouped)
    rig.base(rig.normal(1))
    rig = MoERig(shape._replace(activation="clamped", biases=True), "packed mxfp4", [], 1, cpu, DTYPE)
    rig.base(rig.normal(1))
    for tokens in (1, 160) if fp8 else ():
        rig = MoERig(shape._replace(width=512), "block fp8", [], 1, cpu, DTYPE)
        rig.base(rig.normal(tokens))


def launch_batch_invariant(rig, hopper):
    """Attention at three widths, the smallest and the largest tiles of a GEMM, and the batch-invariant shrink."""
    for width, cached in ((64, torch.float8_e4m3fn if hopper else DTYPE), (128, DTYPE), (512, DTYPE)):
        shape, queries = AttentionShape(8, 2, width, None, 1.0, DTYPE, cached), rig.normal(4, 8, width)
        view = CacheView(sinks=torch.empty(8) if width == 64 else None)
        attention = TritonAttention(shape, 16, 4, rig.device, choose_launch(width, hopper))
        attention.run(queries, torch.empty(2, 1, 16, 2, width, dtype=cached), queries, view)
    for tokens in (1, 2048):
        batch_invariant.dense(rig.normal(64, 64), None)(rig.normal(tokens, 64))
    tiling = tiling_for(4, batch_invariant=True)
    shrink(rig.ops([(4, 0)], tiling).plan, 0, 3, rig.normal(4, 64), tiling, tiling.launches["shrink_qkv"])


def main():
    capability = int(sys.argv[1])
    compiled, fp8 = compile_instead_of_launching(capability), capability >= 89
    rig = Rig(LLAMA_8B, layers=1, ranks=[8], tokens=4, device=torch.device("cpu"), fp8=fp8)
    for tiling in [None, *lora_tilings()]:
        rig.forward([(4, 0)], tiling, no_gemm)()
    launch_families(rig, fp8)
    launch_gdn(DTYPE)
    launch_mla(rig)
    launch_quantized_gemms(fp8)
    launch_experts(fp8)
    launch_batch_invariant(rig, capability == 90)
    apply_sinks(torch.empty(1, 64, 64, dtype=DTYPE), torch.empty(1, 64), torch.empty(64))
    rescale(rig.normal(1, 64), torch.empty(1), torch.empty(64), rig.normal(64))
    gumbel_argmax(torch.empty(1, 8), torch.empty(1, dtype=torch.int64))
    for choice in fp8_choices() if fp8 else []:
        if isinstance(choice.best, Fp8Launch):
            launch_fp8_gemm(choice.outputs, choice.inputs, choice.tokens, choice.best)
    print(*sorted({kernel.name for kernel in compiled.values()}))


if __name__ == "__main__":
    main()
