"""A layer's mixture of experts: its router, and the weights of all its experts in one stack for each product."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from loramux.base_model.checkpoint import Checkpoint
from loramux.base_model.config import ModelRejected
from loramux.base_model.projection import Projection, load_norm, usable_parts
from loramux.base_model.sites import Site, of_expert
from loramux.base_model.weights import Dense, Weight, alike, join, stack
from loramux.kernels.experts import reference
from loramux.kernels.experts.operands import ExpertWeights, Routing, Stack
from loramux.kernels.packing import Packed


@dataclass(frozen=True)
class Mixture:
    router: Projection
    router_weight: Tensor  # [experts, hidden], never quantized
    routing: Routing
    weights: ExpertWeights

    def run(self, x: Tensor, seen: Tensor) -> Tensor:
        """With no adapters. `seen` is the router's input."""
        if x.is_cpu:
            routes = reference.route(functional.linear(seen, self.router_weight, self.router.bias), self.routing)
            return reference.mix(x, routes, self.weights)
        from loramux.kernels.experts import fused, routing  # these need the `cuda` extra

        shares = routing.logit_shares(seen, self.router_weight, self.router.bias)
        return fused.mix(x, shares, self.routing, self.weights)


def load_mixture(checkpoint: Checkpoint, site: Site, dtype: torch.dtype, device: torch.device) -> Mixture:
    """`site` is the router's, which those of the experts follow."""
    experts, [(module, _)] = checkpoint.config.experts, site.slices
    assert experts
    weight = checkpoint.table(module, dtype, device)
    norm = load_norm(checkpoint, site.norm, dtype, device) if site.norm else None
    bias = checkpoint.vector(f"{module}.bias", experts.number).to(device, dtype, copy=True) if site.has_bias else None
    router = Projection(site, partial(functional.linear, weight=weight, bias=bias), bias, norm, dtype)
    correction = None
    if experts.sigmoid:
        correction = checkpoint.vector(f"{module}.e_score_correction_bias", experts.number).to(device, copy=True)
    routing = Routing(
        experts.top, experts.renormalize, experts.sigmoid, experts.scale, experts.groups, experts.top_groups, correction
    )._replace(held=checkpoint.held_experts, group_best=experts.group_best)
    gate_up, down = (_load_stacks(checkpoint, checkpoint.sites[site.index + n], dtype, device) for n in (1, 2))
    return Mixture(router, weight, routing, ExpertWeights(gate_up, down, experts.activation))


def _load_stacks(checkpoint: Checkpoint, site: Site, dtype: torch.dtype, device: torch.device) -> tuple[Stack, ...]:
    """One for all of the site's slices if they are alike, and else one for each."""
    names = [
        [of_expert(module, n) for module, _ in site.slices] for n in checkpoint.held_experts or range(site.experts)
    ]
    rows = [[_load(checkpoint, name, dtype, device) for name in own] for own in names]
    for own, row in zip(names, rows, strict=True):
        for name, weight, first_name, first in zip(own, row, names[0], rows[0], strict=True):
            if not alike(_unordered(weight), _unordered(first)):
                raise ModelRejected(
                    f"{name} and {first_name} in {checkpoint.folder} are quantized differently. Quantize the model so "
                    "that a projection has the same bits and group size in all of a layer's experts."
                )

    def stacked(slices: slice) -> Stack:
        widths = site.widths[slices]
        whole = _stack([row[slices] for row in rows], sum(widths))
        if not site.has_bias:
            return whole
        biases = [checkpoint.vector(f"{m}.bias", n) for own in names for m, n in zip(own[slices], widths, strict=True)]
        return whole._replace(bias=torch.cat(biases).to(device, dtype))

    if all(alike(row[0], row[-1]) for row in rows):
        return (stacked(slice(None)),)
    return tuple(stacked(slice(n, n + 1)) for n in range(len(site.slices)))


def _load(checkpoint: Checkpoint, module: str, dtype: torch.dtype, device: torch.device) -> Weight:
    parts = usable_parts(checkpoint, module, dtype, device)
    [weight] = stack(parts) if len(parts) > 1 else parts
    return weight


def _unordered(weight: Weight) -> Weight:
    return replace(weight, order=None) if isinstance(weight, Packed) else weight


def _stack(rows: list[list[Weight]], outputs: int) -> Stack:
    whole = join([_unordered(weight) for row in rows for weight in row])
    if not isinstance(whole, Packed):
        return Stack(whole.values, outputs, None if isinstance(whole, Dense) else whole.scales)
    orders = [first.order for first, *_ in rows if isinstance(first, Packed)]
    if all(order is None for order in orders):
        return Stack(whole, outputs)
    same = torch.arange(whole.inputs, dtype=torch.int32, device=whole.words.device)
    return Stack(whole, outputs, orders=torch.stack([same if order is None else order for order in orders]))
