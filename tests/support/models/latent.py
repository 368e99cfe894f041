"""Tiny models with latent attention, and adapters that suit them."""

import torch

from tests.support.adapters.kinds import Kind
from tests.support.models.experts import ROUTERS, STACKS, edit_weights, stacked
from tests.support.models.families import make_family, rope

ATTENTION = ["q_proj", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"]
TINY = {"kv_lora_rank": 24, "qk_nope_head_dim": 12, "qk_rope_head_dim": 8, "v_head_dim": 20, "num_key_value_heads": 4}
TINY |= {"moe_intermediate_size": 24, "n_routed_experts": 12, "num_experts_per_tok": 3, "first_k_dense_replace": 1}
TINY |= {"rms_norm_eps": 0.01}  # which the latents' norms must not take
GROUPED = {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}


def yarn(**mscales):
    return rope("yarn", factor=8.0, original_max_position_embeddings=64, **mscales)


MODELS = {
    "lite": ("deepseek_v2", GROUPED | {"q_lora_rank": None} | yarn(mscale=0.707, mscale_all_dim=0.707)),
    "v2": ("deepseek_v2", GROUPED | {"q_lora_rank": 40, "topk_method": "group_limited_greedy", "attention_bias": True}),
    "v3": ("deepseek_v3", GROUPED | {"q_lora_rank": 40} | yarn(mscale=1.5, mscale_all_dim=1.0)),
}
KINDS = {
    "everything": Kind(stacked(*STACKS, *ROUTERS, target_modules=ATTENTION, rank_pattern={"kv_b_proj": 11})),
    "dora": Kind({"target_modules": ATTENTION, "use_dora": True}),
    "lora_bias": Kind({"target_modules": ATTENTION, "lora_bias": True, "r": 3, "modules_to_save": ["a_layernorm"]}),
}


def make_mla(folder, name, dtype=torch.float32, **overrides):
    def fill_correction(tensors):
        return {key: torch.randn_like(x) * 0.1 if "correction" in key else x for key, x in tensors.items()}

    family, own = MODELS[name]
    return edit_weights(make_family(folder, family, dtype, **TINY | own | overrides), fill_correction)
