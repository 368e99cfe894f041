"""What lies between one product and the next. Adapters enter the model here and nowhere else."""

from functools import partial
from typing import Protocol

from torch import Tensor

from loramux.base_model.experts import Mixture
from loramux.base_model.latent_joints import LatentJoints
from loramux.base_model.projection import Projection
from loramux.base_model.sites import Site
from loramux.kernels.experts import reference
from loramux.kernels.operands import Input, Placement
from loramux.kernels.select import Kernels
from loramux.kernels.variant_reference import OutputNorm


class Joints(Protocol):
    """`done` gave the product y, and `following` takes the Input that is returned."""

    def add_norm(self, done: Projection | None, y: Tensor, hidden: Tensor, following: Projection) -> Input:
        """Add y to hidden, in place, and normalize that. Without `done`, y is the embedding."""

    def add(self, done: Projection, y: Tensor, hidden: Tensor) -> None: ...

    def rotate(self, done: Projection, y: Tensor, to: Placement) -> None: ...

    def feed(self, x: Tensor, following: Projection) -> Input: ...

    def activate(self, done: Projection, y: Tensor, following: Projection) -> Input: ...


class SiteAdapters(Protocol):
    """One step's adapters, for joints that fuse nothing."""

    def renormalize(self, site: Site, hidden: Tensor, eps: float, x: Tensor) -> None:
        """Rewrite the rows of x whose adapter replaces the norm before the site."""

    def shrink(self, site: Site, x: Tensor) -> None:
        """Take the site's input, before it is quantized."""

    def finish(self, site: Site, y: Tensor) -> None:
        """Make y gain·(y + scale·B·A·x) + bias, in place."""

    def normalize_output(self, site: Site, y: Tensor, norm: OutputNorm, start: int) -> None:
        """In place. A row whose adapter has a norm vector at the site takes the weights from `start` in that."""

    def adapt_expert(self, first: int, product: int, expert: int, tokens: list[int], x: Tensor, y: Tensor) -> None:
        """A `reference.Adapt`, for the experts whose gate-up is the site `first`."""

    def latent(self) -> LatentJoints: ...


class BaseJoints:
    """For a step with no adapters."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels

    def add_norm(self, done: Projection | None, y: Tensor, hidden: Tensor, following: Projection) -> Input:
        assert following.norm
        return self._kernels.add_norm(y, hidden, following.norm, following.fp8)

    def add(self, done: Projection, y: Tensor, hidden: Tensor) -> None:
        hidden.add_(y)

    def rotate(self, done: Projection, y: Tensor, to: Placement) -> None:
        self._kernels.rotate(y, to)

    def feed(self, x: Tensor, following: Projection) -> Input:
        return self._kernels.quantize(x) if following.fp8 else Input(x)

    def activate(self, done: Projection, y: Tensor, following: Projection) -> Input:
        return self._kernels.activate(y, following.fp8)


class UnfusedJoints:
    """The base's kernels, with `shrink` before each product and `finish` after it."""

    def __init__(self, kernels: Kernels, adapters: SiteAdapters) -> None:
        self._kernels = kernels
        self._adapters = adapters

    def add_norm(self, done: Projection | None, y: Tensor, hidden: Tensor, following: Projection) -> Input:
        assert following.norm
        if done:
            self._adapters.finish(done.site, y)
        x = self._kernels.add_norm(y, hidden, following.norm, False).values
        self._adapters.renormalize(following.site, hidden, following.norm.eps, x)
        return self.feed(x, following)

    def add(self, done: Projection, y: Tensor, hidden: Tensor) -> None:
        self._adapters.finish(done.site, y)
        hidden.add_(y)

    def rotate(self, done: Projection, y: Tensor, to: Placement) -> None:
        self._adapters.finish(done.site, y)
        self._kernels.rotate(y, to)

    def feed(self, x: Tensor, following: Projection) -> Input:
        self._adapters.shrink(following.site, x)
        return self._kernels.quantize(x) if following.fp8 else Input(x)

    def activate(self, done: Projection, y: Tensor, following: Projection) -> Input:
        self._adapters.finish(done.site, y)
        return self.feed(self._kernels.activate(y, False).values, following)

    def settle(self, done: Projection, y: Tensor, norm: OutputNorm | None) -> None:
        self._adapters.finish(done.site, y)
        if norm:
            self.normalize(done.site, done.site.inputs, y, norm)

    def normalize(self, site: Site, start: int, y: Tensor, norm: OutputNorm) -> None:
        self._adapters.normalize_output(site, y, norm, start)

    def latent(self) -> LatentJoints:
        return self._adapters.latent()

    def mix(self, mixture: Mixture, x: Tensor, seen: Tensor) -> Tensor:
        logits = mixture.router.multiply(Input(seen), self._kernels)
        self._adapters.finish(mixture.router.site, logits)
        adapt = partial(self._adapters.adapt_expert, mixture.router.site.index + 1)
        return reference.mix(x, reference.route(logits, mixture.routing), mixture.weights, adapt)
