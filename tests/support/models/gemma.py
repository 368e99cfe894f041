"""A tiny Gemma 4 of each published layout, and adapters that suit them."""

import torch

from tests.support.adapters.kinds import ENDS, TRAINED, Kind
from tests.support.models.experts import STACKS, edit_weights
from tests.support.models.families import family_config, write_model
from tests.support.models.tiny import PROJECTIONS, VOCAB

WINDOW, FULL = "sliding_attention", "full_attention"
COMMON = {
    "head_dim": 16, "global_head_dim": 32, "sliding_window": 9, "layer_types": [WINDOW, FULL], "pad_token_id": 0,
    "final_logit_softcapping": 3.0, "rms_norm_eps": 0.01, "vocab_size_per_layer_input": VOCAB,
    "hidden_size_per_layer_input": 0,
}  # fmt: skip
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "use_bidirectional_attention": "vision"}
LAYOUTS = {
    "E2B": {"hidden_size_per_layer_input": 16, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
    | {"num_hidden_layers": 5, "layer_types": [WINDOW, WINDOW, FULL, WINDOW, FULL]},
    "12B": KEYS_AS_VALUES | {"attention_bias": True},
    "26B-A4B": KEYS_AS_VALUES
    | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 3, "moe_intermediate_size": 48},
}
LINEARS = [*PROJECTIONS, "per_layer_input_gate", "per_layer_projection", "per_layer_model_projection", "router.proj"]
SOME_NORMS = ["k_norm", "post_feedforward_layernorm", "pre_feedforward_layernorm_2", "per_layer_projection_norm"]
KINDS = {
    "plain": Kind({"target_modules": LINEARS}),
    "dora": Kind({"target_modules": [*LINEARS, *ENDS], "use_dora": True}),
    "norms": Kind({"target_modules": ["o_proj"], "modules_to_save": ["norm", "layernorm_1", "layernorm_2"]}),
    "some norms": Kind({"target_modules": ["k_proj"], "lora_bias": True, "modules_to_save": SOME_NORMS}),
    "tokens": Kind({"trainable_token_indices": TRAINED}),
}
ON_EXPERTS = Kind({"target_modules": LINEARS, "target_parameters": STACKS})


def text_config(layout, **overrides):
    model_type = "gemma4_unified_text" if layout == "12B" else "gemma4_text"
    return family_config(model_type, **COMMON | LAYOUTS[layout] | overrides)


def write_gemma(folder, config, dtype=torch.float32):
    """With layer scalars that show, scores in range though they are not divided, and a router that has favourites."""

    def edit(tensors):
        for key, tensor in tensors.items():
            if key.endswith("layer_scalar"):
                tensor.uniform_(0.4, 0.9)
            elif key.endswith("self_attn.k_norm.weight"):
                tensor *= len(tensor) ** -0.5
            elif key.endswith("router.scale"):
                tensor *= 1.5 * len(tensor) ** 0.5
        return tensors

    return edit_weights(write_model(folder, config, dtype), edit)
