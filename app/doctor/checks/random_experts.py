"""One random mixture of experts in any form, adapters for it, and the ways to run it. The benchmarks time it too."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from loramux.app.doctor.checks.random_adapters import Mix, no_matmul, place, segments_of
from loramux.app.doctor.checks.random_weights import random_stack
from loramux.base_model.linear import FusedMoE, Linear
from loramux.base_model.specs.linear import LinearSpec, Slice
from loramux.kernels.moe import fused, reference
from loramux.kernels.moe.operands import Experts, ExpertWeights, Routing, Stack
from loramux.kernels.moe.tuning import MoETiling
from loramux.kernels.operands import Activation
from loramux.kernels.ops import Kernels
from loramux.lora.adapter import Adapter, LinearUpdate, Pair
from loramux.lora.backends.backend import Capacity, Segment
from loramux.lora.backends.torch_backend import TorchLoraOps
from loramux.lora.backends.triton_backend import TritonBackend


class MoESizes(NamedTuple):
    hidden: int
    width: int
    experts: int
    top: int
    activation: Activation = "silu"
    biases: bool = False


class PairRanks(NamedTuple):
    """Of an adapter's pairs, where 0 is none."""

    router: int
    gate: int
    up: int | None  # None: it shares the gate's A
    down: int
    common: bool = False  # as Tinker's: all experts have the same A for gate and for up, and the same B for down


class MoERig:
    """A mix names an adapter by its index in `ranks`. `forms` are one for gate-up and down, or one each."""

    def __init__(
        self, shape: MoESizes, forms: str | Sequence[str], ranks: Iterable[PairRanks], tokens: int,
        device: torch.device, dtype: torch.dtype, **routing: Any,
    ) -> None:  # fmt: skip
        hidden, width, experts, top, activation, biases = self.shape = shape
        self.device, self.dtype = device, dtype
        self.linear_specs = [
            LinearSpec(0, "router", hidden, (Slice("router", experts),), False),
            LinearSpec(1, "gate_up", hidden, (Slice("gate", width), Slice("up", width)), False, experts=experts),
            LinearSpec(2, "down", width, (Slice("down", hidden),), False, experts=experts),
        ]

        def bias(outputs: int) -> Tensor | None:
            return torch.randn(experts * outputs, dtype=dtype) if biases else None

        def stack(form: str, outputs: int, inputs: int) -> Stack:
            return random_stack(form, experts, outputs, inputs, dtype)._replace(bias=bias(outputs))

        with device:
            *first, last = [forms] * 2 if isinstance(forms, str) else forms
            gate_up = tuple(stack(form, 2 * width // len(first), hidden) for form in first)
            weights = ExpertWeights(gate_up, (stack(last, hidden, width),), activation)
            router = torch.randn(experts, hidden, dtype=dtype) * hidden**-0.5
            adapters = [self._adapter(each) for each in ranks]
            router_bias = bias(1)
        self.moe = FusedMoE(
            Linear(self.linear_specs[0], no_matmul), Experts(router, router_bias, Routing(top, **routing), weights)
        )
        arena, self.residents = place(dict(enumerate(adapters)), self.linear_specs, dtype, device)
        self.backend = TritonBackend(arena, Capacity(tokens + 4, tokens, 128))

    def _adapter(self, ranks: PairRanks) -> Adapter:
        def pair(spec: LinearSpec, rank: int | None) -> Pair | None:
            if not rank:
                return None
            lead = (spec.experts,) if spec.experts else ()
            a, b = torch.randn(*lead, rank, spec.inputs), torch.randn(*lead, spec.widths[0], rank)
            a, b = a * spec.inputs**-0.5, b * rank**-0.5
            if ranks.common and spec.experts:
                a, b = (a, b[:1].expand_as(b)) if spec.kind == "down" else (a[:1].expand_as(a), b)
            return Pair(a, b, 0.5 + 1 / rank)

        router, gate_up, down = self.linear_specs
        gate = pair(gate_up, ranks.gate)
        up = replace(gate, b=gate.b.flip(1)) if gate and ranks.up is None else pair(gate_up, ranks.up)
        pairs = [(pair(router, ranks.router),), (gate, up), (pair(down, ranks.down),)]
        return Adapter({index: LinearUpdate(own) for index, own in enumerate(pairs) if any(own)})

    def normal(self, tokens: int) -> Tensor:
        return torch.randn(tokens, self.shape.hidden, dtype=self.dtype, device=self.device)

    def segments(self, mix: Mix) -> list[Segment]:
        return segments_of(mix, self.residents)

    def base(self, x: Tensor, tiling: MoETiling | None = None) -> Tensor:
        return fused.fused_moe(x, x, self.moe.experts, tiling=tiling)

    def adapted(self, x: Tensor, mix: Mix) -> Callable[..., Tensor]:
        """Stages the mix, and returns a function that runs it."""
        ops = self.backend.prepare(self.segments(mix), len(x))
        return lambda *_: ops.moe(self.moe, x, x)

    def logits(self, x: Tensor, mix: Mix = ()) -> Tensor:
        """In float32, as the kernels have them."""
        router, bias, *_ = self.moe.experts
        logits = x.float() @ router.float().T + (0 if bias is None else bias)
        for start, end, resident in self.segments(mix):
            if resident and 0 in resident.adapter.updates and (pair := resident.adapter.updates[0].pairs[0]):
                logits[start:end] += pair.scale * x[start:end].float() @ pair.a.float().T @ pair.b.float().T
        return logits

    def expected(self, x: Tensor, mix: Mix = ()) -> Tensor:
        experts, ops = self.moe.experts, TorchLoraOps(Kernels(), self.segments(mix))
        routes = reference.route(self.logits(x, mix), experts.routing)
        return reference.run_experts(x, routes, experts.weights, partial(ops.adapt_expert, 1))
