"""Every kind of adapter, in one batch with base rows, against transformers with PEFT."""

from dataclasses import dataclass

import pytest
import torch

from loramux.base_model.loader.checkpoint import Checkpoint
from loramux.base_model.specs.linear import HEAD
from loramux.lora import embedding_head
from loramux.lora.memory.packed import packed_size
from loramux.lora.peft.base_rows import base_rows
from tests.support.adapters.kinds import KINDS, TRAINED, kinds_for, misscaled
from tests.support.adapters.reading import read_adapter
from tests.support.engine.scored_runs import TOLERANCE
from tests.support.engine.top_logprobs import SCORING, error, start
from tests.support.models.tiny import VOCAB, load_oracle, make_model, oracle_logprobs

BASES = {"untied": {}, "tied": {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}}
CASES = [(base, name) for base in BASES for name, kind in KINDS.items() if not kind.needs or kind.needs in BASES[base]]


@dataclass
class Batch:
    model: object
    folders: dict
    results: dict  # by kind; None is the base
    misscaled: dict


@pytest.fixture(scope="module")
def batches(tmp_path_factory):
    made = {}
    for base, overrides in BASES.items():
        root = tmp_path_factory.mktemp(base)
        model = make_model(root / "model", **overrides)
        folders = {name: kind.write(model, root / name, n) for n, (name, kind) in enumerate(kinds_for(model).items())}
        wrong = {f"{name}!": misscaled(folder, root / f"{name}!") for name, folder in folders.items()}
        harness = start(model, folders | wrong)
        requests = {}
        for key in [*folders, None, *wrong]:
            kind = KINDS[key.rstrip("!") if key else "plain"]
            ids = kind.prompt(model)
            requests[key] = harness.request(ids, key, adapter_start=kind.adapter_start(ids), **SCORING)
        results = dict(zip(requests, harness.run(requests.values()), strict=True))
        made[base] = Batch(model, folders, results, {name: results[f"{name}!"] for name in folders})
    return made


@pytest.mark.parametrize(("base", "name"), CASES)
def test_a_kind_matches_peft_and_a_wrong_scale_does_not(batches, base, name):
    batch = batches[base]
    oracle = KINDS[name].oracle(batch.model, batch.folders[name])
    right, wrong = batch.results[name], batch.misscaled[name]
    assert right.request.vocab_size == KINDS[name].vocab_size(batch.model)
    assert error(right, oracle_logprobs(oracle, right.ids)) < TOLERANCE
    assert error(wrong, oracle_logprobs(oracle, wrong.ids)) > 5 * TOLERANCE


@pytest.mark.parametrize("base", BASES)
def test_base_rows_beside_them_are_untouched(batches, base):
    result = batches[base].results[None]
    assert error(result, oracle_logprobs(load_oracle(batches[base].model), result.ids)) < TOLERANCE


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sixteen_bits_stay_near_float32(batches, dtype):
    batch = batches["tied"]
    harness = start(batch.model, batch.folders, dtype=dtype)
    exact = {name: batch.results[name] for name in batch.folders}
    scoring = {"max_new_tokens": 0, "prompt_logprobs": True}
    requests = [
        harness.request(r.ids, name, adapter_start=r.request.adapter_start, **scoring) for name, r in exact.items()
    ]
    for name, result in zip(exact, harness.run(requests), strict=True):
        assert (result.logprobs - exact[name].logprobs).square().mean().sqrt() < 6 * torch.finfo(
            getattr(torch, dtype)
        ).eps, name


def test_alora_starts_from_the_bases_cached_prefix(batches):
    batch, kind = batches["untied"], KINDS["alora"]
    harness = start(batch.model, {"alora": batch.folders["alora"]})
    ids = kind.prompt(batch.model, 90)
    harness.run([harness.request(ids)])
    [result] = harness.run([harness.request(ids, "alora", adapter_start=kind.adapter_start(ids), logprobs=True)])
    assert result.cached_tokens == kind.adapter_start(ids) // 16 * 16 > 0
    expected = oracle_logprobs(kind.oracle(batch.model, batch.folders["alora"]), result.ids)
    assert (result.logprobs - result.expected(expected)).abs().max() < TOLERANCE


def test_saved_tables_cost_only_the_rows_that_changed(batches):
    batch = batches["tied"]
    checkpoint = Checkpoint(batch.model)
    read = {name: read_adapter(folder, checkpoint) for name, folder in batch.folders.items()}
    assert read["head"].extras.keys() == {embedding_head.HEAD_A, embedding_head.HEAD_B, embedding_head.HEAD_SCALE}
    assert read["tokens"].extras[embedding_head.HEAD_IDS].tolist() == sorted(TRAINED)
    assert read["added_untrained"].extras[embedding_head.EMBED_IDS].tolist() == [VOCAB, VOCAB + 1, VOCAB + 2]
    plain, tied = (packed_size(read[name], checkpoint.linear_specs, torch.float32) for name in ("plain", "saved_tied"))
    assert 1 < (tied - plain) / checkpoint.weight(HEAD).nbytes < 1.1  # one table serves both ends


@pytest.mark.parametrize("quantize", [None, "fp8"])
def test_the_bases_rows_in_blocks_are_its_weights(model_folder, monkeypatch, quantize):
    monkeypatch.setattr("loramux.lora.peft.base_rows.BLOCK_VALUES", 1000)
    checkpoint = Checkpoint(model_folder, quantize)
    for name in [HEAD, *(name for spec in checkpoint.linear_specs for name, _ in spec.slices)]:
        assert torch.cat(list(base_rows(checkpoint, name))).equal(checkpoint.weight(name))


@pytest.mark.parametrize("name", ["dora", "fused_dora"])
def test_dora_normalizes_the_quantized_weights(batches, name):
    batch = batches["untied"]
    checkpoint = Checkpoint(batch.model, "fp8")
    adapter = read_adapter(batch.folders[name], checkpoint)
    unquantized = read_adapter(batch.folders[name], Checkpoint(batch.model))
    oracle = KINDS[name].oracle(batch.model, batch.folders[name])
    for spec in checkpoint.linear_specs:
        names = [spec.fused_module] if KINDS[name].fused and spec.fused_module else [n for n, _ in spec.slices]
        layers = [oracle.model.get_submodule(n) for n in names]
        weight = torch.cat([checkpoint.weight(n) for n, _ in spec.slices])
        weight += torch.cat([layer.get_delta_weight("default") for layer in layers])
        magnitude = torch.cat([layer.lora_magnitude_vector["default"].weight for layer in layers])
        torch.testing.assert_close(adapter.updates[spec.index].gain, magnitude / weight.norm(dim=1))
        assert not torch.allclose(adapter.updates[spec.index].gain, unquantized.updates[spec.index].gain, rtol=1e-3)
