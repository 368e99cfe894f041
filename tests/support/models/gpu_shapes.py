"""Shapes wide enough for a GPU's kernels, and adapters strong enough for a parity test's control."""

from tests.support.adapters.kinds import Kind
from tests.support.models import gemma
from tests.support.models.families import TARGETS

DENSE_SHAPE = {"hidden_size": 2048, "intermediate_size": 6144, "num_attention_heads": 16, "num_key_value_heads": 4}
WINDOW = {"sliding_window": 70}
# Strong, so that a tenth of the effect stands out of rounding; but not on q and k, where that makes chaos.
STRONG_DENSE = Kind({"target_modules": TARGETS, "lora_alpha": 48, "alpha_pattern": {"(q|k|qkv)_proj": 8}})

MOE_SHAPE = {"hidden_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 4, "num_experts_per_tok": 8}
MOE_WIDTHS = {"moe_intermediate_size": 768, "head_dim": 128}
QWEN_MODEL = MOE_WIDTHS | {"num_experts": 16, "mlp_only_layers": [], "norm_topk_prob": True}
# Strong, so that a tenth of the effect stands out of rounding; but not on q, k and the router, where that makes chaos.
STRONG_MOE = {"lora_alpha": 64, "alpha_pattern": {"(q|k)_proj|weight": 8}}

GPT_OSS_SHAPE = {"hidden_size": 2880, "intermediate_size": 2880, "num_attention_heads": 64, "num_key_value_heads": 8}
GPT_OSS_SHAPE |= {"head_dim": 64, "sliding_window": 128, "num_local_experts": 6}

LATENT_SHAPE = {"hidden_size": 2048, "intermediate_size": 10944, "moe_intermediate_size": 1408, "rms_norm_eps": 1e-6}
LATENT_SHAPE |= {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
LATENT_SHAPE |= {"n_routed_experts": 16, "num_experts_per_tok": 8, "topk_group": 3, "routed_scaling_factor": 1.0}
# Strong, so that a tenth of the effect stands out of rounding; but not on queries and keys, where that makes chaos.
LATENT_ALPHAS = {"lora_alpha": 64, "alpha_pattern": {"q_.*|kv_a_.*": 8, "kv_b_proj": 16}}

HYBRID_HEADS = {"head_dim": 256, "num_attention_heads": 16, "linear_num_key_heads": 16, "linear_num_value_heads": 32}
HYBRID_HEADS |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
HYBRID_DENSE = HYBRID_HEADS | {"hidden_size": 2560, "intermediate_size": 9216, "num_key_value_heads": 4}
HYBRID_SPARSE = HYBRID_HEADS | {"hidden_size": 2048, "num_key_value_heads": 2, "num_experts": 16}
HYBRID_SPARSE |= {"num_experts_per_tok": 8, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
# Strong, so that a tenth of the effect stands out of rounding; but not on q, k, a and b, where that makes chaos.
STRONG_HYBRID = {"lora_alpha": 64, "alpha_pattern": {"(q|k)_proj|in_proj_(qkv|a|b)": 8}}

GEMMA4_HEADS = {"head_dim": 256, "global_head_dim": 512, "sliding_window": 70, "final_logit_softcapping": 30.0}
GEMMA4_HEADS |= {"rms_norm_eps": 1e-6, "tie_word_embeddings": False}  # with a tied head, a random model repeats itself
GEMMA4_SHAPES = {
    "E2B": {"hidden_size": 1536, "intermediate_size": 6144, "num_attention_heads": 8, "num_key_value_heads": 1}
    | {"hidden_size_per_layer_input": 256, "num_hidden_layers": 4, "layer_types": [gemma.WINDOW, gemma.FULL] * 2},
    "26B-A4B": {"hidden_size": 2816, "intermediate_size": 2112, "num_attention_heads": 16, "num_key_value_heads": 8}
    | {"num_global_key_value_heads": 2, "num_experts": 16, "top_k_experts": 8, "moe_intermediate_size": 704},
}
# Strong, so that a tenth of the effect stands out of rounding; but not on q, k and the router, where that makes chaos.
STRONG_GEMMA4 = {"target_modules": gemma.LINEARS, "lora_alpha": 48, "alpha_pattern": {"(q|k)_proj|router.proj": 8}}

NEMOTRON_NANO = {"hidden_size": 2688, "num_attention_heads": 32, "head_dim": 128, "intermediate_size": 4096}
NEMOTRON_NANO |= {"mamba_num_heads": 64, "mamba_head_dim": 64, "n_groups": 8, "ssm_state_size": 128}
NEMOTRON_NANO |= {"n_routed_experts": 8, "num_experts_per_tok": 6, "routed_scaling_factor": 1.0}
NEMOTRON_NANO |= {"moe_intermediate_size": 1856, "moe_shared_expert_intermediate_size": 3712}
NEMOTRON_NANO |= {"layer_norm_epsilon": 1e-5}
# Strong, so that a tenth of the effect stands out of rounding; but not on what makes scores, where that makes chaos.
STRONG_LISTED = {"lora_alpha": 64, "alpha_pattern": {"(q|k|q_a|q_b)_proj|kv_a_.*|in_proj.*": 8, "kv_b_proj": 16}}

SIGLIP = {"hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16}
TOWER_SHAPES = {
    "gemma3": SIGLIP | {"patch_size": 14, "image_size": 336},
    "qwen2_5_vl": {"hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16}
    | {"patch_size": 14, "window_size": 112},
    "qwen3_vl": {"hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16, "patch_size": 16},
    "gemma4 31B": SIGLIP | {"num_key_value_heads": 16, "head_dim": 72, "patch_size": 16, "pooling_kernel_size": 3},
    "gemma4 12B": {"patch_size": 16, "pooling_kernel_size": 3, "mm_embed_dim": 3840, "output_proj_dims": 3840},
    "ministral": {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}
    | {"head_dim": 64, "patch_size": 14},
}
