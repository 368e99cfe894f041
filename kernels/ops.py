"""Chooses the base model's kernels for a device: the torch references on a CPU, and else the GPU's own.

The GPU's modules are imported only there, as they need the `cuda` extra.
"""

from collections.abc import Callable
from functools import cache, partial
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from loramux.kernels.elementwise import reference as elementwise
from loramux.kernels.gemm import reference as gemm
from loramux.kernels.gemm.dense import DenseGemm, dense_gemm
from loramux.kernels.gemm.packing import Packed, packed_gemm
from loramux.kernels.mla import reference as mla
from loramux.kernels.moe import reference as moe
from loramux.kernels.moe.operands import Experts, ExpertWeights, Routes
from loramux.kernels.operands import Activation, HeadLayout, Input, Norm, OutputNorm, Product, QkvTarget


class Kernels(NamedTuple):
    """What runs between GEMMs. Each reference has the shapes."""

    quantize: Callable[[Tensor], Input] = elementwise.quantize
    scaled: Callable[[Product], Tensor] = elementwise.scaled
    add_norm: Callable[[Product, OutputNorm | None, Tensor, Norm, bool], Input] = elementwise.add_norm
    normalize_output: Callable[[Tensor, OutputNorm], None] = elementwise.normalize_output
    rope: Callable[[Product, OutputNorm | None, HeadLayout, QkvTarget], None] = elementwise.rope
    activate: Callable[[Product, Activation, bool], Input] = elementwise.activate
    gate: Callable[[Tensor, Tensor, bool], Tensor] = elementwise.gate
    experts: Callable[[Tensor, Routes, ExpertWeights], Tensor] = moe.run_experts
    moe: Callable[[Tensor, Tensor, Experts], Tensor] = moe.fused_moe
    mla: ModuleType = mla


@cache
def triton_kernels() -> Kernels:
    from loramux.kernels.elementwise import activation, norm, quantization, rope
    from loramux.kernels.mla import fused as mla
    from loramux.kernels.moe.fused import fused_moe, run_experts

    return Kernels(
        quantization.quantize,
        norm.scaled,
        norm.add_norm,
        norm.finish,
        rope.rope,
        activation.activate,
        activation.gate,
        run_experts,
        fused_moe,
        mla,
    )


def select_kernels(device: torch.device) -> Kernels:
    return Kernels() if device.type == "cpu" else triton_kernels()


class Gemms(NamedTuple):
    """A matmul for each form of weight. All but `fp8` take their input in 16 bits."""

    dense: Callable[[Tensor, Tensor | None], DenseGemm] = dense_gemm  # this one is bound to its weight first
    fp8: Callable[[Input, Tensor, Tensor, Tensor | None, torch.dtype], Product] = gemm.fp8_gemm
    block_fp8: Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor] = gemm.block_fp8_gemm
    int8: Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor] = gemm.int8_gemm
    packed: Callable[[Tensor, Packed, Tensor | None], Tensor] = packed_gemm


def select_gemms(device: torch.device, batch_invariant: bool = False) -> Gemms:
    """With `batch_invariant`, a GPU gives a row the same result among any others."""
    if device.type == "cpu":
        return Gemms()
    from loramux.kernels.gemm import batch_invariant as invariant
    from loramux.kernels.gemm import block_fp8, fp8, int8, split_k, weight_only

    if batch_invariant:
        return Gemms(invariant.dense, invariant.gemm, invariant.block_fp8, invariant.int8, invariant.packed)
    semaphores = split_k.new_semaphores(device)
    return Gemms(
        fp8=fp8.Fp8Gemm(device),
        block_fp8=partial(block_fp8.block_fp8_gemm, semaphores=semaphores),
        int8=partial(int8.int8_gemm, semaphores=semaphores),
        packed=partial(weight_only.packed_gemm, semaphores=semaphores),
    )
