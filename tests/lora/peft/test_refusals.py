"""What cannot be served exactly is refused, with the cause and the cure."""

import json
import os
import shutil
import zipfile

import pytest
import torch
from peft import IA3Config, LoraConfig, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file

from loramux.base_model.loader.checkpoint import Checkpoint
from loramux.lora.adapter import AdapterRejected
from loramux.lora.peft.config import HARMLESS, VARIANTS, AdapterConfig
from loramux.lora.peft.files import adapter_files
from loramux.lora.peft.saved import open_adapter
from tests.support.adapters.kinds import INVOCATION, KINDS, WEIGHTS, Kind, edit_config, edit_tensors
from tests.support.adapters.reading import read_adapter
from tests.support.models.tiny import load_oracle, make_adapter, make_model

Q = "base_model.model.model.layers.0.self_attn.q_proj"
A, B = f"{Q}.lora_A.weight", f"{Q}.lora_B.weight"


@pytest.fixture(scope="module")
def checkpoint(model_folder):
    return Checkpoint(model_folder)


@pytest.fixture(scope="module")
def plain(model_folder, tmp_path_factory):
    return make_adapter(model_folder, tmp_path_factory.mktemp("plain"))


@pytest.fixture
def folder(plain, tmp_path):
    return shutil.copytree(plain, tmp_path / "adapter")


def refusal(folder, checkpoint, **limits):
    with pytest.raises(AdapterRejected) as raised:
        read_adapter(folder, checkpoint, **limits)
    return str(raised.value)


def test_every_field_of_pefts_config_has_a_ruling():
    assert LoraConfig().to_dict().keys() <= HARMLESS | VARIANTS.keys() | set(AdapterConfig.__struct_fields__)


@pytest.mark.parametrize(
    ("changes", "cause", "cure"),
    [
        ({"init_lora_weights": "pissa_niter_4"}, "PiSSA", "path_initial_model_for_weight_conversion"),
        ({"init_lora_weights": "OLoRA"}, "OLoRA", "path_initial_model_for_weight_conversion"),
        ({"init_lora_weights": "corda"}, "CorDA", "path_initial_model_for_weight_conversion"),
        ({"init_lora_weights": "astra"}, "Astra", "path_initial_model_for_weight_conversion"),
        ({"init_lora_weights": "lora_ga"}, "LoRA-GA", "path_initial_model_for_weight_conversion"),
        ({"init_lora_weights": "loftq"}, "LoftQ", "Save that base"),
        ({"init_lora_weights": "next_year"}, "next_year", "set it to true"),
        ({"task_type": "QUESTION_ANS"}, "QUESTION_ANS", "CAUSAL_LM"),
        ({"use_qalora": True}, "use_qalora", "merge_and_unload"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication", "base model"),
        ({"use_bdlora": {"nblocks": 2}}, "use_bdlora", "merge_and_unload"),
        ({"arrow_config": {"top_k": 2}}, "arrow_config", "one by one"),
        ({"kasa_config": {"beta": 1}}, "kasa_config", "merge_and_unload"),
        ({"megatron_config": {"tp": 2}}, "megatron_config", "Export"),
        ({"enable_lora": [True, False, True]}, "enable_lora", "current PEFT"),
        ({"unsloth_scaling": 2}, "unsloth_scaling", "Upgrade"),
        ({"lr_scale": 2}, "lr_scale", "Upgrade"),
        ({"use_new_variant": True}, "use_new_variant", "Upgrade"),
        ({"lora_parameters": {"scale": 20}}, "MLX", "transpose"),
        ({"lora_alpha": None}, "lora_alpha", "restore"),
        ({"lora_alpha": float("nan")}, "lora_alpha", "restore"),
        ({"use_rslora": "false"}, "use_rslora", "restore"),
        ({"r": 0}, "$.r", "restore"),
        ({"r": 16}, "has rank 8", "same save_pretrained"),
        ({"use_dora": True}, "no lora_magnitude_vector", "same save_pretrained"),
        ({"lora_bias": True}, "no lora_B.bias", "same save_pretrained"),
        ({"modules_to_save": ["lm_head"]}, "no copy", "remove it from modules_to_save"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices", "same save_pretrained"),
        ({"alora_invocation_tokens": [9999]}, "never act", "base"),
        ({"alpha_pattern": {"q_proj(": 1}}, "q_proj(", "names of the modules"),
        ({"alpha_pattern": {"(a{999}){999}": 1}}, "repeats", "names of the modules"),
        ({"alpha_pattern": {r"(.|..|\w)*\3\d\d\d": 1}}, "too long", "names of the modules"),
    ],
)
def test_configs(folder, checkpoint, changes, cause, cure):
    edit_config(folder, **changes)
    message = refusal(folder, checkpoint)
    assert cause in message and cure in message


def poisoned(tensor, value):
    tensor.view(-1)[-3] = value
    return tensor


@pytest.mark.parametrize(
    ("edit", "cause", "cure"),
    [
        (lambda t: t | {B: poisoned(t[B], torch.nan)}, "NaN", "earlier checkpoint"),
        (lambda t: t | {B: poisoned(t[B], torch.nan).bfloat16()}, "NaN", "earlier checkpoint"),
        (lambda t: t | {A: poisoned(t[A], -torch.inf).half()}, "infinite", "earlier checkpoint"),
        (lambda t: t | {A: poisoned(t[A].double(), 1e300)}, "too large for float32", "earlier checkpoint"),
        (lambda t: {}, "no tensors", "save_model"),
        (lambda t: {key: torch.empty(0) for key in t}, "ZeRO-3", "Gather"),
        (lambda t: t | {A: t[A].to(torch.int8)}, "int8", "float32"),
        (lambda t: t | {A: t[A][:4]}, "disagree on its rank", "again"),
        (lambda t: t | {A: t[A][None]}, "needs [rank, 64]", "13 of the adapter's 14 modules fit"),
        (lambda t: {key: t[key] for key in t if key != B}, "lacks its lora_B", "again"),
        (lambda t: t | {f"{Q}.lora_magnitude_vector": torch.ones(64)}, "use_dora is false", "same save_pretrained"),
        (lambda t: t | {f"{Q}.lora_E": torch.ones(8, 1)}, "lora_E", "remove"),
        (lambda t: t | {f"{Q}.lora_a": torch.ones(8, 1)}, "MLX", "transpose"),
        (lambda t: t | {f"{Q}.lora_A.other.weight": t[A].clone()}, "more than one adapter", "by itself"),
        (lambda t: t | {f"{Q}.base_layer.bias": torch.ones(64)}, "no such bias", "Remove"),
        (lambda t: t | {"base_model.model.qa_outputs.weight": torch.ones(2, 64)}, "'qa_outputs'", "Remove"),
        (lambda t: t | {A.replace(".0.", ".9."): t[A].clone()}, "layers.9", "Remove"),
        (lambda t: {key.replace("model.model", "model.vision"): t[key] for key in t}, "vision", "Serve it on"),
        (lambda t: t | {"model.norm.lora_A.weight": t[A].clone()}, "model.norm", "modules_to_save"),
        (lambda t: t | {"lm_head.weight": torch.ones(5000, 64)}, "at most 4096", "merge_and_unload"),
        (
            lambda t: t | {"lm_head.weight": torch.ones(260, 64), "model.embed_tokens.weight": torch.ones(259, 64)},
            "[259, 260]",
            "resize_token_embeddings",
        ),
        (
            lambda t: t | {A.replace("q_", "qkv_"): t[A].clone(), B.replace("q_", "qkv_"): torch.ones(128, 8)},
            "both",
            "by itself",
        ),
    ],
)
def test_tensors(folder, checkpoint, edit, cause, cure):
    edit_tensors(folder, edit)
    message = refusal(folder, checkpoint)
    assert cause in message and cure in message


@pytest.mark.parametrize(
    ("kind", "cause", "cure"),
    [
        (Kind({"init_lora_weights": "pissa"}), "PiSSA", "path_initial_model_for_weight_conversion"),
        (Kind({"target_modules": ["q_proj"], "modules_to_save": ["down_proj"]}), "whole weight", "target_modules"),
        (Kind({"target_modules": ["embed_tokens"]}, added=2), "rows of lm_head", "modules_to_save"),
        (Kind({"alora_invocation_tokens": INVOCATION, "modules_to_save": ["norm"]}), "replaced norms", "Train"),
        (Kind({"alora_invocation_tokens": INVOCATION, "trainable_token_indices": [3]}), "tokens", "Train"),
    ],
)
def test_what_peft_trains_but_cannot_be_served(model_folder, checkpoint, tmp_path, kind, cause, cure):
    message = refusal(kind.write(model_folder, tmp_path), checkpoint)
    assert cause in message and cure in message


def test_the_cure_for_pissa_works(model_folder, checkpoint, tmp_path):
    config = LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights="pissa")
    model = get_peft_model(load_oracle(model_folder), config)
    model.peft_config["default"].init_lora_weights = True
    model.save_pretrained(tmp_path / "initial")
    model.peft_config["default"].init_lora_weights = "pissa"
    layer = model.model.model.layers[0].self_attn.q_proj
    layer.lora_B["default"].weight.data += 0.1
    trained = layer.weight + layer.get_delta_weight("default")
    model.save_pretrained(tmp_path / "converted", path_initial_model_for_weight_conversion=tmp_path / "initial")
    pair = read_adapter(tmp_path / "converted", checkpoint).updates[0].pairs[0]
    served = checkpoint.weight("model.layers.0.self_attn.q_proj") + pair.scale * pair.b @ pair.a
    torch.testing.assert_close(served, trained)


@pytest.mark.parametrize("config", [IA3Config(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)])
def test_other_peft_methods(model_folder, checkpoint, tmp_path, config):
    get_peft_model(load_oracle(model_folder), config).save_pretrained(tmp_path)
    assert f"peft_type is '{config.peft_type.value}'" in refusal(tmp_path, checkpoint)


@pytest.mark.parametrize("shape", [{"hidden_size": 32}, {"num_key_value_heads": 4}, {"num_hidden_layers": 3}])
def test_the_wrong_base(checkpoint, tmp_path, shape):
    other = make_model(tmp_path / "other", **shape)
    message = refusal(make_adapter(other, tmp_path / "adapter"), checkpoint)
    assert "another base model" in message and f"Serve it on '{other}'" in message


def test_limits(folder, checkpoint):
    assert "--max-rank" in refusal(folder, checkpoint, max_rank=7)
    edit_tensors(folder, lambda t: t | {B: poisoned(t[B], 7e4)})
    saved = open_adapter(folder, checkpoint, 8)
    assert saved.check_values(torch.bfloat16)
    with pytest.raises(AdapterRejected, match=r"too large for float16.*--dtype bfloat16"):
        saved.check_values(torch.float16)


def test_dora_on_a_row_of_zeros(model_folder, checkpoint, tmp_path):
    def zero_a_row(tensors):
        for key in ("base_layer.weight", "lora_B.weight"):
            tensors[f"base_model.model.lm_head.{key}"][5] = 0
        return tensors

    edit_tensors(KINDS["dora_ends"].write(model_folder, tmp_path), zero_a_row)
    assert "cannot normalize" in refusal(tmp_path, checkpoint)


@pytest.mark.parametrize("name", [WEIGHTS, "adapter_config.json"])
def test_damaged_files(folder, checkpoint, name):
    whole = (folder / name).read_bytes()
    for length in (0, 5, 200, len(whole) - 1):
        (folder / name).write_bytes(whole[:length])
        assert ("truncated" if name == WEIGHTS else "not valid JSON") in refusal(folder, checkpoint)
    (folder / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n")
    assert "git lfs pull" in refusal(folder, checkpoint)


def test_a_config_nested_too_deeply_or_too_large(folder, checkpoint):
    (folder / "adapter_config.json").write_text("[" * 100_000)
    assert "not valid JSON" in refusal(folder, checkpoint)
    (folder / "adapter_config.json").write_text(json.dumps({"r": 8, "revision": " " * (5 << 20)}))
    assert "4 MiB" in refusal(folder, checkpoint)


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_never_runs_code(folder, checkpoint, zipped):
    (folder / WEIGHTS).unlink()
    pickled, proof = folder / "adapter_model.bin", folder / "ran"
    torch.save({A: MakesAFolder(proof)}, pickled, _use_new_zipfile_serialization=zipped)
    assert ("could run code" if zipped else "not written by torch.save") in refusal(folder, checkpoint)
    assert not proof.exists()
    torch.load(pickled, weights_only=False)
    assert proof.exists()


def test_pickles_of_other_things(folder, checkpoint):
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / WEIGHTS).items()}
    torch.save(tensors, folder / WEIGHTS)
    assert "Rename it" in refusal(folder, checkpoint)
    pickled = (folder / WEIGHTS).rename(folder / "adapter_model.bin")
    with zipfile.ZipFile(pickled, "a") as archive:
        archive.writestr("more", bytes(1000), zipfile.ZIP_DEFLATED)
    assert "compressed" in refusal(folder, checkpoint)
    for stored in (
        [1],
        {"model": tensors},
        tensors | {A: tensors[A].to_sparse()},
        tensors | {A: tensors[A].to("meta")},
    ):
        torch.save(stored, pickled)
        assert "ordinary tensors" in refusal(folder, checkpoint)


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ([], "is empty"),
        (["README.md"], "README.md"),
        (["adapter_config.json", "adapters.safetensors"], "MLX"),
        (["adapter_config.json"], "neither"),
        (["adapter_model.bin"], "no adapter_config.json"),
        (["checkpoint-900", "checkpoint-1000", "runs"], "checkpoint-1000"),
        (["config.json", "model-00001-of-00002.safetensors"], "whole model"),
        (["adapter_config.json", "adapter_model-00001-of-00002.safetensors"], "shards"),
        (["lora-f16.gguf"], "GGUF"),
    ],
)
def test_folders_that_hold_no_adapter(names, cause):
    with pytest.raises(AdapterRejected, match=cause):
        adapter_files(names)
