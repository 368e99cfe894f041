"""The per-token kernels: norms, activations, gates, FP8 rounding and RoPE."""

from functools import partial

import torch

from loramux.app.doctor.checks.numerics import (
    DEVICE,
    DTYPE,
    FP8,
    PLATFORM,
    Checks,
    assert_near,
    dequantize,
    expect,
    normal,
)
from loramux.kernels.operands import Activation, HeadLayout, Input, Norm, OutputNorm, QkvTarget
from loramux.kernels.ops import Kernels, triton_kernels

TOKENS = 3
OURS, REFERENCE = triton_kernels(), Kernels()
ACTIVATED: list[tuple[Activation, int]] = [("silu", 48), ("silu", 576), ("gelu_pytorch_tanh", 2100), ("clamped", 80)]
ACTIVATED += [("relu2", 48)]
ROPES = {  # the heads, their padded and rotated widths, and which of q, k and v have a norm
    "Llama's": (HeadLayout(128), 128, 128, ""),
    "tiny": (HeadLayout(16), 16, 16, ""),
    "partial": (HeadLayout(128), 128, 96, ""),
    "padded": (HeadLayout(96), 128, 96, "qk"),
    "partial and padded": (HeadLayout(80), 128, 32, "qk"),
    "no power of two": (HeadLayout(48), 48, 48, "qk"),
    "interleaved": (HeadLayout(96, interleaved=True), 128, 64, "qk"),
    "gated": (HeadLayout(256, gated=True), 256, 64, "qk"),
    "growing queries, and one pair": (HeadLayout(128, query_growth=(0.3, 4)), 128, 2, ""),
    "normed values": (HeadLayout(128), 128, 128, "qkv"),
}


def check_add_norm(width: int, fp8: bool, normed: bool) -> None:
    torch.manual_seed(width)
    y, hidden, norm = normal(5, width), normal(5, width), Norm(normal(width), 1e-5)
    output_norm, expected_hidden = OutputNorm(normal(1, width), 0.5) if normed else None, hidden.clone()
    found = OURS.add_norm(y, output_norm, hidden, norm, fp8)
    assert_near(found, REFERENCE.add_norm(y, output_norm, expected_hidden, norm, False))
    assert_near(hidden, expected_hidden)
    expect((found.scales is not None) == fp8, "The result is not in the form that was asked for.")


def check_activate(activation: Activation, width: int, fp8: bool) -> None:
    torch.manual_seed(width)
    y = normal(TOKENS, 2 * width) * (5 if activation == "clamped" else 2)
    assert_near(OURS.activate(y, activation, fp8), REFERENCE.activate(y, activation, fp8))


def check_gate(silu: bool, width: int) -> None:
    x, gates = normal(3, 12, 128)[..., :96], normal(3, 13, 2, width)[:, 1:, 1] * 3
    assert_near(OURS.gate(x, gates, silu), REFERENCE.gate(x, gates, silu))


def check_quantize() -> None:
    x = normal(3, 80)
    x[1] = 0
    found = OURS.quantize(x)
    assert_near(found, REFERENCE.quantize(x))
    expect(not dequantize(found)[1].any(), "A row of zeros did not stay zero.")


def check_output_norm(outputs: int, width: int, groups: tuple[int, ...], bare: int = 0) -> None:
    found, norm = normal(TOKENS, outputs) * 3, OutputNorm(normal(len(groups), width), 0.5, groups, bare)
    expected = found.clone()
    OURS.normalize_output(found, norm)
    REFERENCE.normalize_output(expected, norm)
    assert_near(found.view(-1, width), expected.view(-1, width))


def check_rope(heads: HeadLayout, padded: int, rotated: int, normed: str, fp8: bool = False) -> None:
    count = 14 * (1 + heads.gated)
    y, cos_sin = normal(TOKENS, (count + 2 * 3) * heads.width), normal(32, rotated).float()
    norm = OutputNorm(normal(2, heads.width), 0.5, (count, 3), 3 * ("v" in normed), heads.gated) if normed else None
    places, results = torch.randperm(32, device=DEVICE)[:TOKENS].int(), []
    for kernels in (OURS, REFERENCE):
        cache = y.new_ones(2, 2, 16, 3, padded).to(FP8 if fp8 else DTYPE)
        to = QkvTarget(cos_sin, places.flip(0), places, y.new_ones(TOKENS, 14, padded), cache)
        kernels.rope(y.clone(), norm, heads, to)
        cache = cache.view(-1, 3 * padded)
        scales = y.new_ones(len(cache)).float() if fp8 else None
        results.append([Input(to.queries.view(-1, padded)), Input(cache, scales)])
    for found, expected in zip(*results, strict=True):
        assert_near(found, expected)


def check_rope_of_queries() -> None:
    y, cos_sin, places = normal(TOKENS, 8 * 512), normal(4, 512).float(), torch.arange(TOKENS, device=DEVICE).int()
    cache, (found, expected) = y.new_ones(2, 1, 16, 1, 512), y.new_ones(2, TOKENS, 8, 512)
    norm = OutputNorm(normal(1, 512), 0.5, (8,))
    for kernels, queries in ((OURS, found), (REFERENCE, expected)):
        kernels.rope(y.clone(), norm, HeadLayout(512), QkvTarget(cos_sin, places, places, queries, cache[..., :0, :]))
    assert_near(found, expected)
    expect((cache == 1).all(), "The cache was written.")


CHECKS: Checks = {
    "norm: 48 wide": partial(check_add_norm, 48, fp8=False, normed=False),
    "norm: after an output norm": partial(check_add_norm, 576, fp8=False, normed=True),
    "norm: of heads": partial(check_output_norm, 30 * 96, 96, (20, 5)),
    "norm: of groups, each with a weight": partial(check_output_norm, 5 * 320, 320, (1,) * 5),
    "norm: of heads, some with no weight": partial(check_output_norm, 12 * 512, 512, (8, 2), bare=2),
    **{f"norm: of {width} outputs": partial(check_output_norm, width, width, (1,)) for width in (144, 2560)},
    **{f"activation: {name}, {width} wide": partial(check_activate, name, width, False) for name, width in ACTIVATED},
    "gate: SiLU": partial(check_gate, True, 96),
    "gate: sigmoid": partial(check_gate, False, 96),
    "gate: one for a head": partial(check_gate, False, 1),
    **{f"RoPE: {name}": partial(check_rope, *case) for name, case in ROPES.items()},
    "RoPE: only queries": check_rope_of_queries,
}
if PLATFORM.has_fp8:
    CHECKS |= {
        "norm: 576 wide, to FP8": partial(check_add_norm, 576, fp8=True, normed=False),
        "norm: after an output norm, to FP8": partial(check_add_norm, 48, fp8=True, normed=True),
        **{f"activation: {name}, {n} wide, to FP8": partial(check_activate, name, n, True) for name, n in ACTIVATED},
        "rounding to FP8": check_quantize,
        "RoPE: FP8 cache": partial(check_rope, HeadLayout(128, key_scale=0.003, value_scale=0.5), 128, 128, "qk", True),
    }
