"""What a layer consists of, as data. `blocks` has the code that runs each kind of part. Needs no torch."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Protocol

from loramux.base_model.sites import UNNUMBERED, Site, Slice

if TYPE_CHECKING:
    from loramux.base_model.config import ModelConfig


class Part(Protocol):
    def sites(self) -> list[Site]:
        """In the order that they run."""


@dataclass(frozen=True)
class Rotary:
    dim: int  # how many of a head's columns turn
    parameters: dict[str, Any] = field(hash=False)  # transformers 5's `rope_parameters`


@dataclass(frozen=True)
class Attention:
    at: str  # its module
    hidden: int
    norm: str  # the module that normalizes its input
    heads: int
    kv_heads: int
    head_dim: int
    rotary: Rotary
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

    def sites(self) -> list[Site]:
        at, q, kv = self.at, self.heads * self.head_dim, self.kv_heads * self.head_dim
        names = "q" if self.reads else "qkk" if self.keys_as_values else "qkv"
        qkv = tuple(Slice(f"{at}.{x}_proj", q if x == "q" else kv) for x in names)
        heads = tuple(Slice(f"{at}.{x}_norm", self.head_dim) for x in names[:2] if self.head_norms)
        fused = f"{at}.qkv_proj" if names == "qkv" else None
        out, after = (Slice(f"{at}.o_proj", self.hidden),), _norms(self.post_norm, self.hidden)
        return [
            Site(UNNUMBERED, "qkv", self.hidden, qkv, self.qkv_bias, self.norm, fused, heads, 0, self.value_norm),
            Site(UNNUMBERED, "out", q, out, self.out_bias, output_norms=after),
        ]


@dataclass(frozen=True)
class Mlp:
    at: str
    hidden: int
    width: int
    bias: bool = False
    norm: str | None = None
    post_norm: str | None = None
    interleaved: bool = False  # as `Site.interleaved`

    def sites(self, experts: int = 0) -> list[Site]:
        at, down, after = self.at, f"{self.at}.down_proj", _norms(self.post_norm, self.hidden)
        gate_up = Slice(f"{at}.gate_proj", self.width), Slice(f"{at}.up_proj", self.width)
        stack = down if experts else None
        sites = [
            Site(UNNUMBERED, "gate_up", self.hidden, gate_up, self.bias, self.norm, f"{at}.gate_up_proj", (), experts),
            Site(UNNUMBERED, "down", self.width, (Slice(down, self.hidden),), self.bias, None, stack, after, experts),
        ]
        return [replace(site, interleaved=self.interleaved) for site in sites]


@dataclass(frozen=True)
class Sparse:
    """A mixture of experts, in place of an MLP."""

    router: str
    norm: str
    experts: int
    each: Mlp
    shared: Mlp | None = None
    router_bias: bool = False

    def sites(self) -> list[Site]:
        logits = (Slice(self.router, self.experts),)
        router = Site(UNNUMBERED, "router", self.each.hidden, logits, self.router_bias, self.norm)
        return [router, *self.each.sites(self.experts), *(self.shared.sites() if self.shared else ())]


def _norms(module: str | None, width: int) -> tuple[Slice, ...]:
    return (Slice(module, width),) if module else ()


def standard_layer(config: "ModelConfig", layer: int) -> tuple[Part, ...]:
    return standard_attention(config, layer), standard_mlp(config, layer)


def standard_attention(config: "ModelConfig", layer: int) -> Attention:
    at, family, window = f"model.layers.{layer}", config.family, config.windows[layer]
    qkv_bias, out_bias = (config.attention_bias if b is None else b for b in (family.qkv_bias, family.out_bias))
    return Attention(
        at=f"{at}.self_attn",
        hidden=config.hidden,
        norm=f"{at}.input_layernorm",
        heads=config.heads,
        kv_heads=config.kv_heads,
        head_dim=config.head_dim,
        rotary=Rotary(config.rotary_dim, (window and config.window_rope) or config.rope),
        scale=config.attention_scale or config.head_dim**-0.5,
        window=window,
        qkv_bias=qkv_bias,
        out_bias=out_bias,
        head_norms=bool(family.head_norms),
        interleaved=family.interleaved,
        post_norm=family.post_norms and f"{at}.{family.post_norms[0]}",
    )


def standard_mlp(config: "ModelConfig", layer: int) -> Mlp | Sparse:
    at, family, experts = f"model.layers.{layer}", config.family, config.experts
    hidden, bias, norm = config.hidden, config.mlp_bias, f"{at}.{family.mlp_norm}"
    if not experts or layer not in experts.layers:
        post_norm = family.post_norms and f"{at}.{family.post_norms[1]}"
        return Mlp(f"{at}.mlp", hidden, config.intermediate, bias, norm, post_norm)
    shared = Mlp(f"{at}.mlp.shared_experts", hidden, experts.shared_width, bias) if experts.shared_width else None
    return Sparse(f"{at}.mlp.gate", norm, experts.number, Mlp(f"{at}.mlp.experts", hidden, experts.width, bias), shared)
