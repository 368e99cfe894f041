"""DeepSeek V2 and V3, and GLM-4.7-Flash: multi-head latent attention (MLA), and an MoE with shared experts."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

from loramux.base_model.config import Family, ModelConfig, MoEConfig, Scales
from loramux.base_model.models.llama import standard_mlp
from loramux.base_model.specs.layers import LayerSpec, RopeSpec
from loramux.base_model.specs.linear import UNNUMBERED, LinearSpec, Slice
from loramux.base_model.specs.split import Split

Values = dict[str, tuple[object, ...]]
# Fields that DeepSeek's own code obeys. For any other value, transformers would compute another model, or none.
V2_VALUES: Values = {
    "topk_method": ("greedy", "group_limited_greedy"),
    "scoring_func": ("softmax",),
    "norm_topk_prob": (False, None),
    "moe_layer_freq": (1,),
    "mlp_bias": (False,),
}
V3_VALUES: Values = {"topk_method": ("noaux_tc",), "scoring_func": ("sigmoid",), "moe_layer_freq": (1,)}
SIZES = ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim", "num_experts_per_tok")


@dataclass(frozen=True)
class MLASpec:
    """Multi-head latent attention, which caches one low-rank latent for all heads' keys and values."""

    at: str
    hidden: int
    norm: str
    heads: int
    query_rank: int | None  # where the queries are made from a latent too
    rank: int
    key_width: int  # of a head, without the rotated key that all heads share
    value_width: int
    rope: RopeSpec
    interleaved: bool
    scale: float
    bias: bool

    def linear_specs(self) -> list[LinearSpec]:
        def spec(kind: str, inputs: int, norm: str | None, bias: bool = False, **widths: int) -> LinearSpec:
            slices = tuple(Slice(f"{self.at}.{name}", width) for name, width in widths.items())
            return LinearSpec(UNNUMBERED, kind, inputs, slices, bias, norm)

        queries, cached = self.heads * (self.key_width + self.rope.dim), self.rank + self.rope.dim
        if self.query_rank:
            first = [
                spec("qkv", self.hidden, self.norm, self.bias, q_a_proj=self.query_rank, kv_a_proj_with_mqa=cached),
                spec("qkv", self.query_rank, f"{self.at}.q_a_layernorm", q_b_proj=queries),
            ]
        else:
            first = [spec("qkv", self.hidden, self.norm, q_proj=queries, kv_a_proj_with_mqa=cached)]
        expanded = self.heads * (self.key_width + self.value_width)
        return [
            *first,
            spec("absorbed", self.rank, f"{self.at}.kv_a_layernorm", kv_b_proj=expanded),
            spec("out", self.heads * self.value_width, None, self.bias, o_proj=self.hidden),
        ]

    def shard(self, split: Split) -> Self:
        """Every rank makes the latents, and caches them whole."""
        return self if split.whole_attention else replace(self, heads=split.heads(self.heads))


def _layer(config: ModelConfig, layer: int) -> tuple[LayerSpec, ...]:
    at, c = f"model.layers.{layer}", config.stated
    assert config.attention_scale
    attention = MLASpec(
        at=f"{at}.self_attn",
        hidden=config.hidden,
        norm=f"{at}.input_layernorm",
        heads=config.heads,
        query_rank=c.q_lora_rank,
        rank=c.kv_lora_rank,
        key_width=c.qk_nope_head_dim,
        value_width=c.v_head_dim,
        rope=RopeSpec(c.qk_rope_head_dim, config.rope),
        interleaved=config.family.interleaved or bool(c.rope_interleave),
        scale=config.attention_scale,
        bias=config.attention_bias,
    )
    return attention, standard_mlp(config, layer)


def _scales(c: Any) -> Scales:
    """A scaled RoPE sharpens all of the scores, and not only the rotated key's share."""
    rope = c.rope_parameters
    strength = rope["rope_type"] != "default" and rope.get("mscale_all_dim")
    sharpening = 1 + 0.1 * strength * math.log(max(rope["factor"], 1)) if strength else 1
    return Scales(attention=sharpening**2 / math.sqrt(c.qk_nope_head_dim + c.qk_rope_head_dim))


def v3_experts(c: Any) -> MoEConfig:
    return _sigmoid_experts(c, tuple(range(c.first_k_dense_replace, c.num_hidden_layers)))


def _listed_experts(c: Any) -> MoEConfig:
    return _sigmoid_experts(c, tuple(layer for layer, kind in enumerate(c.mlp_layer_types) if kind == "sparse"))


def _sigmoid_experts(c: Any, layers: tuple[int, ...]) -> MoEConfig:
    width = c.moe_intermediate_size
    return MoEConfig(
        c.n_routed_experts, c.num_experts_per_tok, width, layers, c.norm_topk_prob, sigmoid=True,
        scale=c.routed_scaling_factor, groups=c.n_group, top_groups=c.topk_group,
        shared_width=width * c.n_shared_experts,
    )  # fmt: skip


def _v2_experts(c: Any) -> MoEConfig:
    experts = v3_experts(c)._replace(renormalize=False, sigmoid=False, group_best=1)
    return experts._replace(groups=1, top_groups=1) if c.topk_method == "greedy" else experts


def _fault(c: Any, values: Values) -> str | None:
    for name, allowed in (values | {"num_key_value_heads": (c.num_attention_heads,)}).items():
        if (value := getattr(c, name, allowed[0])) not in allowed:
            return f"{name} is {value!r}, which is not supported. Supported: {', '.join(map(repr, allowed))}."
    for name in SIZES if c.q_lora_rank is None else (*SIZES, "q_lora_rank"):
        if (getattr(c, name) or 0) < 1:
            return f"{name} is {getattr(c, name)}. Make it positive in config.json."
    if c.qk_rope_head_dim % 2:
        return f"qk_rope_head_dim is {c.qk_rope_head_dim}, and rotary turns pairs. Correct config.json."
    if c.attention_bias and c.q_lora_rank is None:
        return "attention_bias without a q_lora_rank is not supported. Serve a model that has both, or no bias."
    return None


DEEPSEEK_V2 = Family(
    interleaved=True, scales=_scales, experts=_v2_experts, layer=_layer, fault=lambda c: _fault(c, V2_VALUES)
)
DEEPSEEK_V3 = Family(scales=_scales, experts=v3_experts, layer=_layer, fault=lambda c: _fault(c, V3_VALUES))
# Its config does not count the layer that drafts further tokens, which is stored after the others.
GLM4_MOE_LITE = replace(DEEPSEEK_V3, experts=_listed_experts, unused=lambda own: (f"model.layers.{own.layers}.",))
