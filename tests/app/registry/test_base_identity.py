"""Every copy of one base has one fingerprint."""

import json

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig

from loramux.app.registry.base_identity import identify_base

EMBEDDING = torch.randn(100, 8, generator=torch.Generator().manual_seed(0))


def fingerprint(folder, config, embedding="model.embed_tokens.weight"):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({embedding: EMBEDDING}, folder / "model.safetensors")
    return identify_base(folder, "base").fingerprint


@pytest.mark.parametrize("model_type", ["gemma3", "gemma4", "qwen3_5", "qwen3_5_moe"])
def test_a_multimodal_base_is_the_same_saved_again_or_without_its_towers(model_type, tmp_path):
    """Gemma 3's published configs leave out what has its default, and a quantizer's copy spells it out."""
    short = {"model_type": model_type, "text_config": {"hidden_size": 512}}
    whole = AutoConfig.for_model(**short)
    found = {
        fingerprint(tmp_path, short, "language_model.model.embed_tokens.weight"),
        fingerprint(tmp_path, json.loads(whole.to_json_string()), "model.language_model.embed_tokens.weight"),
        fingerprint(tmp_path, json.loads(whole.text_config.to_json_string())),
    }
    assert len(found) == 1
    assert fingerprint(tmp_path, short | {"text_config": {"hidden_size": 1024}}) not in found


def test_only_the_files_that_are_loaded_count(tmp_path):
    expected = fingerprint(tmp_path, {"model_type": "llama"})
    (tmp_path / "consolidated.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    assert identify_base(tmp_path, "base").fingerprint == expected
    (tmp_path / "model.safetensors").rename(tmp_path / "shard.safetensors")
    save_file({"model.embed_tokens.weight": -EMBEDDING}, tmp_path / "model.safetensors")
    index = {"weight_map": {"model.embed_tokens.weight": "shard.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert identify_base(tmp_path, "base").fingerprint == expected
