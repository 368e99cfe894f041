"""A model's projections as data. This is all that adapters know of the model."""

from dataclasses import dataclass
from typing import NamedTuple

from loramux.base_model.config import ModelConfig

EMBEDDING = "model.embed_tokens"
FINAL_NORM = "model.norm"
HEAD = "lm_head"


class Slice(NamedTuple):
    module: str  # its path in transformers, such as model.layers.0.self_attn.k_proj
    width: int


@dataclass(frozen=True)
class Site:
    """One product of the decoder. Projections that read the same input lie side by side in its output."""

    index: int  # its place in `list_sites`
    kind: str  # qkv, out, gate_up or down
    inputs: int
    slices: tuple[Slice, ...]
    has_bias: bool
    norm: str | None = None  # the module that normalizes its input
    fused_module: str | None = None  # what checkpoints and adapters that fuse the slices call them

    @property
    def widths(self) -> tuple[int, ...]:
        return tuple(part.width for part in self.slices)

    @property
    def outputs(self) -> int:
        return sum(self.widths)


def list_sites(config: ModelConfig) -> list[Site]:
    """qkv, o, gate-up and down of each layer, in the order that they run."""
    hidden, wide = config.hidden, config.intermediate
    q, kv = config.heads * config.head_dim, config.kv_heads * config.head_dim
    sites: list[Site] = []
    for layer in range(config.layers):
        at, n = f"model.layers.{layer}", len(sites)
        attention, mlp = f"{at}.self_attn", f"{at}.mlp"
        qkv = Slice(f"{attention}.q_proj", q), Slice(f"{attention}.k_proj", kv), Slice(f"{attention}.v_proj", kv)
        gate_up = Slice(f"{mlp}.gate_proj", wide), Slice(f"{mlp}.up_proj", wide)
        sites += [
            Site(n, "qkv", hidden, qkv, config.attention_bias, f"{at}.input_layernorm", f"{attention}.qkv_proj"),
            Site(n + 1, "out", q, (Slice(f"{attention}.o_proj", hidden),), config.attention_bias),
            Site(
                n + 2,
                "gate_up",
                hidden,
                gate_up,
                config.mlp_bias,
                f"{at}.post_attention_layernorm",
                f"{mlp}.gate_up_proj",
            ),
            Site(n + 3, "down", wide, (Slice(f"{mlp}.down_proj", hidden),), config.mlp_bias),
        ]
    return sites
