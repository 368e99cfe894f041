"""A layer's fused operations with random adapters in skewed mixes: the Triton backend against the torch one."""

import random
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from loramux.app.doctor.checks.numerics import DEVICE, DTYPE, ON_GPU, PLATFORM, Checks, assert_near, expect, normal
from loramux.app.doctor.checks.random_adapters import no_matmul, place, random_adapter, segments_of
from loramux.base_model.linear import Linear
from loramux.base_model.ops import LayerOps
from loramux.base_model.specs.layers import AttentionSpec, MlpSpec, RopeSpec
from loramux.base_model.specs.linear import LinearSpec
from loramux.kernels.operands import HeadLayout, Input, Norm, OutputNorm, Product, QkvTarget, Unscaled
from loramux.kernels.ops import Kernels
from loramux.kernels.tuning.lora import tiling_for
from loramux.lora.backends.backend import Capacity, Segment
from loramux.lora.backends.torch_backend import TorchBackend
from loramux.lora.backends.triton_backend import TritonBackend

Prepare = Callable[[Tensor, list[Segment], int], LayerOps]  # from an arena, a step's segments and its tokens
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


def specs_of(gemma: bool) -> list[LinearSpec]:
    """Gemma has norms on its heads and on the outputs of attention and the MLP."""
    after = "norm" if gemma else None
    attention = AttentionSpec("", HIDDEN, "norm", HEADS, KV_HEADS, HEAD_DIM, RopeSpec(HEAD_DIM, {}), 1.0)
    specs = replace(attention, head_norms=gemma, post_norm=after).linear_specs()
    specs += MlpSpec("", HIDDEN, WIDE, False, "norm", after).linear_specs()
    return [replace(spec, index=n) for n, spec in enumerate(specs)]


def _linear(spec: LinearSpec, fp8: bool) -> Linear:
    output_norm = None
    if norms := spec.output_norms:
        groups = tuple(width // norms[0].width for width in spec.widths[: len(norms)])
        output_norm = OutputNorm(normal(len(norms), norms[0].width), 1e-5, groups, start=spec.inputs)
    return Linear(spec, no_matmul, fp8, Norm(normal(HIDDEN), 1e-5) if spec.norm else None, output_norm)


def _run_layer(ops: LayerOps, tokens: int, fp8: bool, gemma: bool, unscaled: bool) -> list[Input]:
    """Every operation once. The GEMMs are stood in for by the same random numbers each time."""

    def product(outputs: int) -> Product:
        y = normal(tokens, outputs)
        return Unscaled(y * 64, normal(tokens).float() / 8, normal(outputs).float() / 8) if unscaled else y

    torch.manual_seed(1)
    qkv, out, gate_up, down = (_linear(spec, fp8) for spec in specs_of(gemma))
    hidden, order = normal(tokens, HIDDEN), torch.randperm(96, device=DEVICE)[:tokens].int()
    queries, cache = hidden.new_zeros(tokens, HEADS, HEAD_DIM), hidden.new_zeros(2, 6, 16, KV_HEADS, HEAD_DIM)
    to = QkvTarget(normal(96, HEAD_DIM).float(), order.flip(0), order, queries, cache)
    results = [ops.add_norm(None, normal(tokens, HIDDEN), hidden, qkv)]
    ops.rope(qkv, product(qkv.spec.outputs), HeadLayout(HEAD_DIM), to)
    results.append(ops.input_for(normal(tokens, HEADS * HEAD_DIM), out))
    results.append(ops.add_norm(out, product(HIDDEN), hidden, gate_up))
    results.append(ops.activate(gate_up, product(2 * WIDE), "gelu_pytorch_tanh" if gemma else "silu", down))
    finished = ops.finish(down, product(HIDDEN))
    return [*results, *map(Input, (finished, hidden, queries.flatten(1), cache.view(-1, KV_HEADS * HEAD_DIM)))]


def check_backend(
    prepare: Prepare, mix: str, general: bool, fp8: bool, gemma: bool = False, unscaled: bool = False
) -> None:
    torch.manual_seed(0)
    rng, specs = random.Random(mix), specs_of(gemma)
    adapters = {rank: random_adapter(specs, rank, rng, general) for _, rank in MIXES[mix] if rank}
    arena, residents = place(adapters, specs, DTYPE, DEVICE)
    segments = segments_of(MIXES[mix], residents)
    tokens = segments[-1].end
    found = _run_layer(prepare(arena, segments, tokens), tokens, fp8, gemma, unscaled)
    expected = _run_layer(TorchBackend(Kernels()).prepare(segments, tokens), tokens, False, gemma, unscaled)
    expect((found[0].scales is not None) == fp8, "The result is not in the form that was asked for.")
    for ours, theirs in zip(found, expected, strict=True):
        assert_near(ours, theirs, roundings=3)  # the reference rounds A·x, the sum and the result


def check_triton(
    mix: str, step: int, general: bool, gemma: bool = False, batch_invariant: bool = False, unscaled: bool = False
) -> None:
    """With the tiling of a step of so many tokens. Plain adapters run beside FP8 weights, if the card has those."""

    def prepare(arena: Tensor, segments: list[Segment], tokens: int) -> LayerOps:
        return TritonBackend(arena, CAPACITY).prepare(segments, tokens, tiling_for(PLATFORM, step, batch_invariant))

    check_backend(prepare, mix, general, PLATFORM.has_fp8 and not general, gemma, unscaled)


CHECKS: Checks = {
    "adapters: one": partial(check_triton, "alone", 16, general=False),
    "adapters: two in a tile": partial(check_triton, "one tile", 16, general=False),
    "adapters: odd ranks": partial(check_triton, "distinct", 64, general=False),
    "adapters: gains, biases and norms": partial(check_triton, "distinct", 64, general=True, gemma=True),
    "adapters: large ranks in a prompt": partial(check_triton, "large", 2048, general=True),
}
LONG_CHECKS: Checks = {  # which take the interpreter long
    "adapters: large ranks in decoding": partial(check_triton, "large", 64, general=True),
    "adapters: a prompt beside decoding": partial(check_triton, "prompt beside decode", 8192, general=True),
    "adapters: prompts": partial(check_triton, "prompts", 2048, general=False),
    "adapters: prompts, with Gemma's norms": partial(check_triton, "prompts", 8192, general=True, gemma=True),
    "adapters: prompts in decode tiles": partial(check_triton, "prompts", 320, general=True),
    "adapters: FP8's scales, left to the reader": partial(check_triton, "prompts", 2048, general=False, unscaled=True),
    "adapters: deterministic": partial(check_triton, "distinct", 64, general=True, batch_invariant=True),
}
if ON_GPU:
    CHECKS |= LONG_CHECKS
