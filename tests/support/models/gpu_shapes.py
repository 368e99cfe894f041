"""Shapes wide enough for a GPU's kernels, and adapters strong enough for a parity test's control."""

from tests.support.adapters.kinds import Kind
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
