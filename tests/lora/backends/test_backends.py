"""Each GPU backend against the torch one, operation by operation, on random adapters in skewed mixes."""

import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton", reason="Triton has no build for this platform")

from loramux.base_model.linear import Linear
from loramux.base_model.ops import LayerOps
from loramux.base_model.specs.layers import AttentionSpec, MlpSpec, RopeSpec
from loramux.kernels.operands import HeadLayout, Norm, OutputNorm, QkvTarget
from loramux.kernels.ops import Kernels
from loramux.kernels.platform import Platform
from loramux.kernels.tuning.lora import lora_tilings
from loramux.lora.backends.backend import Capacity
from loramux.lora.backends.torch_backend import TorchBackend
from loramux.lora.backends.triton_backend import TritonBackend
from tests.support.kernels.arena import place, segments_of
from tests.support.kernels.lora_layers import few, random_adapter
from tests.support.kernels.numerics import DEVICE, DTYPE, SOAK_IF_INTERPRETED, assert_near, normal

HEADS, KV_HEADS, HEAD_DIM, HIDDEN, WIDE = 2, 1, 64, 80, 144
CAPACITY = Capacity(tokens=128, segments=8, rank=200)
MIXES = {  # (rows, rank), with rank 0 for the base
    "alone": [(1, 16)],
    "one tile": [(1, 8), (1, 16)],
    "distinct": [(1, 1), (1, 7), (1, 0), (1, 33), (1, 16)],
    "prompt beside decode": [(1, 8), (3, 64), (2, 0), (66, 16)],
    "large": [(17, 130), (1, 70)],
    "prompts": [(18, 30), (1, 8), (20, 3), (17, 0), (33, 50)],
}


def specs_of(gemma):
    """Gemma has norms on its heads and on the outputs of attention and the MLP."""
    after = "norm" if gemma else None
    attention = AttentionSpec("", HIDDEN, "norm", HEADS, KV_HEADS, HEAD_DIM, RopeSpec(HEAD_DIM, {}), 1.0)
    parts = replace(attention, head_norms=gemma, post_norm=after), MlpSpec("", HIDDEN, WIDE, False, "norm", after)
    return [
        replace(spec, index=n)
        for n, spec in enumerate(spec for layer_spec in parts for spec in layer_spec.linear_specs())
    ]


def linear(spec, fp8):
    output_norm = None
    if norms := spec.output_norms:
        groups = tuple(width // norms[0].width for width in spec.widths[: len(norms)])
        output_norm = OutputNorm(normal(len(norms), norms[0].width), 1e-5, groups, start=spec.inputs)
    return Linear(spec, None, fp8, Norm(normal(HIDDEN), 1e-5) if spec.norm else None, output_norm)


def run_layer(ops, tokens, fp8, gemma):
    """Every operation once. The GEMMs are stood in for by the same random numbers each time."""
    torch.manual_seed(1)
    qkv, out, gate_up, down = (linear(spec, fp8) for spec in specs_of(gemma))
    hidden, order = normal(tokens, HIDDEN), torch.randperm(96, device=DEVICE)[:tokens].int()
    queries, cache = hidden.new_zeros(tokens, HEADS, HEAD_DIM), hidden.new_zeros(2, 6, 16, KV_HEADS, HEAD_DIM)
    to = QkvTarget(normal(96, HEAD_DIM).float(), order.flip(0), order, queries, cache)
    results = [ops.add_norm(None, normal(tokens, HIDDEN), hidden, qkv)]
    ops.rope(qkv, normal(tokens, qkv.spec.outputs), HeadLayout(HEAD_DIM), to)
    results.append(ops.input_for(normal(tokens, HEADS * HEAD_DIM), out))
    results.append(ops.add_norm(out, normal(tokens, HIDDEN), hidden, gate_up))
    results.append(ops.activate(gate_up, normal(tokens, 2 * WIDE), "gelu_pytorch_tanh" if gemma else "silu", down))
    return [*results, ops.finish(down, normal(tokens, HIDDEN)), hidden, queries, cache.view(-1, KV_HEADS * HEAD_DIM)]


def compare(prepare, mix, general, fp8, gemma=False):
    torch.manual_seed(0)
    rng, specs = random.Random(mix), specs_of(gemma)
    adapters = {rank: random_adapter(specs, rank, rng, general) for _, rank in MIXES[mix] if rank}
    arena, residents = place(adapters, specs, DTYPE, DEVICE)
    segments = segments_of(MIXES[mix], residents)
    tokens = segments[-1].end
    found = run_layer(prepare(arena, segments, tokens), tokens, fp8, gemma)
    expected = run_layer(TorchBackend(Kernels()).prepare(segments, tokens), tokens, False, gemma)
    assert (found[0].scales is not None) == fp8
    for ours, theirs in zip(found, expected, strict=True):
        assert_near(ours, theirs, roundings=3)  # the reference rounds A·x, the sum and the result


@pytest.mark.parametrize(
    ("mix", "size", "general", "gemma"),
    [
        ("alone", 0, False, False),
        ("one tile", 0, False, False),
        ("distinct", 2, False, False),
        ("distinct", 2, True, True),
        pytest.param("large", 2, True, False, marks=SOAK_IF_INTERPRETED),
        pytest.param("prompt beside decode", -1, True, False, marks=SOAK_IF_INTERPRETED),
        ("large", -2, True, False),
        pytest.param("prompts", -2, False, False, marks=SOAK_IF_INTERPRETED),
        pytest.param("prompts", -1, True, True, marks=SOAK_IF_INTERPRETED),
        pytest.param("prompts", 4, True, False, marks=SOAK_IF_INTERPRETED),
    ],
)
def test_triton(mix, size, general, gemma):
    def prepare(arena, segments, tokens):
        return TritonBackend(arena, CAPACITY).prepare(segments, tokens, few(lora_tilings(Platform.of(DEVICE))[size]))

    compare(prepare, mix, general, not general, gemma)


@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
@pytest.mark.parametrize("general", [False, True])
@pytest.mark.parametrize("mix", MIXES)
def test_flashinfer(mix, general):
    from loramux.lora.backends.flashinfer_backend import FlashInferBackend

    decoder = SimpleNamespace(ops=LayerOps(Kernels()), embedding=normal(1), linear_specs=specs_of(False))
    compare(lambda arena, *step: FlashInferBackend(decoder, arena).prepare(*step), mix, general, fp8=False)
