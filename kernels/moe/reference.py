"""MoE in plain torch, an expert at a time: the CPU path, and what the kernels are tested against."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from loramux.kernels.elementwise.reference import activate, quantize
from loramux.kernels.gemm import reference
from loramux.kernels.gemm.packing import Packed, packed_gemm
from loramux.kernels.moe import operands
from loramux.kernels.moe.operands import Experts, ExpertWeights, Routes, Routing, Stack, among_held

# (GEMM, expert, tokens, x, y) adds the adapters' part to y. The GEMM is 0 for gate-up and 1 for down, and the
# tokens ascend, one for each row of x and y.
Adapt = Callable[[int, int, list[int], Tensor, Tensor], None]


def fused_moe(x: Tensor, router_input: Tensor, experts: Experts) -> Tensor:
    """Each token of x [tokens, hidden] through the experts that the router chooses for it, with no adapters."""
    logits = functional.linear(router_input, experts.router, experts.router_bias)
    return run_experts(x, route(logits, experts.routing), experts.weights)


def route(logits: Tensor, routing: Routing) -> Routes:
    """logits are [tokens, experts]."""
    scores = logits.float().sigmoid() if routing.sigmoid else logits.float().softmax(1)
    merits = scores if routing.correction is None else scores + routing.correction
    if routing.top_groups < routing.groups:
        grouped = merits.unflatten(1, (routing.groups, -1))
        totals = grouped.topk(routing.group_best).values.sum(2)
        shut = torch.ones_like(totals, dtype=torch.bool).scatter_(1, totals.topk(routing.top_groups).indices, False)
        merits = grouped.masked_fill(shut[:, :, None], -torch.inf).flatten(1)
    chosen = merits.topk(routing.top).indices
    if routing.record is not None:
        routing.record[: len(chosen)] = chosen
    weights = scores.gather(1, chosen)
    if routing.renormalize:
        weights /= weights.sum(1, keepdim=True) + operands.LEAST_TOTAL
    if routing.gains is not None:
        weights *= routing.gains[chosen]
    if routing.held:
        chosen = among_held(chosen, routing.held)
    return Routes(chosen.int(), weights * routing.scale)


def run_experts(x: Tensor, routes: Routes, weights: ExpertWeights, adapt: Adapt | None = None) -> Tensor:
    """The weighted sum of each token's experts, for x [tokens, hidden]. Waits for the device."""
    chosen, top = routes.chosen.flatten(), routes.chosen.shape[1]
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert, assignments in enumerate(chosen.argsort(stable=True).split(chosen.bincount().tolist())):
        if not len(assignments) or expert == weights.experts:
            continue
        tokens = assignments // top
        rows = x[tokens]
        for gemm, stacks in enumerate(weights.gemms):
            y = torch.cat([_expert_gemm(rows, stack, expert) for stack in stacks], 1)
            if adapt:
                adapt(gemm, expert, tokens.tolist(), rows, y)
            rows = y if gemm else activate(y, weights.activation, fp8=False).values
        total.index_add_(0, tokens, rows * routes.weights.flatten()[assignments, None])
    return total.to(x.dtype)


def _expert_gemm(x: Tensor, stack: Stack, expert: int) -> Tensor:
    weight, own = stack.weight, slice(expert * stack.outputs, (expert + 1) * stack.outputs)
    bias = None if stack.bias is None else stack.bias[own]
    if isinstance(weight, Packed):
        order = None if stack.orders is None else stack.orders[expert]
        return packed_gemm(x, replace(weight.rows(own), order=order), bias)
    if stack.scales is None:
        return functional.linear(x, weight[own], bias)
    if stack.span:
        scales = stack.scales[own.start // stack.span : own.stop // stack.span]
        return reference.block_fp8_gemm(x, weight[own], scales, bias)
    if weight.dtype == torch.int8:
        return reference.int8_gemm(x, weight[own], stack.scales[own], bias)
    return reference.fp8_gemm(quantize(x), weight[own], stack.scales[own], bias, x.dtype)
