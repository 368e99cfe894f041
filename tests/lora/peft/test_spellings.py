"""Files as other tools and editors save them give the same adapter; damaged ones give that, or a refusal."""

import json
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file

from loramux.base_model.loader.checkpoint import Checkpoint
from loramux.lora import embedding_head
from loramux.lora.adapter import AdapterRejected
from loramux.lora.memory.packed import pack, packed_size
from loramux.lora.peft.files import adapter_files
from tests.support.adapters.kinds import KINDS, WEIGHTS, Kind, edit_config, edit_tensors
from tests.support.adapters.reading import read_adapter
from tests.support.models.tiny import make_model

CONFIG = "adapter_config.json"
KIND = Kind(
    {
        "use_dora": True,
        "use_rslora": True,
        "target_modules": ["q_proj", "down_proj", "lm_head"],
        "rank_pattern": {"q_proj": 3},
        "alpha_pattern": {r"layers\.1\..*": 5},
        "modules_to_save": ["input_layernorm"],
        "trainable_token_indices": [7, 3],
    }
)


@pytest.fixture(scope="module")
def checkpoint(model_folder):
    return Checkpoint(model_folder)


@pytest.fixture(scope="module")
def clean(model_folder, tmp_path_factory):
    return KIND.write(model_folder, tmp_path_factory.mktemp("clean"))


@pytest.fixture
def folder(clean, tmp_path):
    return shutil.copytree(clean, tmp_path / "adapter")


def packed(folder, checkpoint):
    adapter = read_adapter(folder, checkpoint)
    out = torch.zeros(packed_size(adapter, checkpoint.linear_specs, torch.float32), dtype=torch.uint8)
    pack(adapter, checkpoint.linear_specs, torch.float32, out)
    return out.numpy().tobytes()


def outcome(folder, checkpoint):
    """The packed bytes, or None for a refusal. Any other exception fails the test."""
    try:
        return packed(folder, checkpoint)
    except AdapterRejected as error:
        assert str(error).isprintable() and len(str(error)) < 1000
        return None


@pytest.mark.parametrize(
    "save",
    [
        lambda config: json.dumps(config).encode("utf-8-sig"),
        lambda config: json.dumps(config).encode("utf-16"),  # as Windows PowerShell's > writes
        lambda config: json.dumps(config, indent="\t").replace("\n", "\r\n").encode() + b"\r\n\r\n",
        lambda config: json.dumps(dict(reversed(config.items())), separators=",:").encode(),
        lambda config: json.dumps({key: value for key, value in config.items() if value}).encode(),
        lambda config: json.dumps({key: value or None for key, value in config.items()}).encode(),
        lambda config: json.dumps({key: value for key, value in config.items() if key != "peft_type"}).encode(),
        lambda config: json.dumps(json.loads(json.dumps(config), parse_int=float)).encode(),
    ],
)
def test_a_config_saved_another_way(clean, folder, checkpoint, save):
    (folder / CONFIG).write_bytes(save(json.loads((clean / CONFIG).read_text())))
    assert packed(folder, checkpoint) == packed(clean, checkpoint)


@pytest.mark.parametrize(
    "changes",
    [
        {"target_modules": ".*_proj"},
        {"target_modules": "all-linear"},
        {"target_modules": None, "fan_in_fan_out": None, "task_type": None},
        {"peft_type": "lora", "task_type": "causal_lm"},
        {"merge_weights": True, "enable_lora": None},
        {"use_new_variant": False, "new_config": None, "new_pattern": {}, "peft_version": "9.0"},
        {"init_lora_weights": "eva", "eva_config": {"rho": 2.0}},
        {"init_lora_weights": False, "auto_mapping": {"unsloth_fixed": True}},
        {"base_model_name_or_path": "unsloth/tiny-bnb-4bit", "modules_to_save": ["input_layernorm", "score"]},
    ],
)
def test_keys_of_older_and_newer_peft(clean, folder, checkpoint, changes):
    edit_config(folder, **changes)
    assert packed(folder, checkpoint) == packed(clean, checkpoint)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("base_model.model.", ""),
        ("base_model.model.", "module.base_model.model."),
        ("base_model.model.", "base_model.model.base_model.model."),
        ("base_model.model.", "base_model.model._orig_mod."),
        ("base_model.model.", "base_model.model.language_model."),
        ("model.layers.", "model.language_model.layers."),
        ("base_model.model.model.", "base_model.model."),
        ("lora_magnitude_vector", "lora_magnitude_vector.default.weight"),
        ("lora_A.", "lora_A.my-adapter."),
        ("layernorm.weight", "layernorm.modules_to_save.default.weight"),
    ],
)
def test_stray_names(clean, folder, checkpoint, old, new):
    edit_tensors(folder, lambda tensors: {key.replace(old, new): tensor for key, tensor in tensors.items()})
    assert load_file(folder / WEIGHTS).keys() != load_file(clean / WEIGHTS).keys()
    assert packed(folder, checkpoint) == packed(clean, checkpoint)


def test_what_only_training_needs_is_dropped(clean, folder, checkpoint):
    q, head = "model.layers.0.self_attn.q_proj", "base_model.model.lm_head"
    extra = {
        f"base_model.model.{q}.lora_velora_embed": torch.ones(4),
        f"base_model.model.{q}.lora_monteclora_sampler.std_prior": torch.ones(4),
        f"base_model.model.{q}.base_layer.weight": checkpoint.weight(q).clone(),
        f"{head}.base_layer.weight": checkpoint.weight("lm_head").clone(),
    }
    edit_tensors(folder, lambda tensors: tensors | extra)
    assert packed(folder, checkpoint) == packed(clean, checkpoint)


def test_a_frozen_table_that_was_held_in_float16_is_the_bases(tmp_path):
    model = make_model(tmp_path / "model", dtype=torch.bfloat16, hidden_size=256, num_hidden_layers=1)
    folder, checkpoint = KINDS["head"].write(model, tmp_path / "adapter"), Checkpoint(model)
    edit_tensors(folder, lambda tensors: {key: tensor.half() for key, tensor in tensors.items()})
    assert not checkpoint.weight("lm_head").half().float().equal(checkpoint.weight("lm_head"))
    assert embedding_head.HEAD_IDS not in read_adapter(folder, checkpoint).extras


def test_only_the_adapters_own_files_are_copied():
    names = ["optimizer.pt", "checkpoint-5", "adapter_model.bin", WEIGHTS, "tokenizer.json", CONFIG, "README.md"]
    assert adapter_files(names) == [CONFIG, WEIGHTS, "tokenizer.json"]


def replace(path, data):
    path.unlink()  # ext4 flushes a file that is truncated and written again
    path.write_bytes(data)


def mutated(data, rng, end):
    data = bytearray(data)
    at = rng.randrange(end)
    data[at : at + rng.choice([0, 1, 1, 1, 4])] = rng.choice(
        [b"", rng.randbytes(1), *(bytes([c]) for c in b'09-e"[{,.')]
    )
    return bytes(data)


ODD = [
    None,
    True,
    False,
    0,
    -1,
    1.5,
    1e400,
    10**400,
    "",
    "x",
    "\ud800",
    [],
    [[]],
    [-1],
    ["x"],
    {},
    {"": None},
    {"(": 1},
]


def test_any_field_set_to_anything(clean, folder, checkpoint):
    """Only the fields that change inference may change the result."""
    expected, config = packed(clean, checkpoint), json.loads((clean / CONFIG).read_text())
    changed = set()
    for key in config:
        for value in ODD:
            replace(folder / CONFIG, json.dumps(config | {key: value}).encode())
            if outcome(folder, checkpoint) not in (None, expected):
                changed.add(key)
    assert changed == {"lora_alpha", "alpha_pattern", "use_rslora"}


def test_mutated_config_bytes(clean, folder, checkpoint):
    expected, whole, rng = packed(clean, checkpoint), (clean / CONFIG).read_bytes(), random.Random(0)
    meaning = ("lora_alpha", "alpha_pattern", "trainable_token_indices")
    same = 0
    for _ in range(400):
        replace(folder / CONFIG, data := mutated(whole, rng, len(whole)))
        result = outcome(folder, checkpoint)
        same += result == expected
        if result not in (None, expected):
            assert [json.loads(data).get(key) for key in meaning] != [json.loads(whole)[key] for key in meaning]
    assert 0 < same < 400


def test_mutated_safetensors_headers(clean, folder, checkpoint):
    expected, whole, rng = packed(clean, checkpoint), (clean / WEIGHTS).read_bytes(), random.Random(0)
    end = 8 + int.from_bytes(whole[:8], "little")
    header = json.loads(whole[8:end])
    values = [
        "F16",
        "I32",
        "BOOL",
        "F4",
        "F8_E4M3",
        "C64",
        "F6_E2M3",
        [],
        [0],
        [2**63, 0],
        [2**40, 2**40],
        [4, 2],
        None,
    ]
    for _ in range(300):
        entry = header[key := rng.choice(sorted(header))]
        shape = entry.get("shape", [1])
        field, value = rng.choice(
            [(rng.choice(list(entry)), rng.choice(values)), ("shape", [*shape[::-1], 1][: rng.choice([2, 3])])]
        )
        edited = json.dumps(header | {key: entry | {field: value}}).encode()
        text = rng.choice([edited, mutated(whole[8:end], rng, end - 8)])
        for data in (len(text).to_bytes(8, "little") + text + whole[end:], mutated(whole, rng, end)):
            replace(folder / WEIGHTS, data)
            result = outcome(folder, checkpoint)
            assert result in (None, expected), data[:end]


def test_mutated_pickles(clean, folder, checkpoint):
    (folder / WEIGHTS).unlink()
    torch.save(
        {key: tensor.clone() for key, tensor in load_file(clean / WEIGHTS).items()}, folder / "adapter_model.bin"
    )
    assert packed(folder, checkpoint) == packed(clean, checkpoint)
    whole, rng = (folder / "adapter_model.bin").read_bytes(), random.Random(0)
    refused = 0
    for _ in range(100):
        at = rng.randrange(3000)
        replace(folder / "adapter_model.bin", whole[:at] + rng.randbytes(1) + whole[at + 1 :])
        refused += outcome(folder, checkpoint) is None
    assert refused > 50
