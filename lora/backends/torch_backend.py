"""The torch backend: a loop over the step's adapters. The CPU path, and the reference for the other two."""

from bisect import bisect_left
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from loramux.base_model.linear import FusedMoE, Linear
from loramux.base_model.ops import LayerOps
from loramux.base_model.specs.linear import LinearSpec
from loramux.kernels.elementwise.reference import normalize_output, rms_norm
from loramux.kernels.mla import reference
from loramux.kernels.mla.reference import MLAWeights
from loramux.kernels.moe.operands import ExpertWeights, Routes
from loramux.kernels.moe.reference import route, run_experts
from loramux.kernels.operands import Activation, HeadLayout, Input, Norm, OutputNorm, Product, QkvTarget
from loramux.kernels.ops import Kernels
from loramux.lora.adapter import LinearUpdate
from loramux.lora.backends.backend import Segment


class TorchLoraOps(LayerOps):
    """The base's kernels, with a shrink before each GEMM and an expand after it. Nothing is fused."""

    def __init__(self, kernels: Kernels, segments: list[Segment]) -> None:
        super().__init__(kernels)
        self._adapters = [
            (slice(start, end), resident.adapter.updates) for start, end, resident in segments if resident
        ]
        self._shrunk: list[Tensor] = []

    def _updates(self, linear: int) -> list[tuple[slice, LinearUpdate]]:
        return [(rows, updates[linear]) for rows, updates in self._adapters if linear in updates]

    def shrink(self, spec: LinearSpec, x: Tensor) -> None:
        """Keep A·x."""
        pairs = ((rows, pair) for rows, update in self._updates(spec.index) for pair in update.pairs if pair)
        self._shrunk = [functional.linear(x[rows], pair.a) for rows, pair in pairs]

    def expand(self, spec: LinearSpec, y: Tensor) -> None:
        """Add scale·B·A·x to y."""
        shrunk, parts = iter(self._shrunk), y.split_with_sizes(spec.widths, 1)
        for rows, update in self._updates(spec.index):
            for pair, part in zip(update.pairs, parts, strict=True):
                if pair:
                    part[rows].addmm_(next(shrunk), pair.b.T, alpha=pair.scale)

    def input_for(self, x: Tensor, next: Linear) -> Input:
        self.shrink(next.spec, x)
        return super().input_for(x, next)

    def finish(self, prev: Linear | None, y: Product) -> Tensor:
        y = self.kernels.scaled(y)
        if prev is None:
            return y
        self.expand(prev.spec, y)
        for rows, update in self._updates(prev.spec.index):
            if update.gain is not None:
                y[rows] *= update.gain
            if update.bias is not None:
                y[rows] += update.bias
        return self.normalize(prev.spec, y, prev.output_norm) if prev.output_norm else y

    def add_norm(self, prev: Linear | None, y: Product, hidden: Tensor, next: Linear) -> Input:
        assert next.norm
        x = self.kernels.add_norm(self.finish(prev, y), None, hidden, next.norm, False).values
        for rows, update in self._updates(next.spec.index):
            if update.norm is not None:
                x[rows] = rms_norm(hidden[rows], Norm(update.norm[: next.spec.inputs], next.norm.eps))
        return self.input_for(x, next)

    def rope(self, prev: Linear, y: Product, heads: HeadLayout, to: QkvTarget) -> None:
        self.kernels.rope(self.finish(prev, y), None, heads, to)

    def activate(self, prev: Linear, y: Product, activation: Activation, next: Linear) -> Input:
        return self.input_for(self.kernels.activate(self.finish(prev, y), activation, False).values, next)

    def normalize(self, spec: LinearSpec, x: Tensor, norm: OutputNorm) -> Tensor:
        done = 0
        for rows, update in self._updates(spec.index):
            if update.norm is not None:
                normalize_output(x[done : rows.start], norm)
                own = update.norm[norm.start : norm.start + norm.weight.numel()].view_as(norm.weight)
                normalize_output(x[rows], norm._replace(weight=own))
                done = rows.stop
        normalize_output(x[done:], norm)
        return x

    def moe(self, moe: FusedMoE, x: Tensor, router_input: Tensor) -> Tensor:
        routes = route(self.finish(moe.router, moe.router.matmul(Input(router_input))), moe.experts.routing)
        return run_experts(x, routes, moe.experts.weights, partial(self.adapt_expert, moe.router.spec.index + 1))

    def experts(self, gate_up: LinearSpec, x: Tensor, routes: Routes, weights: ExpertWeights) -> Tensor:
        return run_experts(x, routes, weights, partial(self.adapt_expert, gate_up.index))

    def adapt_expert(self, first: int, gemm: int, expert: int, tokens: list[int], x: Tensor, y: Tensor) -> None:
        """A `moe.reference.Adapt`, for the experts whose gate-up is the linear layer `first`."""
        for segment, update in self._updates(first + gemm):
            rows = slice(bisect_left(tokens, segment.start), bisect_left(tokens, segment.stop))
            for pair, part in zip(update.pairs, y[rows].chunk(len(update.pairs), 1), strict=True):
                if pair and len(part):
                    part.addmm_(functional.linear(x[rows], pair.a[expert]), pair.b[expert].T, alpha=pair.scale)

    def mla_compress(self, prev: Linear, y: Product, mla: MLAWeights, to: QkvTarget) -> Tensor:
        y = self.finish(prev, y)
        queries = reference.compress(y, mla, to)
        for rows, updates in self._adapters:
            query_norm = mla.query_norm and _own_norm(mla.query_norm, updates.get(mla.linear - 1))
            norm = _own_norm(mla.norm, updates.get(mla.linear))
            if norm is not mla.norm or query_norm is not mla.query_norm:
                target = to._replace(positions=to.positions[rows], slots=to.slots[rows])
                queries[rows] = reference.compress(y[rows], mla._replace(query_norm=query_norm, norm=norm), target)
        return queries

    def mla_absorb(self, prev: Linear | None, queries: Product, mla: MLAWeights, to: QkvTarget) -> None:
        """`kernels.mla.fused` says how an adapter is absorbed."""
        (heads, rank, width), updates = mla.keys.shape, self._updates(mla.linear)
        queries = self.finish(prev, queries)
        unrotated = queries.unflatten(1, (heads, -1))[..., :width]
        for rows, update in updates:
            if update.gain is not None:
                unrotated[rows] *= update.gain.view(heads, -1)[:, :width]
        reference.absorb(queries, mla, to)
        for rows, update in updates:
            if pair := update.pairs[0]:
                shrunk = torch.einsum("thk,hkr->thr", unrotated[rows], pair.b.unflatten(0, (heads, -1))[:, :width])
                to.queries[rows, :, :rank].add_(shrunk @ pair.a, alpha=pair.scale)

    def mla_emit(self, attended: Tensor, mla: MLAWeights) -> Tensor:
        heads, _, skip = mla.keys.shape
        out = reference.emit(attended, mla)
        for rows, update in self._updates(mla.linear):
            own = out[rows].unflatten(1, (heads, -1))
            if pair := update.pairs[0]:
                b = pair.b.unflatten(0, (heads, -1))[:, skip:]
                own.add_(torch.einsum("thr,hvr->thv", attended[rows] @ pair.a.T, b), alpha=pair.scale)
            if update.gain is not None:
                own *= update.gain.view(heads, -1)[:, skip:]
            if update.bias is not None:
                own += update.bias.view(heads, -1)[:, skip:]
        return out


def _own_norm(norm: Norm, update: LinearUpdate | None) -> Norm:
    return norm if update is None or update.norm is None else Norm(update.norm, norm.eps)


class TorchBackend:
    """`--lora-backend torch`."""

    capturable = False

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels

    def prepare(self, segments: list[Segment], tokens: int) -> TorchLoraOps:
        return TorchLoraOps(self._kernels, segments)
