"""A real model, downloaded from the hub: SmolLM2-135M-Instruct, which is tied and stored in bfloat16."""

import json
import shutil

import pytest
import torch
from huggingface_hub import try_to_load_from_cache
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer
from typer.testing import CliRunner

from loramux.app.cli.main import app
from loramux.app.common.messages import EngineSettings
from loramux.base_model.loader.download import fetch_model
from tests.support.engine.harness import Harness
from tests.support.engine.scored_runs import TOLERANCE
from tests.support.engine.top_logprobs import SCORING, error
from tests.support.models.tiny import PROJECTIONS, load_oracle, oracle_logprobs

pytestmark = pytest.mark.soak
NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANKS = (1, 7, 16, 64)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder, root = fetch_model(NAME), tmp_path_factory.mktemp("smollm")
    torch.manual_seed(0)
    model = None
    for rank in RANKS:
        config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=PROJECTIONS, task_type="CAUSAL_LM")
        if model is None:
            model = get_peft_model(load_oracle(folder), config, f"r{rank}")
        else:
            model.add_adapter(f"r{rank}", config)
    for name, weight in model.named_parameters():
        if ".lora_B." in name:
            weight.data.normal_(std=0.03 * weight.shape[1] ** -0.5)
    model.save_pretrained(root)
    return folder, root, model.eval()


def test_ranks_and_base_rows_in_one_batch_match_peft(trained):
    folder, root, oracle = trained
    names = [f"r{rank}" for rank in RANKS]
    settings = EngineSettings(model_folder=str(folder), kv_memory=64 << 20, adapter_memory=160 << 20, max_context=256)
    harness = Harness(settings, {name: root / name for name in names})
    ids = AutoTokenizer.from_pretrained(folder).encode("The capital of France is Paris, and the capital of Peru is")
    results = harness.run([harness.request(ids, name, **SCORING) for name in [None, *names]])
    with oracle.disable_adapter():
        assert error(results[0], oracle_logprobs(oracle, results[0].ids)) < TOLERANCE
    for name, result in zip(names, results[1:], strict=True):
        oracle.set_adapter(name)
        assert error(result, oracle_logprobs(oracle, result.ids)) < TOLERANCE
        for module in oracle.modules():
            if hasattr(module, "set_scale"):
                module.set_scale(name, 1.1)
        assert error(result, oracle_logprobs(oracle, result.ids)) > 5 * TOLERANCE


def test_check_by_name_downloads_no_weights_and_sees_through_a_resaved_tokenizer(trained, tmp_path, monkeypatch):
    folder, root, _ = trained
    adapter = shutil.copytree(root / "r1", tmp_path / "adapter")
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    tokenizer.pad_token = tokenizer.unk_token
    tokenizer(["a", "b c"], padding=True, truncation=True, max_length=8)
    tokenizer.save_pretrained(adapter)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    report = json.loads(CliRunner().invoke(app, ["check", NAME, str(adapter), "--json"]).stdout)
    assert (report["loads"], report["rank"], report["text_files"], report["warnings"]) == (True, 1, [], [])
    assert try_to_load_from_cache(NAME, "config.json", tmp_path / "cache")
    assert not try_to_load_from_cache(NAME, "model.safetensors", tmp_path / "cache")
