"""On a GPU: the fused experts in a CUDA graph against their reference, and each family against PEFT."""

import shutil

import pytest
import torch

from loramux.app.common.messages import EngineSettings
from loramux.app.doctor.checks.numerics import FP8_ROUNDING, ROUNDING, assert_near
from tests.support.adapters.kinds import misscaled
from tests.support.engine.harness import Harness
from tests.support.models.checkpoints import FORMATS, WHOLE_BLOCKS, write_quantized
from tests.support.models.experts import (
    ATTENTION,
    PROJECTIONS,
    ROUTERS,
    STACKS,
    Apart,
    Eager,
    edit_weights,
    make_moe,
    stacked,
)
from tests.support.models.gpu_shapes import MOE_SHAPE, MOE_WIDTHS, QWEN_MODEL, STRONG_MOE
from tests.support.models.quantized import round_activations, round_rows
from tests.support.models.tiny import oracle_logprobs

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICE = "cuda"
QWEN, ODD = (2048, 768, 128, 8), (1040, 336, 6, 3)  # hidden, width, experts and top
# Each height of tile, and each form. The tokens decide the height.
KERNELS = {
    "fp8-4": ("fp8", QWEN, 4),
    "fp8-2100": ("fp8", QWEN, 2100),
    "16_bits-600": ("16 bits", QWEN, 600),
    "int8-200": ("int8", QWEN, 200),
    "int4-64": ("packed int4", QWEN, 64),
    "block_fp8-64": ("block fp8", QWEN, 64),
    "block_fp8-2100": ("block fp8", QWEN, 2100),
    "packed_fp8-2100": ("packed fp8", QWEN, 2100),
    "odd-40": (["shuffled", "16 bits", "packed fp4"], ODD, 40),
}


@pytest.mark.parametrize("case", KERNELS)
def test_one_graph_serves_any_routes_and_adapters(case):
    from loramux.app.doctor.checks.random_experts import MoERig, MoESizes, PairRanks

    forms, shape, tokens = KERNELS[case]
    torch.manual_seed(0)
    ranks, quarter = [PairRanks(16, 32, None, 16), PairRanks(0, 0, 40, 0), PairRanks(9, 0, 0, 5)], tokens // 4
    rig = MoERig(MoESizes(*shape), forms, ranks, tokens, torch.device(DEVICE, 0), torch.bfloat16)
    x, top, fp8 = rig.normal(tokens), rig.shape.top, rig.moe.experts.weights.down[0].fp8

    def check(found, mix):
        best = rig.logits(x, mix).topk(top + 1).values
        clear = best[:, -2] - best[:, -1] > 1e-3  # a closer choice may go either way
        assert_near(found[clear], rig.expected(x, mix)[clear], FP8_ROUNDING / ROUNDING if fp8 else 3)

    check(rig.base(x), [])
    run, graph = rig.adapted(x, [(tokens, 0)]), torch.cuda.CUDAGraph()
    check(run(), [(tokens, 0)])
    with torch.cuda.graph(graph):
        found = run()
    alternating = [(1, (0, None, 1, 2)[n % 4]) for n in range(min(tokens, 64) - 1)]
    alternating.append((tokens - len(alternating), 2))
    for mix, spread in (([(quarter, n) for n in (1, None, 0, 2)], 1), (alternating, 1), ([(tokens, 0)], 0.01)):
        x.copy_(rig.normal(tokens) * spread + rig.normal(1) * (1 - spread))  # at last, all go to the same experts
        rig.adapted(x, mix)
        graph.replay()
        check(found, mix)


FORMS = {name: FORMATS[name] for name in ("w8a8", "gptq", "gptq_v2_8_bits", "awq", "w4a16_actorder", "nvfp4_modelopt")}
FORMS["blocks"] = WHOLE_BLOCKS
GROUPED = {"n_routed_experts": 16, "n_group": 4, "topk_group": 3}
FAMILIES = {
    "qwen3_moe": ("qwen3_moe", QWEN_MODEL),
    "qwen3_moe-fp8": ("qwen3_moe", QWEN_MODEL),
    **{f"qwen3_moe-{name}": ("qwen3_moe", QWEN_MODEL) for name in FORMS},
    "mixtral": ("mixtral", {"intermediate_size": 768, "num_local_experts": 16, "sliding_window": None}),
    "granitemoe": ("granitemoe", {"intermediate_size": 768, "num_local_experts": 16}),
    "glm4_moe": (
        "glm4_moe",
        MOE_WIDTHS | {"n_routed_experts": 16, "n_group": 4, "topk_group": 3, "intermediate_size": 768},
    ),
}


@pytest.mark.parametrize("case", FAMILIES)
def test_adapters_and_base_rows_in_one_batch(tmp_path, case):
    """Our error against float32 PEFT is at most twice that of PEFT in bfloat16."""
    (family, overrides), fp8, form = FAMILIES[case], case.endswith("fp8"), FORMS.get(case.partition("-")[2])
    with torch.device(DEVICE):
        model = plain = make_moe(tmp_path / "model", family, torch.bfloat16, **MOE_SHAPE | overrides)
    kind = Eager(stacked(*STACKS, *ROUTERS, target_modules=ATTENTION, **STRONG_MOE))
    if fp8 or form:  # only an oracle with a module for each expert can round their inputs
        kind = Apart(stacked(*ROUTERS, target_modules=ATTENTION + PROJECTIONS, **STRONG_MOE))
    if form:
        model, plain = write_quantized(model, tmp_path, form, device=DEVICE)
    if fp8:
        plain = tmp_path / "plain"
        edit_weights(
            shutil.copytree(model, plain),
            lambda tensors: {k: round_rows(v.to(DEVICE).float()) if "_proj." in k else v for k, v in tensors.items()},
        )
    adapter = kind.write(plain, tmp_path / "adapter")
    place = {"model_folder": str(model), "device": DEVICE, "dtype": "bfloat16", "quantize": "fp8" if fp8 else None}
    sizes = {"adapter_memory": 64 << 20, "kv_memory": 64 << 20, "max_running": 4, "max_step_tokens": 256}
    harness = Harness(EngineSettings(**place, **sizes), {"a": adapter})
    scored = {"max_new_tokens": 60, "logprobs": True, "prompt_logprobs": True, "temperature": 1.0}
    requests = [harness.request(kind.prompt(model, 400, n), a, **scored) for n, a in enumerate(["a", None, "a", None])]
    results = harness.run(requests[:3]) + harness.run(requests[3:])  # the last on the graphs that have no adapters

    def expected(folder, dtype, own):
        oracle = kind.oracle(plain, folder, dtype, DEVICE) if folder else kind.base(plain, dtype, DEVICE)
        oracle = round_activations(oracle) if fp8 else oracle
        oracle = round_activations(oracle, form.rounding) if form else oracle
        return torch.cat([result.expected(oracle_logprobs(oracle, result.ids)) for result in own])

    def rms(difference):
        return difference.square().mean().sqrt().item()

    passed = {}
    for name, folder, own in (("adapter", adapter, results[::2]), ("base", None, results[1::2])):
        found, exact = torch.cat([result.logprobs for result in own]), expected(folder, torch.float32, own)
        ours, theirs = rms(found - exact), rms(expected(folder, torch.bfloat16, own) - exact)
        print(f"{case}, {name}: {ours:.4f} against {theirs:.4f}")
        passed[name] = ours <= 2 * theirs
        if folder:
            missed = rms(found - expected(misscaled(folder, tmp_path / "off"), torch.float32, own))
            print(f"{case}, scale off by 10%: {missed:.4f} against a bound of {2 * theirs:.4f}")
            passed["a wrong scale fails"] = missed > 2 * theirs
    assert all(passed.values()), passed
