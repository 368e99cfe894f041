"""The model registry: how each family differs from Llama, by the `model_type` of its config.json."""

from typing import Any

from loramux.base_model.config import Family, MoEConfig, Scales
from loramux.base_model.models.deepseek import DEEPSEEK_V2, DEEPSEEK_V3, GLM4_MOE_LITE, v3_experts
from loramux.base_model.models.gemma4 import GEMMA4, GEMMA4_UNIFIED
from loramux.base_model.models.gpt_oss import GPT_OSS
from loramux.base_model.models.granite import GRANITE_HYBRID, granite_scales
from loramux.base_model.models.nemotron_h import NEMOTRON_H
from loramux.base_model.models.qwen3_5 import QWEN3_5, QWEN3_5_MOE, QWEN3_NEXT, qwen3_experts
from loramux.base_model.models.qwen3_vl import QWEN3_VL, QWEN3_VL_MOE


def _mixtral_experts(c: Any) -> MoEConfig:
    return MoEConfig(c.num_local_experts, c.num_experts_per_tok, c.intermediate_size, tuple(range(c.num_hidden_layers)))


FAMILIES = {
    "llama": Family(),
    "mistral": Family(qkv_bias=False, out_bias=False),
    "ministral": Family(qkv_bias=False, out_bias=False),
    "ministral3": Family(qkv_bias=False, out_bias=False, growing_queries=True),
    "qwen2": Family(qkv_bias=True, out_bias=False),
    "qwen3": Family(head_norms=True),
    "qwen3_vl": QWEN3_VL,
    "qwen3_vl_moe": QWEN3_VL_MOE,
    "phi3": Family(qkv_bias=False, out_bias=False, partial_rotary=True),
    "granite": Family(scales=granite_scales),
    "gemma3_text": Family(
        head_norms=True,
        mlp_norm="pre_feedforward_layernorm",
        post_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
        norm_offset=1.0,
        activation="gelu_pytorch_tanh",
        scales=lambda c: Scales(embedding=c.hidden_size**0.5, attention=c.query_pre_attn_scalar**-0.5),
    ),
    "gemma4_text": GEMMA4,
    "gemma4_unified_text": GEMMA4_UNIFIED,
    "glm": Family(out_bias=False, partial_rotary=True, interleaved=True),
    "glm4": Family(
        out_bias=False,
        post_norms=("post_self_attn_layernorm", "post_mlp_layernorm"),
        partial_rotary=True,
        interleaved=True,
    ),
    "mixtral": Family(qkv_bias=False, out_bias=False, experts=_mixtral_experts),
    "qwen3_moe": Family(head_norms=True, experts=qwen3_experts),
    "granitemoe": Family(scales=granite_scales, experts=_mixtral_experts),
    "granitemoehybrid": GRANITE_HYBRID,
    "glm4_moe": Family(out_bias=False, head_norms=None, partial_rotary=True, experts=v3_experts),
    "glm4_moe_lite": GLM4_MOE_LITE,
    "gpt_oss": GPT_OSS,
    "deepseek_v2": DEEPSEEK_V2,
    "deepseek_v3": DEEPSEEK_V3,
    "qwen3_5_text": QWEN3_5,
    "qwen3_5_moe_text": QWEN3_5_MOE,
    "qwen3_next": QWEN3_NEXT,
    "nemotron_h": NEMOTRON_H,
}
MISTRAL3_TEXTS = "mistral", "ministral3"  # of Mistral Small 3.1 and 3.2, and of Ministral 3
WITH_VISION = {  # the family of each multimodal type's text model
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "mistral3": "mistral",
    "qwen2_5_vl": "qwen2",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}
OVERFLOW_FLOAT16 = (  # families whose activations can pass 65,504, even if a quantizer or trainer saved them in float16
    *("gemma3_text", "gemma4_text", "gemma4_unified_text"),
    *("glm", "glm4", "glm4_moe", "glm4_moe_lite"),
    *("gpt_oss", "qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"),
    *("granitemoehybrid", "nemotron_h"),
)
