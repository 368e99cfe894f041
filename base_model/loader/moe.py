"""Loads a `FusedMoE`: its router, and the weights of all its experts in one stack for each GEMM."""

from collections.abc import Sequence

import torch
from torch.nn import functional

from loramux.base_model.config import ModelRejected
from loramux.base_model.linear import FusedMoE, Linear
from loramux.base_model.loader.checkpoint import Checkpoint
from loramux.base_model.loader.linear import load_weights
from loramux.base_model.loader.norms import load_norm
from loramux.base_model.quantization.weights import Dense, Weight, WeightOnly, merge
from loramux.base_model.specs.linear import LinearSpec, of_expert
from loramux.kernels.gemm.packing import TABLES
from loramux.kernels.moe.operands import Experts, ExpertWeights, Routing, Stack


def load_fused_moe(checkpoint: Checkpoint, spec: LinearSpec, dtype: torch.dtype, device: torch.device) -> FusedMoE:
    """`spec` is the router's, which those of the experts follow."""
    experts, [(module, _)] = checkpoint.config.experts, spec.slices
    assert experts
    weight = checkpoint.table(module, dtype, device)
    norm = load_norm(checkpoint, spec.norm, dtype, device) if spec.norm else None
    bias = checkpoint.vector(f"{module}.bias", experts.number).to(device, dtype, copy=True) if spec.has_bias else None
    router = Linear(spec, lambda x: functional.linear(x.values, weight, bias), norm=norm)
    correction = None
    if experts.sigmoid:
        correction = checkpoint.vector(f"{module}.e_score_correction_bias", experts.number).to(device, copy=True)
    routing = Routing(
        experts.top, experts.renormalize, experts.sigmoid, experts.scale, experts.groups, experts.top_groups, correction
    )._replace(held=checkpoint.held_experts, group_best=experts.group_best)
    gate_up, down = (load_stacks(checkpoint, checkpoint.linear_specs[spec.index + n], dtype, device) for n in (1, 2))
    return FusedMoE(router, Experts(weight, bias, routing, ExpertWeights(gate_up, down, experts.activation)))


def load_stacks(
    checkpoint: Checkpoint, spec: LinearSpec, dtype: torch.dtype, device: torch.device
) -> tuple[Stack, ...]:
    """One for all of the spec's slices if they are alike, and else one for each."""
    names = [
        [of_expert(module, n) for module, _ in spec.slices] for n in checkpoint.held_experts or range(spec.experts)
    ]
    rows = [[_load(checkpoint, name, dtype, device) for name in own] for own in names]
    columns = (_alike(column, dtype) for column in zip(*rows, strict=True))
    rows = [list(row) for row in zip(*columns, strict=True)]
    for own, row in zip(names, rows, strict=True):
        for name, weight, first_name, first in zip(own, row, names[0], rows[0], strict=True):
            if not weight.has_form_of(first):
                raise ModelRejected(
                    f"{name} and {first_name} in {checkpoint.folder} are quantized differently. Quantize the model so "
                    "that a projection has the same bits and group size in all of a layer's experts."
                )

    def stacked(slices: slice) -> Stack:
        widths = spec.widths[slices]
        whole = rows[0][slices][0].stacked([row[slices] for row in rows])
        if not spec.has_bias:
            return whole
        biases = [checkpoint.vector(f"{m}.bias", n) for own in names for m, n in zip(own[slices], widths, strict=True)]
        return whole._replace(bias=torch.cat(biases).to(device, dtype))

    if all(row[0].concatenates(row[-1]) for row in rows):
        return (stacked(slice(None)),)
    return tuple(stacked(slice(n, n + 1)) for n in range(len(spec.slices)))


def _alike(experts: Sequence[Weight], dtype: torch.dtype) -> Sequence[Weight]:
    """bitsandbytes may have left some experts in 16 bits. The others then join them, as it would decode them."""
    looked_up = [isinstance(each, WeightOnly) and each.packed.code in TABLES for each in experts]
    if all(looked_up):
        return experts
    return [Dense(each.dequantized().to(dtype)) if own else each for each, own in zip(experts, looked_up, strict=True)]


def _load(checkpoint: Checkpoint, module: str, dtype: torch.dtype, device: torch.device) -> Weight:
    parts = load_weights(checkpoint, module, dtype, device)
    [weight] = merge(parts) if len(parts) > 1 else parts
    return weight
