"""Joints for layers that differ from Llama's. They wrap any others, and leave to those what does not differ."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from loramux.base_model.experts import Mixture
from loramux.base_model.joints import BaseJoints, Joints
from loramux.base_model.latent_joints import LatentJoints
from loramux.base_model.projection import Projection
from loramux.base_model.sites import Site
from loramux.kernels import variant_reference
from loramux.kernels.operands import Input, Placement
from loramux.kernels.select import Kernels
from loramux.kernels.variant_reference import Heads, OutputNorm


class SettlingJoints(Joints, Protocol):
    def settle(self, done: Projection, y: Tensor, norm: OutputNorm | None) -> None:
        """Apply the adapters to y and then the norm, in place."""

    def normalize(self, site: Site, start: int, y: Tensor, norm: OutputNorm) -> None:
        """In place. A row whose adapter has a norm vector at the site takes the weights from `start` in that."""

    def mix(self, mixture: Mixture, x: Tensor, seen: Tensor) -> Tensor:
        """The routed experts' weighted sum, with their adapters. `seen` is what a joint gave for the router."""

    def latent(self) -> LatentJoints | None:
        """The joints within latent attention. None in a step with no adapters."""


class VariantKernels(NamedTuple):
    normalize: Callable[[Tensor, OutputNorm], None]
    gelu: Callable[[Tensor], Tensor]
    turn: Callable[[Tensor, Placement, Heads], None]
    gate: Callable[[Tensor, Tensor, bool], Tensor]


def select_variant_kernels(device: torch.device) -> VariantKernels:
    if device.type == "cpu":
        return VariantKernels(
            variant_reference.normalize_output, variant_reference.gelu, variant_reference.turn, variant_reference.gate
        )
    from loramux.kernels import gates, variant_rows  # these need the `cuda` extra

    return VariantKernels(variant_rows.settle, variant_rows.gelu, variant_rows.turn, gates.gate)


class Variant(NamedTuple):
    """How a model's layers differ. The dicts are by Site.index."""

    kernels: VariantKernels
    norms: dict[int, OutputNorm]
    heads: dict[int, Heads]  # where the ordinary rotary kernel will not do
    gelu: bool


class SettlingBaseJoints(BaseJoints):
    def __init__(self, kernels: Kernels, variant: Variant) -> None:
        super().__init__(kernels)
        self._normalize = variant.kernels.normalize

    def settle(self, done: Projection, y: Tensor, norm: OutputNorm | None) -> None:
        if norm:
            self._normalize(y, norm)

    def normalize(self, site: Site, start: int, y: Tensor, norm: OutputNorm) -> None:
        self._normalize(y, norm)

    def mix(self, mixture: Mixture, x: Tensor, seen: Tensor) -> Tensor:
        return mixture.run(x, seen)

    def latent(self) -> None:
        return None


class VariantJoints:
    def __init__(self, variant: Variant, inner: SettlingJoints) -> None:
        self._variant = variant
        self._inner = inner

    def settle(self, done: Projection, y: Tensor) -> None:
        self._inner.settle(done, y, self._variant.norms.get(done.site.index))

    def add_norm(self, done: Projection | None, y: Tensor, hidden: Tensor, following: Projection) -> Input:
        if done and done.site.index in self._variant.norms:
            self.settle(done, y)
            done = None
        return self._inner.add_norm(done, y, hidden, following)

    def add(self, done: Projection, y: Tensor, hidden: Tensor) -> None:
        self.settle(done, y)
        hidden.add_(y)

    def rotate(self, done: Projection, y: Tensor, to: Placement) -> None:
        if done.site.index not in self._variant.heads:
            return self._inner.rotate(done, y, to)
        self.settle(done, y)
        self._variant.kernels.turn(y, to, self._variant.heads[done.site.index])

    def feed(self, x: Tensor, following: Projection) -> Input:
        if x.shape[1] != following.site.inputs:  # attention's heads were padded
            width = self._variant.heads[following.site.index - 1].width
            x = x.unflatten(1, (following.site.inputs // width, -1))[..., :width].flatten(1).contiguous()
        return self._inner.feed(x, following)

    def activate(self, done: Projection, y: Tensor, following: Projection) -> Input:
        if not self._variant.gelu:
            return self._inner.activate(done, y, following)
        self.settle(done, y)
        return self._inner.feed(self._variant.kernels.gelu(y), following)

    def gate(self, x: Tensor, gates: Tensor, silu: bool) -> Tensor:
        return self._variant.kernels.gate(x, gates, silu)

    def normalize(self, site: Site, place: int, y: Tensor, norm: OutputNorm) -> None:
        """In place, by that one of the site's `other_norms`."""
        self._inner.normalize(site, site.other_norm_start(place), y, norm)

    def latent(self) -> LatentJoints | None:
        return self._inner.latent()

    def mix(self, mixture: Mixture, x: Tensor, seen: Tensor | None = None) -> Tensor:
        """`seen` is the router's input, where that is not the experts'."""
        return self._inner.mix(mixture, x, x if seen is None else seen)
