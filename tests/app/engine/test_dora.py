"""DoRA's gains from the engine's weights, against the packer's from the checkpoint, which are tested against PEFT."""

import shutil

import pytest
import torch

from loramux.app.common.messages import EngineSettings, FinishDora
from loramux.app.engine import dora
from loramux.app.engine.runner import row_norms
from tests.support.adapters.kinds import KINDS, edit_tensors
from tests.support.engine.harness import Result
from tests.support.engine.resident_norms import assert_finished_alike, unfinished_harness
from tests.support.models import families, gemma, hybrids, latent, listed_families
from tests.support.models.checkpoints import FORMATS, write_quantized
from tests.support.models.experts import edit_weights
from tests.support.models.families import make_family


def settings(model, **changes):
    sizes = {"adapter_memory": 4 << 20, "kv_memory": 4 << 20}
    return EngineSettings(model_folder=str(model), dtype="bfloat16", **sizes, **changes)


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(dora, "PIECE", 20_000)
    monkeypatch.setattr(row_norms, "WEIGHT_VALUES", 1)
    monkeypatch.setattr(row_norms, "B_VALUES", 1)


@pytest.fixture(scope="module")
def biased(tmp_path_factory):
    root = tmp_path_factory.mktemp("biased")
    model = make_family(root / "model", "llama", intermediate_size=192, attention_bias=True, mlp_bias=True)
    return model, KINDS["biases_dora"].write(model, root / "dora")


@pytest.mark.parametrize("form", [None, "gptq_desc_act", "mixed", "w8a8", "nf4"])
def test_gains_and_biases_are_the_packers(biased, tmp_path, form):
    model, folder = biased
    assert_finished_alike(settings(write_quantized(model, tmp_path, FORMATS[form])[0] if form else model), folder)


def test_on_a_model_that_transformers_runs(biased):
    assert_finished_alike(settings(biased[0], model_impl="transformers"), biased[1])


def test_the_packer_keeps_the_layers_that_have_no_gemm(tmp_path):
    model = latent.make_mla(tmp_path / "model", "v3")
    assert_finished_alike(settings(model), latent.KINDS["dora"].write(model, tmp_path / "dora"))


@pytest.mark.soak
@pytest.mark.parametrize("name", ["phi3", "granite", "qwen3.5", "gemma", *listed_families.MODELS])
def test_families_that_fuse_reorder_or_scale_their_weights(tmp_path, name):
    folder = tmp_path / "model"
    if name in listed_families.MODELS:
        model, kinds = listed_families.make_listed(folder, name), listed_families.kinds_of(name)
    elif name == "qwen3.5":
        model, kinds = hybrids.make_hybrid(folder, sparse=True), hybrids.SPARSE_KINDS
    elif name == "gemma":
        model, kinds = gemma.write_gemma(folder, gemma.text_config("E2B")), gemma.KINDS
    else:
        model, kinds = make_family(folder, name, **families.MODELS[name]), families.KINDS
    assert_finished_alike(settings(model), kinds["dora"].write(model, tmp_path / "dora"))


def test_a_row_of_zeros_is_refused_by_name_and_the_engine_goes_on(biased, tmp_path):
    def blank(tensors):
        for key, tensor in tensors.items():
            if "layers.1.mlp.up_proj" in key and "lora_A" not in key:
                tensor[3] = 0
        return tensors

    model, folder = (shutil.copytree(each, tmp_path / each.name) for each in biased)
    edit_weights(model, blank)
    edit_tensors(folder, blank)
    harness = unfinished_harness(settings(model), folder)
    harness.results[-1] = refusal = Result(None)
    harness.engine.handle(FinishDora(-1, harness.adapters["unfinished"].offset))
    [result] = harness.run([harness.request([3, 4, 5])])
    assert refusal.failure.code == "adapter_refused" and "model.layers.1.mlp.up_proj is zero" in refusal.failure.detail
    assert result.finish == "length"


def test_without_its_weights_the_engine_gives_the_job_back(biased):
    harness = unfinished_harness(settings(biased[0]), biased[1])
    finisher = dora.DoraFinisher(harness.engine.runner.row_norms(harness.host))
    finisher.add(FinishDora(7, 0))
    assert finisher.advance() == []
    before = harness.host.clone()
    [answer] = finisher.advance(has_weights=False)
    assert (answer.id, answer.finish, finisher.busy) == (7, "cancelled", False) and torch.equal(harness.host, before)
