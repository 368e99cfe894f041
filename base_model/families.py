"""How each family of models differs from Llama, by the `model_type` of its config.json."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple


class Scales(NamedTuple):
    embedding: float = 1.0
    attention: float | None = None  # of the scores. None: one over the root of a head's width
    residual: float = 1.0  # of what attention and the MLP add to the hidden state
    logits: float = 1.0


@dataclass(frozen=True)
class Family:
    qkv_bias: bool | None = None  # None: the config's attention_bias says, and likewise for the next
    out_bias: bool | None = None
    head_norms: bool = False  # q_norm and k_norm, over each head
    mlp_norm: str = "post_attention_layernorm"  # before the MLP
    post_norms: tuple[str, str] | None = None  # on the outputs of attention and of the MLP
    norm_offset: float = 0.0  # added to every norm's stored weight
    activation: str = "silu"
    partial_rotary: bool = False  # whether it obeys partial_rotary_factor
    interleaved: bool = False  # rotary pairs are neighbours, rather than half the rotated width apart
    scales: Callable[[Any], Scales] = lambda _: Scales()  # from transformers' config


LLAMA = Family()
FAMILIES = {
    "llama": LLAMA,
    "mistral": Family(qkv_bias=False, out_bias=False),
    "ministral": Family(qkv_bias=False, out_bias=False),
    "qwen2": Family(qkv_bias=True, out_bias=False),
    "qwen3": Family(head_norms=True),
    "phi3": Family(qkv_bias=False, out_bias=False, partial_rotary=True),
    "granite": Family(
        scales=lambda c: Scales(
            c.embedding_multiplier, c.attention_multiplier, c.residual_multiplier, 1 / c.logits_scaling
        )
    ),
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
}
WITH_VISION = {"gemma3": "gemma3_text"}  # of these, only the text model is served
