"""Qwen3.5, dense and with experts, against transformers with PEFT."""

import re
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForImageTextToText

from loramux.base_model.config import ModelRejected
from loramux.base_model.loader.checkpoint import CPU, Checkpoint
from loramux.base_model.loader.hf_config import read_config
from loramux.base_model.quantization.weights import WeightOnly
from loramux.lora.adapter import AdapterRejected
from tests.support.adapters.kinds import Kind, edit_tensors, misscaled
from tests.support.adapters.reading import read_adapter
from tests.support.engine.scored_runs import SCORED, TOLERANCE, error, start
from tests.support.models.checkpoints import FORMATS
from tests.support.models.experts import edit_weights
from tests.support.models.hybrids import (
    FULL,
    KINDS,
    LINEAR,
    SPARSE_KINDS,
    TARGETS,
    Rounded,
    hybrid_config,
    make_hybrid,
    remember,
)
from tests.support.models.images import make_seeing
from tests.support.models.model_files import edit_config
from tests.support.models.tiny import load_oracle, make_adapter, make_tokenizer, oracle_logprobs, perturb
from tests.support.server.serving import serve

VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return make_hybrid(tmp_path_factory.mktemp("dense"))


@pytest.mark.parametrize("sparse", [False, True])
def test_adapters_and_base_rows_in_one_batch(tmp_path, dense, sparse):
    model = make_hybrid(tmp_path / "model", True, linear_value_head_dim=24) if sparse else dense
    kinds = SPARSE_KINDS if sparse else KINDS
    folders = {name: kind.write(model, tmp_path / name, n) for n, (name, kind) in enumerate(kinds.items())}
    folders["wrong"] = misscaled(folders["plain"], tmp_path / "wrong")
    harness = start(model, folders, max_step_tokens=100)  # prompts are cut, and share steps with decoding rows

    def request(name, length, **sampling):
        ids = Kind().prompt(model, length, length)
        begins = kinds.get(name, Kind()).adapter_start(ids)
        return harness.request(ids, name, adapter_start=begins, max_new_tokens=5, **sampling)

    names = [*folders, None]
    results = harness.run([request(name, 150 - 21 * n, **SCORED) for n, name in enumerate(names)])
    results, [again] = dict(zip(names, results, strict=True)), harness.run([request("plain", 150, logprobs=True)])
    assert error(results[None], load_oracle(model)) < TOLERANCE
    oracles = {name: kind.oracle(model, folders[name]) for name, kind in kinds.items()}
    for name, oracle in oracles.items():
        assert error(results[name], oracle) < TOLERANCE, name
    assert again.cached_tokens >= 64 and error(again, oracles["plain"]) < TOLERANCE
    assert error(results["wrong"], oracles["plain"]) > 5 * TOLERANCE


def test_quantizing_leaves_the_narrow_projections_in_16_bits(tmp_path, dense):
    folder = KINDS["plain"].write(dense, tmp_path)
    harness = start(dense, {"a": folder}, quantize="fp8")
    [result] = harness.run([harness.request(range(5, 13), "a", max_new_tokens=2, **SCORED)])
    assert error(result, Rounded().oracle(dense, folder)) < TOLERANCE


@pytest.mark.parametrize(("form", "exact"), [("fp8_block", "in_proj_[ab]|gate$"), ("gptq", "attn|shared_|gate$")])
def test_quantized_as_published(tmp_path, form, exact):
    """With DoRA, which reads the quantized weights too."""
    layers = {"num_hidden_layers": 2, "layer_types": [LINEAR, FULL], "num_experts": 3, "linear_num_value_heads": 10}
    widths = dict.fromkeys(["hidden_size", "moe_intermediate_size", "shared_expert_intermediate_size"], 160)
    plain = make_hybrid(tmp_path / "plain", True, num_attention_heads=6, **layers, **widths)  # more than a block each
    (config, packer, _), packed = FORMATS[form], {}

    def dequantize(tensors):
        for key, weight in tensors.items():
            name = key.removesuffix(".weight")
            if weight.ndim == 2 and ".layers." in name and not re.search(exact, name):
                packed[name], tensors[key] = packer(name, weight)
        return tensors

    def quantize(tensors):
        kept = {key: tensor for key, tensor in tensors.items() if key.removesuffix(".weight") not in packed}
        return kept | {f"{name}.{part}": tensor for name, own in packed.items() for part, tensor in own.items()}

    model = edit_weights(shutil.copytree(edit_weights(plain, dequantize), tmp_path / "model"), quantize)
    assert any(".experts." in name for name in packed)
    folder = SPARSE_KINDS["dora"].write(plain, tmp_path / "dora")
    harness = start(edit_config(model, quantization_config=config), {"a": folder})
    [result] = harness.run([harness.request(range(5, 25), "a", max_new_tokens=2, **SCORED)])
    assert error(result, load_oracle(plain, folder)) < TOLERANCE


def test_a_schemes_targets_name_the_modules_of_the_whole_model(tmp_path):
    """A scheme with no input_activations must leave the inputs in 16 bits."""
    model, module = make_seeing(tmp_path), "layers.0.mlp.up_proj"

    def quantize(tensors):
        name = f"model.language_model.{module}.weight"
        return tensors | {name: tensors[name].to(torch.float8_e4m3fn), f"{name}_scale": torch.ones(1)}

    scheme = {"targets": [r"re:model\.language_model\..*up_proj"], "weights": {"type": "float", "num_bits": 8}}
    config = {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"0": scheme}}
    checkpoint = Checkpoint(edit_config(edit_weights(model, quantize), quantization_config=config))
    assert [type(block) for block in checkpoint.blocks(f"model.{module}", CPU)] == [WeightOnly]


def multimodal(root):
    """The model, and the oracles of an adapter of all of it, tower too, and of one of its text part."""
    torch.manual_seed(0)
    config = AutoConfig.for_model("qwen3_5", text_config=hybrid_config().to_dict(), vision_config=VISION)
    AutoModelForImageTextToText.from_config(config).save_pretrained(model := root / "model")
    make_tokenizer().save_pretrained(model)
    edit_weights(model, lambda tensors: remember(tensors) | {"mtp.fc.weight": torch.ones(64, 128)})
    whole = get_peft_model(AutoModelForImageTextToText.from_pretrained(model), LoraConfig(target_modules="all-linear"))
    perturb(whole, 0)
    whole.save_pretrained(root / "whole")
    text = make_adapter(model, root / "text", target_modules=TARGETS, use_dora=True)
    return model, {"whole": whole.eval(), "text": load_oracle(model, text)}


@pytest.mark.soak
def test_a_multimodal_checkpoint_over_http(tmp_path):
    (model, oracles), ids = multimodal(tmp_path), list(range(5, 95))
    with serve(model) as server:
        for name, oracle in oracles.items():
            server.add(name, tmp_path / name)
            expected = oracle_logprobs(oracle, ids)[:-1].gather(1, torch.tensor(ids[1:])[:, None])[:, 0]
            reply = server.generate(input_ids=ids, adapter_id=name, max_new_tokens=1, prompt_logprobs=True)
            assert (torch.tensor(reply["prompt_logprobs"][1:]) - expected).abs().max() < TOLERANCE, name
            reply = server.generate(input_ids=ids, adapter_id=name, max_new_tokens=4, temperature=0, ignore_eos=True)
            assert reply["output_ids"] == oracle_logprobs(oracle, ids + reply["output_ids"])[-5:-1].argmax(1).tolist()


@pytest.mark.parametrize("name", ["conv1d.weight", "conv1d.lora_A.weight", "A_log", "dt_bias"])
def test_changes_to_the_recurrence_are_refused(tmp_path, dense, name):
    folder = KINDS["some norms"].write(dense, tmp_path)
    key = f"base_model.model.model.layers.0.linear_attn.{name}"
    edit_tensors(folder, lambda tensors: tensors | {key: torch.ones(4)})
    with pytest.raises(AdapterRejected, match="convolution or decay"):
        read_adapter(folder, Checkpoint(dense))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"linear_num_value_heads": 3}, "a multiple of linear_num_key_heads"),
        ({"linear_num_key_heads": 0}, "must be positive"),
        ({"layer_types": ["sliding_attention"] * 3}, "layer type 'sliding_attention'"),
    ],
)
def test_a_faulty_config_is_refused(tmp_path, changes, cause):
    hybrid_config().save_pretrained(tmp_path)
    with pytest.raises(ModelRejected, match=cause):
        read_config(edit_config(tmp_path, **changes))
