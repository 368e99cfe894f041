"""The Triton kernels of MLA against the torch ones. On a GPU, at DeepSeek's widths."""

import math
import random
from dataclasses import replace
from itertools import groupby

import pytest
import torch

pytest.importorskip("triton", reason="Triton has no build for this platform")

from loramux.base_model.families.deepseek import LatentAttention
from loramux.base_model.ops import LayerOps
from loramux.base_model.parts import Rotary
from loramux.base_model.projection import Projection
from loramux.kernels.mla import fused as kernels
from loramux.kernels.mla.reference import MLAWeights
from loramux.kernels.operands import Norm, QkvTarget
from loramux.kernels.ops import Kernels, select_kernels, triton_kernels
from loramux.lora.adapter import Adapter, Pair, SiteUpdate
from loramux.lora.backends.backend import Capacity, Segment
from loramux.lora.backends.torch_backend import TorchBackend
from loramux.lora.backends.triton_backend import TritonBackend
from tests.support.kernels.arena import place, segments_of
from tests.support.kernels.lora_layers import few_thread_blocks  # noqa: F401
from tests.support.kernels.numerics import DEVICE, DTYPE, assert_near, normal

REAL = DEVICE.type == "cuda"
LITE = LatentAttention("at", 64, "norm", 16, None, 512, 128, 128, Rotary(64, {}), True, 1.0, False)
FULL = replace(LITE, query_rank=1536, heads=128)
SMALL = replace(LITE, heads=2, rank=64, key_width=32, value_width=16, rotary=Rotary(16, {}))
CASES = {
    "no query latent": (LITE, 50) if REAL else (SMALL, 19),
    "query latent, many rows": (FULL, 300) if REAL else (replace(SMALL, query_rank=48, interleaved=False), 7),
}
if REAL:
    CASES["the largest blocks"] = LITE, 1100


class Layer:
    def __init__(self, part, tokens):
        self.part, self.tokens = part, tokens
        self.sites = [replace(site, index=n) for n, site in enumerate(part.sites())]
        self.first, *second = (Projection(site, None) for site in self.sites[:-2])
        self.second = second[0] if second else None
        query_norm = Norm(normal(part.query_rank), 1e-6) if second else None
        keys = normal(part.heads, part.rank, part.key_width) * part.rank**-0.5
        values = normal(part.heads, part.value_width, part.rank) * part.rank**-0.5
        norm = Norm(normal(part.rank), 1e-6)
        self.latent = MLAWeights(self.sites[-2].index, query_norm, norm, keys, values, part.interleaved)

    def run(self, ops):
        """Each operation gets the same inputs, whatever the one before it gave."""
        torch.manual_seed(1)
        part, tokens, width = self.part, self.tokens, self.part.rank + self.part.rotary.dim
        rows, angles = torch.arange(tokens, dtype=torch.int32, device=DEVICE), normal(tokens, part.rotary.dim).float()
        cache = normal(1, tokens // 16 + 2, 16, width)
        to = QkvTarget(angles, rows.flip(0), rows + 3, normal(tokens, part.heads, width), cache)
        ops.input_for(normal(tokens, part.hidden), self.first)
        compressed = ops.mla_compress(self.first, normal(tokens, self.first.site.outputs), self.latent, to).clone()
        if self.second:
            ops.input_for(normal(tokens, part.query_rank), self.second)
        ops.mla_absorb(self.second, normal(tokens, part.heads * (part.key_width + part.rotary.dim)), self.latent, to)
        emitted = ops.mla_emit(normal(tokens, part.heads, part.rank), self.latent)
        return compressed, to.cache.flatten(0, 2), *to.queries.split([part.rank, part.rotary.dim], 2), emitted

    def adapter(self, rank, extras=False, absorbed=True):
        def update(site):
            a = torch.randn(rank, site.inputs) * site.inputs**-0.5
            pairs = tuple(Pair(a, torch.randn(width, rank) * rank**-0.5, 0.7 + rank / 100) for width in site.widths)
            vectors = torch.rand(site.outputs) + 0.5, torch.randn(site.outputs), torch.randn(site.inputs)
            return SiteUpdate(pairs, *vectors * extras)

        return Adapter({site.index: update(site) for site in self.sites[: -1 if absorbed else -2]})

    def mixed(self):
        """An arena, and runs in which adapters of odd ranks alternate with the base."""
        adapters = [self.adapter(1), self.adapter(16, extras=True), self.adapter(70), self.adapter(8, absorbed=False)]
        arena, residents = place(dict(enumerate(adapters)), self.sites, DTYPE, DEVICE)
        owners = [1, 1, None, 2, 3, 0, 1, *random.Random(0).choices([0, 1, 1, 1, 2, 3, None], k=self.tokens - 7)]
        return arena, segments_of([(len(list(run)), name) for name, run in groupby(owners)], residents)


@pytest.mark.usefixtures("few_thread_blocks")
@pytest.mark.parametrize("case", CASES)
def test_with_and_without_adapters(monkeypatch, case):
    torch.manual_seed(0)
    layer = Layer(*CASES[case])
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
