"""The layer specs that most families share. `layers` has the code that runs each kind."""

from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self

from loramux.base_model.specs.linear import UNNUMBERED, LinearSpec, Slice
from loramux.base_model.specs.split import Split


class LayerSpec(Protocol):
    """The shape of one `Layer`, such as attention or an MLP. A decoder layer consists of two or more."""

    def linear_specs(self) -> list[LinearSpec]:
        """In the order that they run."""

    def shard(self, split: Split) -> Self:
        """As one rank has it, or `self` if every rank runs all of it. The cuts of its tensors and adapters follow.

        The outputs of all ranks' shards must add up to the layer's, or else see `Layer.forward_part`.
        """


@dataclass(frozen=True)
class RopeSpec:
    """A rotary position embedding (RoPE). Layers with equal ones share a cos-sin cache."""

    dim: int  # how many of a head's columns rotate
    parameters: dict[str, Any] = field(hash=False)  # transformers 5's `rope_parameters`


@dataclass(frozen=True)
class AttentionSpec:
    """Causal multi-head or grouped-query attention (GQA), perhaps with a sliding window."""

    at: str  # its module
    hidden: int
    norm: str  # the module that normalizes its input
    heads: int
    kv_heads: int
    head_dim: int
    rope: RopeSpec
    scale: float
    window: int | None = None  # how many tokens a token sees, itself among them
    qkv_bias: bool = False
    out_bias: bool = False
    head_norms: bool = False
    interleaved: bool = False
    post_norm: str | None = None
    sinks: bool = False
    value_norm: bool = False  # over each head, with no weight
    keys_as_values: bool = False  # k_proj gives both. Its rows are held twice, so that each has a norm of its own
    reads: str | None = None  # an earlier attention, whose keys and values it takes in place of its own
    two_way: bool = False  # whether an image's tokens see its later ones too
    query_growth: tuple[float, int] | None = None  # as `HeadLayout.query_growth`

    def linear_specs(self) -> list[LinearSpec]:
        at, q, kv = self.at, self.heads * self.head_dim, self.kv_heads * self.head_dim
        names = "q" if self.reads else "qkk" if self.keys_as_values else "qkv"
        qkv = tuple(Slice(f"{at}.{x}_proj", q if x == "q" else kv) for x in names)
        heads = tuple(Slice(f"{at}.{x}_norm", self.head_dim) for x in names[:2] if self.head_norms)
        fused = f"{at}.qkv_proj" if names == "qkv" else None
        out, after = (Slice(f"{at}.o_proj", self.hidden),), _norms(self.post_norm, self.hidden)
        first = LinearSpec(UNNUMBERED, "qkv", self.hidden, qkv, self.qkv_bias, self.norm, fused, heads)
        sinks = ((f"{at}.sinks", (self.heads,)),) if self.sinks else ()
        return [
            replace(first, bare_norms=self.value_norm, head_tensors=sinks),
            LinearSpec(UNNUMBERED, "out", q, out, self.out_bias, output_norms=after),
        ]

    def shard(self, split: Split) -> Self:
        if split.whole_attention:
            return self
        return replace(self, heads=split.heads(self.heads), kv_heads=split.kv_heads(self.kv_heads))


@dataclass(frozen=True)
class MlpSpec:
    """An MLP, dense or as each of an MoE's experts."""

    at: str
    hidden: int
    width: int
    bias: bool = False
    norm: str | None = None
    post_norm: str | None = None
    interleaved: bool = False  # as `LinearSpec.interleaved`
    gated: bool = True  # or else it has no gate_proj
    names: tuple[str, str] = "gate_up_proj", "down_proj"  # of the first two where they are fused, and of the last

    def linear_specs(self, experts: int = 0) -> list[LinearSpec]:
        at, (fused, down) = self.at, (f"{self.at}.{name}" for name in self.names)
        gate, up = Slice(f"{at}.gate_proj", self.width), Slice(f"{at}.up_proj", self.width)
        first = LinearSpec(UNNUMBERED, "gate_up", self.hidden, (gate, up), self.bias, self.norm, fused, (), experts)
        if not self.gated:
            first = replace(first, kind="qkv", slices=(up,), fused_module=up.module if experts else None)
        stack, after = down if experts else None, _norms(self.post_norm, self.hidden)
        specs = [
            first,
            LinearSpec(
                UNNUMBERED, "down", self.width, (Slice(down, self.hidden),), self.bias, None, stack, after, experts
            ),
        ]
        return [replace(spec, interleaved=self.interleaved, ungated=not self.gated) for spec in specs]

    def shard(self, split: Split, name: str = "MLP") -> Self:
        return replace(self, width=split.width(self.width, name))

    def shard_experts(self, split: Split, experts: int) -> Self:
        return replace(self, width=split.expert_width(self.width, experts))


@dataclass(frozen=True)
class MoESpec:
    """A mixture of experts (MoE), in place of an MLP."""

    router: str
    norm: str
    experts: int
    each: MlpSpec
    shared: MlpSpec | None = None
    router_bias: bool = False

    def linear_specs(self) -> list[LinearSpec]:
        logits = (Slice(self.router, self.experts),)
        router = LinearSpec(UNNUMBERED, "router", self.each.hidden, logits, self.router_bias, self.norm)
        return [router, *self.each.linear_specs(self.experts), *(self.shared.linear_specs() if self.shared else ())]

    def shard(self, split: Split) -> Self:
        each = self.each.shard_experts(split, self.experts)
        return replace(self, each=each, shared=self.shared and self.shared.shard(split, "shared experts'"))


def _norms(module: str | None, width: int) -> tuple[Slice, ...]:
    return (Slice(module, width),) if module else ()
