"""Every quantized format against PEFT. `test_quantizers.py` does the same with what real quantizers write."""

import json
import random
import subprocess
import sys

import pytest
import structlog
import torch

from loramux.base_model.config import ModelRejected
from loramux.base_model.decoder import Decoder
from loramux.base_model.loader import download, progress
from loramux.base_model.loader.checkpoint import CPU, Checkpoint
from loramux.kernels.operands import Input
from loramux.lora.adapter import AdapterRejected
from tests.support.adapters.reading import read_adapter
from tests.support.engine.quantized_parity import assert_matches_peft
from tests.support.models.checkpoints import FORMATS, GPTQ, WHOLE_BLOCKS, scheme, schemes, write_quantized
from tests.support.models.model_files import configured, edit_config, edit_tensors
from tests.support.models.quantized import round_rows_int8, write_dequantized
from tests.support.models.tiny import make_adapter, make_model

Q = "model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Its widths leave short last groups and blocks."""
    shape = {"hidden_size": 160, "intermediate_size": 272, "head_dim": 64}
    return make_model(tmp_path_factory.mktemp("source"), attention_bias=True, **shape)


def load(folder):
    return Decoder(Checkpoint(folder), torch.float32, CPU)


@pytest.mark.parametrize("name", FORMATS)
def test_matches_peft(source, tmp_path, name):
    assert_matches_peft(*write_quantized(source, tmp_path, FORMATS[name]), tmp_path, FORMATS[name].rounding)


def test_int8_while_loading(model_folder, tmp_path):
    plain = write_dequantized(model_folder, tmp_path / "dequantized", rounding=round_rows_int8)
    assert_matches_peft(model_folder, plain, tmp_path, lambda _: round_rows_int8, quantize="int8")


def test_fp8_is_weight_only_on_a_card_without_fp8_units(source, tmp_path, monkeypatch):
    monkeypatch.setattr("loramux.kernels.platform.Platform.has_fp8", False)
    assert_matches_peft(*write_quantized(source, tmp_path, FORMATS["fp8_tensor"]), tmp_path)


@pytest.mark.parametrize("fused", [False, True])
def test_whole_blocks_of_fp8_round_their_inputs_beside_weight_only_ones(tmp_path, fused):
    """With one KV head, k and v are half a block high."""
    shape = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 4, "head_dim": 64}
    source = make_model(tmp_path / "source", attention_bias=True, num_key_value_heads=2 if fused else 1, **shape)
    folder, plain = write_quantized(source, tmp_path, WHOLE_BLOCKS, fused=fused)
    assert_matches_peft(folder, plain, tmp_path, WHOLE_BLOCKS.rounding)
    with pytest.raises(AssertionError):
        assert_matches_peft(folder, plain, tmp_path / "unrounded")


def test_fused_modules_and_a_quantized_head(source, tmp_path):
    folders = write_quantized(source, tmp_path, FORMATS["gptq_desc_act"], fused=True, head=True)
    assert_matches_peft(*folders, tmp_path)


@pytest.mark.parametrize("name", FORMATS)
def test_blocks_of_any_size_are_the_fused_weight(source, tmp_path, name):
    folder, plain = write_quantized(source, tmp_path, FORMATS[name], fused=True)
    checkpoint, expected, rng = Checkpoint(folder), Checkpoint(plain), random.Random(name)
    for module in [part.module for spec in checkpoint.linear_specs[:4] for part in spec.slices]:
        found = torch.cat([block.dequantized() for block in checkpoint.blocks(module, CPU, rng.randrange(999, 9999))])
        torch.testing.assert_close(found, expected.weight(module), rtol=2e-5, atol=0)


@pytest.mark.parametrize(("name", "bits"), [("gptq", 4.5), ("nvfp4_modelopt", 4.5), ("fp8_block", 8.5)])
def test_weights_stay_quantized(tmp_path, name, bits):
    source = make_model(tmp_path / "source", hidden_size=256, intermediate_size=256, num_hidden_layers=1)
    [block] = Checkpoint(write_quantized(source, tmp_path, FORMATS[name])[0]).blocks(Q, CPU)
    assert 8 * (block.packed.words.nbytes + block.packed.scales.nbytes) / 256**2 <= bits


def test_modelopts_own_config_file(source, tmp_path):
    folder, plain = write_quantized(source, tmp_path, FORMATS["nvfp4_modelopt"])
    edit_config(folder, ["quantization_config"])
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    torch.testing.assert_close(Checkpoint(folder).weight(Q), Checkpoint(plain).weight(Q))
    with pytest.raises(ModelRejected, match="quantized already"):
        Checkpoint(folder, "int8")
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "W4A8_AWQ"}}))
    with pytest.raises(ModelRejected, match="'W4A8_AWQ' is not supported"):
        Checkpoint(folder)


def put(name, change):
    return edit_tensors(lambda tensors: tensors.update({name: change(tensors.get(name))}))


def test_autogptqs_biases_of_zero_are_dropped(source, tmp_path):
    folder, _ = write_quantized(source, tmp_path, FORMATS["gptq"])
    put("model.layers.0.mlp.up_proj.bias", lambda _: torch.zeros(272))(folder)
    assert not load(folder).layers[1].gate_up.matmul(Input(torch.zeros(1, 160))).any()


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("gptq", edit_tensors(lambda tensors: tensors.pop(f"{Q}.qzeros")), f"lacks the tensor {Q}.qzeros"),
        ("gptq", put(f"{Q}.g_idx", torch.zeros_like), "g_idx .* does not put 128 inputs in each group"),
        ("gptq", put(f"{Q}.qweight", lambda words: words[:15]), r"qweight .* is \[15, 256\]"),
        ("gptq", put(f"{Q}.qweight", torch.Tensor.float), "qweight .* holds torch.float32"),
        ("gptq", put(f"{Q}.scales", lambda scales: scales.repeat(2, 1)), "cuts 160 weights into 4 groups"),
        ("gptq", put("model.layers.0.mlp.up_proj.bias", lambda _: torch.ones(272)), "no place for.*up_proj.bias"),
        ("gptq", configured(quantization_config=None), "names neither gptq nor awq"),
        ("awq", configured(quantization_config=GPTQ), "qweight"),
        ("fp8_tensor", put(f"{Q}.pre_quant_scale", lambda _: torch.ones(160)), "no place for.*pre_quant_scale"),
        ("fp8_tensor", put(f"{Q}.weight_scale", lambda _: torch.ones(3)), "cuts 256 weights into 3 groups"),
        ("w8a8", put(f"{Q}.weight_zero_point", lambda _: torch.ones(256, 1)), "weight_zero_point .* is not zero"),
    ],
)
def test_damage_is_named(source, tmp_path, name, damage, cause):
    folder, _ = write_quantized(source, tmp_path, FORMATS[name])
    damage(folder)
    with pytest.raises(ModelRejected, match=cause):
        load(folder)


@pytest.mark.parametrize(
    ("quantization", "cause"),
    [
        ({"quant_method": "hqq"}, "'hqq' is not supported. Supported: .*gptq.*awq"),
        (GPTQ | {"bits": 3}, "bit width 3"),
        (GPTQ | {"dynamic": {".*up_proj": {"bits": 2}}}, "bit width 2"),
        (GPTQ | {"checkpoint_format": "marlin"}, "'marlin'"),
        (GPTQ | {"group_size": 96}, "groups of 96"),
        (GPTQ | {"dynamic": ["up_proj"]}, "Cannot read how"),
        ({"quant_method": "awq", "version": "gemv"}, "'gemv'"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "'e5m2'"),
        (schemes(scheme("mxfp4-pack-quantized", "float", 4, group_size=32)), "'mxfp4-pack-quantized'"),
        (schemes(scheme("pack-quantized", "int", 2)), "2-bit int weights"),
        (schemes(scheme("pack-quantized", "int", 4, ["re:("])), "Cannot read how"),
        (schemes() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "'sparse-24-bitmask'"),
        (schemes() | {"transform_config": {"config_groups": {}}}, "transform_config"),
    ],
)
def test_refused_before_the_weights_download(source, tmp_path, monkeypatch, quantization, cause):
    config, asked = json.loads((source / "config.json").read_text()), []
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
    monkeypatch.setattr(download, "_download", lambda name, revision, patterns: asked.extend(patterns) or tmp_path)
    with pytest.raises(ModelRejected, match=cause):
        download.fetch_model("org/model")
    assert "*.safetensors" not in asked


def test_that_check_needs_no_torch():
    script = "import sys, loramux.base_model.loader.download; sys.exit('torch' in sys.modules)"
    assert subprocess.call([sys.executable, "-c", script]) == 0


def test_an_adapter_cannot_replace_a_packed_weight(source, tmp_path):
    adapter = make_adapter(source, tmp_path / "adapter", target_modules=["q_proj"], modules_to_save=["up_proj"])
    with pytest.raises(AdapterRejected, match="replaces the whole weight"):
        read_adapter(adapter, Checkpoint(write_quantized(source, tmp_path, FORMATS["awq"])[0]))


def test_a_slow_load_shows_progress(model_folder, monkeypatch):
    monkeypatch.setattr(progress, "SECONDS", 0)
    with structlog.testing.capture_logs() as lines:
        load(model_folder)
    assert [line["percent"] for line in lines] == [12, 25, 37, 50, 62, 75, 87, 100]
