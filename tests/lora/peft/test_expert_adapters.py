"""Adapters on experts: older spellings, mixes, sizes and refusals."""

import re
import shutil

import pytest
import torch

from loramux.app.registry.packer.inspector import Inspector
from loramux.base_model.loader.checkpoint import Checkpoint
from loramux.lora.adapter import AdapterRejected
from loramux.lora.memory.packed import packed_size
from loramux.lora.mix import mix_adapters
from loramux.lora.peft.saved import open_adapter
from tests.support.adapters.kinds import Kind, edit_config, edit_tensors, misscaled
from tests.support.adapters.reading import read_adapter
from tests.support.engine.scored_runs import SCORED, TOLERANCE, error, start
from tests.support.models.experts import (
    ATTENTION,
    EVERYTHING,
    EVERYTHING_APART,
    STACKS,
    make_moe,
    repeat_outer_factors,
    reverse,
    stacked,
)
from tests.support.models.tiny import load_oracle

BLOCK = "base_model.model.model.layers.0.block_sparse_moe"


def written(root, family):
    model = make_moe(root / "model", family)
    return model, EVERYTHING.write(model, root / "stacked"), EVERYTHING_APART.write(model, root / "apart", 1)


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    return written(tmp_path_factory.mktemp("mixtral"), "mixtral")


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    return written(tmp_path_factory.mktemp("granite"), "granitemoe")


def answer(model, adapter):
    harness = start(model, {"a": adapter})
    return harness.run([harness.request(range(5, 25), "a", max_new_tokens=2, **SCORED)])[0]


def rename(folder, names):
    def renamed(key):
        for old, new in names.items():
            key = key.replace(old, new)
        return key

    edit_tensors(folder, lambda tensors: {renamed(key): tensor for key, tensor in tensors.items()})


def test_mixtral_as_transformers_4_names_it_and_peft_converts_it(mixtral, tmp_path):
    model, _, apart = mixtral
    folder = shutil.copytree(apart, tmp_path / "old")
    rename(folder, {".mlp.": ".block_sparse_moe.", "gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"})
    edit_config(folder, target_modules=[*ATTENTION, "gate", "w1", "w2", "w3"], target_parameters=None)
    assert error(answer(model, folder), load_oracle(model, folder)) < TOLERANCE


def test_granite_as_transformers_4_names_it(granite, tmp_path):
    model, whole, _ = granite
    folder = shutil.copytree(whole, tmp_path / "old")
    reverse(6, None)(folder)
    rename(folder, {"experts.base_layer": "input_linear", "experts": "output_linear", "router": "router.layer"})
    targets = {"target_parameters": ["input_linear.weight", "output_linear.weight"], "lora_alpha": 1}
    edit_config(folder, **targets, alpha_pattern={r"(in|out)put_linear\.weight|layer|._proj": 16})
    assert error(answer(model, folder), load_oracle(model, whole)) < TOLERANCE


def test_a_mix_of_both_forms(mixtral, tmp_path):
    (model, whole, apart), checkpoint = mixtral, Checkpoint(mixtral[0])
    parts = [(open_adapter(whole, checkpoint, 64), 0.7), (open_adapter(apart, checkpoint, 64), -0.4)]
    load_oracle(model, misscaled(whole, tmp_path / "first", 0.7)).merge_and_unload().save_pretrained(
        tmp_path / "merged"
    )
    oracle = EVERYTHING_APART.oracle(tmp_path / "merged", misscaled(apart, tmp_path / "second", -0.4))
    assert error(answer(model, mix_adapters(parts, checkpoint, 64)), oracle) < TOLERANCE
    with pytest.raises(AdapterRejected, match="ranks of the mix add up to 12"):
        mix_adapters(parts, checkpoint, 11)


def test_the_summary_has_one_experts_rank_and_the_packed_size(mixtral):
    (model, whole, apart), checkpoint = mixtral, Checkpoint(mixtral[0])
    summaries = [Inspector(checkpoint, str(model), torch.float32, 8).inspect(folder) for folder in (whole, apart)]
    for summary, folder, rank in zip(summaries, (whole, apart), (8, 4), strict=True):
        assert (summary.rank, summary.kinds) == (rank, ["LoRA", "on experts", "on the router"])
        assert summary.bytes == packed_size(read_adapter(folder, checkpoint), checkpoint.linear_specs, torch.float32)
    layers, experts, rank, hidden = 2, 5, 8, 64  # gate and up share a stacked A, and ranks are padded
    assert summaries[1].bytes - summaries[0].bytes == layers * experts * rank * hidden * 4


def add(**shapes):
    return lambda tensors: tensors | {f"{BLOCK}.{key}": torch.ones(shape) for key, shape in shapes.items()}


def pair(module, a, b):
    return add(**{f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b})


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (add(**{"experts.2.up_proj.lora_magnitude_vector": 32}), "DoRA or lora_bias on an expert.*merge_and_unload"),
        (add(**{"experts.2.up_proj.weight": (32, 64)}), "replaces a tensor of a mixture.*target_parameters"),
        (add(**{"router.weight": (6, 64)}), "replaces the whole weight of .*mlp.gate.*target_modules"),
        (pair("experts.2.up_proj", (8, 64), (32, 8)), "both .*gate_up_proj and single experts"),
        (pair("experts.6.up_proj", (8, 64), (32, 8)), r"14 of the adapter.s 15 modules fit.*experts\.6\.up_proj"),
        (pair("input_linear", (48, 64), (64, 48)), "two updates of .*gate_up_proj"),
        (pair("experts", (40, 32), (64, 40)), r"another base model.*\[40, 32\].*6 experts"),
        (pair("experts", (48, 33), (64, 48)), r"another base model.*\[48, 33\]"),
        (pair("experts", (24, 32), (64, 24)), r"experts\.down_proj' has rank 4, but r and rank_pattern give it 8"),
        (pair("experts", (0,), (0,)), "is empty.*ZeRO-3"),
        (lambda tensors: {k: v for k, v in tensors.items() if "experts.lora_B" not in k}, "lacks its lora_B"),
    ],
)
def test_refusals(granite, tmp_path, edit, message):
    folder = shutil.copytree(granite[1], tmp_path / "adapter")
    edit_tensors(folder, edit)
    with pytest.raises(AdapterRejected, match=message):
        read_adapter(folder, Checkpoint(granite[0]))


def test_experts_that_peft_saved_whole_are_refused(granite, tmp_path):
    folder = Kind({"target_modules": ["o_proj"], "modules_to_save": ["experts"]}).write(granite[0], tmp_path)
    with pytest.raises(AdapterRejected, match=r"experts\.down_proj' replaces a tensor.*target_parameters"):
        read_adapter(folder, Checkpoint(granite[0]))


def test_a_square_stack_needs_its_version_only_when_no_other_shows_the_direction(granite, tmp_path):
    model, whole, _ = granite
    both, alone = shutil.copytree(whole, tmp_path / "both"), Kind(stacked(STACKS[0])).write(model, tmp_path / "alone")
    edit_config(both, peft_version=None)
    assert error(answer(model, both), load_oracle(model, whole)) < TOLERANCE
    for version in ("0.19.1.dev0@abc", "latest"):
        edit_config(alone, peft_version=version)
        with pytest.raises(AdapterRejected, match=f"is square.*{re.escape(version)}.*Set it to 0.19.0 or 0.19.1"):
            read_adapter(alone, Checkpoint(model))


@pytest.mark.parametrize("kind", [EVERYTHING, EVERYTHING_APART], ids=["stacked", "apart"])
def test_a_factor_that_all_experts_repeat_is_held_once(mixtral, tmp_path, kind):
    (model, whole, apart), checkpoint = mixtral, Checkpoint(mixtral[0])
    original = whole if kind is EVERYTHING else apart
    folder = repeat_outer_factors(shutil.copytree(original, tmp_path / "adapter"), 5, 64)
    assert error(answer(model, folder), kind.oracle(model, folder)) < TOLERANCE

    def size(adapter):
        return packed_size(adapter, checkpoint.linear_specs, torch.float32)

    before, after = (Inspector(checkpoint, "", torch.float32, 8).inspect(each).bytes for each in (original, folder))
    layers, spared, factors, rank, hidden = 2, 4, 2 if kind is EVERYTHING else 3, 8, 64
    assert before - after == layers * spared * factors * rank * hidden * 4
    assert after == size(read_adapter(folder, checkpoint))

    own, other = (open_adapter(each, checkpoint, 64) for each in (folder, original))
    halves, with_other = (mix_adapters([(own, a), (b, 1 - a)], checkpoint, 64) for a, b in ((0.5, own), (1, other)))
    assert size(halves) < size(with_other)
    for mix in halves, with_other:
        torch.testing.assert_close(answer(model, mix).logprobs, answer(model, folder).logprobs, atol=TOLERANCE, rtol=0)


def test_one_value_of_one_expert_keeps_a_factor_apart(mixtral, tmp_path):
    model, _, apart = mixtral
    folder = repeat_outer_factors(shutil.copytree(apart, tmp_path / "adapter"), 5, 64)

    def nudge(tensors):
        tensors["base_model.model.model.layers.0.mlp.experts.4.up_proj.lora_A.weight"][-1, -1] += 1
        return tensors

    edit_tensors(folder, nudge)
    assert error(answer(model, folder), EVERYTHING_APART.oracle(model, folder)) < TOLERANCE
