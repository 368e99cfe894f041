"""The decoder against transformers, in each form that a Llama checkpoint takes."""

import shutil

import pytest
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams
from huggingface_hub import constants
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from loramux.app.common.messages import EngineSettings
from loramux.base_model.config import ModelRejected
from loramux.base_model.decoder import Decoder
from loramux.base_model.loader.checkpoint import Checkpoint
from loramux.base_model.loader.download import fetch_model
from tests.support.adapters.kinds import KINDS, misscaled
from tests.support.engine.harness import Harness
from tests.support.models.model_files import configured, edit_config, edit_tensors
from tests.support.models.quantized import base_projections, round_activations, write_dequantized
from tests.support.models.tiny import load_oracle, make_adapter, make_model, oracle_logprobs

PROMPT = list(range(5, 45))
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}


def generate(folder, **settings):
    harness = Harness(EngineSettings(model_folder=str(folder), **settings))
    return harness.run([harness.request(PROMPT, max_new_tokens=4, logprobs=True, prompt_logprobs=True)])


def error(result, oracle):
    return (result.logprobs - result.expected(oracle_logprobs(oracle, result.ids))).abs().max()


@pytest.mark.parametrize(
    "overrides",
    [
        {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0} | LLAMA3},
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}},
        {"tie_word_embeddings": True, "dtype": torch.bfloat16},
        {"attention_bias": True, "mlp_bias": True, "head_dim": 24, "num_key_value_heads": 4},
    ],
)
def test_matches_transformers(tmp_path, overrides):
    [result] = generate(make_model(tmp_path, **overrides))
    assert error(result, load_oracle(tmp_path)) < 1e-4


def test_shards_and_a_config_of_transformers_4(tmp_path):
    rope = {"rope_type": "llama3", "rope_theta": 500.0} | LLAMA3
    oracle = load_oracle(make_model(tmp_path / "whole", rope_parameters=rope))
    oracle.save_pretrained(tmp_path / "old", max_shard_size="100KB")

    old = {"rope_scaling": {"rope_type": "llama3"} | LLAMA3, "rope_theta": 500.0, "torch_dtype": "float32"}
    edit_config(tmp_path / "old", ("rope_parameters", "dtype"), **old)
    assert len(list((tmp_path / "old").glob("*.safetensors"))) > 1
    assert error(generate(tmp_path / "old")[0], oracle) < 1e-4


def compress(model_folder, folder):
    """An FP8 checkpoint, laid out and rounded by compressed-tensors."""
    model = AutoModelForCausalLM.from_pretrained(model_folder)
    apply_quantization_config(model, QuantizationConfig(config_groups={"FP8_DYNAMIC": ["Linear"]}, ignore=["lm_head"]))
    for module in base_projections(model):
        low, high = module.weight.data.aminmax(dim=1, keepdim=True)
        module.weight_scale.data = calculate_qparams(low, high, module.quantization_scheme.weights)[0]
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    assert load_file(folder / "model.safetensors")["model.layers.0.mlp.up_proj.weight"].dtype == torch.float8_e4m3fn
    return folder


@pytest.mark.parametrize("stored", [False, True])
def test_fp8_with_adapters_that_see_unrounded_activations(model_folder, tmp_path, stored):
    plain = write_dequantized(model_folder, tmp_path / "dequantized")
    adapters = {"lora": make_adapter(plain, tmp_path / "lora"), "dora": KINDS["dora"].write(plain, tmp_path / "dora")}
    folder, quantize = (compress(model_folder, tmp_path / "fp8"), None) if stored else (model_folder, "fp8")
    harness = Harness(EngineSettings(model_folder=str(folder), quantize=quantize), adapters)
    scored = {"max_new_tokens": 3, "logprobs": True, "prompt_logprobs": True}
    names = [None, *adapters]
    results = harness.run([harness.request(range(n, n + 5), name, **scored) for n in range(2, 12) for name in names])

    def matches(name, adapter):
        oracle = round_activations(load_oracle(plain, adapter))
        return sum(error(result, oracle) < 1e-3 for result in results[names.index(name) :: len(names)])

    # An activation within float32's error of a tie can round either way, and spoils its sequence.
    assert all(matches(name, adapters.get(name)) >= 8 for name in names)
    assert matches("lora", misscaled(adapters["lora"], tmp_path / "off")) == 0


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (configured(model_type="gpt2"), "'gpt2' has no native family. Those are llama"),
        (configured(hidden_act="gelu"), "'gelu' is not supported"),
        (configured(hidden_size="wide"), "hidden_size"),
        (configured(intermediate_size=100), r"gate_proj.weight .* is \[176, 64\]"),
        (configured(num_hidden_layers=1), "model.layers.1"),
        (configured(tie_word_embeddings=True), "lm_head.weight"),
        (configured(rope_parameters={"rope_type": "dynamic", "factor": 2.0}), "'dynamic' is not supported"),
        (configured(quantization_config={"load_in_8bit": True}), r"8 bits \(LLM.int8\).*Serve the 16-bit original"),
        (configured(quantization_config={"quant_method": "hqq"}), "'hqq' is not supported"),
        (edit_tensors(lambda tensors: tensors.pop("model.norm.weight")), "lacks the tensor model.norm.weight"),
        (lambda folder: (folder / "model.safetensors").write_text("version https://git-lfs"), "model.safetensors"),
        (lambda folder: (folder / "model.safetensors").unlink(), "saved as safetensors"),
        (lambda folder: (folder / "config.json").write_text("{"), "config.json"),
    ],
)
def test_refusals_name_the_cause(model_folder, tmp_path, damage, cause):
    damage(shutil.copytree(model_folder, tmp_path / "model"))
    with pytest.raises(ModelRejected, match=cause):
        Decoder(Checkpoint(tmp_path / "model"), torch.float32, torch.device("cpu"))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"max_context": 513}, "512 positions"),
        ({"max_context": 500, "kv_memory": 100_000}, "Raise --kv-memory"),
        ({"kv_memory": 1 << 50}, "Lower --adapter-memory or --kv-memory"),
        ({"lora_backend": "triton"}, "needs a GPU"),
    ],
)
def test_settings_that_cannot_work_are_refused(model_folder, settings, cause):
    with pytest.raises(ModelRejected, match=cause):
        generate(model_folder, **settings)


def test_a_name_that_is_no_model_is_refused_without_the_hub(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    for name, cause in {"": "no folder", "./typo": "no folder", str(tmp_path): "is an adapter"}.items():
        with pytest.raises(ModelRejected, match=cause):
            fetch_model(name)


def test_a_cached_commit_is_found_offline(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    (cached := tmp_path / "models--acme--base" / "snapshots" / ("0" * 40)).mkdir(parents=True)
    assert fetch_model("acme/base", cached.name, weights=False).samefile(cached)
    with pytest.raises(ModelRejected, match="HF_HUB_OFFLINE"):
        fetch_model("acme/base", "1" * 40)
