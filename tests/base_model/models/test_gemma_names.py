"""The configs and tensor names of the published Gemma checkpoints. Of a tower, a few tensors stand for all."""

import pytest

from loramux.base_model.config import ModelRejected
from tests.support.models.published import check_maps, each

NORMS = ["input", "post_attention", "pre_feedforward", "post_feedforward"]


def mlp(hidden, width):
    norms = {f"{name}_layernorm.weight": [hidden] for name in NORMS}
    return (
        norms | each("mlp.{}_proj.", ["gate", "up"], {"weight": [width, hidden]})
        | {"mlp.down_proj.weight": [hidden, width]}
    )  # fmt: skip


def attention(hidden, heads, kv_heads, width, stored="kv"):
    return (
        {"self_attn.q_proj.weight": [heads * width, hidden], "self_attn.o_proj.weight": [hidden, heads * width]}
        | each("self_attn.{}_proj.", stored, {"weight": [kv_heads * width, hidden]})
        | each("self_attn.{}_norm.", "qk", {"weight": [width]})
    )


def test_gemma_3_4b(tmp_path):
    text = {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
    text |= {"rope_scaling": {"factor": 8.0, "rope_type": "linear"}, "sliding_window": 1024}
    config = {"model_type": "gemma3", "text_config": text, "torch_dtype": "bfloat16", "mm_tokens_per_image": 256}
    tensors = each("language_model.model.layers.{}.", range(34), attention(2560, 8, 4, 256) | mlp(2560, 10240)) | {
        "language_model.model.embed_tokens.weight": [262208, 2560],
        "language_model.model.norm.weight": [2560],
        "multi_modal_projector.mm_input_projection_weight": [1152, 2560],
        "vision_tower.vision_model.post_layernorm.bias": [1152],
    }
    check_maps(tmp_path, config, tensors)
    for changes, cause in [({"language_model.extra": [1]}, "no place for"), (mlp(2560, 1024), "config.json makes it")]:
        with pytest.raises(ModelRejected, match=cause):
            check_maps(tmp_path, config, tensors | each("language_model.model.layers.{}.", [0], changes))


GEMMA_4 = {
    "attention_bias": False, "attention_k_eq_v": False, "dtype": "bfloat16", "enable_moe_block": False,
    "final_logit_softcapping": 30.0, "global_head_dim": 512, "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh",
    "hidden_size_per_layer_input": 0, "moe_intermediate_size": None, "num_experts": None, "num_kv_shared_layers": 0,
    "num_global_key_value_heads": None, "rms_norm_eps": 1e-6, "tie_word_embeddings": True, "top_k_experts": None,
    "use_double_wide_mlp": False, "vocab_size": 262144, "vocab_size_per_layer_input": 262144,
    "rope_parameters": {
        "full_attention": {"partial_rotary_factor": 0.25, "rope_theta": 1e6, "rope_type": "proportional"},
        "sliding_attention": {"rope_theta": 1e4, "rope_type": "default"},
    },
}  # fmt: skip
SMALL = {"hidden_size_per_layer_input": 256, "max_position_embeddings": 131072, "sliding_window": 512}
LARGE = {"attention_k_eq_v": True, "max_position_embeddings": 262144, "sliding_window": 1024}
LARGE |= {"use_bidirectional_attention": "vision"}
EXPERTS = {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
SIZES = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"
PUBLISHED = {  # those sizes, every how many layers one has no window, and the rest
    "E2B": ((1536, 6144, 35, 8, 1), 5, SMALL | {"num_kv_shared_layers": 20, "use_double_wide_mlp": True}),
    "E4B": ((2560, 10240, 42, 8, 2), 6, SMALL | {"num_kv_shared_layers": 18}),
    "12B": ((3840, 15360, 48, 16, 8), 6, LARGE | {"num_global_key_value_heads": 1}),
    "26B-A4B": ((2816, 2112, 30, 16, 8), 6, LARGE | {"num_global_key_value_heads": 2} | EXPERTS),
    "31B": ((5376, 21504, 60, 32, 16), 6, LARGE | {"num_global_key_value_heads": 4}),
}
TOWER = ["vision_tower.std_bias", "vision_tower.encoder.layers.0.self_attn.q_proj.linear.weight"]
AUDIO = ["audio_tower.output_proj.weight", "embed_audio.embedding_projection.weight"]
TOWERS = {"E2B": TOWER + AUDIO, "E4B": TOWER + AUDIO, "12B": ["vision_embedder.pos_embedding", AUDIO[1]]}


@pytest.mark.parametrize("name", PUBLISHED)
def test_gemma_4(tmp_path, name):
    sizes, period, rest = PUBLISHED[name]
    (hidden, width, layers, heads, kv_heads), model_type = sizes, "gemma4_unified" if name == "12B" else "gemma4"
    kinds = (["sliding_attention"] * (period - 1) + ["full_attention"]) * (layers // period)
    text = GEMMA_4 | dict(zip(SIZES, sizes, strict=True)) | rest | {"layer_types": kinds}
    config = {"model_type": model_type, "dtype": "bfloat16", "text_config": text | {"model_type": f"{model_type}_text"}}

    tensors, every = {"embed_tokens.weight": [262144, hidden], "norm.weight": [hidden]}, {"layer_scalar": [1]}
    if name in ("E2B", "E4B"):
        tensors["embed_tokens_per_layer.weight"] = [262144, layers * 256]
        tensors["per_layer_model_projection.weight"] = [layers * 256, hidden]
        tensors["per_layer_projection_norm.weight"] = [256]
        every |= {"per_layer_input_gate.weight": [256, hidden], "per_layer_projection.weight": [hidden, 256]}
        every["post_per_layer_input_norm.weight"] = [hidden]
    if name == "26B-A4B":
        every |= {"experts.gate_up_proj": [128, 1408, 2816], "experts.down_proj": [128, 2816, 704]}
        every |= {"router.proj.weight": [128, 2816], "router.scale": [2816], "router.per_expert_scale": [128]}
        norms = "post_feedforward_layernorm_1", "post_feedforward_layernorm_2", "pre_feedforward_layernorm_2"
        every |= each("{}.", norms, {"weight": [2816]})
    for layer, kind in enumerate(kinds):
        own = attention(hidden, heads, kv_heads, 256)
        if kind == "full_attention":
            few = text["num_global_key_value_heads"]
            own = attention(hidden, heads, few or kv_heads, 512, "k" if few else "kv")
        own |= mlp(hidden, 12288 if name == "E2B" and layer >= 15 else width)
        tensors |= each("layers.{}.", [layer], own | every)
    towers = {f"model.{key}": [1] for key in [*TOWERS.get(name, TOWER), "embed_vision.embedding_projection.weight"]}
    decoder = check_maps(tmp_path, config, each("model.{}.", ["language_model"], tensors) | towers)
    assert len(decoder.states) == layers - text["num_kv_shared_layers"]
