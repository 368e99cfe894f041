"""The per-token kernels against their references."""

import pytest
import torch

pytest.importorskip("triton", reason="Triton has no build for this platform")

from loramux.kernels.operands import HeadLayout, Input, Norm, OutputNorm, QkvTarget
from loramux.kernels.ops import Kernels, triton_kernels
from loramux.kernels.platform import Platform
from tests.support.kernels.numerics import DEVICE, DTYPE, assert_near, dequantize, normal

TOKENS = 3
OURS, REFERENCE = triton_kernels(), Kernels()


@pytest.mark.parametrize(
    ("width", "fp8", "normed"), [(48, False, False), (48, True, True), (576, False, True), (576, True, False)]
)
def test_add_norm(width, fp8, normed):
    torch.manual_seed(width)
    y, hidden, norm = normal(5, width), normal(5, width), Norm(normal(width), 1e-5)
    output_norm, expected_hidden = OutputNorm(normal(1, width), 0.5) if normed else None, hidden.clone()
    found = OURS.add_norm(y, output_norm, hidden, norm, fp8)
    assert_near(found, REFERENCE.add_norm(y, output_norm, expected_hidden, norm, False))
    assert_near(hidden, expected_hidden)
    assert (found.scales is not None) == fp8


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize(
    ("activation", "width"), [("silu", 48), ("silu", 576), ("gelu_pytorch_tanh", 2100), ("clamped", 80)]
)
def test_activate(activation, width, fp8):
    torch.manual_seed(width)
    y = normal(TOKENS, 2 * width) * (5 if activation == "clamped" else 2)
    assert_near(OURS.activate(y, activation, fp8), REFERENCE.activate(y, activation, fp8))


@pytest.mark.parametrize(("silu", "width"), [(True, 96), (False, 96), (False, 1)])
def test_gate(silu, width):
    torch.manual_seed(0)
    x, gates = normal(3, 12, 128)[..., :96], normal(3, 13, 2, width)[:, 1:, 1] * 3
    assert_near(OURS.gate(x, gates, silu), REFERENCE.gate(x, gates, silu))


def test_quantize_keeps_a_row_of_zeros():
    x = normal(3, 80)
    x[1] = 0
    found = OURS.quantize(x)
    assert_near(found, REFERENCE.quantize(x))
    assert not dequantize(found)[1].any()


@pytest.mark.parametrize(
    ("outputs", "width", "groups", "bare"),
    [(30 * 96, 96, (20, 5), 0), (12 * 512, 512, (8, 2), 2), (144, 144, (1,), 0), (2560, 2560, (1,), 0)],
)
def test_each_group_of_outputs_is_normalized(outputs, width, groups, bare):
    torch.manual_seed(0)
    found, norm = normal(TOKENS, outputs) * 3, OutputNorm(normal(len(groups), width), 0.5, groups, bare)
    expected = found.clone()
    OURS.normalize_output(found, norm)
    REFERENCE.normalize_output(expected, norm)
    assert_near(found.view(-1, width), expected.view(-1, width))


ROPES = {  # the heads, their padded and rotated widths, and which of q, k and v have a norm
    "llama": (HeadLayout(128), 128, 128, ""),
    "tiny": (HeadLayout(16), 16, 16, ""),
    "partial": (HeadLayout(128), 128, 96, ""),
    "padded": (HeadLayout(96), 128, 96, "qk"),
    "partial and padded": (HeadLayout(80), 128, 32, "qk"),
    "no power of two": (HeadLayout(48), 48, 48, "qk"),
    "interleaved": (HeadLayout(96, interleaved=True), 128, 64, "qk"),
    "fp8 cache": (HeadLayout(128, key_scale=0.003, value_scale=0.5), 128, 128, "qk"),
    "gated": (HeadLayout(256, gated=True), 256, 64, "qk"),
    "normed values": (HeadLayout(128), 128, 128, "qkv"),
}


@pytest.mark.parametrize("case", ROPES)
def test_rope(case):
    (heads, padded, rotated, normed), fp8 = ROPES[case], case == "fp8 cache"
    if fp8 and not Platform.of(DEVICE).has_fp8:
        pytest.skip("needs FP8 units")
    torch.manual_seed(0)
    count = 14 * (1 + heads.gated)
    y, cos_sin = normal(TOKENS, (count + 2 * 3) * heads.width), normal(32, rotated).float()
    norm = OutputNorm(normal(2, heads.width), 0.5, (count, 3), 3 * ("v" in normed), heads.gated) if normed else None
    places, results = torch.randperm(32, device=DEVICE)[:TOKENS].int(), []
    for kernels in (OURS, REFERENCE):
        cache = y.new_ones(2, 2, 16, 3, padded).to(torch.float8_e4m3fn if fp8 else DTYPE)
        to = QkvTarget(cos_sin, places.flip(0), places, y.new_ones(TOKENS, 14, padded), cache)
        kernels.rope(y.clone(), norm, heads, to)
        cache = cache.view(-1, 3 * padded)
        results.append([to.queries.view(-1, padded), Input(cache, y.new_ones(len(cache)).float() if fp8 else None)])
    for found, expected in zip(*results, strict=True):
        assert_near(found, expected)


def test_rope_with_only_queries():
    torch.manual_seed(0)
    y, cos_sin, places = normal(TOKENS, 8 * 512), normal(4, 512).float(), torch.arange(TOKENS, device=DEVICE).int()
    cache, (found, expected) = y.new_ones(2, 1, 16, 1, 512), y.new_ones(2, TOKENS, 8, 512)
    norm = OutputNorm(normal(1, 512), 0.5, (8,))
    for kernels, queries in ((OURS, found), (REFERENCE, expected)):
        kernels.rope(y.clone(), norm, HeadLayout(512), QkvTarget(cos_sin, places, places, queries, cache[..., :0, :]))
    assert_near(found, expected)
    assert (cache == 1).all()
