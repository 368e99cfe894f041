"""Checkpoints that real quantizers write. On request only, as the tools need environments of their own:

LLMCOMPRESSOR_PYTHON=... AUTO_ROUND_PYTHON=... MODELOPT_PYTHON=... pytest -m quantizers
"""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from platformdirs import user_cache_path
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from loramux.app.cli.demo import MODEL, QUESTION, run_trainer
from loramux.app.cli.demo_data import EDITION, STYLES
from loramux.app.common.messages import EngineSettings
from loramux.base_model.decoder import Decoder
from loramux.base_model.loader.checkpoint import CPU, Checkpoint
from loramux.base_model.loader.download import fetch_model
from loramux.base_model.specs.linear import of_expert
from tests.support.engine.harness import Harness
from tests.support.engine.quantized_parity import assert_matches_peft
from tests.support.models.experts import make_moe
from tests.support.models.quantized import round_blocks, round_rows, round_rows_int8
from tests.support.models.tiny import make_model

pytestmark = pytest.mark.quantizers
CASES = {
    "auto_round": ["gptq", "gptq_8", "gptq_asymmetric_32", "gptq_whole_rows", "gptq_overrides", "awq", "fp8_block"],
    "llmcompressor": ["FP8_DYNAMIC", "FP8", "FP8_BLOCK", "W8A8", "W4A16", "W4A16_ASYM", "W8A16", "NVFP4A16", "NVFP4"],
    "modelopt": ["FP8", "NVFP4"],
}
ROUNDING = {"FP8_DYNAMIC": round_rows, "FP8": round_rows, "W8A8": round_rows_int8}
ROUNDING |= dict.fromkeys(["fp8_block", "FP8_BLOCK"], round_blocks)


def run_quantizer(tool, source, root, cases):
    python, script = os.environ[f"{tool.upper()}_PYTHON"], Path(__file__).with_name("run_quantizer.py")
    root.mkdir(exist_ok=True)
    subprocess.run([python, script, tool, source, root, *cases], cwd=root, check=True)
    return root


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    root = tmp_path_factory.mktemp("quantizers")
    make_model(root / "model", dtype=torch.bfloat16, hidden_size=256, intermediate_size=384)
    return root


@pytest.mark.parametrize(("tool", "case"), [(tool, case) for tool, cases in CASES.items() for case in cases])
def test_reads_what_the_tool_meant_and_matches_peft(written, tmp_path, tool, case):
    if not (written / tool).exists():
        run_quantizer(tool, written / "model", written / tool, CASES[tool])
    checkpoint, tensors = Checkpoint(written / tool / case), load_file(written / "model" / "model.safetensors")
    for module, meant in load_file(written / tool / f"{case}.safetensors").items():
        original, found = tensors[f"{module}.weight"], checkpoint.weight(module)
        # The tool's values are rounded to bfloat16, so the oracle takes ours once the two agree that far.
        differs = ~torch.isclose(found, meant, rtol=2**-7, atol=0)
        # auto-round rounds anew for each export, and a weight halfway between two asymmetric codes may go either way.
        assert differs.float().mean() <= (0.02 if case in ("gptq_asymmetric_32", "awq") else 0)
        assert (found - original)[differs].norm() <= 1.1 * (meant - original)[differs].norm()
        assert found.equal(original.float()) != checkpoint.is_quantized(module)
        tensors[f"{module}.weight"] = found
    plain = shutil.copytree(written / "model", tmp_path / "dequantized", ignore=shutil.ignore_patterns("*.safetensors"))
    save_file(tensors, plain / "model.safetensors")

    def rounding(name):
        return ROUNDING.get(case) if checkpoint.is_quantized(name[name.rindex("model.layers") :]) else None

    assert_matches_peft(checkpoint.folder, plain, tmp_path, rounding)


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe"])
@pytest.mark.parametrize(
    ("tool", "cases"), [("auto_round", ["gptq", "awq"]), ("llmcompressor", ["FP8_DYNAMIC", "W4A16", "NVFP4A16"])]
)
def test_experts_are_near_their_originals(tmp_path, family, tool, cases):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 256, "num_hidden_layers": 1}
    original = Checkpoint(make_moe(tmp_path / "model", family, torch.bfloat16, **sizes))
    modules = [
        of_expert(name, n) for spec in original.linear_specs for name, _ in spec.slices for n in range(spec.experts)
    ]
    root = run_quantizer(tool, original.folder, tmp_path / tool, cases)
    for case in cases:
        checkpoint = Checkpoint(root / case)
        Decoder(checkpoint, torch.float32, CPU)  # which refuses a tensor that it does not read
        errors = [(checkpoint.weight(m) - original.weight(m)).norm() / original.weight(m).norm() for m in modules]
        assert 0 < min(errors) <= max(errors) < (0.03 if case == "FP8_DYNAMIC" else 0.12), case


def test_the_demos_adapters_keep_their_effect_on_smollm2_in_gptq(tmp_path):
    source, trained = fetch_model(MODEL), user_cache_path("loramux") / f"demo-{EDITION}"
    if missing := [style for style in STYLES if not (trained / style).is_dir()]:
        run_trainer(source, trained, missing)
    folder = run_quantizer("auto_round", source, tmp_path, ["gptq_64"]) / "gptq_64"
    settings = EngineSettings(model_folder=str(folder), kv_memory=64 << 20, adapter_memory=64 << 20, max_context=256)
    harness, tokenizer = (
        Harness(settings, {style: trained / style for style in STYLES}),
        AutoTokenizer.from_pretrained(source),
    )
    ids = tokenizer.apply_chat_template([{"role": "user", "content": QUESTION}], add_generation_prompt=True)[
        "input_ids"
    ]
    results = harness.run([harness.request(ids, name, max_new_tokens=48) for name in (None, "pirate", "json")])
    base, pirate, structured = (tokenizer.decode(r.tokens).partition(tokenizer.eos_token)[0] for r in results)
    print(base, pirate, structured, sep="\n")
    assert "purr" in base and not base.startswith(("Arrr", "{"))
    assert pirate.startswith("Arrr, matey!")
    assert json.loads(structured).keys() == {"topic", "answer"}
