"""A model's projections as data. This is all that adapters know of the model."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from loramux.base_model.config import ModelConfig
from loramux.base_model.families import LLAMA, Experts, Family

EMBEDDING = "model.embed_tokens"
FINAL_NORM = "model.norm"
HEAD = "lm_head"
VISION = re.compile(r"(?:model\.)?(?:vision_tower|multi_modal_projector)\.")  # which text never passes through
_TEXT_MODEL = re.compile(r"^(?:language_model\.model\.|model\.language_model\.)")
_EXPERT_NAMES = {  # Mixtral's and Granite's
    re.compile(r"\.block_sparse_moe\."): ".mlp.",
    re.compile(r"(?<=\d\.)w1\b"): "gate_proj",
    re.compile(r"(?<=\d\.)w3\b"): "up_proj",
    re.compile(r"(?<=\d\.)w2\b"): "down_proj",
    re.compile(r"\.mlp\.router(?:\.layer)?\b"): ".mlp.gate",
    re.compile(r"\.mlp\.input_linear\b"): ".mlp.experts.gate_up_proj",
    re.compile(r"\.mlp\.output_linear\b"): ".mlp.experts.down_proj",
}
_BARE_STACK = re.compile(
    r"(\.experts\.(?:gate_up|down)_proj)(?!\.)"
)  # transformers 5 holds a stack as a bare parameter


def decoder_name(stored: str) -> str:
    """Our name for a stored tensor. A checkpoint with a vision tower nests them deeper."""
    name = module_name(_TEXT_MODEL.sub("model.", stored).removeprefix("language_model."))
    return _BARE_STACK.sub(r"\1.weight", name)


def module_name(stored: str) -> str:
    """With the parts of a mixture of experts named as in Qwen's checkpoints."""
    if ".block_sparse_moe." in stored:
        for pattern, name in _EXPERT_NAMES.items():
            stored = pattern.sub(name, stored)
    return stored


def of_expert(module: str, expert: int) -> str:
    """One expert's module, for a slice of a site of experts."""
    parent, _, projection = module.rpartition(".")
    return f"{parent}.{expert}.{projection}"


class Slice(NamedTuple):
    module: str  # its path in transformers, such as model.layers.0.self_attn.k_proj
    width: int


@dataclass(frozen=True)
class Site:
    """One product of the decoder. Projections that read the same input lie side by side in its output."""

    index: int  # its place in `list_sites`
    kind: str  # qkv, out, router, gate_up or down
    inputs: int
    slices: tuple[Slice, ...]
    has_bias: bool
    norm: str | None = None  # the module that normalizes its input
    fused_module: str | None = None  # what checkpoints and adapters that fuse the slices call them
    output_norms: tuple[Slice, ...] = ()  # one for each of its first slices, over groups of that many columns
    experts: int = 0  # how many have these slices. `fused_module` then names the parameter that stacks them all

    @property
    def widths(self) -> tuple[int, ...]:
        return tuple(part.width for part in self.slices)

    @property
    def outputs(self) -> int:
        return sum(self.widths)

    @property
    def norm_size(self) -> int:
        """Of an adapter's norm vector: the weights for the inputs, then those of `output_norms`."""
        return self.inputs + sum(norm.width for norm in self.output_norms)


def list_sites(config: ModelConfig, family: Family = LLAMA, experts: Experts | None = None) -> list[Site]:
    """qkv, o, gate-up and down of each layer, in the order that they run.

    In a layer of experts, the router comes before gate-up, and the shared experts' two sites come last.
    """
    hidden = config.hidden
    q, kv = config.heads * config.head_dim, config.kv_heads * config.head_dim
    qkv_bias, out_bias = (config.attention_bias if b is None else b for b in (family.qkv_bias, family.out_bias))
    sites: list[Site] = []

    def add_mlp(at: str, width: int, norm: str | None = None, after: tuple[Slice, ...] = (), count: int = 0) -> None:
        n, bias, down = len(sites), config.mlp_bias, f"{at}.down_proj"
        gate_up = Slice(f"{at}.gate_proj", width), Slice(f"{at}.up_proj", width)
        sites.append(Site(n, "gate_up", hidden, gate_up, bias, norm, f"{at}.gate_up_proj", experts=count))
        sites.append(
            Site(n + 1, "down", width, (Slice(down, hidden),), bias, None, down if count else None, after, count)
        )

    for layer in range(config.layers):
        at, n = f"model.layers.{layer}", len(sites)
        attention, mlp, mlp_norm = f"{at}.self_attn", f"{at}.mlp", f"{at}.{family.mlp_norm}"
        qkv = Slice(f"{attention}.q_proj", q), Slice(f"{attention}.k_proj", kv), Slice(f"{attention}.v_proj", kv)
        heads = tuple(Slice(f"{attention}.{x}_norm", config.head_dim) for x in "qk" if family.head_norms)
        after = tuple(Slice(f"{at}.{name}", hidden) for name in family.post_norms or ())
        sites += [
            Site(n, "qkv", hidden, qkv, qkv_bias, f"{at}.input_layernorm", f"{attention}.qkv_proj", heads),
            Site(n + 1, "out", q, (Slice(f"{attention}.o_proj", hidden),), out_bias, output_norms=after[:1]),
        ]
        if experts and layer in experts.layers:
            sites.append(Site(n + 2, "router", hidden, (Slice(f"{mlp}.gate", experts.number),), False, mlp_norm))
            add_mlp(f"{mlp}.experts", experts.width, count=experts.number)
            if experts.shared_width:
                add_mlp(f"{mlp}.shared_experts", experts.shared_width)
        else:
            add_mlp(mlp, config.intermediate, mlp_norm, after[1:])
    return sites
