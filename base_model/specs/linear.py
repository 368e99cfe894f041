"""A model's linear layers as data. This is all that adapters know of the model."""

from dataclasses import dataclass
from typing import NamedTuple

EMBEDDING = "model.embed_tokens"
FINAL_NORM = "model.norm"
HEAD = "lm_head"
UNNUMBERED = -1


def of_expert(module: str, expert: int) -> str:
    """One expert's module, for a slice of an MoE's linear layer."""
    parent, _, projection = module.rpartition(".")
    return f"{parent}.{expert}.{projection}"


class Slice(NamedTuple):
    """One of transformers' modules, as a run of a merged linear layer's outputs."""

    module: str  # its path in transformers, such as model.layers.0.self_attn.k_proj
    width: int


@dataclass(frozen=True)
class LinearSpec:
    """The shape of one linear layer. Projections of the same input, such as q, k and v, are merged into one GEMM."""

    index: int  # its place in `ModelConfig.linear_specs`
    kind: str  # qkv, out, router, gate_up, down, or absorbed where attention applies it with no GEMM of its own
    inputs: int
    slices: tuple[Slice, ...]
    has_bias: bool
    norm: str | None = None  # the module that normalizes its input
    fused_module: str | None = None  # what checkpoints and adapters that fuse the slices call them
    output_norms: tuple[Slice, ...] = ()  # one for each of its first slices, over groups of that many columns
    experts: int = 0  # how many have these slices. `fused_module` then names the parameter that stacks them all
    bare_norms: bool = False  # whether the slices past `output_norms` are normalized alike, with no weight
    output_scale: float = 1.0  # multiplies the GEMM before `output_norms`
    other_norms: tuple[Slice, ...] = ()  # beside no GEMM. Its layer runs them, through `LayerOps.normalize`
    interleaved: bool = False  # as gpt-oss's stacks: [experts, inputs, outputs], where the slices' outputs alternate
    gated: bool = False  # in the first slice, each group of `output_norms` is followed by as many gates
    ungated: bool = False  # of an MLP that has no gate_proj
    unquantized: tuple[Slice, ...] = ()  # those that `--quantize` leaves alone in 8 bits
    sections: tuple[int, ...] = ()  # the widths of the runs of outputs that ranks cut apart, if a slice has several
    head_tensors: tuple[tuple[str, tuple[int, ...]], ...] = ()  # others that are cut with them, and their sections

    @property
    def widths(self) -> tuple[int, ...]:
        return tuple(part.width for part in self.slices)

    @property
    def outputs(self) -> int:
        return sum(self.widths)

    @property
    def has_own_gemm(self) -> bool:
        """Whether the decoder runs it as a `Linear`. The others' weights go to an MoE's or to attention's kernels."""
        return self.kind not in ("router", "absorbed") and not self.experts

    @property
    def norms(self) -> list[tuple[str | None, int]]:
        """The modules and widths of the parts of an adapter's norm vector."""
        return [(self.norm, self.inputs), *self.output_norms, *self.other_norms]

    @property
    def norm_size(self) -> int:
        """Of an adapter's norm vector: the weights for the inputs, then those of `output_norms` and `other_norms`."""
        return self.other_norm_start(len(self.other_norms))

    def other_norm_start(self, place: int) -> int:
        return self.inputs + sum(norm.width for norm in (*self.output_norms, *self.other_norms[:place]))
