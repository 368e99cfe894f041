"""Each layout of Gemma 4 against transformers with PEFT."""

import pytest
import torch
from transformers import AutoConfig

from loramux.app.registry.packer.inspector import Inspector
from loramux.base_model.config import ModelRejected
from loramux.base_model.distributed.parallel_config import ParallelConfig
from loramux.base_model.loader.checkpoint import Checkpoint
from loramux.base_model.loader.hf_config import read_config
from loramux.lora.adapter import AdapterRejected
from tests.support.adapters.kinds import Kind, edit_tensors, misscaled
from tests.support.adapters.reading import read_adapter
from tests.support.engine.parity import preempt_youngest
from tests.support.engine.scored_runs import PROMPT, SCORED, TOLERANCE, error, start
from tests.support.models.experts import edit_weights
from tests.support.models.gemma import KINDS, LAYOUTS, ON_EXPERTS, text_config, write_gemma
from tests.support.models.model_files import edit_config
from tests.support.models.tiny import load_oracle, make_adapter


@pytest.mark.parametrize("layout", LAYOUTS)
def test_adapters_and_base_rows_in_one_batch(tmp_path, layout):
    """Prompts are cut. The last request finds its prefix cached, and is preempted."""
    model = write_gemma(tmp_path / "model", text_config(layout))
    kinds = KINDS | {"E2B": {}, "12B": {"added": Kind(added=3)}, "26B-A4B": {"experts": ON_EXPERTS}}[layout]
    folders = {name: kind.write(model, tmp_path / name, n) for n, (name, kind) in enumerate(kinds.items())}
    folders["wrong"] = misscaled(folders["plain"], tmp_path / "wrong")
    oracles = {name: kind.oracle(model, folders[name]) for name, kind in kinds.items()} | {None: load_oracle(model)}
    harness = start(model, folders, max_step_tokens=50)
    prompts = {name: kinds.get(name, Kind()).prompt(model, 20 + 7 * n, n) for n, name in enumerate([*folders, None])}
    requests = [harness.request(ids, name, max_new_tokens=4, **SCORED) for name, ids in prompts.items()]
    results = dict(zip(prompts, harness.run(requests), strict=True))
    for name, oracle in oracles.items():
        assert error(results[name], oracle) < TOLERANCE, name
    assert error(results["wrong"], oracles["plain"]) > 5 * TOLERANCE
    again = harness.submit(harness.request(prompts["dora"], "dora", max_new_tokens=4, logprobs=True))
    harness.step()
    preempt_youngest(harness.engine.scheduler)
    harness.run()
    assert again.cached_tokens and harness.load.preemptions and error(again, oracles["dora"]) < TOLERANCE
    if "experts" in folders:
        summary = Inspector(Checkpoint(model), str(model), torch.float32, 8).inspect(folders["experts"])
        assert summary.kinds == ["LoRA", "on experts", "on the router"]


PLACEHOLDERS = {"image_token_id": 200, "audio_token_id": 201, "video_token_id": 202}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """With both towers, and the keys and values that the published checkpoints hold for layers that share them."""
    small = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = small | {"intermediate_size": 16, "num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4}
    audio = small | {"output_proj_dims": 16, "subsampling_conv_channels": [4, 4]}
    towers = {"vision_config": vision, "audio_config": audio}
    config = AutoConfig.for_model("gemma4", text_config=text_config("E2B"), **towers, **PLACEHOLDERS)
    unused = {f"model.language_model.layers.3.self_attn.{name}.weight": torch.ones(1) for name in ("k_proj", "k_norm")}
    return edit_weights(write_gemma(tmp_path_factory.mktemp("whole"), config), lambda tensors: tensors | unused)


def test_a_placeholder_of_any_medium_in_a_prompt_is_refused(whole):
    harness = start(whole)
    *refused, served = harness.run([harness.request([5, id, 6]) for id in [*PLACEHOLDERS.values(), 203]])
    for id, result in zip(PLACEHOLDERS.values(), refused, strict=True):
        assert result.failure.code == "invalid_request" and f"Token {id} stands for" in result.failure.detail
    assert served.finish == "length"


def test_adapters_of_the_whole_model_and_of_its_text_part(whole, tmp_path):
    everywhere = make_adapter(whole, tmp_path / "whole", target_modules="all-linear", modules_to_save=["embed_audio"])
    oracle, keys = load_oracle(whole, everywhere), []
    as_text = misscaled(everywhere, tmp_path / "text", 1)
    (as_text / "adapter_model.safetensors").unlink()
    (as_text / "adapter_model.safetensors").write_bytes((everywhere / "adapter_model.safetensors").read_bytes())

    def rename(tensors):
        keys.extend(tensors)
        text = {key.replace(".language_model.", "."): value for key, value in tensors.items() if "language" in key}
        unused = "base_model.model.model.layers.3.self_attn.k_proj"
        return text | {f"{unused}.lora_A.weight": torch.ones(8, 64), f"{unused}.lora_B.weight": torch.zeros(32, 8)}

    edit_tensors(as_text, rename)
    assert all(any(f".{part}." in key for key in keys) for part in ("vision_tower", "audio_tower", "embed_audio"))
    harness = start(whole, {"whole": everywhere, "text": as_text})
    for result in harness.run([harness.request(PROMPT, name, **SCORED) for name in ("whole", "text")]):
        assert error(result, oracle) < TOLERANCE
    edit_tensors(as_text, lambda tensors: {key: value for key, value in tensors.items() if ".3.self_attn.k_" in key})
    with pytest.raises(AdapterRejected, match="only modules that this model never runs"):
        read_adapter(as_text, Checkpoint(whole))


@pytest.mark.parametrize(
    ("layout", "kind", "cause"),
    [
        ("E2B", Kind({"target_modules": ["embed_tokens_per_layer"]}), "served only as the base has it"),
        ("E2B", Kind(added=2), "adds 2 tokens, for which the base's per-layer embedding has no rows"),
        ("26B-A4B", Kind({"modules_to_save": ["router"]}), "per_expert_scale' replaces a tensor of a mixture"),
    ],
)
def test_refused_adapters(tmp_path, layout, kind, cause):
    model = write_gemma(tmp_path / "model", text_config(layout))
    with pytest.raises(AdapterRejected, match=cause):
        read_adapter(kind.write(model, tmp_path / "adapter"), Checkpoint(model))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ({"num_kv_shared_layers": 3}, "no full_attention layer to compute keys"),
        ({"vocab_size_per_layer_input": 100}, "less than vocab_size"),
        ({"enable_moe_block": True}, "config.json"),
        ({"intermediate_size": 175}, "MLP width of 175"),
    ],
)
def test_refused_models(tmp_path, changes, cause):
    text_config("E2B").save_pretrained(tmp_path)
    with pytest.raises(ModelRejected, match=cause):
        ParallelConfig(2).check(read_config(edit_config(tmp_path, **changes)))
