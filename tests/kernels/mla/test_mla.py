"""The Triton kernels of MLA against the torch ones. On a GPU, at DeepSeek's widths."""

import math
import random
from dataclasses import replace
from itertools import groupby

import pytest
import torch

pytest.importorskip("triton", reason="Triton has no build for this platform")

from loramux.base_model.linear import Linear
from loramux.base_model.models.deepseek import MLASpec
from loramux.base_model.ops import LayerOps
from loramux.base_model.specs.layers import RopeSpec
from loramux.kernels.mla import fused as kernels
from loramux.kernels.mla.reference import MLAWeights
from loramux.kernels.operands import Norm, QkvTarget
from loramux.kernels.ops import Kernels, select_kernels, triton_kernels
from loramux.lora.adapter import Adapter, LinearUpdate, Pair
from loramux.lora.backends.backend import Capacity, Segment
from loramux.lora.backends.torch_backend import TorchBackend
from loramux.lora.backends.triton_backend import TritonBackend
from tests.support.kernels.arena import place, segments_of
from tests.support.kernels.lora_layers import few_thread_blocks  # noqa: F401
from tests.support.kernels.numerics import DEVICE, DTYPE, assert_near, normal

REAL = DEVICE.type == "cuda"
LITE = MLASpec("at", 64, "norm", 16, None, 512, 128, 128, RopeSpec(64, {}), True, 1.0, False)
FULL = replace(LITE, query_rank=1536, heads=128)
SMALL = replace(LITE, heads=2, rank=64, key_width=32, value_width=16, rope=RopeSpec(16, {}))
CASES = {
    "no query latent": (LITE, 50) if REAL else (SMALL, 19),
    "query latent, many rows": (FULL, 300) if REAL else (replace(SMALL, query_rank=48, interleaved=False), 7),
}
if REAL:
    CASES["the largest blocks"] = LITE, 1100


class RandomLayer:
    def __init__(self, layer_spec, tokens):
        self.layer_spec, self.tokens = layer_spec, tokens
        self.linear_specs = [replace(spec, index=n) for n, spec in enumerate(layer_spec.linear_specs())]
        self.first, *second = (Linear(spec, None) for spec in self.linear_specs[:-2])
        self.second = second[0] if second else None
        query_norm = Norm(normal(layer_spec.query_rank), 1e-6) if second else None
        keys = normal(layer_spec.heads, layer_spec.rank, layer_spec.key_width) * layer_spec.rank**-0.5
        values = normal(layer_spec.heads, layer_spec.value_width, layer_spec.rank) * layer_spec.rank**-0.5
        norm = Norm(normal(layer_spec.rank), 1e-6)
        self.mla = MLAWeights(self.linear_specs[-2].index, query_norm, norm, keys, values, layer_spec.interleaved)

    def run(self, ops):
        """Each operation gets the same inputs, whatever the one before it gave."""
        torch.manual_seed(1)
        layer_spec, tokens, width = self.layer_spec, self.tokens, self.layer_spec.rank + self.layer_spec.rope.dim
        rows, cos_sin = (
            torch.arange(tokens, dtype=torch.int32, device=DEVICE),
            normal(tokens, layer_spec.rope.dim).float(),
        )
        cache = normal(1, tokens // 16 + 2, 16, width)
        to = QkvTarget(cos_sin, rows.flip(0), rows + 3, normal(tokens, layer_spec.heads, width), cache)
        ops.input_for(normal(tokens, layer_spec.hidden), self.first)
        compressed = ops.mla_compress(self.first, normal(tokens, self.first.spec.outputs), self.mla, to).clone()
        if self.second:
            ops.input_for(normal(tokens, layer_spec.query_rank), self.second)
        ops.mla_absorb(
            self.second, normal(tokens, layer_spec.heads * (layer_spec.key_width + layer_spec.rope.dim)), self.mla, to
        )
        emitted = ops.mla_emit(normal(tokens, layer_spec.heads, layer_spec.rank), self.mla)
        return compressed, to.cache.flatten(0, 2), *to.queries.split([layer_spec.rank, layer_spec.rope.dim], 2), emitted

    def adapter(self, rank, extras=False, absorbed=True):
        def update(spec):
            a = torch.randn(rank, spec.inputs) * spec.inputs**-0.5
            pairs = tuple(Pair(a, torch.randn(width, rank) * rank**-0.5, 0.7 + rank / 100) for width in spec.widths)
            vectors = torch.rand(spec.outputs) + 0.5, torch.randn(spec.outputs), torch.randn(spec.inputs)
            return LinearUpdate(pairs, *vectors * extras)

        return Adapter({spec.index: update(spec) for spec in self.linear_specs[: -1 if absorbed else -2]})

    def mixed(self):
        """An arena, and runs in which adapters of odd ranks alternate with the base."""
        adapters = [self.adapter(1), self.adapter(16, extras=True), self.adapter(70), self.adapter(8, absorbed=False)]
        arena, residents = place(dict(enumerate(adapters)), self.linear_specs, DTYPE, DEVICE)
        owners = [1, 1, None, 2, 3, 0, 1, *random.Random(0).choices([0, 1, 1, 1, 2, 3, None], k=self.tokens - 7)]
        return arena, segments_of([(len(list(run)), name) for name, run in groupby(owners)], residents)


@pytest.mark.usefixtures("few_thread_blocks")
@pytest.mark.parametrize("case", CASES)
def test_with_and_without_adapters(monkeypatch, case):
    torch.manual_seed(0)
    layer = RandomLayer(*CASES[case])
    if not REAL and layer.second:
        for name in "ABSORBING", "EMITTING":
            monkeypatch.setattr(kernels, name, {math.inf: kernels.MANY._replace(outputs=32, step=16)})
    for found, expected in zip(layer.run(LayerOps(triton_kernels())), layer.run(LayerOps(Kernels())), strict=True):
        assert_near(found, expected)
    arena, segments = layer.mixed()
    backends = TritonBackend(arena, Capacity(2048, 2048, 72)), TorchBackend(select_kernels(DEVICE))
    none_absorbed = [segments[3]._replace(start=0, end=2), Segment(2, layer.tokens, None)]
    for step in segments, none_absorbed:
        for ours, theirs in zip(*(layer.run(each.prepare(step, layer.tokens)) for each in backends), strict=True):
            assert_near(ours, theirs, roundings=2)
