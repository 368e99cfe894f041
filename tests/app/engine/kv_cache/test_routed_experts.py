"""The routed experts of every family, against the routers' choices in transformers with PEFT.

The choices must be equal. With these weights and seeds none is so close that noise of 1e-5 on the embeddings turns it.
"""

import random
from functools import cache, partial

import numpy as np
import pytest
import torch

from loramux.app.common.messages import EngineSettings
from loramux.app.engine import core
from loramux.app.engine.runner.memory import layer_costs
from loramux.app.engine.structured_output import client
from loramux.base_model.config import ModelRejected
from loramux.base_model.models.registry import FAMILIES
from tests.support.adapters.kinds import Kind
from tests.support.engine.constraints import grammar
from tests.support.engine.harness import Harness
from tests.support.engine.ranks import group_of
from tests.support.engine.routed_experts import check_experts, oracle_experts, returned_experts, rollouts
from tests.support.engine.speculation import guess_at_any_cost
from tests.support.models import experts, gemma, hybrids, latent, listed_families, towers
from tests.support.models.gpt_oss import make_gpt_oss

ON_EXPERTS = Kind(experts.stacked(*experts.STACKS, target_modules=experts.ATTENTION))
MODELS = {  # by family: how to write one, and an adapter that changes its routes
    **{name: (lambda folder, name=name: experts.make_moe(folder, name), experts.EVERYTHING) for name in experts.MODELS},
    "gpt_oss": (make_gpt_oss, ON_EXPERTS),
    "deepseek_v2": (lambda folder: latent.make_mla(folder, "v2"), latent.KINDS["everything"]),
    "deepseek_v3": (lambda folder: latent.make_mla(folder, "v3"), latent.KINDS["everything"]),
    "gemma4_text": (lambda folder: gemma.write_gemma(folder, gemma.text_config("26B-A4B")), gemma.ON_EXPERTS),
    "qwen3_5_moe_text": (
        lambda folder: hybrids.make_hybrid(folder, True, num_experts=5),
        hybrids.SPARSE_KINDS["plain"],
    ),
}
for name in "glm flash", "qwen3 next", "nemotron latent", "granite sparse":
    make = partial(listed_families.make_listed, name=name)
    MODELS[listed_families.MODELS[name][0]] = make, listed_families.kinds_of(name)["plain"]
MODELS["qwen3_vl_moe"] = partial(towers.make_tower_model, name="qwen3_vl_moe"), Kind({"target_modules": ["o_proj"]})
MANY = (
    lambda folder: experts.make_moe(folder, "qwen3_moe", num_experts=300, moe_intermediate_size=8),
    Kind({"target_modules": ["o_proj"]}),
)
WITH_WINDOWS = ("mixtral", "gpt_oss", "gemma4_text")
FLAGS = {"enable_return_routed_experts": True, "adapter_memory": 4 << 20, "max_running": 16, "max_context": 200}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    @cache
    def written(name):
        root, (make, kind) = tmp_path_factory.mktemp(name), MANY if name == "many" else MODELS[name]
        model = make(root / "model")
        adapter = kind.write(model, root / "a")
        return model, {"a": adapter}, {None: kind.base(model, torch.float32, "cpu"), "a": kind.oracle(model, adapter)}

    return written


def start(model, adapters, ranks=None, sequences=None, **flags):
    """With `sequences`, it has the KV memory of so many of full length."""
    settings = {"model_folder": str(model), "max_step_tokens": 70, "kv_memory": 4 << 20} | FLAGS | flags
    if sequences:
        decoder = Harness(EngineSettings(**settings)).engine.runner.decoder
        settings["kv_memory"] = int(sequences * layer_costs(decoder, 200).least(200))
    return Harness(EngineSettings(**settings), adapters, overlap=True, ranks=ranks)


def test_every_family_that_has_experts_is_tested():
    assert {name for name, family in FAMILIES.items() if family.experts} - {"gemma4_unified_text"} == set(MODELS)


@pytest.mark.parametrize(
    "family", [name if name == "qwen3_moe" else pytest.param(name, marks=pytest.mark.soak) for name in MODELS]
)
def test_they_are_the_routers_through_cached_prefixes_chunks_preemption_and_drafts(written, monkeypatch, family):
    guess_at_any_cost(monkeypatch)
    model, adapters, oracles = written(family)
    sequences = 5 if family in WITH_WINDOWS else 1.6  # with less, no window would stay in the prefix cache
    harness = start(model, adapters, sequences=sequences, speculate=3)
    results = rollouts(harness)
    assert 0 < sum(result.accepted_tokens for result in results) < harness.load.draft_tokens
    check_experts(harness, results, oracles)
    adapted = results[2]
    assert (returned_experts(harness, adapted) != oracle_experts(oracles[None], adapted.ids)[:-1]).any()


@pytest.mark.soak
def test_a_token_that_runs_again_for_a_late_mask_is_sent_once(written, monkeypatch):
    model, adapters, oracles = written("qwen3_moe")
    rng, receive = random.Random(0), client.GrammarProcess.receive
    monkeypatch.setattr(core, "MASK_GRACE", 0)
    monkeypatch.setattr(client.GrammarProcess, "receive", lambda *args: receive(*args) if rng.random() < 0.5 else [])
    harness = start(model, adapters)
    missed = harness.record_missed_masks()
    try:
        results = rollouts(harness, grammar=grammar(model, "[abc]{12}"))
    finally:
        harness.engine.structured_output.worker.close()
    assert missed
    check_experts(harness, results, oracles)


@pytest.mark.soak
def test_with_deterministic_and_more_experts_than_a_byte_counts(written):
    model, adapters, oracles = written("many")
    harness = start(model, adapters, deterministic=True, max_step_tokens=16)
    results = harness.run(
        harness.request([*range(20, 220, 10), n], "a", n=2, max_new_tokens=3, routed_from=0) for n in (7, 8)
    )
    check_experts(harness, results, oracles)
    assert max(returned_experts(harness, result).max() for result in results) > 255


@pytest.fixture(scope="module")
def group(model_folder):
    with group_of(2, model_folder) as started:
        yield started


@pytest.mark.soak
@pytest.mark.parametrize("split", ["expert_parallel", "data_parallel_attention"])
def test_they_are_the_same_on_several_ranks(written, group, split):
    model, adapters, oracles = written("glm4_moe")
    harness = start(model, adapters, group, tensor_parallel=2, **{split: True})
    check_experts(harness, rollouts(harness, max_new_tokens=20), oracles)


def test_nothing_is_kept_without_the_flag_and_a_dense_model_refuses_it(written, model_folder):
    runner = start(written("qwen3_moe")[0], {}, enable_return_routed_experts=False).engine.runner
    records = [layer.moe.experts.routing.record for layer in runner.decoder.layers if hasattr(layer, "moe")]
    assert (runner.recorder, records) == (None, [None])
    with pytest.raises(ModelRejected, match="this model is dense"):
        start(model_folder, {})


def test_the_gpus_router_writes_its_choices_where_the_reference_does():
    pytest.importorskip("triton", reason="Triton has no build for this platform")
    from loramux.kernels.moe import reference, routing
    from loramux.kernels.moe.operands import Routing

    device = "cuda" if torch.cuda.is_available() else "cpu"
    logits = torch.randn(3, 12, generator=torch.Generator().manual_seed(0)).to(device)
    found, expected = torch.full((2, 4, 2), -1, dtype=torch.int32, device=device)
    routing.route(logits[None], Routing(2, held=range(6, 12), record=found), found.new_ones(2))
    reference.route(logits, Routing(2, held=range(6, 12), record=expected))
    assert found.tolist() == expected.tolist() == [*np.argsort(-logits.cpu().numpy())[:, :2].tolist(), [-1, -1]]
