"""Gemma 4, and the layer specs that only it has."""

from dataclasses import dataclass, replace
from typing import Any, Self

from loramux.base_model.config import Family, ModelConfig, MoEConfig, Scales
from loramux.base_model.models.llama import standard_attention
from loramux.base_model.specs.layers import AttentionSpec, LayerSpec, MlpSpec, RopeSpec
from loramux.base_model.specs.linear import UNNUMBERED, LinearSpec, Slice
from loramux.base_model.specs.split import Split

LAYER_EMBEDDING = "model.embed_tokens_per_layer"


@dataclass(frozen=True)
class MlpAndMoESpec:
    """A dense MLP and an MoE that read the same hidden state, each through norms of its own."""

    at: str  # the layer
    dense: MlpSpec
    experts: int
    each: MlpSpec

    def linear_specs(self) -> list[LinearSpec]:
        at, hidden = self.at, self.dense.hidden
        names = "pre_feedforward_layernorm_2", "post_feedforward_layernorm_2", "post_feedforward_layernorm"
        router = LinearSpec(
            UNNUMBERED, "router", hidden, (Slice(f"{at}.router.proj", self.experts),), False,
            other_norms=tuple(Slice(f"{at}.{name}", hidden) for name in names),
        )  # fmt: skip
        return [*self.dense.linear_specs(), router, *self.each.linear_specs(self.experts)]

    def shard(self, split: Split) -> Self:
        return replace(self, dense=self.dense.shard(split), each=self.each.shard_experts(split, self.experts))


@dataclass(frozen=True)
class PerLayerEmbeddingSpec:
    """Per-layer embeddings: each decoder layer's own input, from a second table and a projection of the first."""

    hidden: int
    layers: int
    width: int  # of one layer's
    vocab_size: int

    def linear_specs(self) -> list[LinearSpec]:
        projection = Slice("model.per_layer_model_projection", self.layers * self.width)
        norm, scale = Slice("model.per_layer_projection_norm", self.width), self.hidden**-0.5
        return [
            LinearSpec(UNNUMBERED, "out", self.hidden, (projection,), False, output_norms=(norm,), output_scale=scale)
        ]

    def shard(self, split: Split) -> Self:
        return self


@dataclass(frozen=True)
class PerLayerInputSpec:
    """Adds one decoder layer's per-layer embedding, gated by the hidden state."""

    at: str
    layer: int
    inputs: PerLayerEmbeddingSpec

    def linear_specs(self) -> list[LinearSpec]:
        at, hidden, width = self.at, self.inputs.hidden, self.inputs.width
        back, norm = Slice(f"{at}.per_layer_projection", hidden), Slice(f"{at}.post_per_layer_input_norm", hidden)
        return [
            LinearSpec(UNNUMBERED, "out", hidden, (Slice(f"{at}.per_layer_input_gate", width),), False),
            LinearSpec(UNNUMBERED, "out", width, (back,), False, output_norms=(norm,)),
        ]

    def shard(self, split: Split) -> Self:
        """It is too narrow to be worth an all-reduce."""
        return self


@dataclass(frozen=True)
class ResidualScaleSpec:
    """Gemma's `layer_scalar`, which multiplies the whole hidden state."""

    tensor: str

    def linear_specs(self) -> list[LinearSpec]:
        return []

    def shard(self, split: Split) -> Self:
        return self


def _sharing(config: ModelConfig) -> range:
    """The last layers, which compute no keys or values."""
    return range(config.layers - config.stated.num_kv_shared_layers, config.layers)


def _attention(config: ModelConfig, layer: int) -> AttentionSpec:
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
        rope=RopeSpec(own.head_dim, standard.rope.parameters),
        value_norm=True,
        keys_as_values=own.attention_k_eq_v and not standard.window,
        reads=source,
    )


def _layer(config: ModelConfig, layer: int) -> tuple[LayerSpec, ...]:
    at, hidden, stated = f"model.layers.{layer}", config.hidden, config.stated
    width = config.intermediate * (2 if stated.use_double_wide_mlp and layer in _sharing(config) else 1)
    mlp = MlpSpec(
        f"{at}.mlp", hidden, width, False, f"{at}.pre_feedforward_layernorm", f"{at}.post_feedforward_layernorm"
    )
    specs: list[LayerSpec] = [_attention(config, layer), mlp]
    if experts := config.experts:
        dense = replace(mlp, post_norm=f"{at}.post_feedforward_layernorm_1")
        specs[1] = MlpAndMoESpec(at, dense, experts.number, MlpSpec(f"{at}.experts", hidden, experts.width))
    if hasattr(type(stated), "hidden_size_per_layer_input") and stated.hidden_size_per_layer_input:
        if stated.vocab_size_per_layer_input < config.vocab_size:
            raise ValueError("vocab_size_per_layer_input is less than vocab_size")
        inputs = PerLayerEmbeddingSpec(
            hidden, config.layers, stated.hidden_size_per_layer_input, stated.vocab_size_per_layer_input
        )
        specs += [inputs] if layer == 0 else []
        specs.append(PerLayerInputSpec(at, layer, inputs))
    return *specs, ResidualScaleSpec(f"{at}.layer_scalar")


def _experts(c: Any) -> MoEConfig:
    layers = tuple(range(c.num_hidden_layers)) if c.enable_moe_block else ()
    return MoEConfig(c.num_experts, c.top_k_experts, c.moe_intermediate_size, layers, activation="gelu_pytorch_tanh")


def _unused(config: ModelConfig) -> tuple[str, ...]:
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
    placeholders=("image_token_id", "audio_token_id", "video_token_id"),
)
GEMMA4 = replace(GEMMA4_UNIFIED, experts=_experts)
