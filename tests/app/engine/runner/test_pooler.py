"""Embeddings, against the hidden states of transformers with PEFT."""

from functools import cache

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModel

from loramux.app.common.messages import EngineSettings
from tests.support.adapters.kinds import KINDS, Kind, misscaled
from tests.support.engine.constraints import oracle_embedding
from tests.support.engine.harness import Harness
from tests.support.models.tiny import PROJECTIONS, oracle_logprobs, perturb

CHOSEN = {name: KINDS[name] for name in ("rank_7", "dora", "saved_norms", "added_saved", "alora")} | {None: Kind()}
PAGE_BYTES = 8192


@pytest.fixture(scope="module")
def folders(model_folder, tmp_path_factory):
    return {name: kind.write(model_folder, tmp_path_factory.mktemp(name)) for name, kind in CHOSEN.items() if name}


@pytest.fixture(scope="module")
def check(model_folder, folders):
    @cache
    def oracle(name):
        kind = CHOSEN[name]
        return kind.oracle(model_folder, folders[name]) if name else kind.base(model_folder, torch.float32, "cpu")

    def check(results):
        for result in results:
            request = result.request
            model = oracle(request.adapter and request.adapter.key)
            if request.pooling:
                assert (result.finish, result.tokens) == ("length", [])
                found, expected = result.embedding, oracle_embedding(model, result.ids, request.pooling)
            else:
                found, expected = result.logprobs, result.expected(oracle_logprobs(model, result.ids))
            torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)

    return check


def start(model_folder, adapters, overlap=True, **settings):
    settings = {"adapter_memory": 8 << 20, "kv_memory": 200 * PAGE_BYTES} | settings
    return Harness(EngineSettings(model_folder=str(model_folder), **settings), adapters, overlap)


@pytest.mark.parametrize(("overlap", "step_tokens"), [(False, 512), (True, 23)])
def test_each_kind_and_pooling_beside_generation(model_folder, folders, check, overlap, step_tokens):
    harness, requests = start(model_folder, folders, overlap, max_step_tokens=step_tokens), []
    for n, (name, kind) in enumerate(CHOSEN.items()):
        for asked in ({"pooling": "last"}, {"logprobs": True, "prompt_logprobs": True}, {"pooling": "mean"}):
            ids = kind.prompt(model_folder, 15 + 9 * n, len(requests))
            requests.append(harness.request(ids, name, adapter_start=kind.adapter_start(ids), **asked))
    check(harness.run([*requests, harness.request([5], pooling="mean"), harness.request([5] * 512, pooling="mean")]))
    assert harness.load.used_pages == 0


def test_only_the_last_token_can_use_a_cached_prefix(model_folder, folders, check):
    harness, ids = start(model_folder, folders), Kind().prompt(model_folder, 48)
    asked = [("dora", "mean"), ("dora", "last"), ("dora", "mean"), (None, "last")]
    results = [harness.run([harness.request(ids, name, pooling=pooling)])[0] for name, pooling in asked]
    assert [result.cached_tokens for result in results] == [0, 32, 0, 0]
    check(results)


def test_a_preempted_mean_counts_each_position_once(model_folder, folders, check):
    harness = start(model_folder, folders, kv_memory=11 * PAGE_BYTES, max_step_tokens=3)
    growing = harness.request([5] * 15, "rank_7", max_new_tokens=60, logprobs=True)
    results = harness.run([growing, harness.request(Kind().prompt(model_folder, 128), "rank_7", pooling="mean")])
    assert harness.load.preemptions > 0
    check(results)


def test_an_adapter_trained_for_embeddings(model_folder, tmp_path):
    config = LoraConfig(target_modules=PROJECTIONS, task_type="FEATURE_EXTRACTION")
    model = get_peft_model(AutoModel.from_pretrained(model_folder), config).eval()
    perturb(model, 0)
    model.save_pretrained(tmp_path / "own")
    harness = start(model_folder, {"own": tmp_path / "own", "off": misscaled(tmp_path / "own", tmp_path / "off")})
    ids = Kind().prompt(model_folder)
    own, off = harness.run([harness.request(ids, name, pooling="last") for name in ("own", "off")])
    expected = model(input_ids=torch.tensor([ids])).last_hidden_state[0, -1]
    assert (own.embedding - expected).abs().max() < 1e-3 < 1e-2 < (off.embedding - expected).abs().max()


def test_states_that_are_not_numbers_fail_their_request_alone(model_folder, folders, check):
    harness = start(model_folder, folders)
    broken = harness.adapters["rank_7"]
    harness.host[broken.offset + broken.size // 2 : broken.offset + broken.size] = 0xFF
    bad, good = harness.run([harness.request([5, 6, 7], name, pooling="mean") for name in ("rank_7", "dora")])
    assert (bad.failure.code, bad.embedding) == ("no_valid_embedding", None)
    check([good])
