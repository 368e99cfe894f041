"""One random mixture of experts in any form, adapters for it, and the ways to run it."""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from loramux.base_model.linear import FusedMoE, Linear
from loramux.base_model.specs.linear import LinearSpec, Slice
from loramux.kernels.elementwise.reference import quantize
from loramux.kernels.gemm import packing
from loramux.kernels.gemm.reference import quantize_int8
from loramux.kernels.moe import fused, reference
from loramux.kernels.moe.operands import Experts, ExpertWeights, Routing, Stack
from loramux.kernels.operands import FP8_BLOCK
from loramux.kernels.ops import Kernels
from loramux.lora.adapter import Adapter, LinearUpdate, Pair
from loramux.lora.backends.backend import Capacity
from loramux.lora.backends.torch_backend import TorchLoraOps
from loramux.lora.backends.triton_backend import TritonBackend
from tests.support.kernels.arena import place, segments_of

FORMS = ["16 bits", "fp8", "block fp8", "int8"]
FORMS += [f"packed {code}" for code in ("int4", "int8", "fp8", "fp4", "mxfp4")]
GROUP = 128


class Shape(NamedTuple):
    hidden: int
    width: int
    experts: int
    top: int
    activation: str = "silu"
    biases: bool = False


class Ranks(NamedTuple):
    """Of an adapter's pairs, where 0 is none."""

    router: int
    gate: int
    up: int | None  # None: it shares the gate's A
    down: int


SHAPES = {
    "qwen3-30b": Shape(2048, 768, 128, 8),
    "mixtral-8x7b": Shape(4096, 14336, 8, 2),
    "granite-1b": Shape(1024, 512, 32, 8),
    "glm-4.5-air": Shape(4096, 1408, 128, 8),
    "gpt-oss-20b": Shape(2880, 2880, 32, 4, "clamped", biases=True),
}


def random_stack(form, experts, outputs, inputs, dtype):
    """Its GEMM with normal inputs has values of about 1. "shuffled" is 4-bit, with an order for each expert."""
    rows, size = experts * outputs, inputs**-0.5
    if form == "shuffled":
        orders = torch.rand(experts, inputs).argsort().int()
        return random_stack("packed int4", experts, outputs, inputs, dtype)._replace(orders=orders)
    if form in ("16 bits", "fp8", "int8"):
        values = torch.randn(rows, inputs, dtype=dtype) * size
        rounded = {"16 bits": lambda same: (same, None), "fp8": quantize, "int8": quantize_int8}
        values, scales = rounded[form](values)
        return Stack(values, outputs, scales)
    if form == "block fp8":
        values = torch.randn(rows, inputs, dtype=dtype).to(torch.float8_e4m3fn)
        return Stack(values, outputs, (0.25 + 1.5 * torch.rand(rows // FP8_BLOCK, inputs // FP8_BLOCK)) * size)
    code, scales = form.removeprefix("packed "), (1 + torch.rand(rows, -(-inputs // GROUP))).bfloat16()
    if code == "fp8":
        codes = torch.randn(rows, inputs).to(torch.float8_e4m3fn).view(torch.uint8)
        return Stack(packing.pack(code, codes, scales * size / 1.5, GROUP), outputs)
    limit = 256 if code == "int8" else 16
    codes = torch.randint(limit, (rows, inputs), dtype=torch.uint8)
    if code == "mxfp4":
        exponents = torch.randint(2, (rows, -(-inputs // 32)), dtype=torch.uint8) + (125 + round(math.log2(size)))
        return Stack(packing.pack_mxfp4(codes, exponents), outputs)
    if code == "fp4":
        scales = (1 + torch.rand(rows, inputs // 16)).to(torch.float8_e4m3fn)
        return Stack(packing.pack_fp4(codes, scales, torch.tensor(size / 4)), outputs)
    return Stack(packing.pack(code, codes, scales * (2 * size / limit), GROUP, limit // 2), outputs)


class MoERig:
    """A mix is a list of (rows, index into `ranks` or None). `forms` are one for gate-up and down, or one each."""

    def __init__(self, shape, forms, ranks, tokens, device, dtype, **routing):
        hidden, width, experts, top, activation, biases = self.shape = shape
        self.device, self.dtype = device, dtype
        self.linear_specs = [
            LinearSpec(0, "router", hidden, (Slice("router", experts),), False),
            LinearSpec(1, "gate_up", hidden, (Slice("gate", width), Slice("up", width)), False, experts=experts),
            LinearSpec(2, "down", width, (Slice("down", hidden),), False, experts=experts),
        ]

        def bias(outputs):
            return torch.randn(experts * outputs, dtype=dtype) if biases else None

        def stack(form, outputs, inputs):
            return random_stack(form, experts, outputs, inputs, dtype)._replace(bias=bias(outputs))

        with device:
            *first, last = [forms] * 2 if isinstance(forms, str) else forms
            gate_up = tuple(stack(form, 2 * width // len(first), hidden) for form in first)
            weights = ExpertWeights(gate_up, (stack(last, hidden, width),), activation)
            router = torch.randn(experts, hidden, dtype=dtype) * hidden**-0.5
            adapters = [self._adapter(each) for each in ranks]
            router_bias = bias(1)
        self.moe = FusedMoE(
            Linear(self.linear_specs[0], None), Experts(router, router_bias, Routing(top, **routing), weights)
        )
        arena, self.residents = place(dict(enumerate(adapters)), self.linear_specs, dtype, device)
        self.backend = TritonBackend(arena, Capacity(tokens + 4, tokens, 128))

    def _adapter(self, ranks):
        def pair(spec, rank):
            lead = (spec.experts,) if spec.experts else ()
            a, b = torch.randn(*lead, rank, spec.inputs), torch.randn(*lead, spec.widths[0], rank)
            return Pair(a * spec.inputs**-0.5, b * rank**-0.5, 0.5 + 1 / rank) if rank else None

        router, gate_up, down = self.linear_specs
        gate = pair(gate_up, ranks.gate)
        up = replace(gate, b=gate.b.flip(1)) if ranks.up is None else pair(gate_up, ranks.up)
        pairs = {0: (pair(router, ranks.router),), 1: (gate, up), 2: (pair(down, ranks.down),)}
        return Adapter({index: LinearUpdate(own) for index, own in pairs.items() if any(own)})

    def normal(self, tokens):
        return torch.randn(tokens, self.shape.hidden, dtype=self.dtype, device=self.device)

    def segments(self, mix):
        return segments_of(mix, self.residents)

    def base(self, x, tiling=None):
        return fused.fused_moe(x, x, self.moe.experts, tiling=tiling)

    def adapted(self, x, mix):
        """Stages the mix, and returns a function that runs it."""
        ops = self.backend.prepare(self.segments(mix), len(x))
        return lambda *_: ops.moe(self.moe, x, x)

    def logits(self, x, mix=()):
        """In float32, as the kernels have them."""
        experts = self.moe.experts
        logits = x.float() @ experts.router.float().T + (experts.router_bias if self.shape.biases else 0)
        for start, end, resident in self.segments(mix):
            if resident and 0 in resident.adapter.updates:
                [pair] = resident.adapter.updates[0].pairs
                logits[start:end] += pair.scale * x[start:end].float() @ pair.a.float().T @ pair.b.float().T
        return logits

    def expected(self, x, mix=()):
        experts, ops = self.moe.experts, TorchLoraOps(Kernels(), self.segments(mix))
        routes = reference.route(self.logits(x, mix), experts.routing)
        return reference.run_experts(x, routes, experts.weights, partial(ops.adapt_expert, 1))
