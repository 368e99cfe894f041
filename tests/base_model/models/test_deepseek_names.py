"""DeepSeek's published configs, which were written for its own code, and the tensors of those checkpoints."""

import json
import math

import pytest
import torch

from loramux.app.common.messages import EngineSettings
from loramux.app.engine.support.gpu import check_shapes
from loramux.base_model.config import ModelRejected
from loramux.base_model.loader.hf_config import read_config
from tests.support.models.published import check_maps, each


def yarn(mscale):
    stretch = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096, "beta_fast": 32, "beta_slow": 1}
    return {"rope_scaling": stretch | {"mscale": mscale, "mscale_all_dim": mscale}}


LITE = yarn(0.707) | {
    "architectures": ["DeepseekV2ForCausalLM"], "attention_bias": False, "aux_loss_alpha": 0.001,
    "bos_token_id": 100000, "eos_token_id": 100001, "ep_size": 1, "first_k_dense_replace": 1, "hidden_act": "silu",
    "hidden_size": 2048, "intermediate_size": 10944, "kv_lora_rank": 512, "max_position_embeddings": 163840,
    "model_type": "deepseek_v2", "moe_intermediate_size": 1408, "moe_layer_freq": 1, "n_group": 1,
    "n_routed_experts": 64, "n_shared_experts": 2, "norm_topk_prob": False, "num_attention_heads": 16,
    "num_experts_per_tok": 6, "num_hidden_layers": 27, "num_key_value_heads": 16, "pretraining_tp": 1,
    "q_lora_rank": None, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "rms_norm_eps": 1e-6, "rope_theta": 10000,
    "routed_scaling_factor": 1.0, "scoring_func": "softmax", "seq_aux": True, "tie_word_embeddings": False,
    "topk_group": 1, "topk_method": "greedy", "torch_dtype": "bfloat16", "v_head_dim": 128, "vocab_size": 102400,
}  # fmt: skip
V2 = LITE | {
    "hidden_size": 5120, "intermediate_size": 12288, "moe_intermediate_size": 1536, "n_group": 8,
    "n_routed_experts": 160, "num_attention_heads": 128, "num_hidden_layers": 60, "num_key_value_heads": 128,
    "q_lora_rank": 1536, "routed_scaling_factor": 16.0, "topk_group": 3, "topk_method": "group_limited_greedy",
}  # fmt: skip
V3 = V2 | yarn(1.0) | {
    "architectures": ["DeepseekV3ForCausalLM"], "auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV3Config"},
    "bos_token_id": 0, "eos_token_id": 1, "first_k_dense_replace": 3, "hidden_size": 7168, "intermediate_size": 18432,
    "model_type": "deepseek_v3", "moe_intermediate_size": 2048, "n_routed_experts": 256, "n_shared_experts": 1,
    "norm_topk_prob": True, "num_experts_per_tok": 8, "num_hidden_layers": 61, "num_nextn_predict_layers": 1,
    "quantization_config": {"activation_scheme": "dynamic", "fmt": "e4m3", "quant_method": "fp8",
                            "weight_block_size": [128, 128]},
    "routed_scaling_factor": 2.5, "scoring_func": "sigmoid", "topk_group": 4, "topk_method": "noaux_tc",
    "vocab_size": 129280,
}  # fmt: skip


def published(c):
    hidden, heads, experts, v3 = (
        c["hidden_size"],
        c["num_attention_heads"],
        c["n_routed_experts"],
        c["model_type"] == "deepseek_v3",
    )
    layers, dense = c["num_hidden_layers"], c["first_k_dense_replace"]

    def linear(name, *shape):
        if not v3:
            return {f"{name}.weight": list(shape)}
        scales = torch.float32, [math.ceil(size / 128) for size in shape]
        return {f"{name}.weight": (torch.float8_e4m3fn, list(shape)), f"{name}.weight_scale_inv": scales}

    def mlp(at, width):
        gate_up = linear(f"{at}.gate_proj", width, hidden) | linear(f"{at}.up_proj", width, hidden)
        return gate_up | linear(f"{at}.down_proj", hidden, width)

    attention = linear("q_proj", heads * 192, hidden)
    if c["q_lora_rank"]:
        attention = linear("q_a_proj", 1536, hidden) | linear("q_b_proj", heads * 192, 1536)
        attention["q_a_layernorm.weight"] = [1536]
    attention |= linear("kv_a_proj_with_mqa", 576, hidden) | {"kv_a_layernorm.weight": [512]}
    attention |= linear("kv_b_proj", heads * 256, 512) | linear("o_proj", hidden, heads * 128)
    width, table = c["moe_intermediate_size"], [c["vocab_size"], hidden]
    sparse = mlp("mlp.experts.0", width) | mlp("mlp.shared_experts", width * c["n_shared_experts"])
    sparse["mlp.gate.weight"] = [experts, hidden]
    sparse |= {"mlp.gate.e_score_correction_bias": (torch.float32, [experts])} if v3 else {}
    norms = {f"{name}_layernorm.weight": [hidden] for name in ("input", "post_attention")}
    draft = {f"{name}.weight": [hidden] for name in ("enorm", "hnorm", "shared_head.norm")}
    draft |= {"eh_proj.weight": [hidden, 2 * hidden], "embed_tokens.weight": table, "shared_head.head.weight": table}
    return (
        {"model.embed_tokens.weight": table, "lm_head.weight": table, "model.norm.weight": [hidden]}
        | each("model.layers.{}.self_attn.", range(layers + v3), attention)
        | each("model.layers.{}.", range(layers + v3), norms)
        | each("model.layers.{}.", range(dense), mlp("mlp", c["intermediate_size"]))
        | each("model.layers.{}.", range(dense, layers + v3), sparse)
        | each("model.layers.{}.", range(layers, layers + v3), draft)
    )


@pytest.mark.parametrize(
    ("config", "scale", "routing"),
    [(LITE, 0.11472, (6, 1, 1, False)), (V2, 0.11472, (6, 8, 3, False)), (V3, 0.13523, (8, 8, 4, True))],
    ids=["DeepSeek-V2-Lite", "DeepSeek-V2", "DeepSeek-V3"],
)
def test_everything_has_a_place(tmp_path, config, scale, routing):
    config = config | {"num_hidden_layers": 5}  # the rest are like the last, and each takes 32 MiB to check
    described = check_maps(tmp_path, config, published(config)).config
    attention, experts = described.layer_specs[0], described.experts
    assert attention.scale == pytest.approx(scale, abs=1e-5)
    assert attention.interleaved
    assert (experts.top, experts.groups, experts.top_groups, experts.renormalize) == routing
    check_shapes(EngineSettings(model_folder=str(tmp_path), device="cuda"), described)


@pytest.mark.parametrize(("changes", "most"), [({}, 98112), ({"num_experts_per_tok": 32}, 47662)])
def test_a_step_too_long_for_32_bit_offsets_is_refused(tmp_path, changes, most):
    """The widest is the dense gate and up, 21,888, or else the 32 visits of 1,408."""
    (tmp_path / "config.json").write_text(json.dumps(LITE | changes))
    config = read_config(tmp_path)
    check_shapes(EngineSettings(model_folder=str(tmp_path), device="cuda", max_step_tokens=most), config)
    with pytest.raises(ModelRejected, match=f"at most {most} tokens"):
        check_shapes(EngineSettings(model_folder=str(tmp_path), device="cuda", max_step_tokens=most + 1), config)
