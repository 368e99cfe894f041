"""The terms in which a family is described."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from loramux.base_model.parts import Part

if TYPE_CHECKING:
    from loramux.base_model.config import ModelConfig
    from loramux.kernels.operands import Activation


class Scales(NamedTuple):
    embedding: float = 1.0
    attention: float | None = None  # of the scores. None: one over the root of a head's width
    residual: float = 1.0  # of what attention and the MLP add to the hidden state
    logits: float = 1.0
    logit_cap: float | None = None  # logits become cap·tanh(logits / cap)


class Experts(NamedTuple):
    """The mixture of experts that some layers have for an MLP."""

    number: int
    top: int  # for each token
    width: int
    layers: tuple[int, ...]
    renormalize: bool = True  # this and the next four are as in `kernels.moe.operands.Routing`
    sigmoid: bool = False  # such a router has a correction bias too
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    shared_width: int = 0  # of a dense MLP beside the experts
    activation: "Activation" = "silu"
    group_best: int = 2  # a group's score is the sum of its best so many


@dataclass(frozen=True)
class Family:
    qkv_bias: bool | None = None  # None: the config's attention_bias says, and likewise for the next
    out_bias: bool | None = None
    head_norms: bool | None = False  # q_norm and k_norm, over each head. None: the config's use_qk_norm says
    mlp_norm: str = "post_attention_layernorm"  # before the MLP
    post_norms: tuple[str, str] | None = None  # on the outputs of attention and of the MLP
    norm_offset: float = 0.0  # added to every norm's stored weight
    plain_norms: tuple[str, ...] = ()  # but for those whose names end so
    activation: "Activation" = "silu"
    partial_rotary: bool = False  # whether it obeys partial_rotary_factor
    interleaved: bool = False  # rotary pairs are neighbours, rather than half the rotated width apart
    scales: Callable[[Any], Scales] = lambda _: Scales()  # from transformers' config
    experts: Callable[[Any], Experts] | None = None  # likewise
    layer: Callable[["ModelConfig", int], tuple[Part, ...]] | None = None  # where not `parts.standard_layer`
    layer_types: tuple[str, ...] = ("full_attention", "sliding_attention")  # that a config may list
    unused: Callable[["ModelConfig"], tuple[str, ...]] = lambda _: ()  # prefixes of stored tensors that nothing runs
    fault: Callable[[Any], str | None] = lambda _: None  # why a config cannot be served, with the remedy

    def offset_of(self, norm: str) -> float:
        return 0.0 if norm.endswith(self.plain_norms) else self.norm_offset
