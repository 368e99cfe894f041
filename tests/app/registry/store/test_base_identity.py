"""Every copy of one base has one fingerprint, and its samples tell it from a fine-tune."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from loramux.app.registry.store.base_identity import identify_base
from loramux.app.registry.store.base_samples import first_difference, sample_base
from tests.support.models.checkpoints import FORMATS, write_quantized
from tests.support.models.tiny import load_oracle, make_model

TUNED = "model.layers.1.self_attn.v_proj.weight"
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


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A base that every format can pack, and the same with a faint LoRA on one projection merged into it."""
    root = tmp_path_factory.mktemp("wide")
    base = make_model(root / "base", hidden_size=128, intermediate_size=256)
    tuned = get_peft_model(load_oracle(base), LoraConfig(target_modules=["v_proj"], layers_to_transform=[1]))
    spread = tuned.get_parameter(f"base_model.model.{TUNED}".replace(".weight", ".base_layer.weight")).std().item()
    with torch.no_grad():
        for name, parameter in tuned.named_parameters():
            if "lora_B" in name:
                parameter.normal_(0, 0.2 * spread)  # moves the weight by about 3% of its own spread
    tuned.merge_and_unload().save_pretrained(root / "tuned")
    return base, root / "tuned"


def cast(source, folder, dtype):
    load_oracle(source).to(dtype).save_pretrained(folder)
    return sample_base(folder)


def test_a_cast_is_the_same_base_and_a_merged_lora_is_not(wide, tmp_path):
    dtypes = torch.float32, torch.bfloat16, torch.float16
    bases, tuned = ([cast(source, tmp_path, dtype) for dtype in dtypes] for source in wide)
    assert {first_difference(one, other) for one in bases for other in bases} == {None}
    assert {first_difference(one, other) for one in bases for other in tuned} == {TUNED}


@pytest.mark.parametrize("name", FORMATS)
def test_a_quantized_copy_is_the_same_base_unless_its_last_norm_was_trained(wide, name, tmp_path):
    base = sample_base(wide[0])
    folder, _ = write_quantized(wide[0], tmp_path, FORMATS[name], fused=name == "fp8_tensor")
    assert first_difference(base, sample_base(folder)) is None
    tensors = load_file(folder / "model.safetensors")
    for norm, difference in ("model.layers.0.input_layernorm.weight", None), ("model.norm.weight",) * 2:
        tensors[norm] = tensors[norm] * 1.02  # AWQ and SmoothQuant move scales into the first
        save_file(tensors, folder / "model.safetensors")
        assert first_difference(base, sample_base(folder)) == difference


def test_a_merged_lora_shows_in_fp8_too(wide, tmp_path):
    folder, _ = write_quantized(wide[1], tmp_path, FORMATS["fp8_block"])
    assert first_difference(sample_base(wide[0]), sample_base(folder)) == TUNED


@pytest.mark.parametrize("name", ["gptq", "awq", "w8a8", "nvfp4_modelopt"])
def test_a_merged_lora_shows_between_two_checkpoints_of_one_quantizer(wide, name, tmp_path):
    base, again, tuned, other = (
        sample_base(write_quantized(source, tmp_path / str(n), FORMATS[format])[0])
        for n, (source, format) in enumerate([(wide[0], name), (wide[0], name), (wide[1], name), (wide[0], "w8a16")])
    )
    assert first_difference(base, again) is first_difference(base, other) is None
    assert first_difference(base, tuned).startswith(TUNED.removesuffix("weight"))
