"""Models that transformers runs, against PEFT. `every_type.py` does the first of these for every type."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModel, AutoModelForSequenceClassification

from loramux.app.common.messages import Pooling
from loramux.app.registry.packer.base_sampler import sample_base
from loramux.app.registry.store.base_identity import identify_base
from loramux.app.registry.store.base_samples import first_difference
from tests.support.adapters.kinds import KINDS, TRAINED, Kind
from tests.support.engine.mixed_parity import ALL_LINEAR, largest_errors
from tests.support.engine.parity import check_parity, distance
from tests.support.engine.quantized_parity import assert_matches_peft
from tests.support.engine.scored_runs import PROMPT, SCORED, TOLERANCE, error, generate, start
from tests.support.models.causal_types import CAPPED, make_type
from tests.support.models.checkpoints import FORMATS, write_quantized
from tests.support.models.families import rope
from tests.support.models.model_files import edit_tensors
from tests.support.models.quantized import round_rows_int8, write_dequantized
from tests.support.models.tiny import load_oracle, perturb

SHALLOW = {"num_hidden_layers": 2}
UNLIKE = {
    "gemma2": CAPPED,  # windows, a scaled and tied embedding
    "gpt2": {},  # other names, transposed weights, learned positions
    "olmoe": {},  # experts and their router
    "minicpm3": {},  # values narrower than keys, and a scale before the head
}


def assert_match(errors):
    assert all(each < TOLERANCE for each in errors.values()), errors


@pytest.mark.parametrize("model_type", UNLIKE)
def test_all_linear_beside_base_rows(tmp_path, model_type):
    model = make_type(tmp_path / "model", model_type, **SHALLOW | UNLIKE[model_type])
    assert_match(largest_errors(model, {"adapter": ALL_LINEAR}))


@pytest.mark.soak
@pytest.mark.parametrize(
    ("model_type", "embedding", "inner"),
    [("gemma2", "embed_tokens", "v_proj"), ("phi", "embed_tokens", "fc1"), ("gpt2", "wte", "c_attn")],
)
def test_kinds_of_adapter_in_one_batch(tmp_path, model_type, embedding, inner):
    """Phi's head has a bias."""
    model, ends = make_type(tmp_path / "model", model_type, **SHALLOW), [embedding, "lm_head"]
    kinds = {
        "dora": Kind({"target_modules": [*ends, inner], "use_dora": True}),
        "added": Kind({"target_modules": [inner], "modules_to_save": ends}, added=5),
        "cut": Kind({"target_modules": [*ends, inner], "lora_alpha": 8}, added=-4),
        "biases": Kind({"target_modules": [inner, "lm_head"], "lora_bias": True, "bias": "lora_only"}),
        "tokens": Kind({"target_modules": [inner], "trainable_token_indices": TRAINED}),
        "alora": Kind(KINDS["alora"].config | {"target_modules": [inner]}),
    }
    assert_match(largest_errors(model, kinds))


@pytest.mark.soak
def test_dynamic_rope_which_the_native_family_refuses(tmp_path):
    model = make_type(tmp_path / "model", "llama", **SHALLOW, **rope("dynamic", factor=2.0))
    assert_match(largest_errors(model, {"adapter": ALL_LINEAR}, model_impl="transformers"))
    assert not start(model, model_impl="transformers").engine.runner.decoder.capturable


@pytest.mark.soak
def test_sinks_and_windows_of_their_own_pages(tmp_path):
    model = make_type(tmp_path, "granite_swa")
    harness = start(model, max_step_tokens=48)
    [result] = harness.run([harness.request(list(range(5, 205)), **SCORED)])
    assert harness.engine.runner.budget.window == 9
    assert error(result, load_oracle(model)) < TOLERANCE


@pytest.mark.soak
@pytest.mark.parametrize("name", ["gptq", "fp8_tensor", "nf4", "while loading"])
def test_quantized_weights(tmp_path, name):
    source = make_type(tmp_path / "source", "olmo2", **SHALLOW)
    if name in FORMATS:
        assert_matches_peft(*write_quantized(source, tmp_path, FORMATS[name]), tmp_path, FORMATS[name].rounding)
    else:
        plain = write_dequantized(source, tmp_path / "dequantized", rounding=round_rows_int8)
        assert_matches_peft(source, plain, tmp_path, lambda _: round_rows_int8, quantize="int8")


@pytest.mark.soak
def test_nf4_rounds_the_same_modules_as_for_the_native_family(tmp_path):
    model = make_type(tmp_path, "qwen3_moe", **SHALLOW)
    native, ours = (generate(model, quantize="nf4", model_impl=impl) for impl in ("native", "transformers"))
    assert (native.logprobs - ours.logprobs).abs().max() < TOLERANCE < error(ours, load_oracle(model))


@pytest.mark.soak
def test_an_fp8_cache(tmp_path):
    model = make_type(tmp_path, "smollm3")
    result = generate(model, kv_dtype="fp8")
    assert distance(load_oracle(model), [result], True)[0] < TOLERANCE < error(result, load_oracle(model))


@pytest.mark.soak
def test_bfloat16_keeps_the_bound_of_a_gpu(tmp_path):
    model = make_type(tmp_path / "model", "gemma2", torch.bfloat16, **SHALLOW | CAPPED)
    strong = Kind({"lora_alpha": 48, "alpha_pattern": {"(q|k)_proj": 8}})
    check_parity("gemma2", model, strong, {}, "cpu", length=60)


@pytest.mark.soak
def test_speculation_and_deterministic(tmp_path):
    model = make_type(tmp_path, "starcoder2", **SHALLOW)
    harness = start(model, speculate=3)
    [echo] = harness.run([harness.request([7] * 20, logit_bias={7: 100.0}, logprobs=True)])
    assert echo.accepted_tokens and error(echo, load_oracle(model)) < TOLERANCE
    harness = start(model, deterministic=True)
    [alone] = harness.run([harness.request(PROMPT[:12], cache_salt="a", **SCORED)])
    _, beside = harness.run([harness.request(PROMPT[12:20]), harness.request(PROMPT[:12], **SCORED)])
    assert alone.logprobs.equal(beside.logprobs)


@pytest.mark.soak
@pytest.mark.parametrize("model_type", ["minicpm3", "gpt_neox"])
def test_embeddings_and_classifiers_read_the_decoders_output(tmp_path, model_type):
    model, ids = make_type(tmp_path / "model", model_type, **SHALLOW, pad_token_id=1), torch.tensor([PROMPT])
    bare, expected = AutoModel.from_pretrained(model), {}
    bare.save_pretrained(tmp_path / "bare")
    plain = bare(ids).last_hidden_state[0, -1]
    classifier = AutoModelForSequenceClassification.from_pretrained(model)
    for name, base in (("FEATURE_EXTRACTION", bare), ("SEQ_CLS", classifier)):
        trained = get_peft_model(base, LoraConfig(task_type=name, target_modules="all-linear"))
        perturb(trained, 0)
        trained.save_pretrained(tmp_path / name)
        expected[name] = trained.eval()(input_ids=ids)[0].flatten(0, -2)[-1]
    harness, last = start(model, {name: tmp_path / name for name in expected}), (len(PROMPT) - 1, len(PROMPT))
    for name, own in expected.items():
        [result] = harness.run([harness.request(PROMPT, name, pooling=Pooling(*last, score_head=name == "SEQ_CLS"))])
        torch.testing.assert_close(result.embedding, own, atol=TOLERANCE, rtol=0)
    harness = start(tmp_path / "bare")
    [result] = harness.run([harness.request(PROMPT, pooling="last")])
    torch.testing.assert_close(result.embedding, plain, atol=TOLERANCE, rtol=0)


def test_a_store_knows_a_base_by_either_implementation(model_folder):
    assert identify_base(model_folder, "a", "transformers") == identify_base(model_folder, "a")
    native, other = sample_base(model_folder), sample_base(model_folder, "transformers")
    assert native.tensors.keys() == other.tensors.keys() and first_difference(native, other) is None


@pytest.mark.soak
def test_a_store_tells_bases_with_other_names_apart(tmp_path):
    """GPT-NeoX's embedding and head have one shape, and neither has our name."""
    model = make_type(tmp_path, "gpt_neox", **SHALLOW)
    before, samples = identify_base(model, "a"), sample_base(model)
    edit_tensors(lambda tensors: tensors["gpt_neox.layers.1.attention.dense.weight"].neg_())(model)
    edit_tensors(lambda tensors: tensors["embed_out.weight"].neg_())(model)
    assert identify_base(model, "a") == before and first_difference(samples, sample_base(model))
    edit_tensors(lambda tensors: tensors["gpt_neox.embed_in.weight"].neg_())(model)
    assert identify_base(model, "a") != before
