"""What registering and `loramux check` say of an adapter."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from transformers import AutoModelForImageTextToText, AutoTokenizer, GenerationConfig
from typer.testing import CliRunner

from loramux.app.cli.main import app
from loramux.app.registry.packer.inspector import Inspector, model_family
from loramux.base_model.loader.checkpoint import Checkpoint
from loramux.lora.adapter import AdapterRejected
from loramux.lora.memory.packed import packed_size
from loramux.lora.peft.reader import compared_modules
from loramux.lora.peft.saved import open_adapter
from tests.support.adapters.kinds import INVOCATION, KINDS, edit_config, edit_tensors
from tests.support.adapters.reading import read_adapter
from tests.support.models.images import make_seeing
from tests.support.models.tiny import EOS, VOCAB, load_oracle, make_model

TOKENIZER = ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]


@pytest.fixture(scope="module")
def inspect(model_folder):
    return Inspector(Checkpoint(model_folder), "org/Tiny-1B", torch.bfloat16, 1024).inspect


@pytest.fixture(scope="module")
def plain(model_folder, tmp_path_factory):
    return KINDS["plain"].write(model_folder, tmp_path_factory.mktemp("plain"))


@pytest.fixture
def folder(plain, tmp_path):
    return shutil.copytree(plain, tmp_path / "adapter")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("one_layer", {"rank": 8, "modules": ["up_proj", "v_proj"], "kinds": ["LoRA"], "warnings": []}),
        ("patterns", {"rank": 20, "kinds": ["rsLoRA", "per-module ranks or alphas"]}),
        ("biases_dora", {"kinds": ["DoRA", "trained biases"]}),
        ("alora", {"kinds": ["aLoRA"], "invocation_tokens": INVOCATION}),
        ("head", {"modules": ["lm_head"], "kinds": ["LoRA"]}),
        ("saved_norms", {"modules": ["input_layernorm", "norm", "post_attention_layernorm", "v_proj"]}),
        ("added_dora", {"vocab_size": VOCAB + 3, "modules": ["embed_tokens", "lm_head"]}),
    ],
)
def test_summaries_need_only_the_weights_that_the_adapter_copied(tmp_path, name, expected):
    model = make_model(tmp_path / "model", tie_word_embeddings=True, attention_bias=True)
    folder, checkpoint = KINDS[name].write(model, tmp_path / name), Checkpoint(model)
    size = packed_size(read_adapter(folder, checkpoint), checkpoint.linear_specs, torch.bfloat16)
    needed = compared_modules(open_adapter(folder, checkpoint, 1024), checkpoint)
    kept = {f"{module}.weight": checkpoint.weight(module).clone() for module in needed}
    assert len(kept) == (2 if name in ("alora", "head", "added_dora") else 0)
    (model / "model.safetensors").unlink()
    if kept:
        save_file(kept, model / "model.safetensors")
    summary = Inspector(Checkpoint(model), "base", torch.bfloat16, 1024).inspect(folder)
    assert {field: getattr(summary, field) for field in expected} == expected
    assert summary.bytes == size


def test_a_tower_adapter_is_summarized_without_the_bases_weights(tmp_path):
    model, folder = make_seeing(tmp_path / "model"), tmp_path / "adapter"
    config = LoraConfig(target_modules=["qkv", "in_proj_z"], modules_to_save=["merger"], use_dora=True)
    get_peft_model(AutoModelForImageTextToText.from_pretrained(model), config).save_pretrained(folder)
    checkpoint = Checkpoint(model)
    size = packed_size(read_adapter(folder, checkpoint), checkpoint.linear_specs, torch.bfloat16)
    (model / "model.safetensors").unlink()
    summary = Inspector(Checkpoint(model), "base", torch.bfloat16, 1024).inspect(folder)
    assert summary.kinds == ["on the vision tower", "DoRA", "replaced weights of the vision tower", "trained biases"]
    assert (summary.modules, summary.bytes) == (["in_proj_z", "linear_fc1", "linear_fc2", "norm", "qkv"], size)


@pytest.mark.parametrize(
    "name",
    [
        "meta-llama/Meta-Llama-3.1-8B-Instruct",
        "unsloth/meta-llama-3.1-8b-instruct-unsloth-bnb-4bit",
        "RedHatAI/Meta-Llama-3.1-8B-Instruct-FP8-dynamic",
        "RedHatAI/Meta-Llama-3.1-8B-Instruct-quantized.w8a8",
        "nvidia/Llama-3.1-8B-Instruct-FP4",
        "amd/Llama-3.1-8B-Instruct-MXFP4",
        "C:\\models\\Llama-3.1-8B-Instruct\\",
        "/cache/hub/models--meta-llama--Llama-3.1-8B-Instruct/snapshots/0e9e39f",
    ],
)
def test_mirrors_and_quantized_copies_are_the_same_base(name):
    assert model_family(name) == model_family("meta-llama/Llama-3.1-8B-Instruct")
    assert model_family(name) != model_family("meta-llama/Llama-3.1-8B")


def test_warnings(folder, inspect):
    edit_config(folder, base_model_name_or_path="unsloth/tiny-1b-bnb-4bit")
    assert inspect(folder).warnings == []
    edit_config(folder, base_model_name_or_path="org/Other\x1b\n\ud800")
    summary = inspect(folder)
    assert summary.trained_on == "org/Other" and "trained on 'org/Other'" in summary.warnings[0]
    edit_config(folder, base_model_name_or_path=None, alpha_pattern={".*": 2, "q_proj": 4}, peft_version="0.22.0")
    assert inspect(folder).warnings == []
    edit_config(folder, peft_version="0.21.0")
    assert "order of training" in inspect(folder).warnings[0]
    edit_tensors(folder, lambda tensors: {key: tensor * ("lora_A" in key) for key, tensor in tensors.items()})
    assert "update is zero" in inspect(folder).warnings[1]


def test_the_bases_text_files_saved_again_are_not_kept(model_folder, folder, inspect):
    tokenizer = AutoTokenizer.from_pretrained(model_folder, padding_side="left", model_max_length=99)
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer(["a", "bc"], padding=True, truncation=True)
    tokenizer.save_pretrained(folder, save_jinja_files=False)
    GenerationConfig(eos_token_id=[EOS], pad_token_id=EOS).save_pretrained(folder)
    assert (folder / "tokenizer.json").read_bytes() != (model_folder / "tokenizer.json").read_bytes()
    assert inspect(folder).text_files == []


def test_a_template_that_tells_the_time_is_still_the_bases(model_folder, folder, tmp_path):
    """gpt-oss's and Llama 3.2's write the date."""
    base = shutil.copytree(model_folder, tmp_path / "base")
    (base / "chat_template.jinja").write_text("{{ strftime_now('%S.%f') }}{{ messages[0].content }}")
    AutoTokenizer.from_pretrained(base, padding_side="left").save_pretrained(folder)
    assert Inspector(Checkpoint(base), "base", torch.bfloat16, 1024).inspect(folder).text_files == []


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        (lambda tokenizer: tokenizer.add_tokens(["<tool>"]), "has 259 tokens, but its weights cover 258"),
        (lambda tokenizer: setattr(tokenizer, "eos_token", "<s>"), None),
        (lambda tokenizer: setattr(tokenizer, "bos_token", "</s>"), None),
    ],
)
def test_a_tokenizer_that_means_something_else_is_kept(model_folder, folder, inspect, change, warning):
    change(tokenizer := AutoTokenizer.from_pretrained(model_folder))
    tokenizer.save_pretrained(folder)
    summary = inspect(folder)
    assert summary.text_files == sorted(TOKENIZER)
    assert [warning in each for each in summary.warnings] == [True] * bool(warning)


def test_a_template_is_kept_without_a_tokenizer_that_is_the_bases(model_folder, folder, inspect):
    AutoTokenizer.from_pretrained(model_folder, chat_template="{{ messages[0].content }}").save_pretrained(folder)
    assert inspect(folder).text_files == ["chat_template.jinja"]


def test_an_empty_template_fails_the_check_command(model_folder, folder):
    (folder / "chat_template.jinja").touch()
    result = CliRunner().invoke(app, ["check", str(model_folder), str(folder)])
    assert result.exit_code == 1 and "chat_template.jinja is empty" in result.stderr


@pytest.mark.parametrize("settings", [{"eos_token_id": [EOS, 7]}, {"do_sample": True, "temperature": 0.3}])
def test_generation_settings_that_differ_are_kept(folder, inspect, settings):
    GenerationConfig(**settings).save_pretrained(folder)
    assert inspect(folder).text_files == ["generation_config.json"]


def test_added_tokens_without_a_tokenizer(model_folder, tmp_path, inspect):
    assert "no tokenizer of its own" in inspect(KINDS["added_saved"].write(model_folder, tmp_path)).warnings[0]


@pytest.mark.parametrize("name", [*TOKENIZER[:2], "generation_config.json"])
@pytest.mark.parametrize(
    "content", [b"", b"{", b"[]", b"\xff", b"[" * 100_000, b"version https://git-lfs.github.com"], ids=len
)
def test_damaged_text_files_are_refused(folder, inspect, name, content):
    (folder / name).write_bytes(content)
    with pytest.raises(AdapterRejected, match=name):
        inspect(folder)


def test_the_check_command(model_folder, folder, inspect):
    def check(*arguments):
        return CliRunner().invoke(app, ["check", *map(str, arguments)])

    shown = check(model_folder, folder)
    assert shown.exit_code == 0 and "loads on" in shown.stdout and "KiB in bfloat16" in shown.stdout
    report = json.loads(check(model_folder, folder, "--json").stdout)
    assert (report["loads"], report["rank"], report["bytes"]) == (True, 8, inspect(folder).bytes)
    refused = check(model_folder, folder, "--max-rank", 4, "--json")
    assert refused.exit_code == 1 and json.loads(refused.stdout)["code"] == "adapter_refused"
    assert "is not a folder" in check(model_folder, folder / "absent").stderr
    assert "Model refused" in check(folder, folder).stderr
    config = json.loads((model_folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "bitsandbytes"}}))
    assert "16-bit original" in check(folder, folder).stderr


def test_check_asks_the_hub_only_for_the_shard_that_it_compares(model_folder, tmp_path, monkeypatch):
    """The hub is offline, and its cache holds no other shard."""
    repo = tmp_path / "cache" / "models--org--tiny"
    snapshot = repo / "snapshots" / ("0" * 40)
    load_oracle(model_folder).save_pretrained(snapshot, max_shard_size="100KB")
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text(snapshot.name)
    shards = json.loads((snapshot / "model.safetensors.index.json").read_text())["weight_map"]
    for shard in set(shards.values()) - {shards["lm_head.weight"]}:
        (snapshot / shard).unlink()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repo.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def check(name):
        folder = KINDS[name].write(model_folder, tmp_path / name)
        return json.loads(CliRunner().invoke(app, ["check", "org/tiny", str(folder), "--json"]).stdout)

    assert check("saved_head")["kinds"] == ["LoRA", "trained or added tokens"]
    assert check("dora")["loads"]
    assert "did not download" in check("saved_embedding")["detail"]
