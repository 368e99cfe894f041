"""The reference of `loramux verify`, which casts one layer at a time, against a plain load in float32."""

import json

import pytest
import torch

from loramux.app.cli.verify.gaps import Measurement, end_to_end
from loramux.app.cli.verify.reference import model as reference_module
from loramux.app.cli.verify.reference.files import EvaluatedFiles
from loramux.app.cli.verify.reference.model import ReferenceModel
from loramux.app.cli.verify.trials import Arithmetic, Trial
from loramux.base_model.loader.checkpoint import Checkpoint
from loramux.base_model.quantization.config import read_quant_config
from tests.support.adapters.kinds import KINDS, Kind
from tests.support.models.checkpoints import FORMATS, write_quantized
from tests.support.models.experts import make_moe
from tests.support.models.families import make_family
from tests.support.models.gemma import text_config, write_gemma
from tests.support.models.gpt_oss import make_gpt_oss
from tests.support.models.hybrids import make_hybrid
from tests.support.models.latent import make_mla
from tests.support.models.tiny import make_model, oracle_logprobs

SOAK = pytest.mark.soak
DTYPES = "float32", "bfloat16"
ON_ATTENTION = Kind({"target_modules": ["o_proj"]})
MORE_KINDS = ["parameters", "biases_both", "saved_norms", "saved_head", "embedding", "alora", "pickle"]
MORE_KINDS += ["added_lora", "added_tokens_only"]
FAMILIES = {
    "gemma3": lambda folder: make_family(folder, "gemma3_text", torch.bfloat16, hidden_size=48),
    "gemma4": lambda folder: write_gemma(folder, text_config("26B-A4B"), torch.bfloat16),
    "granitemoe": lambda folder: make_moe(folder, "granitemoe", torch.bfloat16),
    "glm4_moe": lambda folder: make_moe(folder, "glm4_moe", torch.bfloat16),
    "gpt_oss": lambda folder: make_gpt_oss(folder, torch.bfloat16),
    "qwen3_5": lambda folder: make_hybrid(folder, True, torch.bfloat16),
    "deepseek": lambda folder: make_mla(folder, "v3", torch.bfloat16),
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("stored"), dtype=torch.bfloat16, attention_bias=True)


def load(folder, adapter, quantize=None):
    return ReferenceModel(EvaluatedFiles(adapter, str(folder), None, quantize, None), True, "cpu")


def trials_of(oracle, kind, folder, lengths=(24, 31)):
    rows = [kind.prompt(folder, length, length) for length in lengths]
    logprobs = [oracle_logprobs(oracle, ids)[range(len(ids) - 1), ids[1:]].tolist() for ids in rows]
    return [Trial(ids[:-3], values, ids[-3:]) for ids, values in zip(rows, logprobs, strict=True)]


def gap(reference, trials, *arithmetic):
    return abs(end_to_end(reference.values(trials, *arithmetic)) - end_to_end([each.values for each in trials])).max()


@pytest.mark.parametrize("name", ["dora_ends", *(pytest.param(name, marks=SOAK) for name in MORE_KINDS)])
def test_a_base_that_is_held_in_bfloat16_gives_float32s_logprobs(base, tmp_path, name):
    kind = KINDS[name]
    adapter = kind.write(base, tmp_path / name)
    trials, reference = trials_of(kind.oracle(base, adapter), kind, base), load(base, adapter)
    assert 1e-3 < gap(reference, trials, Arithmetic("bfloat16")) < 0.5
    assert gap(reference, trials) < 1e-4
    weights = dict(reference._model.named_parameters())
    assert {weights[name].dtype for name in weights if "down_proj" in name and "lora" not in name} == {torch.bfloat16}


def test_of_a_long_sequence_only_the_end_is_scored(base, tmp_path, monkeypatch):
    monkeypatch.setattr(reference_module, "WINDOW", 48)
    adapter = Kind().write(base, tmp_path / "a")
    trials = trials_of(Kind().oracle(base, adapter), Kind(), base, [14, 20, 60, 49, 48, 13])
    assert gap(load(base, adapter), [Trial(each.prompt, each.values[-48:], each.reply) for each in trials]) < 1e-4


@SOAK
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_is_exact_and_is_rounded_where_the_server_rounds_it(tmp_path, family):
    folder = FAMILIES[family](tmp_path / "model")
    adapter = ON_ATTENTION.write(folder, tmp_path / "a")
    trials = trials_of(ON_ATTENTION.oracle(folder, adapter), ON_ATTENTION, folder)
    reference = load(folder, adapter, "fp8")
    assert 1e-3 < gap(reference, trials, Arithmetic("bfloat16", "fp8", fp8_cache=True)) < 10
    reference._caster._quantize = None
    assert 10 * gap(reference, trials) < min(1e-2, gap(reference, trials, Arithmetic(fp8_cache=True)))

    checkpoint = Checkpoint(folder, "fp8")
    sizes = {module: outputs * inputs for module, (outputs, inputs) in checkpoint._shapes.items()}
    rounded = sum(size for module, size in sizes.items() if module not in checkpoint._never_quantized)
    assert sum(weight.numel() for weight in reference._caster._input_dims) == rounded


@SOAK
@pytest.mark.parametrize(
    ("name", "activations"),
    [
        *[(name, None) for name in ("gptq", "gptq_v2_8_bits", "gptq_desc_act", "gptq_overrides", "awq")],
        ("nvfp4_modelopt", None),
        ("nf4", None),
        ("fp8_tensor", "fp8"),
        ("fp8_block", "fp8"),
        ("w8a8", "int8"),
        ("w8a16", None),
    ],
)
def test_a_quantized_checkpoint_is_dequantized(tmp_path, name, activations):
    source = make_model(tmp_path / "source", hidden_size=128, intermediate_size=256, num_key_value_heads=4)
    folder, plain = write_quantized(source, tmp_path, FORMATS[name])
    text = (folder / "config.json").read_text().replace('"input_activations": false', '"input_activations": null')
    (folder / "config.json").write_text(text)  # as llmcompressor writes it
    config = json.loads(text)
    assert read_quant_config(folder, config["quantization_config"]).activations == activations
    adapter = Kind().write(plain, tmp_path / "a")
    reference, oracle = load(folder, adapter), Kind().oracle(plain, adapter)
    found = {key: weight.float() for key, weight in reference._model.state_dict().items()}
    torch.testing.assert_close(found, dict(oracle.state_dict()), rtol=2**-7, atol=0)

    trials = trials_of(oracle, Kind(), plain, (60, 70))  # as from a server in float32
    values = [each.values for each in trials], *(reference.values(trials, Arithmetic(each)) for each in DTYPES)
    assert all(each.holds for each in Measurement(*map(end_to_end, values), None).gaps(trials, are_scores=False))
