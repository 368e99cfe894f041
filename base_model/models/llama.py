"""Llama's decoder layer: attention, then an MLP or an MoE. Most families differ from it only as their `Family` says."""

from loramux.base_model.config import FULL, SLIDING, ModelConfig
from loramux.base_model.specs.layers import AttentionSpec, LayerSpec, MlpSpec, MoESpec, RopeSpec


def standard_layer(config: ModelConfig, layer: int) -> tuple[LayerSpec, ...]:
    return standard_attention(config, layer), standard_mlp(config, layer)


def standard_attention(config: ModelConfig, layer: int) -> AttentionSpec:
    at, family, window = f"model.layers.{layer}", config.family, config.windows[layer]
    qkv_bias, out_bias = (config.attention_bias if b is None else b for b in (family.qkv_bias, family.out_bias))
    return AttentionSpec(
        at=f"{at}.self_attn",
        hidden=config.hidden,
        norm=f"{at}.input_layernorm",
        heads=config.heads,
        kv_heads=config.kv_heads,
        head_dim=config.head_dim,
        rope=RopeSpec(config.rotary_dim, (window and config.window_rope) or config.rope),
        scale=config.attention_scale or config.head_dim**-0.5,
        window=window,
        qkv_bias=qkv_bias,
        out_bias=out_bias,
        head_norms=bool(family.head_norms),
        interleaved=family.interleaved,
        post_norm=family.post_norms and f"{at}.{family.post_norms[0]}",
        two_way=bool(config.vision and (SLIDING if window else FULL) in config.vision.two_way),
        query_growth=_query_growth(config) if family.growing_queries else None,
    )


def _query_growth(config: ModelConfig) -> tuple[float, int]:
    return float(config.rope["llama_4_scaling_beta"]), int(config.rope["original_max_position_embeddings"])


def standard_mlp(config: ModelConfig, layer: int) -> MlpSpec | MoESpec:
    at, family, experts = f"model.layers.{layer}", config.family, config.experts
    hidden, bias, norm = config.hidden, config.mlp_bias, f"{at}.{family.mlp_norm}"
    if not experts or layer not in experts.layers:
        post_norm = family.post_norms and f"{at}.{family.post_norms[1]}"
        return MlpSpec(f"{at}.mlp", hidden, config.intermediate, bias, norm, post_norm)
    shared = MlpSpec(f"{at}.mlp.shared_experts", hidden, experts.shared_width, bias) if experts.shared_width else None
    return MoESpec(
        f"{at}.mlp.gate", norm, experts.number, MlpSpec(f"{at}.mlp.experts", hidden, experts.width, bias), shared
    )
