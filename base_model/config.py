"""`ModelConfig`, a model's architecture as plain data. `loader.hf_config` reads it from config.json. Needs no torch."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar

from loramux.base_model.specs.layers import LayerSpec
from loramux.base_model.specs.linear import FINAL_NORM, LinearSpec
from loramux.base_model.specs.vision import VisionSpec

if TYPE_CHECKING:
    from loramux.kernels.operands import Activation

Kind = TypeVar("Kind")
ModelImpl = Literal["auto", "native", "transformers"]  # whose code runs the model. auto prefers a native family
# The types of decoder layer, as transformers names them. The last stands for GDN and for Mamba-2.
FULL, SLIDING, RECURRENT = "full_attention", "sliding_attention", "linear_attention"


class ModelRejected(Exception):
    """The base model cannot be served. The message names the cause and the remedy."""


class Scales(NamedTuple):
    """The constant multipliers of a family, such as Granite's and Gemma's."""

    embedding: float = 1.0
    attention: float | None = None  # of the scores. None: one over the root of a head's width
    residual: float = 1.0  # of what attention and the MLP add to the hidden state
    logits: float = 1.0
    logit_cap: float | None = None  # logits become cap·tanh(logits / cap)


class MoEConfig(NamedTuple):
    """The sizes and routing of a model's mixture-of-experts (MoE) layers."""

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
    """How a model family differs from Llama. `models.registry` has one for each `model_type`."""

    qkv_bias: bool | None = None  # None: the config's attention_bias says, and likewise for the next
    out_bias: bool | None = None
    head_norms: bool | None = False  # q_norm and k_norm, over each head. None: the config's use_qk_norm says
    mlp_norm: str = "post_attention_layernorm"  # before the MLP
    post_norms: tuple[str, str] | None = None  # on the outputs of attention and of the MLP
    final_norm: str = FINAL_NORM
    norm_offset: float = 0.0  # added to every norm's stored weight
    plain_norms: tuple[str, ...] = ()  # but for those whose names end so
    activation: "Activation" = "silu"
    rotary: Callable[[Any], bool] = lambda _: True  # whether it has RoPE at all, from transformers' config
    partial_rotary: bool = False  # whether it obeys partial_rotary_factor
    interleaved: bool = False  # RoPE's pairs are neighbours, rather than half the rotated width apart
    growing_queries: bool = False  # whether it obeys llama_4_scaling_beta
    scales: Callable[[Any], Scales] = lambda _: Scales()  # from transformers' config
    experts: Callable[[Any], MoEConfig] | None = None  # likewise
    transposed_stacks: bool = False  # whether its experts may be stored as [experts, inputs, outputs]
    layer: Callable[["ModelConfig", int], tuple[LayerSpec, ...]] | None = None  # where not `llama.standard_layer`
    layer_types: tuple[str, ...] = (FULL, SLIDING)  # that a config may list
    unused: Callable[["ModelConfig"], tuple[str, ...]] = lambda _: ()  # prefixes of stored tensors that nothing runs
    unadapted: tuple[str, ...] = ()  # the last names of the projections that PEFT refuses to put LoRA on
    placeholders: tuple[str, ...] = ()  # the config's fields with the ids of media, which text must not hold
    fault: Callable[[Any], str | None] = lambda _: None  # why a config cannot be served, with the remedy
    activation_field: str = "hidden_act"  # the config's name for it, unless it has a hidden_activation
    eps_field: str = "rms_norm_eps"

    def offset_of(self, norm: str) -> float:
        return 0.0 if norm.endswith(self.plain_norms) else self.norm_offset


@dataclass(frozen=True)
class ModelConfig:
    """A base model's sizes and family, and the specs of its layers that follow from them."""

    model_type: str
    vocab_size: int
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    max_positions: int
    rope: dict[str, Any]  # transformers 5's `rope_parameters`
    tied: bool
    attention_bias: bool
    mlp_bias: bool
    dtype: str  # of the tensors that are not quantized
    quantization: dict[str, Any] | None
    family: Family
    describe_layer: Callable[["ModelConfig", int], tuple[LayerSpec, ...]]  # the specs of a decoder layer, by its number
    windows: tuple[int | None, ...] = ()  # for each layer: how many tokens a token sees, itself among them
    window_rope: dict[str, Any] | None = None  # where layers with a window have their own
    embedding_scale: float = 1.0
    attention_scale: float | None = None
    logit_scale: float = 1.0
    logit_cap: float | None = None
    experts: MoEConfig | None = None
    vision: VisionSpec | None = None  # a tower that runs
    placeholders: frozenset[int] = frozenset()  # those ids, which transformers does not embed as themselves
    draft_layers: int = 0  # stored after the others, for predicting further tokens. They are not used
    headless: bool = False  # saved with no head, so it only gives embeddings. `tied` is then set, to load none
    head_bias: bool = False  # which only a model that transformers runs can have
    impl: Literal["native", "transformers"] = "native"
    stated: Any = field(default=None, compare=False, repr=False)  # transformers' config, for a family's own fields

    @cached_property
    def layer_specs(self) -> list[LayerSpec]:
        """Of all decoder layers, in the order that they run."""
        return [layer_spec for layer in range(self.layers) for layer_spec in self.describe_layer(self, layer)]

    def layer_specs_of(self, kind: type[Kind]) -> list[Kind]:
        return [layer_spec for layer_spec in self.layer_specs if isinstance(layer_spec, kind)]

    @cached_property
    def linear_specs(self) -> list[LinearSpec]:
        """Of all layers, numbered in the order that they run."""
        return [
            replace(spec, index=n)
            for n, spec in enumerate(spec for layer_spec in self.layer_specs for spec in layer_spec.linear_specs())
        ]

    @property
    def rotary_dim(self) -> int:
        if self.rope["rope_type"] == "none":  # the kernels then turn one pair, by an angle of zero
            return 2
        whole = self.rope["rope_type"] == "proportional"  # which leaves some pairs of the whole head unrotated
        return self.head_dim if whole else int(self.head_dim * self.rope.get("partial_rotary_factor", 1.0))

    @property
    def short_context(self) -> int | None:
        """With LongRoPE: a sequence that is longer than this uses other frequencies at all of its positions."""
        return self.rope["original_max_position_embeddings"] if self.rope["rope_type"] == "longrope" else None
