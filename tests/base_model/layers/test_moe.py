"""Mixtures of experts against transformers with PEFT: each family, each form of adapter and each format."""

import re
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from loramux.base_model.config import ModelRejected
from loramux.base_model.decoder import Decoder
from loramux.base_model.distributed.checkpoint import ShardedCheckpoint
from loramux.base_model.distributed.parallel_config import ParallelConfig
from loramux.base_model.loader.checkpoint import CPU, Checkpoint
from loramux.base_model.loader.hf_config import read_config
from loramux.base_model.loader.moe import load_fused_moe
from loramux.base_model.models.registry import FAMILIES
from tests.support.adapters.kinds import Kind, misscaled
from tests.support.engine.scored_runs import SCORED, TOLERANCE, error, generate, start
from tests.support.models.checkpoints import (
    FORMATS,
    GPTQ,
    WHOLE_BLOCKS,
    Format,
    fp8_tensor,
    gptq,
    int8,
    scheme,
    schemes,
    write_quantized,
)
from tests.support.models.experts import (
    EVERYTHING,
    EVERYTHING_APART,
    ROUTERS,
    STACKS,
    Apart,
    edit_weights,
    make_moe,
    reverse,
    stacked,
)
from tests.support.models.model_files import edit_config
from tests.support.models.quantized import round_activations, round_rows, round_rows_int8
from tests.support.models.tiny import load_oracle


def kinds(experts):
    patterns = {"rank_pattern": {"gate_up_proj": 11}, "alpha_pattern": {"experts.down_proj": 40, "weight": 30}}
    uneven = {"rank_pattern": {r"1\.up_proj": 9}, "alpha_pattern": {r"2\.down_proj": -30}, "use_rslora": True}
    return {
        "everything": EVERYTHING,
        "patterns": Kind(stacked(*STACKS, *ROUTERS, r=3, use_rslora=True, **patterns)),
        "gate-up": Kind(stacked(STACKS[0], modules_to_save=["post_attention_layernorm"])),
        "down": Kind(stacked(STACKS[1])),
        "reversed": Kind(stacked(*STACKS), rewrite=reverse(experts, "0.18.1")),
        "reversed gate-up": Kind(stacked(STACKS[0]), rewrite=reverse(experts, None)),
        "all-linear": Kind({"target_modules": "all-linear"}),
        "apart": EVERYTHING_APART,
        "some apart": Apart({"target_modules": r".*experts\.[0-3]\.(up|down)_proj", "r": 2} | uneven),
    }


@pytest.mark.parametrize("family", sorted(name for name, own in FAMILIES.items() if own.experts and not own.layer))
def test_adapters_and_base_rows_in_one_batch(tmp_path, family):
    model = make_moe(tmp_path / "model", family)
    own = kinds(read_config(model).experts.number)
    folders = {name: kind.write(model, tmp_path / name, n) for n, (name, kind) in enumerate(own.items())}
    folders["wrong"] = misscaled(folders["everything"], tmp_path / "wrong")
    harness = start(model, folders, max_step_tokens=50)  # prompts are cut, and share steps with decoding rows
    prompts = {name: Kind().prompt(model, 14 + n, n) for n, name in enumerate([*folders, None])}
    requests = [harness.request(ids, name, max_new_tokens=4, **SCORED) for name, ids in prompts.items()]
    results = dict(zip(prompts, harness.run(requests), strict=True))
    assert error(results[None], load_oracle(model)) < TOLERANCE
    for name, kind in own.items():
        assert error(results[name], kind.oracle(model, folders[name])) < TOLERANCE, name
    assert error(results["wrong"], EVERYTHING.oracle(model, folders["everything"])) > TOLERANCE


def test_every_token_on_one_expert(tmp_path):
    def favour(tensors):
        tensors["model.layers.1.mlp.gate.e_score_correction_bias"][7] = 5
        return tensors

    model = edit_weights(make_moe(tmp_path / "model", "glm4_moe", num_experts_per_tok=1), favour)
    adapter = EVERYTHING.write(model, tmp_path / "adapter")
    harness = start(model, {"a": adapter})
    [result] = harness.run([harness.request(range(5, 45), "a", **SCORED)])
    assert error(result, EVERYTHING.oracle(model, adapter)) < TOLERANCE


@pytest.mark.parametrize("family", ["mixtral", "granitemoe"])
def test_a_checkpoint_as_transformers_5_holds_it(tmp_path, family):
    oracle = load_oracle(make_moe(tmp_path / "model", family))
    oracle.save_pretrained(tmp_path / "held", save_original_format=False)
    assert any(key.endswith(STACKS[0]) for key in load_file(tmp_path / "held" / "model.safetensors"))
    assert error(generate(tmp_path / "held"), oracle) < TOLERANCE


def test_renormalized_experts_in_every_other_layer_and_layers_for_drafting(tmp_path):
    qwen = make_moe(tmp_path / "qwen", "qwen3_moe", norm_topk_prob=True, decoder_sparse_step=2, mlp_only_layers=[])
    glm = make_moe(tmp_path / "glm", "glm4_moe", first_k_dense_replace=0, use_qk_norm=False, n_group=2)
    oracles = [load_oracle(model) for model in (qwen, glm)]
    edit_weights(glm, lambda tensors: tensors | {"model.layers.2.eh_proj.weight": torch.ones(2, 2)})
    for model, oracle in zip((qwen, glm), oracles, strict=True):
        assert error(generate(model), oracle) < TOLERANCE


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Its widths leave a short last group or block in every format."""
    root, sizes = tmp_path_factory.mktemp("source"), {"hidden_size": 160, "moe_intermediate_size": 144, "head_dim": 40}
    model = make_moe(root / "model", "qwen3_moe", **sizes, num_experts=4, num_hidden_layers=1, mlp_only_layers=[])
    return model, EVERYTHING_APART.write(model, root / "apart"), EVERYTHING.write(model, root / "stacked")


GATE = "model.layers.0.mlp.experts.0.gate_proj"


def assert_matches(folder, plain, adapter, rounding, kind=EVERYTHING_APART, **settings):
    """An activation within float32's error of a tie can round either way, and spoils its sequence."""
    harness, (count, needed) = start(folder, {"a": adapter}, **settings), (6, 4) if rounding(GATE) else (1, 1)
    requests = [
        harness.request(range(n + 2, n + 5), a, max_new_tokens=2, **SCORED) for n in range(count) for a in (None, "a")
    ]
    results, oracle = harness.run(requests), round_activations(kind.oracle(plain, adapter), rounding)
    assert sorted(error(result, oracle) for result in results[1::2])[needed - 1] < TOLERANCE
    assert min(error(result, oracle) for result in results[::2]) > TOLERANCE
    with oracle.disable_adapter():
        assert sorted(error(result, oracle) for result in results[::2])[needed - 1] < TOLERANCE


def own_orders(name, weight):
    """Each expert but the first has an order of its own, which its gate and up share."""
    expert = re.search(r"experts\.(\d+)", name)
    return gptq(name, weight, group=32, shuffled=int(expert[1]) if expert else None)


def mixed_rounding(name):
    return round_rows_int8 if name.endswith("down_proj") else FORMATS["mixed"].rounding(name)


CASES = FORMATS | {"gptq_desc_act": Format(GPTQ | {"group_size": 32, "desc_act": True}, own_orders)}
CASES["mixed"] = FORMATS["mixed"]._replace(rounding=mixed_rounding)


@pytest.mark.parametrize("name", CASES)
def test_each_format(source, tmp_path, name):
    (model, apart, whole), form = source, CASES[name]
    folder, plain = write_quantized(model, tmp_path, form)
    if form.rounding("q_proj") or name == "gptq":  # only an oracle with a module for each expert can round its inputs
        assert_matches(folder, plain, apart, form.rounding)
    else:
        assert_matches(folder, plain, whole, form.rounding, EVERYTHING)


@pytest.fixture(scope="module")
def whole_blocks(tmp_path_factory):
    sizes = {"hidden_size": 256, "moe_intermediate_size": 384, "head_dim": 40, "num_experts": 4, "mlp_only_layers": []}
    return make_moe(tmp_path_factory.mktemp("blocks") / "model", "qwen3_moe", **sizes, num_hidden_layers=1)


def test_whole_blocks_of_fp8_round_the_experts_inputs(whole_blocks, tmp_path):
    folder, plain = write_quantized(whole_blocks, tmp_path, WHOLE_BLOCKS)
    assert_matches(folder, plain, EVERYTHING_APART.write(plain, tmp_path / "adapter"), WHOLE_BLOCKS.rounding)
    assert error(generate(folder), load_oracle(plain)) > TOLERANCE


def test_which_experts_in_block_fp8_stay_weight_only(whole_blocks, tmp_path, monkeypatch):
    def codes(checkpoint):
        router = next(spec for spec in checkpoint.linear_specs if spec.kind == "router")
        weights = load_fused_moe(checkpoint, router, torch.float32, CPU).experts.weights
        return {stack.code for stacks in weights.gemms for stack in stacks}

    def by_rows(tensors):
        return {key: x.repeat_interleave(128, 0) if "scale_inv" in key else x for key, x in tensors.items()}

    folder, _ = write_quantized(whole_blocks, tmp_path, WHOLE_BLOCKS)
    assert codes(ShardedCheckpoint(folder, None, ParallelConfig(2, whole_experts=True), 1)) == {"block fp8"}
    assert codes(ShardedCheckpoint(folder, None, ParallelConfig(2), 1)) == {"packed fp8"}  # a block and a half each
    for inputs, code in ((False, "packed fp8"), (True, "block fp8")):
        edit_config(folder, quantization_config=schemes(scheme("float-quantized", "float", 8, inputs=inputs)))
        assert codes(Checkpoint(folder)) == {code}
    with monkeypatch.context() as ampere:
        ampere.setattr("loramux.kernels.platform.Platform.has_fp8", False)
        assert codes(Checkpoint(folder)) == {"packed fp8"}
    assert codes(Checkpoint(edit_weights(folder, by_rows))) == {"packed fp8"}


@pytest.mark.parametrize(("form", "rounding"), [("fp8", round_rows), ("int8", round_rows_int8)])
def test_quantizing_while_loading_spares_the_router(source, tmp_path, form, rounding):
    model, apart, _ = source
    plain = shutil.copytree(model, tmp_path / "plain")
    edit_weights(plain, lambda tensors: {k: rounding(v) if "_proj." in k else v for k, v in tensors.items()})
    assert_matches(model, plain, apart, lambda _: rounding, quantize=form)


def test_a_quantized_stack_with_the_targets_named_as_it_is_stored(tmp_path):
    def quantize(tensors, keep):
        for key in [key for key in tensors if key.endswith("put_linear.weight")]:
            packed = [(fp8_tensor if "input" in key else int8)(key, weight) for weight in tensors[key]]
            tensors[key] = torch.stack([value for _, value in packed])
            for name in ("weight", "weight_scale") if keep else ():
                tensors[key.replace("weight", name)] = torch.stack([own[name] for own, _ in packed])
        return tensors

    model = make_moe(tmp_path / "model", "granitemoe")
    plain = edit_weights(shutil.copytree(model, tmp_path / "plain"), partial(quantize, keep=False))
    groups = scheme("float-quantized", "float", 8, ["re:.*input_linear"]), scheme("int-quantized", "int", 8)
    edit_config(edit_weights(model, partial(quantize, keep=True)), quantization_config=schemes(*groups))
    assert error(generate(model), load_oracle(plain)) < TOLERANCE


def test_experts_of_different_forms_are_refused(source, tmp_path):
    form = Format(GPTQ, lambda name, weight: gptq(name, weight, bits=8 if "experts.2.up" in name else 4))
    with pytest.raises(ModelRejected, match=r"experts\.2\.up_proj and .*experts\.0\.up_proj .* quantized differently"):
        Decoder(Checkpoint(write_quantized(source[0], tmp_path, form)[0]), torch.float32, CPU)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("mixtral", {"num_experts_per_tok": 6}, "num_experts_per_tok is 6, and a token has 5"),
        ("mixtral", {"intermediate_size": 32}, r"block_sparse_moe\.experts\.0\.w1\.weight .* makes it \[32, 64\]"),
        ("granitemoe", {"num_local_experts": 4}, r"block_sparse_moe\.router\.layer\.weight .* makes it \[4, 64\]"),
        ("glm4_moe", {"n_group": 5}, "12 experts cannot form 5 groups"),
        ("glm4_moe", {"num_experts_per_tok": 9}, "a token has 8 to choose from"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(tmp_path, family, changes, message):
    model = edit_config(make_moe(tmp_path, family), **changes)
    with pytest.raises(ModelRejected, match=message):
        Decoder(Checkpoint(model), torch.float32, CPU)
