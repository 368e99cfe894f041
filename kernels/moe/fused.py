"""Fused MoE on the GPU: route, sort, gate-up, activate, down, and sum.

Every grid is fixed by the number of tokens and reads its work from the device. So nothing waits for the host, and a
CUDA graph serves any routes and any adapters. The adapters run beside each GEMM, and the kernel that reads its output
adds their delta.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from loramux.kernels.activations import activated
from loramux.kernels.elementwise.quantization import new_input, row_options, store_input
from loramux.kernels.lora.epilogue import NO_LORA, Epilogue
from loramux.kernels.moe.grouped_gemm import grouped_gemm
from loramux.kernels.moe.lora import expert_lora, has_pair
from loramux.kernels.moe.operands import Experts, ExpertWeights, Routes, among_held
from loramux.kernels.moe.routing import partial_logits, route
from loramux.kernels.moe.sorting import sort_assignments
from loramux.kernels.moe.tuning import INVARIANT_TILING, MoETiling, choose_tiling
from loramux.kernels.operands import Input, activation_inputs
from loramux.kernels.pdl import await_inputs, pdl_options
from loramux.kernels.platform import Platform
from loramux.kernels.streams import Side, fork, rejoin

SUMMED = 512  # columns to a thread block


def fused_moe(
    x: Tensor, router_input: Tensor, experts: Experts, lora: Epilogue = NO_LORA, side: Side = None,
    tiling: MoETiling | None = None, batch_invariant: bool = False,
) -> Tensor:  # fmt: skip
    """As `reference.fused_moe`. `lora` names the router's linear layer, which those of gate-up and down follow."""
    *_, routing, weights = experts
    partials = partial_logits(router_input, experts.router, experts.router_bias, batch_invariant, lora)
    counts = x.new_empty(2, dtype=torch.int32)
    routes = route(partials, routing, counts, lora)
    tiling = tiling or (INVARIANT_TILING if batch_invariant else None)
    return run_experts(x, routes, weights, lora, side, tiling, routing.held, counts)


def run_experts(
    x: Tensor, routes: Routes, weights: ExpertWeights, lora: Epilogue = NO_LORA, side: Side = None,
    tiling: MoETiling | None = None, held: range | None = None, counts: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """As `reference.run_experts`. `lora` names the linear layer before gate-up, and `counts` are two zeros to use."""
    (header, arena, _, _, router, _), top = lora, routes.chosen.shape[1]
    slices = activation_inputs(weights.activation), 1  # of each GEMM
    tiling = tiling or choose_tiling(weights, len(x) * top, Platform.of(x.device))
    counts = x.new_zeros(2, dtype=torch.int32) if counts is None else counts
    chosen = among_held(routes.chosen, held) if held else routes.chosen
    tiles, adapted = sort_assignments(chosen, weights.experts, counts, tiling.rows, header)
    if held:  # an assignment to an expert that is elsewhere is in no tile, but its inputs may still be reordered
        routes = routes._replace(chosen=chosen.clamp(max=weights.experts - 1))

    def project(gemm: int, rounded: Input, plain: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The base's GEMM with the rounded input, and the adapters' delta from the plain one."""
        stacks, launch = weights.gemms[gemm], (tiling.gate_up, tiling.down)[gemm]
        y, delta = x.new_empty(len(x) * top, sum(stack.outputs for stack in stacks)), None
        if adapted:
            assert header is not None and arena is not None and plain is not None
            delta = torch.empty_like(y)
            with fork(side):
                expert_lora(header, arena, router + 1 + gemm, slices[gemm], top, plain, adapted, delta, tiling.lora)
        grouped_gemm(rounded, routes.chosen, stacks, y, tiles, launch)
        rejoin(side)
        return y, delta

    y, delta = project(0, Input(x), x)
    width, fp8, span = y.shape[1] // slices[0], weights.down[0].fp8, weights.down[0].span
    active, plain = new_input(y, width, fp8, span), y.new_empty(len(y), width) if fp8 and adapted else None
    moe_activate_kernel[(len(y),)](
        header, arena, router + 1, y, delta, *active, plain,
        TOP=top, ACTIVATION=weights.activation, SPAN=span, **row_options(y, width),
    )  # fmt: skip
    y, delta = project(1, active, plain if fp8 else active.values)
    if held:
        for unwritten in (y,) if delta is None else (y, delta):
            unwritten.masked_fill_(chosen.view(-1, 1) == weights.experts, 0)
    total = torch.empty_like(x)
    moe_sum_kernel[len(x), triton.cdiv(x.shape[1], SUMMED)](
        header, arena, router + 2, y, delta, routes.weights, total,
        TOP=top, WIDTH=x.shape[1], BLOCK=SUMMED, num_warps=2, **pdl_options(x.device),
    )  # fmt: skip
    return total


@triton.jit(do_not_specialize=["linear"])
def moe_activate_kernel(
    header: tl.tensor, arena: tl.tensor, linear: tl.tensor, y: tl.tensor, delta: tl.tensor,
    values: tl.tensor, scales: tl.tensor, plain: tl.tensor, TOP: tl.constexpr, ACTIVATION: tl.constexpr,
    SPAN: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    UP: tl.constexpr = 0 if ACTIVATION == "relu2" else 1  # its slice
    assignment, column = tl.program_id(0), tl.arange(0, BLOCK)
    at, inside = assignment.to(tl.int64) * ((1 + UP) * WIDTH) + column, column < WIDTH
    if header is not None:
        on_gate = has_pair(header, arena, assignment // TOP, linear, 0)
        on_up = has_pair(header, arena, assignment // TOP, linear, UP)
    await_inputs(PDL)
    gate, up = tl.load(y + at, inside, 0.0).to(tl.float32), tl.load(y + at + UP * WIDTH, inside, 0.0).to(tl.float32)
    if header is not None:
        gate += tl.load(delta + at, inside & on_gate, 0.0).to(tl.float32)
        up += tl.load(delta + at + UP * WIDTH, inside & on_up, 0.0).to(tl.float32)
    store_input(activated(gate, up, ACTIVATION), values, scales, plain, WIDTH, BLOCK, SPAN)


@triton.jit(do_not_specialize=["linear"])
def moe_sum_kernel(
    header: tl.tensor, arena: tl.tensor, linear: tl.tensor, y: tl.tensor, delta: tl.tensor, weights: tl.tensor,
    out: tl.tensor, TOP: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < WIDTH
    if header is not None:
        changed = inside & has_pair(header, arena, token, linear, 0)
    await_inputs(PDL)
    total = tl.zeros([BLOCK], tl.float32)
    for place in tl.static_range(TOP):
        at = (token * TOP + place) * WIDTH + column
        row = tl.load(y + at, inside, 0.0).to(tl.float32)
        if header is not None:
            row += tl.load(delta + at, changed, 0.0).to(tl.float32)
        total += row * tl.load(weights + token * TOP + place)
    tl.store(out + token * WIDTH + column, total.to(out.dtype.element_ty), inside)
