"""Gemma 4, and the parts that only it has."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from loramux.base_model.families.family import Experts, Family, Scales
from loramux.base_model.parts import Attention, Mlp, Part, Rotary, standard_attention
from loramux.base_model.sites import UNNUMBERED, Site, Slice

if TYPE_CHECKING:
    from loramux.base_model.config import ModelConfig

LAYER_EMBEDDING = "model.embed_tokens_per_layer"


@dataclass(frozen=True)
class Beside:
    """A dense MLP and a mixture of experts that read the same hidden state, each through norms of its own."""

    at: str  # the layer
    dense: Mlp
    experts: int
    each: Mlp

    def sites(self) -> list[Site]:
        at, hidden = self.at, self.dense.hidden
        names = "pre_feedforward_layernorm_2", "post_feedforward_layernorm_2", "post_feedforward_layernorm"
        router = Site(
            UNNUMBERED, "router", hidden, (Slice(f"{at}.router.proj", self.experts),), False,
            other_norms=tuple(Slice(f"{at}.{name}", hidden) for name in names),
        )  # fmt: skip
        return [*self.dense.sites(), router, *self.each.sites(self.experts)]


@dataclass(frozen=True)
class LayerInputs:
    """Makes every layer's own input for each token, from a second embedding and a projection of the first."""

    hidden: int
    layers: int
    width: int  # of one layer's
    vocab_size: int

    def sites(self) -> list[Site]:
        projection = Slice("model.per_layer_model_projection", self.layers * self.width)
        norm, scale = Slice("model.per_layer_projection_norm", self.width), self.hidden**-0.5
        return [Site(UNNUMBERED, "out", self.hidden, (projection,), False, output_norms=(norm,), output_scale=scale)]


@dataclass(frozen=True)
class LayerInput:
    """Adds one layer's share of those, gated by the hidden state."""

    at: str
    layer: int
    inputs: LayerInputs

    def sites(self) -> list[Site]:
        at, hidden, width = self.at, self.inputs.hidden, self.inputs.width
        back, norm = Slice(f"{at}.per_layer_projection", hidden), Slice(f"{at}.post_per_layer_input_norm", hidden)
        return [
            Site(UNNUMBERED, "out", hidden, (Slice(f"{at}.per_layer_input_gate", width),), False),
            Site(UNNUMBERED, "out", width, (back,), False, output_norms=(norm,)),
        ]


@dataclass(frozen=True)
class LayerScalar:
    """Multiplies the whole hidden state."""

    tensor: str

    def sites(self) -> list[Site]:
        return []


def _sharing(config: "ModelConfig") -> range:
    """The last layers, which compute no keys or values."""
    return range(config.layers - config.stated.num_kv_shared_layers, config.layers)


def _attention(config: "ModelConfig", layer: int) -> Attention:
    own, kinds, sharing = config.stated.per_layer_config[layer], config.stated.layer_types, _sharing(config)
    source = None
    if layer in sharing:
        if not (alike := [n for n in range(sharing.start) if kinds[n] == kinds[layer]]):
            raise ValueError(f"num_kv_shared_layers leaves no {kinds[layer]} layer to compute keys and values")
        source = standard_attention(config, alike[-1]).at
    standard = standard_attention(config, layer)
    return replace(
        standard,
        kv_heads=own.num_key_value_heads,
        head_dim=own.head_dim,
        rotary=Rotary(own.head_dim, standard.rotary.parameters),
        value_norm=True,
        keys_as_values=own.attention_k_eq_v and not standard.window,
        reads=source,
    )


def _layer(config: "ModelConfig", layer: int) -> tuple[Part, ...]:
    at, hidden, stated = f"model.layers.{layer}", config.hidden, config.stated
    width = config.intermediate * (2 if stated.use_double_wide_mlp and layer in _sharing(config) else 1)
    mlp = Mlp(f"{at}.mlp", hidden, width, False, f"{at}.pre_feedforward_layernorm", f"{at}.post_feedforward_layernorm")
    parts: list[Part] = [_attention(config, layer), mlp]
    if experts := config.experts:
        dense = replace(mlp, post_norm=f"{at}.post_feedforward_layernorm_1")
        parts[1] = Beside(at, dense, experts.number, Mlp(f"{at}.experts", hidden, experts.width))
    if hasattr(type(stated), "hidden_size_per_layer_input") and stated.hidden_size_per_layer_input:
        if stated.vocab_size_per_layer_input < config.vocab_size:
            raise ValueError("vocab_size_per_layer_input is less than vocab_size")
        inputs = LayerInputs(
            hidden, config.layers, stated.hidden_size_per_layer_input, stated.vocab_size_per_layer_input
        )
        parts += [inputs] if layer == 0 else []
        parts.append(LayerInput(at, layer, inputs))
    return *parts, LayerScalar(f"{at}.layer_scalar")


def _experts(c: Any) -> Experts:
    layers = tuple(range(c.num_hidden_layers)) if c.enable_moe_block else ()
    return Experts(c.num_experts, c.top_k_experts, c.moe_intermediate_size, layers, activation="gelu_pytorch_tanh")


def _unused(config: "ModelConfig") -> tuple[str, ...]:
    """The published checkpoints hold these, and so do adapters from the first transformers that had the family."""
    names = "k_proj", "v_proj", "k_norm"
    return tuple(f"model.layers.{layer}.self_attn.{name}." for layer in _sharing(config) for name in names)


GEMMA4_UNIFIED = Family(
    head_norms=True,
    post_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
    activation="gelu_pytorch_tanh",
    scales=lambda c: Scales(embedding=c.hidden_size**0.5, attention=1.0, logit_cap=c.final_logit_softcapping),
    layer=_layer,
    unused=_unused,
)
GEMMA4 = replace(GEMMA4_UNIFIED, experts=_experts)
