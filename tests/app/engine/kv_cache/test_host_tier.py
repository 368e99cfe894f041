"""Prefixes that come back from host memory in a real engine, against transformers with PEFT."""

import numpy as np
import pytest

from loramux.app.common.messages import EngineSettings
from loramux.app.engine.runner import kv_copier
from loramux.app.engine.runner.memory import layer_costs
from tests.support.engine.harness import Harness
from tests.support.engine.host_tier import conversations
from tests.support.engine.ranks import SPLITS, group_of
from tests.support.engine.routed_experts import oracle_experts, returned_experts
from tests.support.engine.scored_runs import TOLERANCE, error, start
from tests.support.models.experts import make_moe
from tests.support.models.families import make_family
from tests.support.models.gemma import text_config, write_gemma
from tests.support.models.hybrids import make_hybrid
from tests.support.models.latent import make_mla
from tests.support.models.tiny import load_oracle, make_adapter, make_model

MODELS = {
    "pages": make_model,
    "recurrent": make_hybrid,
    "windows alone": lambda folder: make_family(folder, "mistral", sliding_window=17),
    "shared caches of two shapes": lambda folder: write_gemma(folder, text_config("E2B", sliding_window=20)),
    "latent": lambda folder: make_mla(folder, "v3"),
}
CONTEXT, COUNT, LENGTH = 200, 6, 100


def little_memory(model):
    """For two sequences on the device, and many on the host."""
    least = layer_costs(start(model).engine.runner.decoder, CONTEXT).least(CONTEXT)
    return {"kv_memory": 2 * least, "host_kv_memory": 40 * least, "max_context": CONTEXT, "max_running": 1}


def check_restored(harness, turns):
    assert all(result.cached_tokens >= 64 for result in turns[-1])
    assert harness.load.host_kv.restored_pages and not harness.load.used_pages


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.soak] * (name != "pages")) for name in MODELS])
def test_later_turns_come_from_the_host_and_match_peft(tmp_path, monkeypatch, name):
    monkeypatch.setattr(kv_copier, "PIECE", 20_000)
    model = MODELS[name](tmp_path / "model")
    folders = {"a": make_adapter(model, tmp_path / "a", target_modules=["o_proj", "down_proj"])}
    harness = start(model, folders, overlap=True, **little_memory(model))
    turns = conversations(harness, COUNT, LENGTH)
    check_restored(harness, turns)
    oracles = [load_oracle(model), load_oracle(model, folders["a"])]
    assert all(error(result, oracles[n % 2]) < TOLERANCE for n, result in enumerate(turns[-1]))


@pytest.mark.soak
def test_with_deterministic_the_replies_have_the_same_bits_with_and_without_it(model_folder):
    memory, found = little_memory(model_folder) | {"max_running": 4}, []
    for host in memory["host_kv_memory"], 0:
        harness = start(model_folder, deterministic=True, **memory | {"host_kv_memory": host})
        turns = conversations(harness, 5, LENGTH, temperature=1.0, seed=3)
        found.append([(result.tokens, result.logprobs.tolist()) for result in turns[-1]])
        assert bool(harness.load.host_kv.restored_pages) == bool(host)
    assert found[0] == found[1]


@pytest.fixture(scope="module")
def group(model_folder):
    with group_of(2, model_folder) as started:
        yield started


@pytest.mark.soak
@pytest.mark.parametrize("split", [None, "tensor", "attention"])
def test_every_rank_keeps_its_part_and_routed_experts_come_back_with_their_pages(tmp_path, request, split):
    model = make_moe(tmp_path, "qwen3_moe", moe_intermediate_size=64)
    flags = little_memory(model) | {"adapter_memory": 1 << 20, "enable_return_routed_experts": True}
    if split:
        flags |= SPLITS[split] | {"tensor_parallel": 2, "kv_memory": flags["kv_memory"] * 2 // 3, "max_running": 2}
    settings = EngineSettings(model_folder=str(model), **flags | {"max_context": None})
    harness, oracle = Harness(settings, {}, True, split and request.getfixturevalue("group")), load_oracle(model)
    turns = conversations(harness, COUNT + 2, LENGTH, routed_from=0)
    assert harness.load.host_kv.restored_pages
    for result in turns[-1]:
        assert error(result, oracle) < TOLERANCE
        np.testing.assert_array_equal(returned_experts(harness, result), oracle_experts(oracle, result.ids)[:-1])
