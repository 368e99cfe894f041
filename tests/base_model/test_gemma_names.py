"""The configs and tensor names of the published Gemma checkpoints. Of a tower, a few tensors stand for all."""

import pytest

from loramux.base_model.config import ModelRejected
from tests.published import check_maps, each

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
