"""The sizes and tensor names of published checkpoints, cut to their first layers, against what loading reads."""

import math

import pytest
import torch

from loramux.app.common.messages import EngineSettings
from loramux.app.engine.support.gpu import check_shapes
from tests.support.models.published import check_maps, each

VOCAB = 256


def weights(**shapes):
    return {f"{name.replace('__', '.')}.weight": shape for name, shape in shapes.items()}


def attention(hidden, queries, keys):
    return weights(q_proj=[queries, hidden], k_proj=[keys, hidden], v_proj=[keys, hidden], o_proj=[hidden, queries])


def mlp(hidden, width, gated=True):
    return weights(
        up_proj=[width, hidden], down_proj=[hidden, width], **{"gate_proj": [width, hidden]} if gated else {}
    )


def mamba(hidden, heads, channels):
    inner, vectors = 64 * heads, {name: [heads] for name in ("A_log", "D", "dt_bias")} | {"conv1d.bias": [channels]}
    projected = [inner + channels + heads, hidden]
    return vectors | weights(in_proj=projected, out_proj=[hidden, inner], conv1d=[channels, 1, 4], norm=[inner])


def usual(hidden, layers, root="model."):
    norms = each(
        root + "layers.{}.", range(layers), weights(input_layernorm=[hidden], post_attention_layernorm=[hidden])
    )
    return norms | {f"{root}embed_tokens.weight": [VOCAB, hidden], f"{root}norm.weight": [hidden]}


def nemotron_3_nano():
    config = {"model_type": "nemotron_h", "hybrid_override_pattern": "ME*", "hidden_size": 2688, "head_dim": 128}
    config |= {"num_attention_heads": 32, "num_key_value_heads": 2, "mamba_num_heads": 64, "mamba_head_dim": 64}
    config |= {"n_groups": 8, "n_routed_experts": 128, "num_experts_per_tok": 6, "time_step_limit": [0.0, math.inf]}
    config |= {"intermediate_size": 1856, "moe_intermediate_size": 1856, "moe_shared_expert_intermediate_size": 3712}
    at = "backbone.layers.{}.mixer."
    tensors = weights(backbone__embeddings=[VOCAB, 2688], backbone__norm_f=[2688], lm_head=[VOCAB, 2688])
    tensors |= each("backbone.layers.{}.", range(3), weights(norm=[2688])) | {"mtp.layers.0.enorm.weight": [2688]}
    tensors |= each(at, [0], mamba(2688, 64, 6144)) | each(at, [2], attention(2688, 4096, 256))
    tensors |= each(at, [1], {"gate.weight": (torch.float32, [128, 2688]), "gate.e_score_correction_bias": [128]})
    tensors |= each(at + "experts.0.", [1], mlp(2688, 1856, False))
    return config, tensors | each(at + "shared_experts.", [1], mlp(2688, 3712, False))


def granite_4_h_tiny():
    config = {"model_type": "granitemoehybrid", "hidden_size": 1536, "num_hidden_layers": 2, "mamba_d_state": 128}
    config |= {"layer_types": ["mamba", "attention"], "position_embedding_type": "nope", "mamba_n_heads": 48}
    config |= {"num_attention_heads": 12, "num_key_value_heads": 4, "tie_word_embeddings": True, "mamba_d_head": 64}
    config |= {"intermediate_size": 512, "shared_intermediate_size": 1024}
    config |= {"num_local_experts": 64, "num_experts_per_tok": 6}
    at, stacks = "model.layers.{}.", weights(input_linear=[64, 1024, 1536], output_linear=[64, 1536, 512])
    tensors = each(at + "mamba.", [0], mamba(1536, 48, 3328)) | each(at + "self_attn.", [1], attention(1536, 1536, 512))
    tensors |= each(at + "block_sparse_moe.", range(2), stacks | weights(router__layer=[64, 1536]))
    tensors |= each(at + "shared_mlp.", range(2), weights(input_linear=[2048, 1536], output_linear=[1536, 1024]))
    return config, tensors | usual(1536, 2)


def glm_4_7_flash():
    """transformers' defaults are its sizes."""
    config = {"model_type": "glm4_moe_lite", "num_hidden_layers": 2, "topk_method": "noaux_tc"}
    config |= {"first_k_dense_replace": 1, "num_nextn_predict_layers": 1, "partial_rotary_factor": 1.0}
    latent = weights(q_a_proj=[768, 2048], q_a_layernorm=[768], q_b_proj=[5120, 768], o_proj=[2048, 5120])
    latent |= weights(kv_a_proj_with_mqa=[576, 2048], kv_a_layernorm=[512], kv_b_proj=[8960, 512])
    at = "model.layers.{}."
    tensors = each(at + "self_attn.", range(3), latent) | each(at + "mlp.", [0], mlp(2048, 10240))
    tensors |= each(at + "mlp.gate.", [1], {"weight": [64, 2048], "e_score_correction_bias": [64]})
    tensors |= each(at + "mlp.experts.0.", [1], mlp(2048, 1536)) | each(
        at + "mlp.shared_experts.", [1], mlp(2048, 1536)
    )
    return config, tensors | usual(2048, 2) | weights(lm_head=[VOCAB, 2048], model__layers__2__eh_proj=[2048, 4096])


def qwen3_next_80b():
    """transformers' defaults are its sizes."""
    config, at = {"model_type": "qwen3_next", "num_hidden_layers": 2, "full_attention_interval": 2}, "model.layers.{}."
    delta = weights(in_proj_qkvz=[12288, 2048], in_proj_ba=[64, 2048], conv1d=[8192, 1, 4], out_proj=[2048, 4096])
    gated = attention(2048, 4096, 512) | weights(q_proj=[8192, 2048], q_norm=[256], k_norm=[256])
    tensors = each(at + "linear_attn.", [0], delta | {"norm.weight": [128], "A_log": [32], "dt_bias": [32]})
    tensors |= each(at + "self_attn.", [1], gated) | weights(lm_head=[VOCAB, 2048], mtp__fc=[2048, 4096])
    tensors |= each(at + "mlp.", range(2), weights(gate=[512, 2048], shared_expert_gate=[1, 2048]))
    for name in "experts.0.", "shared_expert.":
        tensors |= each(f"{at}mlp.{name}", range(2), mlp(2048, 512))
    return config, tensors | usual(2048, 2)


def ministral_3_3b():
    """In FP8, with one scale for each tensor."""
    text = {"model_type": "ministral3", "hidden_size": 3072, "intermediate_size": 9216, "num_hidden_layers": 1}
    config = {"model_type": "mistral3", "text_config": text | {"vocab_size": VOCAB}}
    config["quantization_config"] = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    at, tensors = "language_model.model.layers.{}.", usual(3072, 1, "language_model.model.")
    projections = each(at + "self_attn.", [0], attention(3072, 4096, 1024)) | each(at + "mlp.", [0], mlp(3072, 9216))
    for name, shape in projections.items():
        scales = f"{name}_scale_inv", name.replace(".weight", ".activation_scale")
        tensors |= {name: (torch.float8_e4m3fn, shape)} | {scale: [] for scale in scales}
    return config, tensors | weights(vision_tower__ln_pre=[1024], multi_modal_projector__norm=[1024])


@pytest.mark.soak
@pytest.mark.parametrize("listed", [nemotron_3_nano, granite_4_h_tiny, glm_4_7_flash, qwen3_next_80b, ministral_3_3b])
def test_every_tensor_has_its_place_and_a_gpu_takes_the_shapes(tmp_path, listed):
    config, tensors = listed()
    decoder = check_maps(tmp_path, config | {"vocab_size": VOCAB, "pad_token_id": 0}, tensors)
    assert len(decoder.layers) == len(decoder.config.layer_specs) > 1
    check_shapes(EngineSettings(model_folder=str(tmp_path), device="cuda"), decoder.config)
