"""Random operands of a model's shape, the mixes of adapters to time them on, and a timer."""

import random
from collections import Counter
from itertools import accumulate, pairwise
from types import SimpleNamespace
from typing import NamedTuple

import torch

from loramux.base_model.sites import list_sites
from loramux.kernels import rows
from loramux.kernels.expand import expand_activate, expand_add, expand_rotate
from loramux.kernels.operands import Norm, Placement
from loramux.kernels.shrink import shrink
from loramux.lora.adapter import Adapter, Pair, SiteUpdate
from loramux.lora.backends.backend import Capacity, Rows
from loramux.lora.backends.fused import FusedBackend
from loramux.lora.packed import pack, packed_size, read_layout

DTYPE = torch.bfloat16


class Shape(NamedTuple):
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int


LLAMA_8B = Shape(4096, 14336, 32, 8, 128)
RANKS = [16] * 64 + [8] * 8 + [32] * 8 + [64] * 8
_zipf = Counter(random.Random(0).choices(range(64), [1 / n for n in range(1, 65)], k=256))
MIXES = {  # (rows, index into RANKS)
    "solo": [(1, 0)],
    "one": [(64, 0)],
    "eight": [(8, n) for n in range(8)],
    "distinct": [(1, n) for n in range(64)],
    "ranks": [(2, n) for n in range(56, 88)],
    "crowd": [(count, n) for n, count in _zipf.items()],
    "eight+prompt": [(8, n) for n in range(8)] + [(512, 0)],
    "distinct+prompt": [(1, n) for n in range(63)] + [(513, 63)],
    "prefill": [(4096, 0), (4096, 1)],
}


def tokens_of(mix):
    return sum(count for count, _ in mix)


class Rig:
    """Every layer has its own adapter weights, so that a pass over the layers finds none in the cache."""

    def __init__(self, shape, layers, ranks, tokens, device, fp8=True):
        self.layers, self.device, self.fp8 = layers, device, fp8
        self.sites = list_sites(SimpleNamespace(**shape._asdict(), layers=layers, attention_bias=False, mlp_bias=False))
        packed = {rank: self._pack(rank) for rank in set(ranks)}
        offsets = accumulate([0] + [len(packed[rank][0]) for rank in ranks[:-1]])
        self.residents = [SimpleNamespace(offset=o, layout=packed[r][1]) for o, r in zip(offsets, ranks, strict=True)]
        arena = torch.cat([packed[rank][0] for rank in ranks])
        self.backend = FusedBackend(None, arena, Capacity(max(tokens, 1024), 512, 1024))
        self.hidden, self.norm = self.normal(tokens, shape.hidden), Norm(self.normal(shape.hidden), 1e-5)
        self.inputs = [self.normal(tokens, site.inputs) for site in self.sites[:4]]
        self.products = [self.normal(tokens, site.outputs) for site in self.sites[:4]]
        places = torch.arange(tokens, dtype=torch.int32, device=device)
        queries = self.normal(tokens, shape.heads, shape.head_dim)
        cache = self.normal(2, -(-tokens // 16), 16, shape.kv_heads, shape.head_dim)
        self.placement = Placement(self.normal(tokens, shape.head_dim).float(), places, places, queries, cache)

    def normal(self, *shape):
        return torch.randn(shape, dtype=DTYPE, device=self.device)

    def _pack(self, rank):
        pairs = [
            tuple(Pair(torch.randn(rank, site.inputs) / 50, torch.randn(w, rank) / 50, 2.0) for w in site.widths)
            for site in self.sites[:4]
        ]
        adapter = Adapter({site.index: SiteUpdate(pairs[site.index % 4]) for site in self.sites})
        host = torch.zeros(-(-packed_size(adapter, self.sites, DTYPE) // 256) * 256, dtype=torch.uint8)
        pack(adapter, self.sites, DTYPE, host)
        return host.to(self.device), read_layout(host, self.sites)

    def runs(self, mix):
        ends = accumulate(count for count, _ in mix)
        return [Rows(end - count, end, self.residents[n]) for (count, n), end in zip(mix, ends, strict=True)]

    def adapter_kernels(self, mix, tiling):
        """By name, a function that launches the kernel for a layer."""
        tokens, launches = tokens_of(mix), tiling.launches
        space = self.backend.plan(self.runs(mix), tokens, tiling)
        hidden, y = self.hidden[:tokens], [product[:tokens] for product in self.products]

        def shrinks(name, n, norm, quantized):
            x = self.inputs[n][:tokens]
            out = rows.new_input(x, x.shape[1], self.fp8) if norm or (quantized and self.fp8) else None
            return lambda layer: shrink(space, 4 * layer + n, len(self.sites[n].slices), x, norm, out, launches[name])

        return {
            "shrink_qkv": shrinks("shrink_qkv", 0, self.norm, True),
            "rotate": lambda layer: expand_rotate(space, 4 * layer, y[0], self.placement, launches["rotate"]),
            "shrink_out": shrinks("shrink_out", 1, None, False),
            "add": lambda n: expand_add(space, 4 * n + 1, y[1], hidden, 4 * n + 2, self.norm.weight, launches["add"]),
            "shrink_gate_up": shrinks("shrink_gate_up", 2, self.norm, True),
            "activate": lambda layer: expand_activate(space, 4 * layer + 2, y[2], launches["activate"]),
            "shrink_down": shrinks("shrink_down", 3, None, True),
        }


class Timer:
    """Makes a stream of its own the current one, as the default stream cannot be captured."""

    def __init__(self):
        torch.cuda.synchronize()
        torch.cuda.set_stream(torch.cuda.Stream())
        self._graph = None  # the last one keeps the memory pool that all share

    def microseconds(self, launch, count, repeats=5):
        """The median time of one of `launch(0)` … `launch(count - 1)`, replayed as a CUDA graph."""
        launch(0)
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self._graph and self._graph.pool())
        for n in range(count):
            launch(n)
        graph.capture_end()
        self._graph = graph
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
        for mark in marks:
            graph.replay()
            mark.record()
        marks[-1].synchronize()
        return sorted(a.elapsed_time(b) for a, b in pairwise(marks))[repeats // 2] * 1e3 / count
