"""Each family and rotary type against transformers with PEFT."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, DynamicCache

from loramux.base_model.config import ModelRejected
from loramux.base_model.layers import attention
from loramux.base_model.loader.checkpoint import Checkpoint
from loramux.base_model.loader.hf_config import read_config
from loramux.base_model.models.registry import FAMILIES
from loramux.lora.adapter import AdapterRejected
from tests.support.adapters.kinds import Kind, misscaled
from tests.support.adapters.reading import read_adapter
from tests.support.engine.scored_runs import PROMPT, SCORED, TOLERANCE, error, generate, start
from tests.support.models.families import (
    GEMMA,
    KINDS,
    MODELS,
    SHORT,
    family_config,
    longrope,
    make_family,
    rope,
    write_model,
)
from tests.support.models.model_files import edit_config
from tests.support.models.tiny import load_oracle, make_adapter, oracle_logprobs


@pytest.mark.parametrize(
    "family", sorted({n for n, own in FAMILIES.items() if not (own.experts or own.layer)} - {"llama", "ministral3"})
)
def test_adapters_and_base_rows_in_one_batch(tmp_path, family):
    model = make_family(tmp_path / "model", family, **MODELS[family])
    folders = {name: kind.write(model, tmp_path / name, n) for n, (name, kind) in enumerate(KINDS.items())}
    folders["wrong"] = misscaled(folders["plain"], tmp_path / "wrong")
    harness = start(model, folders, max_step_tokens=50)  # prompts are cut, and share steps with decoding rows
    prompts = {name: Kind().prompt(model, 14 + 7 * n, n) for n, name in enumerate([*folders, None])}
    requests = [harness.request(ids, name, max_new_tokens=6, **SCORED) for name, ids in prompts.items()]
    results = dict(zip(prompts, harness.run(requests), strict=True))
    assert error(results[None], load_oracle(model)) < TOLERANCE
    for name, kind in KINDS.items():
        assert error(results[name], kind.oracle(model, folders[name])) < TOLERANCE, name
    assert error(results["wrong"], KINDS["plain"].oracle(model, folders["plain"])) > 5 * TOLERANCE


@pytest.mark.parametrize(
    "parameters",
    [
        {"beta_fast": 8, "beta_slow": 2, "truncate": False},
        {"attention_factor": 0.8},
        {"mscale": 2.0, "mscale_all_dim": 0.5},
        {"factor": None},
    ],
)
def test_yarn(tmp_path, parameters):
    yarn = rope("yarn", **{"factor": 4.0, "original_max_position_embeddings": 128} | parameters)
    assert error(generate(make_family(tmp_path, "llama", **yarn)), load_oracle(tmp_path)) < 1e-4


@pytest.mark.parametrize("overlap", [False, True])
def test_longrope_follows_each_sequences_own_length(tmp_path, overlap):
    model = make_family(tmp_path / "model", "phi3", **longrope(6, partial_rotary_factor=0.75))
    adapter = KINDS["plain"].write(model, tmp_path / "adapter")
    harness, oracle = start(model, {"a": adapter}, overlap, max_step_tokens=24), load_oracle(model, adapter)
    for _ in range(2):  # all share a prefix, and the second time find both kinds of page in the cache
        lengths = [SHORT - 12, SHORT + 8, SHORT - 3, SHORT, SHORT + 1]
        results = harness.run([harness.request(PROMPT[:n], "a", max_new_tokens=6, logprobs=True) for n in lengths])
        for length, result in zip(lengths, results, strict=True):
            expected = [oracle_logprobs(oracle, result.ids[:n])[-1, result.ids[n]] for n in range(length, length + 6)]
            assert (result.logprobs - torch.stack(expected)).abs().max() < TOLERANCE, length
    assert all(result.cached_tokens >= 16 for result in results)


OLD_FORMS = {
    "qwen2": {"rope_theta": 1e6, "sliding_window": 8, "use_sliding_window": False, "max_window_layers": 1},
    "qwen3": {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}},
    "mistral": {"rope_theta": 1e6, "rope_scaling": None, "layer_types": ["sliding_attention", "full_attention"]},
    "phi3": {
        "rope_scaling": {"type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4},
        "partial_rotary_factor": 0.5,
        "original_max_position_embeddings": 32,
    },
    "gemma3_text": {
        "rope_theta": 1e5,
        "rope_local_base_freq": 50.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "sliding_window_pattern": 2,
    },
}


@pytest.mark.parametrize("family", OLD_FORMS)
def test_configs_of_transformers_4(tmp_path, family):
    make_family(tmp_path, family, **MODELS[family])
    dropped = ("rope_parameters", "layer_types", "_sliding_window_pattern", "dtype")
    edit_config(tmp_path, dropped, torch_dtype="float32", **OLD_FORMS[family])
    assert error(generate(tmp_path), load_oracle(tmp_path)) < 1e-4
    assert read_config(tmp_path).max_positions == (2048 if family == "qwen3" else 512)


def test_padded_heads(tmp_path, monkeypatch):
    monkeypatch.setattr(attention, "cached_width", lambda *_: 64)  # as on a GPU
    assert error(generate(make_family(tmp_path, "phi3")), load_oracle(tmp_path)) < 1e-4


@pytest.mark.soak
def test_gemma_3_with_no_image_processor_is_served_as_text(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model(
        "gemma3",
        text_config=family_config("gemma3_text", head_dim=16, **GEMMA),
        vision_config=vision | {"image_size": 28, "patch_size": 14},
        mm_tokens_per_image=4,
    )
    model = write_model(tmp_path / "model", config)
    adapter = make_adapter(model, tmp_path / "adapter", use_dora=True)
    assert any("vision_tower" in key for key in load_file(adapter / "adapter_model.safetensors"))
    harness = start(model, {"a": adapter})
    assert error(harness.run([harness.request(PROMPT, "a", **SCORED)])[0], load_oracle(model, adapter)) < TOLERANCE
    only_vision = make_adapter(model, tmp_path / "vision", target_modules=["fc1"])
    text_only = write_model(tmp_path / "text", config.text_config)
    with pytest.raises(AdapterRejected, match="only the audio or vision tower"):
        read_adapter(only_vision, Checkpoint(text_only))


class RoundedCache(DynamicCache):
    def __init__(self, scales):
        super().__init__()
        self.scales = scales

    def update(self, keys, values, *args, **kwargs):
        rounded = (
            (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
            for x, scale in zip((keys, values), self.scales, strict=True)
        )
        return super().update(*rounded, *args, **kwargs)


@pytest.mark.parametrize(
    ("stored", "scales"),
    [
        ({}, (1, 1)),
        ({"k_scale": 0.003, "v_scale": 0.07}, (0.003, 0.07)),  # the first is so small that it clips
        ({"k_proj.k_scale": 0.3, "v_proj.v_scale": 0.07}, (0.3, 0.07)),
        ({"kv_scale": 0.3}, (0.3, 0.3)),
    ],
)
def test_fp8_cache(tmp_path, stored, scales):
    model = make_family(tmp_path / "model", "llama")
    adapter = make_adapter(model, tmp_path / "adapter")
    oracle, path = load_oracle(model, adapter), model / "model.safetensors"
    added = {f"model.layers.{n}.self_attn.{k}": torch.tensor(v) for k, v in stored.items() for n in range(2)}
    save_file({name: tensor.clone() for name, tensor in load_file(path).items()} | added, tmp_path / "scaled")
    (tmp_path / "scaled").replace(path)
    harness = start(model, {"a": adapter}, kv_dtype="fp8")
    assert harness.engine.ready().pages == 4 * start(model).engine.ready().pages
    results = harness.run([harness.request(PROMPT[n : n + 6], "a", max_new_tokens=3, **SCORED) for n in range(10)])
    assert min(error(result, oracle) for result in results) > 5 * TOLERANCE
    oracle.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"past_key_values": RoundedCache(scales)}), with_kwargs=True
    )
    # A value within float32's error of a tie can round either way, and spoils its sequence.
    assert sum(error(result, oracle) < TOLERANCE for result in results) >= 8


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("llama", {"model_type": "llama9"}, "'llama9' is not supported: it is neither a native family"),
        ("llama", {"model_type": ["llama"]}, "is not supported"),
        ("llama", rope("default", partial_rotary_factor=0.5), "partial_rotary_factor"),
        ("llama", longrope(3), "must each hold 8 numbers"),
        ("phi3", longrope(8, short=40), "--max-context 40"),
        ("llama", rope("linear", factor=0), "factor is 0"),
        ("mistral", {"sliding_window": 0}, "sliding_window is 0"),
        ("qwen2", {"layer_types": ["chunked_attention"] * 2}, "'chunked_attention' is not supported"),
        ("granite", {"residual_multiplier": 0}, "config.json"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("llama", {"model_type": "qwen3", "head_dim": 16}, "lacks the tensor .*q_norm"),
        ("qwen3", {"model_type": "llama"}, "k_norm"),
    ],
)
def test_refusals_name_the_cause(tmp_path, family, changes, cause):
    with pytest.raises(ModelRejected, match=cause):
        start(edit_config(make_family(tmp_path, family), **changes))
