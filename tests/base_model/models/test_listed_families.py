"""Ministral 3, GLM-4.7-Flash, Qwen3-Next, Nemotron-H and Granite 4, against transformers with PEFT."""

import json
import math

import pytest
import torch

from loramux.app.common.hardware import choose_dtype
from loramux.base_model.config import ModelRejected
from loramux.base_model.loader.checkpoint import Checkpoint
from loramux.base_model.loader.hf_config import read_config
from loramux.lora.adapter import AdapterRejected
from tests.support.adapters.kinds import TRAINED, Kind, edit_config, edit_tensors, misscaled
from tests.support.adapters.reading import read_adapter
from tests.support.engine.parity import preempt_youngest
from tests.support.engine.scored_runs import SCORED, TOLERANCE, error, start
from tests.support.models import model_files
from tests.support.models.experts import reverse
from tests.support.models.listed_families import MODELS, NEMOTRON_STACKS, kinds_of, make_listed
from tests.support.models.tiny import load_oracle, oracle_logprobs
from tests.support.server.serving import serve


@pytest.fixture(scope="module")
def nemotron(tmp_path_factory):
    return make_listed(tmp_path_factory.mktemp("nemotron"), "nemotron")


@pytest.mark.parametrize("name", [pytest.param(x, marks=[] if x == "nemotron" else pytest.mark.soak) for x in MODELS])
def test_adapters_and_base_rows_in_one_batch(tmp_path, name):
    """Through cut prompts, and then from a cached prefix with a preemption."""
    model, kinds = make_listed(tmp_path / "model", name), kinds_of(name)
    folders = {each: kind.write(model, tmp_path / each, n) for n, (each, kind) in enumerate(kinds.items())}
    folders["wrong"] = misscaled(folders["plain"], tmp_path / "wrong")
    harness = start(model, folders, max_step_tokens=100)
    prompts = {each: Kind().prompt(model, 150 - 21 * n, n) for n, each in enumerate([*folders, None])}
    results = harness.run([harness.request(ids, each, max_new_tokens=4, **SCORED) for each, ids in prompts.items()])
    again = harness.submit(harness.request(prompts["plain"], "plain", max_new_tokens=8, logprobs=True))
    while len(again.tokens) < 3:
        harness.step()
    preempt_youngest(harness.engine.scheduler)
    harness.run()
    oracles = {each: kind.oracle(model, folders[each]) for each, kind in kinds.items()} | {None: load_oracle(model)}
    errors = {each: error(own, oracles.get(each, oracles["plain"])) for each, own in zip(prompts, results, strict=True)}
    assert errors.pop("wrong") > 5 * TOLERANCE and max(errors.values()) < TOLERANCE, errors
    assert again.cached_tokens >= 64 and harness.load.preemptions and error(again, oracles["plain"]) < TOLERANCE


def _as_remote_code_names(folder):
    edit_tensors(folder, lambda own: {key.replace(".model.model.", ".model.backbone."): x for key, x in own.items()})


@pytest.mark.soak
def test_nemotrons_own_names_and_stacks(tmp_path, nemotron):
    """Its up stack has the shape of its down stack reversed, so only PEFT's version tells them apart."""
    only = {"target_modules": ["q_proj"], "target_parameters": NEMOTRON_STACKS[:1]}
    kinds = {
        "up": Kind(only),
        "reversed": Kind(only | {"target_parameters": NEMOTRON_STACKS}, rewrite=reverse(6, "0.18.1")),
        "ends": Kind({"target_modules": ["embeddings"], "modules_to_save": ["norm_f"]}, rewrite=_as_remote_code_names),
        "tokens": Kind({"target_modules": ["in_proj"], "trainable_token_indices": TRAINED}),
    }
    folders = {name: kind.write(nemotron, tmp_path / name) for name, kind in kinds.items()}
    harness, ids = start(nemotron, folders), Kind().prompt(nemotron)
    results = harness.run([harness.request(ids, name, max_new_tokens=1, **SCORED) for name in kinds])
    for (name, kind), result in zip(kinds.items(), results, strict=True):
        assert error(result, kind.oracle(nemotron, folders[name])) < TOLERANCE, name


def test_what_peft_refuses_on_nemotron_is_refused(tmp_path, nemotron):
    folder = Kind({"target_modules": ["in_proj"]}).write(nemotron, tmp_path)
    at = "base_model.model.model.layers.0.mixer"
    pair = {f"{at}.out_proj.lora_A.weight": torch.ones(8, 128), f"{at}.out_proj.lora_B.weight": torch.ones(64, 8)}
    edit_tensors(folder, lambda tensors: tensors | pair)
    edit_config(folder, target_modules=["in_proj", "out_proj"])
    with pytest.raises(ValueError, match="incompatible with Mamba"):
        Kind().oracle(nemotron, folder)
    with pytest.raises(AdapterRejected, match="PEFT refuses to load LoRA there"):
        read_adapter(folder, Checkpoint(nemotron))
    for name in "conv1d.lora_A.weight", "conv1d.bias", "A_log", "dt_bias", "D":
        edit_tensors(folder, lambda _, name=name: {f"{at}.{name}": torch.ones(8)})
        with pytest.raises(AdapterRejected, match="convolution or decay"):
            read_adapter(folder, Checkpoint(nemotron))


@pytest.mark.parametrize("limit", [math.inf, {"__float__": "Infinity"}])
def test_infinity_as_either_transformers_writes_it(tmp_path, nemotron, limit):
    config = json.loads((nemotron / "config.json").read_text()) | {"time_step_limit": [0.0, limit]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert read_config(tmp_path).layer_specs[0].step_limits == (0, math.inf)
    assert choose_dtype("cuda", tmp_path) == "bfloat16"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"n_groups": 3}, "a multiple of its groups"),
        ({"time_step_limit": [1.0, 0.5]}, "two ascending numbers"),
        ({"mamba_hidden_act": "gelu"}, "mamba_hidden_act 'gelu'"),
        ({"mlp_hidden_act": "silu"}, "activation 'silu'"),
    ],
)
def test_a_faulty_config_is_refused(tmp_path, nemotron, changes, cause):
    (tmp_path / "config.json").write_bytes((nemotron / "config.json").read_bytes())
    with pytest.raises(ModelRejected, match=cause):
        read_config(model_files.edit_config(tmp_path, **changes))


@pytest.mark.soak
def test_nemotron_over_http(tmp_path):
    """With the bare Infinity that the published configs hold, and no generation_config.json."""
    model = model_files.edit_config(make_listed(tmp_path / "model", "nemotron"), time_step_limit=[0.0, math.inf])
    (model / "generation_config.json").unlink()
    kind, ids = kinds_of("nemotron")["plain"], list(range(5, 95))
    oracle = kind.oracle(model, folder := kind.write(model, tmp_path / "adapter"))
    with serve(model) as server:
        server.add("a", folder)
        reply = server.generate(input_ids=ids, adapter_id="a", max_new_tokens=1, prompt_logprobs=True)
    expected = oracle_logprobs(oracle, ids)[:-1].gather(1, torch.tensor(ids[1:])[:, None])[:, 0]
    assert (torch.tensor(reply["prompt_logprobs"][1:]) - expected).abs().max() < TOLERANCE
