"""Adapters as trainers other than PEFT leave them, against PEFT."""

import shutil

import pytest
import torch

from tests.support.adapters.kinds import edit_config, edit_tensors
from tests.support.models.tiny import PROJECTIONS, load_oracle, make_adapter, oracle_logprobs

IDS = [0, 50, 60, 70, 80]
NOTES = {
    "unsloth_training_method": "qlora",
    "unsloth_load_in_4bit": True,
    "lora_dtype": "bfloat16",
    "lorap_lr_ratio": 16,
    "lorap_emb_lr": 1e-6,
    "_comment": "second run",
}


def check_against(server, folder, oracle):
    server.add("trainer", folder)
    reply = server.generate(input_ids=IDS, adapter_id="trainer", max_new_tokens=0, prompt_logprobs=True)
    server.http.delete("/admin/adapters/trainer")
    expected = oracle_logprobs(oracle, IDS)[range(len(IDS) - 1), IDS[1:]]
    assert reply["prompt_logprobs"][1:] == pytest.approx(expected.tolist(), abs=1e-3)


@pytest.mark.parametrize("changes", [NOTES, {"task_type": "SEQ_2_SEQ_LM"}], ids=["notes", "task"])
def test_settings_that_change_nothing(server, world, changes):
    folder = shutil.copytree(world.root / "a", world.root / "noted", dirs_exist_ok=True)
    edit_config(folder, **changes)
    check_against(server, folder, world.oracle("a"))


def test_the_head_as_tinker_names_it(server, world):
    folder = make_adapter(world.model, world.root / "tinker", target_modules=[*PROJECTIONS, "lm_head"])
    oracle = load_oracle(world.model, folder)
    edit_config(folder, target_modules="all-linear")
    edit_tensors(folder, lambda t: {k.replace("lm_head", "model.unembed_tokens"): t[k] for k in t if "lora_" in k})
    check_against(server, folder, oracle)


@pytest.mark.parametrize(
    ("edit", "cause", "blames_base"),
    [
        (lambda t: t | {"v_head.summary.weight": torch.ones(1, 64)}, "v_head.summary", False),
        (lambda t: {key.replace("model.layers", "encoder.block"): t[key] for key in t}, "encoder.block", True),
    ],
    ids=["stray", "encoder"],
)
def test_only_another_bases_tensors_are_blamed_on_it(server, world, edit, cause, blames_base):
    folder = shutil.copytree(world.root / "a", world.root / "stray", dirs_exist_ok=True)
    edit_config(folder, task_type="SEQ_2_SEQ_LM")
    edit_tensors(folder, edit)
    reply = server.http.put("/admin/adapters/stray", json={"source": str(folder)})
    assert (reply.status_code, cause in reply.text, "another base" in reply.text) == (422, True, blames_base)
