"""How each family of models differs from Llama, by the `model_type` of its config.json."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple


class Scales(NamedTuple):
    embedding: float = 1.0
    attention: float | None = None  # of the scores. None: one over the root of a head's width
    residual: float = 1.0  # of what attention and the MLP add to the hidden state
    logits: float = 1.0


class Experts(NamedTuple):
    """The mixture of experts that some layers have for an MLP."""

    number: int
    top: int  # for each token
    width: int
    layers: tuple[int, ...]
    renormalize: bool = True  # this and the next four are as in `kernels.experts.operands.Routing`
    sigmoid: bool = False  # such a router has a correction bias too
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    shared_width: int = 0  # of a dense MLP beside the experts


@dataclass(frozen=True)
class Family:
    qkv_bias: bool | None = None  # None: the config's attention_bias says, and likewise for the next
    out_bias: bool | None = None
    head_norms: bool | None = False  # q_norm and k_norm, over each head. None: the config's use_qk_norm says
    mlp_norm: str = "post_attention_layernorm"  # before the MLP
    post_norms: tuple[str, str] | None = None  # on the outputs of attention and of the MLP
    norm_offset: float = 0.0  # added to every norm's stored weight
    activation: str = "silu"
    partial_rotary: bool = False  # whether it obeys partial_rotary_factor
    interleaved: bool = False  # rotary pairs are neighbours, rather than half the rotated width apart
    scales: Callable[[Any], Scales] = lambda _: Scales()  # from transformers' config
    experts: Callable[[Any], Experts] | None = None  # likewise


def _granite_scales(c: Any) -> Scales:
    return Scales(c.embedding_multiplier, c.attention_multiplier, c.residual_multiplier, 1 / c.logits_scaling)


def _mixtral_experts(c: Any) -> Experts:
    return Experts(c.num_local_experts, c.num_experts_per_tok, c.intermediate_size, tuple(range(c.num_hidden_layers)))


def _qwen_experts(c: Any) -> Experts:
    every = range(c.decoder_sparse_step - 1, c.num_hidden_layers, c.decoder_sparse_step)
    layers = tuple(layer for layer in every if layer not in c.mlp_only_layers and c.num_experts)
    return Experts(c.num_experts, c.num_experts_per_tok, c.moe_intermediate_size, layers, c.norm_topk_prob)


def _glm_experts(c: Any) -> Experts:
    layers, width = tuple(range(c.first_k_dense_replace, c.num_hidden_layers)), c.moe_intermediate_size
    return Experts(
        c.n_routed_experts, c.num_experts_per_tok, width, layers, c.norm_topk_prob, sigmoid=True,
        scale=c.routed_scaling_factor, groups=c.n_group, top_groups=c.topk_group,
        shared_width=width * c.n_shared_experts,
    )  # fmt: skip


LLAMA = Family()
FAMILIES = {
    "llama": LLAMA,
    "mistral": Family(qkv_bias=False, out_bias=False),
    "ministral": Family(qkv_bias=False, out_bias=False),
    "qwen2": Family(qkv_bias=True, out_bias=False),
    "qwen3": Family(head_norms=True),
    "phi3": Family(qkv_bias=False, out_bias=False, partial_rotary=True),
    "granite": Family(scales=_granite_scales),
    "gemma3_text": Family(
        head_norms=True,
        mlp_norm="pre_feedforward_layernorm",
        post_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
        norm_offset=1.0,
        activation="gelu_pytorch_tanh",
        scales=lambda c: Scales(embedding=c.hidden_size**0.5, attention=c.query_pre_attn_scalar**-0.5),
    ),
    "glm": Family(out_bias=False, partial_rotary=True, interleaved=True),
    "glm4": Family(
        out_bias=False,
        post_norms=("post_self_attn_layernorm", "post_mlp_layernorm"),
        partial_rotary=True,
        interleaved=True,
    ),
    "mixtral": Family(qkv_bias=False, out_bias=False, experts=_mixtral_experts),
    "qwen3_moe": Family(head_norms=True, experts=_qwen_experts),
    "granitemoe": Family(scales=_granite_scales, experts=_mixtral_experts),
    "glm4_moe": Family(out_bias=False, head_norms=None, partial_rotary=True, experts=_glm_experts),
}
WITH_VISION = {"gemma3": "gemma3_text"}  # of these, only the text model is served
