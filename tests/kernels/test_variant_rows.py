"""The kernels for layers that differ from Llama's, against their references."""

import pytest
import torch

pytest.importorskip("triton", reason="Triton has no build for this platform")

from loramux.kernels import variant_reference, variant_rows
from loramux.kernels.operands import Input, Placement
from loramux.kernels.variant_reference import Heads, OutputNorm
from tests.numerics import DEVICE, DTYPE, assert_near, normal

TOKENS = 3


@pytest.mark.parametrize(
    ("outputs", "width", "groups", "bare"),
    [(30 * 96, 96, (20, 5), 0), (12 * 512, 512, (8, 2), 2), (144, 144, (1,), 0), (2560, 2560, (1,), 0)],
)
def test_settle_normalizes_each_group(outputs, width, groups, bare):
    torch.manual_seed(0)
    found, norm = normal(TOKENS, outputs) * 3, OutputNorm(normal(len(groups), width), 0.5, groups, bare)
    expected = found.clone()
    variant_rows.settle(found, norm)
    variant_reference.normalize_output(expected, norm)
    assert_near(found.view(-1, width), expected.view(-1, width))


def test_gelu():
    torch.manual_seed(0)
    y = normal(TOKENS, 2 * 2100) * 2
    assert_near(variant_rows.gelu(y), variant_reference.gelu(y))


@pytest.mark.parametrize(
    ("heads", "dim", "fp8"),
    [
        (Heads(128, False), 128, False),
        (Heads(128, False), 96, False),
        (Heads(96, False), 96, False),
        (Heads(128, True), 64, False),
        (Heads(128, False, 0.003, 0.5), 128, True),
    ],
)
def test_turn(heads, dim, fp8):
    if fp8 and DEVICE.type == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs FP8 units")
    torch.manual_seed(0)
    y, angles = normal(TOKENS, (14 + 2 * 3) * heads.width), normal(32, dim).float()
    places, results = torch.randperm(32, device=DEVICE)[:TOKENS].int(), []
    for kernels in (variant_rows, variant_reference):
        cache = y.new_ones(2, 2, 16, 3, 128).to(torch.float8_e4m3fn if fp8 else DTYPE)
        to = Placement(angles, places.flip(0), places, y.new_ones(TOKENS, 14, 128), cache)
        kernels.turn(y, to, heads)
        cache = cache.view(-1, 3 * 128)
        results.append([to.queries.view(-1, 128), Input(cache, y.new_ones(len(cache)).float() if fp8 else None)])
    for found, expected in zip(*results, strict=True):
        assert_near(found, expected)


def test_turn_with_only_queries():
    torch.manual_seed(0)
    y, angles, places = normal(TOKENS, 8 * 512), normal(4, 512).float(), torch.arange(TOKENS, device=DEVICE).int()
    cache, (found, expected) = y.new_ones(2, 1, 16, 1, 512), y.new_ones(2, TOKENS, 8, 512)
    for kernels, queries in ((variant_rows, found), (variant_reference, expected)):
        kernels.turn(y, Placement(angles, places, places, queries, cache[..., :0, :]), Heads(512, False))
    assert_near(found, expected)
    assert (cache == 1).all()
