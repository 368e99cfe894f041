"""A few random FP8 layers of a model's shape, adapters for them, the mixes to time them on, and a timer."""

import random
from collections import Counter
from dataclasses import replace
from itertools import accumulate, pairwise
from types import SimpleNamespace
from typing import NamedTuple

import torch

from loramux.app.doctor.checks.random_adapters import segments_of
from loramux.base_model.decoder import Decoder
from loramux.base_model.layers.attention import AttentionLayer
from loramux.base_model.layers.base import ActivationBuffers, ForwardBatch
from loramux.base_model.layers.mlp import MlpLayer
from loramux.base_model.linear import Linear
from loramux.base_model.ops import LayerOps
from loramux.base_model.quantization.weights import Dense, Fp8
from loramux.base_model.specs.layers import AttentionSpec, MlpSpec, RopeSpec
from loramux.kernels.attention.metadata import AttentionShape, CacheView
from loramux.kernels.operands import Norm, OutputNorm
from loramux.kernels.ops import Gemms, triton_kernels
from loramux.lora.adapter import Adapter, LinearUpdate, Pair
from loramux.lora.backends.backend import Capacity
from loramux.lora.backends.triton_backend import TritonBackend
from loramux.lora.memory.packed import pack, packed_size, read_layout

DTYPE = torch.bfloat16


class Shape(NamedTuple):
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    head_norms: bool = False


LLAMA_8B = Shape(4096, 14336, 32, 8, 128)
QWEN3_8B = Shape(4096, 12288, 32, 8, 128, head_norms=True)
RANKS = [16] * 64 + [8] * 8 + [32] * 8 + [64] * 8


def spread(tokens, adapters):
    """(rows, index into RANKS) for tokens dealt to the adapters in turn."""
    return [(count, n) for n, count in Counter(adapters[t % len(adapters)] for t in range(tokens)).items()]


def zipf(tokens):
    drawn = random.Random(0).choices(range(64), [1 / n for n in range(1, 65)], k=tokens)
    return [(count, n) for n, count in Counter(drawn).items()]


MIXES = {
    "solo": [(1, 0)],
    "one": [(64, 0)],
    "eight": spread(64, range(8)),
    "distinct": spread(64, range(64)),
    "ranks": spread(64, range(56, 88)),
    "crowd": zipf(256),
    "eight+prompt": [*spread(64, range(8)), (512, 0)],
    "distinct+prompt": [*spread(63, range(63)), (513, 63)],
    "ranks+prompt": [*spread(64, range(56, 88)), (512, 72)],
    "prefill": [(4096, 0), (4096, 1)],
}


def tokens_of(mix):
    return sum(count for count, _ in mix)


class Rig:
    """Every layer has its own weights, so that a pass over the layers finds none in the cache."""

    def __init__(self, shape, layers, ranks, tokens, device, fp8=True):
        self.device, self.weights = device, []
        self.depth, (hidden, width, *heads, head_norms) = layers, shape
        attention = AttentionSpec("", hidden, "norm", *heads, RopeSpec(shape.head_dim, {}), 1.0, head_norms=head_norms)
        specs = [*attention.linear_specs(), *MlpSpec("", hidden, width, norm="norm").linear_specs()] * layers
        self.linear_specs = [replace(spec, index=n) for n, spec in enumerate(specs)]
        linears, self.layers = [self._linear(spec, fp8) for spec in self.linear_specs], []
        attending = AttentionShape(*heads, None, 1.0, DTYPE, DTYPE)
        for n in range(layers):
            qkv, out, *mlp = linears[4 * n : 4 * n + 4]
            self.layers += [AttentionLayer(attention, n, qkv, out, attending, CacheView()), MlpLayer(*mlp)]
        packed = {rank: self._pack(rank) for rank in set(ranks)}
        offsets = accumulate([0] + [len(packed[rank][0]) for rank in ranks[:-1]])
        self.residents = [SimpleNamespace(offset=o, **packed[r][1]) for o, r in zip(offsets, ranks, strict=True)]
        self.arena = torch.cat([packed[rank][0] for rank in ranks])
        self.backend = TritonBackend(self.arena, Capacity(tokens, 512, 1024))
        places = torch.arange(tokens, dtype=torch.int32, device=device)
        self.batch = ForwardBatch(
            *(self.normal(tokens, shape.hidden) for _ in range(2)),
            places,
            places,
            places,
            places.long(),
            {attention.rope: self.normal(tokens, shape.head_dim).float()},
            {n: self.normal(2, -(-tokens // 16), 16, shape.kv_heads, shape.head_dim) for n in range(layers)},
            ActivationBuffers(self.normal(tokens, 1)),
        )
        base = LayerOps(triton_kernels())
        self.decoder = SimpleNamespace(
            ops=base, layers=self.layers, linear_specs=self.linear_specs, embedding=self.batch.embedded, taps=()
        )
        for name in "queries", "attended":  # made here, as a graph would capture their zeroing
            self.batch.buffer(name, shape.heads, shape.head_dim).normal_()

    def normal(self, *shape):
        if self.device.type == "cpu":  # where kernels are only compiled
            return torch.empty(shape, dtype=DTYPE)
        return torch.randn(shape, dtype=DTYPE, device=self.device)

    def _linear(self, spec, fp8):
        values, scales = self.normal(spec.outputs, spec.inputs), self.normal(spec.outputs).float() / 50
        self.weights.append(weight := Fp8(values.to(torch.float8_e4m3fn), scales) if fp8 else Dense(values))
        matmul = weight.matmul(Gemms(fp8=lambda *operands: self.fp8_gemm(*operands)), None, DTYPE)
        norm, head_norm = Norm(self.normal(spec.inputs), 1e-5) if spec.norm else None, None
        if spec.output_norms:
            width = spec.output_norms[0].width
            head_norm = OutputNorm(self.normal(2, width), 1e-6, tuple(n // width for n in spec.widths[:2]))
        return Linear(spec, matmul, fp8, norm, head_norm)

    def _pack(self, rank):
        pairs = [
            tuple(Pair(torch.randn(rank, spec.inputs) / 50, torch.randn(w, rank) / 50, 2.0) for w in spec.widths)
            for spec in self.linear_specs[:4]
        ]
        adapter = Adapter({spec.index: LinearUpdate(pairs[spec.index % 4]) for spec in self.linear_specs})
        host = torch.zeros(-(-packed_size(adapter, self.linear_specs, DTYPE) // 256) * 256, dtype=torch.uint8)
        pack(adapter, self.linear_specs, DTYPE, host)
        layout = read_layout(host, self.linear_specs)
        return host.to(self.device), {"layout": layout, "rank": layout.rank, "adapter": adapter}

    def segments(self, mix):
        return segments_of(mix, dict(enumerate(self.residents)))

    def ops(self, mix, tiling):
        return self.backend.prepare(self.segments(mix), tokens_of(mix), tiling)

    def forward(self, mix, tiling, fp8_gemm, ops=None):
        """A function that runs the layers, without attention. With no tiling or ops, it runs the base alone."""
        ops = ops or (self.ops(mix, tiling) if tiling else self.decoder.ops)

        def run(*_):
            self.fp8_gemm = fp8_gemm
            Decoder.forward(self.decoder, self.batch.first(tokens_of(mix)), ops, lambda *_: None)

        return run


class Timer:
    """Makes a stream of its own the current one, as the default stream cannot be captured."""

    def __init__(self):
        torch.cuda.synchronize()
        torch.cuda.set_stream(torch.cuda.Stream())
        self._graph = None  # the last one keeps the memory pool that all share

    def microseconds(self, launch, count=1, repeats=5):
        """The median time of one of `launch(0)` … `launch(count - 1)`, replayed as a CUDA graph."""
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self._graph and self._graph.pool(), capture_error_mode="relaxed")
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
