"""`loramux verify` against real servers. test_demo.py has it on the demo's adapters."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification

from loramux.app.cli.verify import served
from tests.support.adapters.heads import make_value_model
from tests.support.adapters.kinds import edit_config, misscaled
from tests.support.models.tiny import EOS, load_oracle, make_adapter, make_model, make_tokenizer, perturb
from tests.support.server.serving import serve
from tests.support.server.shared import INVOCATION
from tests.support.server.verifying import run_verify, verdict_of

CHAT = [{"role": "user", "content": f"purr {INVOCATION} on"}]


@pytest.fixture
def few(tmp_path, monkeypatch):
    """The flags for two short prompts with short replies, which is enough for a server in float32."""
    for name in "LEAST_REPLY", "LEAST_DECODED", "LEAST_PREFIXES":
        monkeypatch.setattr(served, name, 4)
    (tmp_path / "prompts.jsonl").write_text(f'"Hi there"\n{json.dumps({"messages": CHAT})}\n')
    return "--prompts", tmp_path / "prompts.jsonl"


@pytest.fixture
def push(server, world, tmp_path):
    """Registers a folder as the next version of the id `verified`."""
    copies = world.root / tmp_path.name
    yield lambda folder: server.add("verified", shutil.copytree(folder, copies / folder.name))["version"]
    server.http.delete("/admin/adapters/verified")


def test_with_only_an_id_it_passes_on_the_servers_copy_and_the_base_that_this_names(server, world, monkeypatch):
    monkeypatch.setattr(served, "LEAST_REPLY", 4)
    monkeypatch.setattr(served, "LEAST_DECODED", 32)
    result = run_verify(server, "a")
    assert result.exit_code == 0 and result.stdout.startswith("a@1 matches")
    assert f"{world.model}, with the server's copy" in result.stdout and "the same for 8 of 8" in result.stdout
    assert "Decoding   largest gap" in result.stdout and "in 32, within the bound of 0.001" in result.stdout
    assert "Warning" not in result.stdout


@pytest.mark.parametrize("name", ["tokens", "alora"])
def test_added_tokens_an_own_template_and_an_invocation_pass(server, world, few, name):
    verdict = verdict_of(server, name, "--adapter", world.root / name, *few)
    assert verdict["passed"] and verdict["same_tokens"] == 2 and not verdict["warnings"]
    assert [(gap["of"], gap["gap"] < 1e-3 < gap["control"]) for gap in verdict["gaps"]] == [
        ("prompts", True),
        ("decoding", True),
    ]


def test_a_scale_that_is_a_tenth_off_fails_and_is_named(server, world, few, push, tmp_path):
    push(misscaled(world.root / "a", tmp_path / "off"))
    verdict = verdict_of(server, "verified", "--adapter", world.root / "a", *few)
    assert verdict["causes"] == ["scale"] and "1.10 times" in verdict["suspects"][0]["detail"]


def test_a_merged_fine_tune_another_quantization_and_another_adapter_are_told_apart(server, world, few, tmp_path):
    merged = shutil.copytree(world.model, tmp_path / "merged")
    load_oracle(world.model, world.root / "b").merge_and_unload().save_pretrained(merged)
    assert verdict_of(server, "a", "--base", merged, *few)["causes"] == ["base"]
    assert verdict_of(server, "a", "--quantize", "fp8", *few)["causes"] == ["quantization"]
    assert verdict_of(server, "a", "--adapter", world.root / "b", *few)["causes"] == ["adapter"]


def test_a_template_or_a_tokenizer_that_was_not_registered_is_named(server, world, few, tmp_path):
    folder = shutil.copytree(world.root / "a", tmp_path / "evaluated")
    (folder / "chat_template.jinja").write_text(make_tokenizer().chat_template.replace("[assistant]", "[bot]\x1b"))
    result = run_verify(server, "a", "--adapter", folder, *few)
    assert result.exit_code == 1 and "the same for 1 of 2" in result.stdout and "\x1b" not in result.stdout
    assert all(part in result.stdout for part in ("template: For line 2", "[assistant]'", "[bot]"))

    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["purr"])
    tokenizer.save_pretrained(folder)
    assert verdict_of(server, "a", "--adapter", folder, *few)["causes"] == ["tokenizer"]


def test_a_fault_in_decoding_alone_is_named(server, few, monkeypatch):
    post = served.ServedModel._post

    def shifted(self, path, body):
        reply = post(self, path, body)
        return reply | {"output_logprobs": [value - 0.01 for value in reply.get("output_logprobs", [])]}

    monkeypatch.setattr(served.ServedModel, "_post", shifted)
    assert verdict_of(server, "a", *few)["causes"] == ["decoding"]


def test_the_version_is_pinned_at_the_start(server, world, few, push, monkeypatch):
    first, start = push(world.root / "a"), served.ServedModel.__init__
    monkeypatch.setattr(served.ServedModel, "__init__", lambda *given: push(world.root / "b") and start(*given))
    verdict = verdict_of(server, "verified", *few)
    assert (verdict["passed"], verdict["version"]) == (True, first)
    assert server.http.get("/admin/adapters/verified").json()["version"] == first + 1


def test_a_check_that_could_not_have_failed_does_not_pass(server, few, tmp_path):
    (tmp_path / "texts.txt").write_text("Nothing here invokes it.")
    verdict = verdict_of(server, "alora", "--prompts", tmp_path / "texts.txt")
    [doubt], [warning] = verdict["doubts"], verdict["warnings"]
    assert (verdict["passed"], verdict["causes"]) == (False, []) and "10% off" in doubt and "template" in warning
    result = run_verify(server, "alora", "--prompts", tmp_path / "texts.txt")
    assert result.exit_code == 3 and result.stdout.startswith("alora@1 is NOT SHOWN to match")


def test_a_value_model_does_not_pass_on_its_lora_alone(server, world, few, push, tmp_path):
    make_value_model(world.model, tmp_path / "value")
    push(tmp_path / "value")
    verdict = verdict_of(server, "verified", *few)
    [doubt] = verdict["doubts"]
    assert not verdict["passed"] and "value head" in doubt


@pytest.mark.parametrize(
    ("task", "loader"),
    [("SEQ_CLS", AutoModelForSequenceClassification), ("TOKEN_CLS", AutoModelForTokenClassification)],
)
def test_a_classifier_is_compared_by_its_scores(server, world, few, push, tmp_path, task, loader):
    torch.manual_seed(0)
    base = loader.from_pretrained(world.model, num_labels=3, pad_token_id=EOS)
    model = get_peft_model(base, LoraConfig(target_modules=["q_proj", "up_proj"], task_type=task))
    perturb(model, 0)
    model.save_pretrained(folder := tmp_path / "classifier")
    push(folder)
    verdict = verdict_of(server, "verified", "--adapter", folder, *few)
    (gap,) = verdict["gaps"]
    assert verdict["passed"] and gap["of"] == "scores" and gap["count"] > 2 * 3
    assert verdict_of(server, "verified", "--adapter", misscaled(folder, tmp_path / "off"), *few)["causes"] == ["scale"]
    assert verdict_of(server, "a", "--adapter", folder, *few)["causes"] == ["adapter"]


def test_what_cannot_be_compared_exits_with_2_and_says_why(server, world, few, tmp_path):
    def changed(name, **config):
        edit_config(folder := shutil.copytree(world.root / "a", tmp_path / name), **config)
        return "a", "--adapter", folder, *few

    (tmp_path / "long.txt").write_text("\n\n" + "x" * 600)
    for arguments, cause in [
        (["never-registered"], "never-registered"),
        (["a", "--adapter", tmp_path], "has no adapter_config.json"),
        (["a", "--prompts", tmp_path / "absent"], "No such file"),
        (["a", "--prompts", tmp_path / "long.txt"], "601 tokens in line 3"),
        (changed("moved", base_model_name_or_path=str(tmp_path / "gone")), "Name it with --base"),
        (changed("embeds", task_type="FEATURE_EXTRACTION"), "trained for embeddings"),
        (changed("partly", target_modules=["q_proj"]), "no match for 24 tensors"),
    ]:
        result = run_verify(server, *arguments, "--json")
        printed = json.loads(result.stdout)
        assert (result.exit_code, printed["passed"]) == (2, False) and cause in printed["detail"], printed
    assert run_verify(SimpleNamespace(url="no-such-scheme://server"), "a").exit_code == 2


@pytest.mark.soak
def test_a_quantized_server_in_bfloat16_is_held_to_twice_the_error_of_bfloat16(tmp_path, monkeypatch):
    monkeypatch.setattr(served, "AT_ONCE", 1)  # with that and no drafts, timing changes no step, and so no rounding
    model = make_model(tmp_path / "model", dtype=torch.bfloat16)
    # Strong, so that a tenth of its effect stands out of the rounding; but not on q and k, where that makes chaos.
    adapter = make_adapter(model, tmp_path / "a", lora_alpha=64, target_modules=["v_proj", "up_proj", "down_proj"])
    (model / "chat_template.jinja").rename(adapter / "chat_template.jinja")
    bare = shutil.copytree(adapter, tmp_path / "bare", ignore=shutil.ignore_patterns("*.jinja"))
    flags = "--adapter", f"bare={bare}", "--dtype", "bfloat16", "--quantize", "int8", "--adapter", f"a={adapter}"
    with serve(model, *flags, "--speculate", 0) as server:
        verdict = verdict_of(server, "a", "--quantize", "int8")
        assert verdict["passed"] and not verdict["warnings"], verdict
        assert verdict["server"].endswith("--quantize int8, bfloat16, int8 activations")
        assert [(gap["measure"], gap["gap"] > 1e-3) for gap in verdict["gaps"]] == [("rms", True)] * 2
        assert verdict_of(server, "bare", "--quantize", "int8", "--adapter", adapter)["causes"] == ["template"]
        off = misscaled(adapter, tmp_path / "off")
        assert verdict_of(server, "a", "--quantize", "int8", "--adapter", off)["causes"] == ["scale"]
        assert verdict_of(server, "a", "--quantize", "fp8")["causes"] == ["quantization"]
