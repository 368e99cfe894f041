"""gpt-oss against transformers with PEFT, and the published checkpoints' configs and tensor names."""

import pytest
import torch

from loramux.base_model.config import ModelRejected
from loramux.base_model.distributed.parallel_config import ParallelConfig
from loramux.base_model.loader.checkpoint import Checkpoint
from loramux.lora.adapter import AdapterRejected
from tests.support.adapters.kinds import Kind, edit_config, misscaled
from tests.support.adapters.reading import read_adapter
from tests.support.engine.parity import run_waves
from tests.support.engine.scored_runs import SCORED, TOLERANCE, error, start
from tests.support.models.experts import ATTENTION, EVERYTHING, STACKS, reverse, stacked
from tests.support.models.gpt_oss import SMALL, make_gpt_oss, to_mxfp4
from tests.support.models.published import check_maps, each

KINDS = {
    "everything": EVERYTHING,
    "one layer": Kind({"target_modules": "all-linear", "target_parameters": [f"1.mlp.{name}" for name in STACKS]}),
    # The stack is square, and has been read the same way by every PEFT.
    "down": Kind(stacked(STACKS[1]), rewrite=lambda folder: edit_config(folder, peft_version=None)),
    # transformers 4 does not tell PEFT that the stacks are transposed.
    "reversed": Kind(stacked(*STACKS, r=3), rewrite=reverse(SMALL["num_local_experts"], "0.19.1")),
    "biases": Kind({"target_modules": ["v_proj"], "bias": "all"}),  # the router's among them
    "dora": Kind({"target_modules": ATTENTION, "use_dora": True, "modules_to_save": ["norm"]}),
}


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    root = tmp_path_factory.mktemp("gpt-oss")
    plain = make_gpt_oss(root / "plain")
    models = {"mxfp4": to_mxfp4(plain, root / "mxfp4"), "plain": plain}
    folders = {name: kind.write(plain, root / name, n) for n, (name, kind) in enumerate(KINDS.items())}
    oracles = {name: kind.oracle(plain, folders[name]) for name, kind in KINDS.items()}
    oracles[None] = Kind().base(plain, torch.float32, "cpu")
    return models, folders | {"wrong": misscaled(folders["everything"], root / "wrong")}, oracles


@pytest.mark.parametrize("form", ["mxfp4", "plain"])
def test_adapters_and_base_rows_in_one_batch(world, form):
    models, folders, oracles = world
    harness = start(models[form], folders, max_step_tokens=50)  # prompts are cut, and share steps with decoding rows
    prompts = {name: Kind().prompt(models[form], 14 + 4 * n, n) for n, name in enumerate([*folders, None])}
    requests = [harness.request(ids, name, max_new_tokens=4, **SCORED) for name, ids in prompts.items()]
    results = dict(zip(prompts, harness.run(requests), strict=True))
    for name, oracle in oracles.items():
        assert error(results[name], oracle) < TOLERANCE, name
    assert error(results["wrong"], oracles["everything"]) > 5 * TOLERANCE


def test_a_cached_prefix_and_preemption(world):
    models, folders, oracles = world
    harness = start(models["mxfp4"], folders, max_step_tokens=24)
    for name, results in run_waves(harness, models["plain"], [None, "everything"], 34).items():
        assert max(error(result, oracles[name]) for result in results) < TOLERANCE, name


def test_what_cannot_be_served_is_refused(world, tmp_path):
    checkpoint = Checkpoint(world[0]["plain"])
    with pytest.raises(AdapterRejected, match="replaces a tensor of a mixture"):
        read_adapter(
            Kind({"target_modules": ["q_proj"], "modules_to_save": ["experts"]}).write(checkpoint.folder, tmp_path),
            checkpoint,
        )
    with pytest.raises(ModelRejected, match="5 experts"):
        ParallelConfig(2, whole_experts=True).check(checkpoint.config)


def published(layers, experts, packed):
    """openai/gpt-oss-20b and -120b. Copies in bfloat16 have no `quantization_config`."""
    config = {
        "architectures": ["GptOssForCausalLM"], "attention_bias": True, "attention_dropout": 0.0,
        "eos_token_id": 200002, "experts_per_token": 4, "head_dim": 64, "hidden_act": "silu", "hidden_size": 2880,
        "initial_context_length": 4096, "initializer_range": 0.02, "intermediate_size": 2880,
        "layer_types": ["sliding_attention", "full_attention"] * (layers // 2), "max_position_embeddings": 131072,
        "model_type": "gpt_oss", "num_attention_heads": 64, "num_experts_per_tok": 4, "num_hidden_layers": layers,
        "num_key_value_heads": 8, "num_local_experts": experts, "output_router_logits": False, "pad_token_id": 199999,
        "rms_norm_eps": 1e-5, "rope_theta": 150000, "sliding_window": 128, "swiglu_limit": 7.0,
        "rope_scaling": {"beta_fast": 32.0, "beta_slow": 1.0, "factor": 32.0, "rope_type": "yarn", "truncate": False,
                         "original_max_position_embeddings": 4096},
        "tie_word_embeddings": False, "vocab_size": 201088,
    }  # fmt: skip
    layer = {"self_attn.sinks": [64], "mlp.router.weight": [experts, 2880], "mlp.router.bias": [experts]}
    layer |= each("{}_layernorm.", ["input", "post_attention"], {"weight": [2880]})
    for name, shape in {"q": [4096, 2880], "k": [512, 2880], "v": [512, 2880], "o": [2880, 4096]}.items():
        layer |= {f"self_attn.{name}_proj.weight": shape, f"self_attn.{name}_proj.bias": shape[:1]}
    for name, outputs in {"gate_up": 5760, "down": 2880}.items():
        codes = {"_blocks": (torch.uint8, [experts, outputs, 90, 16]), "_scales": (torch.uint8, [experts, outputs, 90])}
        stack = (codes if packed else {"": [experts, 2880, outputs]}) | {"_bias": [experts, outputs]}
        layer |= each("mlp.experts.{}_proj", [name], stack)
    if packed:
        spared = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
        config["quantization_config"] = {"modules_to_not_convert": spared, "quant_method": "mxfp4"}
    ends = each("{}.weight", ["model.embed_tokens", "lm_head"], {"": [201088, 2880]}) | {"model.norm.weight": [2880]}
    return config, each("model.layers.{}.", range(layers), layer) | ends


@pytest.mark.parametrize(("layers", "experts", "packed"), [(24, 32, True), (36, 128, True), (24, 32, False)])
def test_published_names_map(tmp_path, layers, experts, packed):
    decoder = check_maps(tmp_path, *published(layers, experts, packed))
    assert decoder.config.windows[:2] == (128, None) and decoder.config.rope["rope_theta"] == 150000
    assert decoder.layers[1].moe.experts.weights.down[0].code == ("packed mxfp4" if packed else "16 bits")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"swiglu_limit": 9.0}, "only 7"), ({"intermediate_size": 2816}, r"gate_up_proj_blocks .* is")],
)
def test_a_config_that_does_not_fit_is_refused(tmp_path, changes, cause):
    config, tensors = published(2, 32, packed=True)
    with pytest.raises(ModelRejected, match=cause):
        check_maps(tmp_path, config | changes, tensors)
