"""The fused mixture of experts against its reference, at widths that are no multiple of any tile."""

import dataclasses

import pytest
import torch
from msgspec.structs import replace

from loramux.app.doctor.checks.numerics import DEVICE, DTYPE, assert_near, normal
from loramux.base_model.decoder import Decoder
from loramux.base_model.loader.checkpoint import Checkpoint
from loramux.kernels.moe import reference
from loramux.kernels.moe.operands import Experts
from loramux.kernels.operands import Input
from loramux.kernels.platform import Platform
from loramux.lora.backends.backend import Capacity
from loramux.lora.backends.select import select_backend
from tests.support.adapters.reading import read_adapter
from tests.support.kernels.interpreter import tensor_core_sums  # noqa: F401
from tests.support.models.experts import EVERYTHING_APART, Apart, make_moe

pytest.importorskip("triton", reason="Triton has no build for this platform")
from loramux.app.doctor.checks.moe import SMALL, make_rig
from loramux.app.doctor.checks.random_adapters import place, segments_of
from loramux.app.doctor.checks.random_experts import PairRanks
from loramux.app.doctor.checks.random_weights import random_stack
from loramux.kernels.elementwise.quantization import quantize
from loramux.kernels.lora import tiles
from loramux.kernels.moe import fused, tuning
from loramux.kernels.moe.grouped_gemm import grouped_gemm
from loramux.kernels.moe.routing import partial_logits
from loramux.kernels.moe.sorting import sort_assignments
from tests.support.kernels.lora_layers import TOKENS, few_thread_blocks, forward  # noqa: F401

pytestmark = pytest.mark.usefixtures("few_thread_blocks")


@pytest.mark.usefixtures("tensor_core_sums")
def test_the_router_adds_each_rows_adapter_in_float32_and_alike_beside_any_others():
    rig = make_rig("16 bits", [PairRanks(rank, 0, 0, 0) for rank in (3, 70, 24, 0)])
    x, layer, own = rig.normal(21), rig.moe, []
    for mix in [(1, 0), (2, 1), (1, None), (1, 3), (13, 0), (3, 2)], [(18, None), (3, 2)], [(17, 0), (1, 1), (3, 2)]:
        router = rig.backend.prepare(rig.segments(mix), len(x))._owners(layer.router.spec.index)
        found = partial_logits(x, layer.experts.router, None, True, router).sum(0)
        torch.testing.assert_close(found, rig.logits(x, mix), rtol=0, atol=2e-4)
        own.append(found[-3:])
    assert all(each.equal(own[0]) for each in own)


@pytest.mark.parametrize(("tokens", "experts", "top"), [(1, 4, 3), (150, 3, 1), (40, 2, 2)])
def test_tiles_cover_each_assignment_once(tokens, experts, top):
    torch.manual_seed(tokens)
    chosen = (torch.rand(tokens, experts) + torch.arange(experts)).topk(top).indices.int()  # the first gets none
    owners = torch.tensor([7, -1, 7, 3, 7]).repeat_interleave(torch.tensor([3, 2, 20, 1, 150]))[:tokens]
    header, counts = torch.cat([torch.zeros(tiles.HEADER), owners]).int(), torch.zeros(2, dtype=torch.int32)
    both = sort_assignments(chosen.to(DEVICE), experts, counts.to(DEVICE), 16, header.to(DEVICE))
    for adapted, (assignments, listed, counts, _) in enumerate(both):
        covered = []
        for expert, start, length, _ in listed[: counts[adapted]].tolist():
            own = assignments.flatten()[start : start + length].cpu()
            if adapted:
                own = own[(owners[own // top] == owners[own[0] // top]).cumprod(0).bool()]
            assert 0 < length <= 16
            assert (chosen.flatten()[own] == expert).all()
            covered += own.tolist()
        assert sorted(covered) == [n for n in range(tokens * top) if not adapted or owners[n // top] >= 0]


@pytest.mark.parametrize("height", [16, 32, 64, 128])
def test_each_block_has_its_own_scales(height):
    """The GEMM is checked on the inputs as they were rounded, so its bound is that of 16 bits."""
    torch.manual_seed(height)
    x = (normal(5, 3, 128) * normal(5, 3, 1).exp()).flatten(1)
    with DEVICE:
        stack = random_stack("block fp8", 3, 256, 384, DTYPE)._replace(bias=normal(3 * 256))
        chosen, counts = torch.rand(5, 3).topk(2).indices.int(), torch.zeros(2, dtype=torch.int32)
    rounded, y = quantize(x, 128), normal(10, 256)
    assert_near(Input(rounded.values.view(-1, 128), rounded.scales.flatten()), x.view(-1, 128))
    launch = tuning.GroupedGemmLaunch(
        outputs=2 * height if height > 16 else 64, row_bytes=128, warps=8 if height == 128 else 4, stages=3
    )
    grouped_gemm(rounded, chosen, (stack,), y, sort_assignments(chosen, 3, counts, height)[0], launch)
    inputs = rounded.values.float() * rounded.scales.repeat_interleave(128, 1)
    weight = stack.weight.float() * stack.scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
    gemms = (inputs @ weight.T + stack.bias).view(5, 3, 256)
    assert_near(y, gemms.take_along_dim(chosen.long()[:, :, None], 1).flatten(0, 1).to(DTYPE))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, about rows that nothing writes
def test_experts_that_are_elsewhere_add_nothing():
    """The rig's five are the middle ones of nine."""
    rig = make_rig(["shuffled"] * 2)
    x, router, weights = rig.normal(4), normal(9, SMALL.hidden) / 8, rig.moe.experts.weights
    routing = rig.moe.experts.routing._replace(held=range(2, 7))
    routes = reference.route(x.float() @ router.float().T, routing)
    assert 0 < (routes.chosen == 5).sum() < routes.chosen.numel()
    found = fused.fused_moe(x, x, Experts(router, None, routing, weights))
    assert_near(found, reference.run_experts(x, routes, weights), 3)


def test_every_token_on_one_expert():
    rig = make_rig("16 bits", shape=SMALL._replace(top=1))
    x = rig.normal(19) / 4 + rig.moe.experts.router[3] * 8
    assert ((x @ rig.moe.experts.router.T).argmax(1) == 3).all()
    assert_near(rig.base(x), rig.expected(x), 3)


@pytest.mark.skipif(DEVICE.type == "cuda", reason="the torch backend's bfloat16 logits may choose other experts")
def test_a_whole_layer_with_shared_experts_against_the_torch_backend(tmp_path):
    sizes = {"moe_intermediate_size": 16, "n_routed_experts": 4, "n_group": 2, "num_experts_per_tok": 2}
    model = make_moe(tmp_path / "model", "glm4_moe", num_hidden_layers=1, first_k_dense_replace=0, **sizes)
    checkpoint = Checkpoint(model)
    dora = Apart({"target_modules": ["o_proj", "shared_experts.down_proj"], "use_dora": True})
    kinds = {"all": EVERYTHING_APART, "dora": dora}
    adapters = {name: read_adapter(kind.write(model, tmp_path / name), checkpoint) for name, kind in kinds.items()}
    gain, bias = torch.tensor([1.5, 0.5, -1, 1]), torch.tensor([0.5, 0, 0, -0.5])
    adapters["dora"].updates[2] = dataclasses.replace(adapters["all"].updates[2], gain=gain, bias=bias)  # the router
    arena, residents = place(adapters, checkpoint.linear_specs, DTYPE, DEVICE)
    decoder, segments = Decoder(checkpoint, DTYPE, DEVICE), segments_of([(2, "all"), (1, None), (2, "dora")], residents)
    backends = (select_backend(name, decoder, arena, Capacity(16, 8, 16)) for name in ("triton", "torch"))
    found, expected = (forward(decoder, backend.prepare(segments, TOKENS)) for backend in backends)
    assert_near(found[0], expected[0], roundings=4)


def test_a_table_serves_only_its_own_card_and_shape(monkeypatch):
    weights = make_rig("fp8").moe.experts.weights
    default = tuning.default_tiling(weights, 8, Platform())
    own, card = replace(default, rows=64), Platform("card")
    monkeypatch.setattr(tuning, "tuned", lambda _: [tuning.TunedTiling(tuning.shape_of(weights, "card"), 8, own)])
    assert tuning.choose_tiling(weights, 2, card) == tuning.choose_tiling(weights, 32, card) == own
    assert tuning.choose_tiling(weights, 33, card) == tuning.choose_tiling(weights, 8, Platform("other")) == default
    assert tuning.choose_tiling(make_rig("int8").moe.experts.weights, 8, card) == default
