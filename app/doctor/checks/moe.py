"""The fused mixture of experts. In the interpreter, its widths are no multiple of any tile."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from loramux.app.doctor.checks.numerics import (
    DEVICE,
    DTYPE,
    FP8_ROUNDING,
    ON_GPU,
    PLATFORM,
    ROUNDING,
    Checks,
    assert_near,
    expect,
    normal,
)
from loramux.app.doctor.checks.random_adapters import Mix
from loramux.app.doctor.checks.random_experts import MoERig, MoESizes, PairRanks
from loramux.app.doctor.checks.random_weights import FORMS
from loramux.kernels.moe import reference
from loramux.kernels.moe.operands import Routing
from loramux.kernels.moe.routing import partial_logits, route

SMALL = MoESizes(hidden=144, width=48, experts=5, top=2)
LARGE = MoESizes(hidden=2048, width=768, experts=8, top=2)  # Qwen3-30B-A3B's widths
RANKS = [PairRanks(3, 8, None, 8), PairRanks(0, 0, 40, 0), PairRanks(9, 0, 0, 5), PairRanks(0, 4, 9, 8, common=True)]
FP8_FORMS = {"fp8", "block fp8"}
SERVED = [form for form in FORMS if PLATFORM.has_fp8 or form not in FP8_FORMS]
ROUTINGS = {
    "softmax": (8, Routing(2)),
    "not renormalized": (40, Routing(8, renormalize=False)),
    "sigmoid": (6, Routing(1, sigmoid=True)),
    "groups by their best two": (30, Routing(5, sigmoid=True, scale=2.5, groups=5, top_groups=2)),
    "groups by their best": (24, Routing(3, groups=6, top_groups=2, group_best=1)),
}


def make_rig(forms: str | Sequence[str], ranks: Sequence[PairRanks] = (), shape: MoESizes = SMALL) -> MoERig:
    torch.manual_seed(0)
    if "block fp8" in forms and shape == SMALL:  # it has only whole blocks
        shape = shape._replace(hidden=256, width=384)
    return MoERig(shape, forms, ranks, 32, DEVICE, DTYPE)


def assert_mixed(rig: MoERig, found: Tensor, x: Tensor, mix: Mix = ()) -> None:
    """An input that falls on the other side of a tie moves by a step of its form, and a close choice may flip."""
    forms = {stack.code for stacks in rig.moe.experts.weights.gemms for stack in stacks}
    roundings = FP8_ROUNDING / ROUNDING if forms & FP8_FORMS else 0.02 / ROUNDING if "int8" in forms else 3
    best = rig.logits(x, mix).topk(rig.shape.top + 1).values
    clear = best[:, -2] - best[:, -1] > 1e-3
    expect(clear.any(), "No token's choice of experts is clear.")
    assert_near(found[clear], rig.expected(x, mix)[clear], roundings)


def check_routing(experts: int, routing: Routing) -> None:
    torch.manual_seed(experts)
    x, weight, counts = normal(4, 272), normal(experts, 272) / 16, torch.ones(2, dtype=torch.int32, device=DEVICE)
    x[3] = torch.nan
    if routing.sigmoid:
        routing = routing._replace(correction=normal(experts).float() / 4 - 0.7)  # some merits are below zero
    if routing.group_best == 1:
        routing = routing._replace(gains=normal(experts).float())
    found = route(partial_logits(x, weight), routing, counts)
    expected = reference.route(x[:3].float() @ weight.float().T, routing)
    expect(found.chosen[:3].equal(expected.chosen), "Other experts were chosen than the reference's.")
    torch.testing.assert_close(found.weights[:3], expected.weights, rtol=1e-4, atol=0)
    expect(len(set(found.chosen[3].tolist()) & set(range(experts))) == routing.top, "A row of NaN got no experts.")
    expect(not counts.any(), "The counts were not cleared.")


def check_forms(*forms: str) -> None:
    """With two tokens, some expert gets none. A GPU also runs the tallest tiles."""
    rig = make_rig(forms, shape=LARGE if ON_GPU else SMALL)
    for x in map(rig.normal, (2, 300) if ON_GPU else (2,)):
        assert_mixed(rig, rig.base(x), x)


def check_adapters(form: str, mix: Mix, shape: MoESizes = SMALL, loud: bool = False) -> None:
    """If `loud`, the last token passes the activation's clamps."""
    rig = make_rig(form, RANKS[:1] if loud else RANKS, shape)
    x = rig.normal(sum(rows for rows, _ in mix))
    x[-1] *= 6 if loud else 1
    assert_mixed(rig, rig.adapted(x, mix)(), x, mix)


_BIASED = partial(check_adapters, mix=[(1, 0), (1, None)], loud=True)
CHECKS: Checks = {
    **{f"experts: {form}": partial(check_forms, form, form) for form in SERVED},
    "experts: reordered inputs": partial(check_forms, "shuffled", "fp8" if PLATFORM.has_fp8 else "16 bits", "shuffled"),
    "experts: one adapter": partial(check_adapters, "16 bits", [(1, 0)]),
    "experts: factors in common": partial(check_adapters, "16 bits", [(1, 3), (1, 0)]),
    "experts: several adapters": partial(check_adapters, "16 bits", [(2, 0), (1, None), (1, 1), (1, 0), (1, 2)]),
    **{
        f"experts: adapters on {form}": partial(check_adapters, form, [(1, 2), (1, None)])
        for form in SERVED
        if form in FP8_FORMS
    },
    "experts: gpt-oss's": partial(_BIASED, "packed mxfp4", shape=SMALL._replace(activation="clamped", biases=True)),
    "experts: GELU": partial(_BIASED, "16 bits", shape=SMALL._replace(activation="gelu_pytorch_tanh", biases=True)),
    **{f"router: {name}": partial(check_routing, *case) for name, case in ROUTINGS.items()},
}
