"""The kernels around latent attention, with and without adapters. On a GPU, at DeepSeek's widths."""

import random
from dataclasses import replace
from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from loramux.app.doctor.checks.numerics import DEVICE, DTYPE, ON_GPU, Checks, assert_near, normal
from loramux.app.doctor.checks.random_adapters import no_matmul, place, segments_of
from loramux.base_model.linear import Linear
from loramux.base_model.models.deepseek import MLASpec
from loramux.base_model.ops import LayerOps
from loramux.base_model.specs.layers import RopeSpec
from loramux.base_model.specs.linear import LinearSpec
from loramux.kernels.mla.reference import MLAWeights
from loramux.kernels.operands import Norm, QkvTarget
from loramux.kernels.ops import Kernels, select_kernels, triton_kernels
from loramux.lora.adapter import Adapter, LinearUpdate, Pair
from loramux.lora.backends.backend import Capacity, Segment
from loramux.lora.backends.torch_backend import TorchBackend
from loramux.lora.backends.triton_backend import TritonBackend

LITE = MLASpec("at", 64, "norm", 16, None, 512, 128, 128, RopeSpec(64, {}), True, 1.0, False)
FULL = replace(LITE, query_rank=1536, heads=128)
SMALL = replace(LITE, heads=2, rank=64, key_width=32, value_width=16, rope=RopeSpec(16, {}))
FLASH = replace(LITE, query_rank=768, heads=20, key_width=192, value_width=256)  # GLM-4.7-Flash
ODD = replace(SMALL, heads=1, rank=32, key_width=48)


class RandomMLA:
    """One layer's weights, and a step of so many tokens."""

    def __init__(self, spec: MLASpec, tokens: int) -> None:
        self.spec, self.tokens = spec, tokens
        self.linear_specs = [replace(each, index=n) for n, each in enumerate(spec.linear_specs())]
        self.first, *second = (Linear(each, no_matmul) for each in self.linear_specs[:-2])
        self.second = second[0] if second else None
        query_norm = Norm(normal(spec.query_rank), 1e-6) if spec.query_rank else None
        keys = normal(spec.heads, spec.rank, spec.key_width) * spec.rank**-0.5
        values = normal(spec.heads, spec.value_width, spec.rank) * spec.rank**-0.5
        norm = Norm(normal(spec.rank), 1e-6)
        self.mla = MLAWeights(self.linear_specs[-2].index, query_norm, norm, keys, values, spec.interleaved)

    def run(self, ops: LayerOps) -> list[Tensor]:
        """Each operation gets the same inputs, whatever the one before it gave."""
        torch.manual_seed(1)
        spec, tokens, width = self.spec, self.tokens, self.spec.rank + self.spec.rope.dim
        rows, cos_sin = torch.arange(tokens, dtype=torch.int32, device=DEVICE), normal(tokens, spec.rope.dim).float()
        cache = normal(1, tokens // 16 + 2, 16, width)
        to = QkvTarget(cos_sin, rows.flip(0), rows + 3, normal(tokens, spec.heads + 1, width)[:, :-1], cache)
        ops.input_for(normal(tokens, spec.hidden), self.first)
        compressed = ops.mla_compress(self.first, normal(tokens, self.first.spec.outputs), self.mla, to).clone()
        if self.second:
            ops.input_for(normal(tokens, self.second.spec.inputs), self.second)
        ops.mla_absorb(self.second, normal(tokens, spec.heads * (spec.key_width + spec.rope.dim)), self.mla, to)
        emitted = ops.mla_emit(normal(tokens, spec.heads + 1, spec.rank)[:, :-1], self.mla)
        return [compressed, to.cache.flatten(0, 2), *to.queries.split([spec.rank, spec.rope.dim], 2), emitted]

    def adapter(self, rank: int, extras: bool = False, absorbed: bool = True) -> Adapter:
        def update(spec: LinearSpec) -> LinearUpdate:
            a = torch.randn(rank, spec.inputs) * spec.inputs**-0.5
            pairs = tuple(Pair(a, torch.randn(width, rank) * rank**-0.5, 0.7 + rank / 100) for width in spec.widths)
            vectors = torch.rand(spec.outputs) + 0.5, torch.randn(spec.outputs), torch.randn(spec.inputs)
            return LinearUpdate(pairs, *vectors) if extras else LinearUpdate(pairs)

        return Adapter({spec.index: update(spec) for spec in self.linear_specs[: -1 if absorbed else -2]})

    def mixed(self) -> tuple[Tensor, list[Segment]]:
        """An arena, and runs in which adapters of odd ranks alternate with the base."""
        adapters = [self.adapter(1), self.adapter(16, extras=True), self.adapter(70), self.adapter(8, absorbed=False)]
        arena, residents = place(dict(enumerate(adapters)), self.linear_specs, DTYPE, DEVICE)
        owners = [1, 1, None, 2, 3, 0, 1, *random.Random(0).choices([0, 1, 1, 1, 2, 3, None], k=self.tokens - 7)]
        return arena, segments_of([(len(list(run)), name) for name, run in groupby(owners)], residents)


def check_mla(spec: MLASpec, tokens: int) -> None:
    torch.manual_seed(0)
    layer = RandomMLA(spec, tokens)
    for found, expected in zip(layer.run(LayerOps(triton_kernels())), layer.run(LayerOps(Kernels())), strict=True):
        assert_near(found, expected)
    arena, segments = layer.mixed()
    ours, theirs = TritonBackend(arena, Capacity(2048, 2048, 72)), TorchBackend(select_kernels(DEVICE))
    none_absorbed = [segments[3]._replace(start=0, end=2), Segment(2, tokens, None)]
    for step in segments, none_absorbed:
        results = layer.run(ours.prepare(step, tokens)), layer.run(theirs.prepare(step, tokens))
        for found, expected in zip(*results, strict=True):
            assert_near(found, expected, roundings=2)


CHECKS: Checks = {"MLA: few rows": partial(check_mla, LITE, 50) if ON_GPU else partial(check_mla, SMALL, 19)}
CHECKS["MLA: keys in several steps"] = partial(check_mla, FLASH, 50) if ON_GPU else partial(check_mla, ODD, 8)
if ON_GPU:
    CHECKS["MLA: a latent for the queries"] = partial(check_mla, FULL, 300)
    CHECKS["MLA: many rows"] = partial(check_mla, LITE, 1100)
