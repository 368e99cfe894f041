"""Every copy of one base has one fingerprint, and its samples tell it from a fine-tune."""

import json
import re
from functools import partial

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from loramux.app.registry.packer.base_sampler import sample_base
from loramux.app.registry.store.base_identity import identify_base
from loramux.app.registry.store.base_samples import first_difference
from tests.support.models import experts, families, gemma, hybrids, images, latent
from tests.support.models.checkpoints import FORMATS, write_quantized
from tests.support.models.gpt_oss import make_gpt_oss, to_mxfp4
from tests.support.models.tiny import load_oracle, make_model

TUNED = "model.layers.1.self_attn.v_proj"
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
    spread = tuned.get_parameter(f"base_model.model.{TUNED}.base_layer.weight").std().item()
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


ROUNDED = [name for name in FORMATS if name not in ("gptq_desc_act", "w4a16_actorder")]  # those two are calibrated


def quantize(source, root, name):
    return write_quantized(source, root, FORMATS[name], fused=name == "fp8_tensor")[0]


@pytest.mark.parametrize("name", ROUNDED)
def test_a_rounded_copy_is_the_same_base_and_that_of_a_fine_tune_is_not(wide, name, tmp_path):
    base, tuned = (sample_base(folder) for folder in wide)
    folder = quantize(wide[0], tmp_path / "base", name)
    rounded, rounded_tuned = sample_base(folder), sample_base(quantize(wide[1], tmp_path / "tuned", name))
    assert first_difference(base, rounded) is first_difference(rounded, base) is None
    assert first_difference(base, rounded_tuned) == first_difference(rounded, tuned) == TUNED
    assert first_difference(rounded, rounded_tuned) == TUNED
    tensors = load_file(folder / "model.safetensors")
    save_file(tensors | {"model.norm.weight": tensors["model.norm.weight"] * 1.02}, folder / "model.safetensors")
    assert first_difference(base, sample_base(folder)) == "model.norm.weight"


def test_two_quantizers_agree_on_one_base(wide, tmp_path):
    names = "gptq", "w8a8", "fp8_block", "nvfp4_modelopt"
    bases, tuned = (
        [sample_base(quantize(source, tmp_path / source.name / name, name)) for name in names] for source in wide
    )
    assert {first_difference(one, other) for one in bases for other in bases} == {None}
    assert {first_difference(one, other) for one in bases for other in tuned} == {TUNED}


def test_stacked_experts_are_compared_too(tmp_path):
    plain = make_gpt_oss(tmp_path / "plain")
    to_mxfp4(plain, tmp_path / "rounded")
    one, other = sample_base(plain), sample_base(tmp_path / "rounded")
    assert other.quantized and one.tensors.keys() == other.tensors.keys()
    assert first_difference(one, other) is None


@pytest.mark.soak
@pytest.mark.parametrize(
    "make",
    [
        *(partial(families.make_family, model_type=name, **own) for name, own in families.MODELS.items()),
        *(partial(experts.make_moe, family=name) for name in experts.MODELS),
        *(partial(latent.make_mla, name=name) for name in latent.MODELS),
        *(partial(gemma.write_gemma, config=gemma.text_config(layout)) for layout in gemma.LAYOUTS),
        partial(hybrids.make_hybrid, sparse=True),
        images.make_seeing,
    ],
)
def test_every_familys_tensors_are_all_compared(make, tmp_path):
    file = make(tmp_path) / "model.safetensors"
    base, tensors = sample_base(tmp_path), {name: tensor.clone() for name, tensor in load_file(file).items()}
    kinds = {re.sub(r"layers\.\d+", "", name): name for name in tensors if not re.search(r"experts\.[1-9]", name)}
    for name in kinds.values():
        save_file(tensors | {name: tensors[name] * 1.1 + 0.01}, file)
        assert first_difference(base, sample_base(tmp_path)), name
