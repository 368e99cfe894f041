"""A transformers model as data: its linear layers, and our names for its modules. Needs no torch."""

import re
from dataclasses import dataclass
from typing import Self

from loramux.base_model.loader.names import decoder_name
from loramux.base_model.specs.linear import EMBEDDING, HEAD, LinearSpec
from loramux.base_model.specs.split import Split

WIDTH_STEP = 16  # the GPU's quantized GEMMs and LoRA kernels take multiples of this
QKV, GATE_UP = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")  # siblings that become one GEMM


@dataclass(frozen=True)
class ModuleNames:
    """Turns transformers' paths into our names, which are the same whichever of its classes holds the decoder.

    They start with `model.`, as a native family's do, and the embedding and the head have their fixed names.
    """

    prefix: str  # the attribute that holds the decoder, such as GPT-2's `transformer`
    embedding: str  # its path, and likewise for the next
    head: str

    def of(self, path: str) -> str:
        """For a module, or for a tensor within one."""
        name = f"{self._prefixed(path)}."
        for theirs, ours in ((self.embedding, EMBEDDING), (self.head, HEAD)):
            if name.startswith(start := f"{self._prefixed(theirs)}."):
                return f"{ours}.{name.removeprefix(start)}"[:-1]
        return name[:-1]

    def _prefixed(self, path: str) -> str:
        return decoder_name("model." + re.sub(rf"^(?:model\.|{re.escape(self.prefix)}\.)*", "", path))


@dataclass(frozen=True)
class TransformersSpec:
    """The one `LayerSpec` of a model that transformers runs, which stands for all of its layers."""

    names: ModuleNames
    linears: tuple[LinearSpec, ...]
    transposed: frozenset[str]  # those whose weight is stored as [inputs, outputs]
    fixed: frozenset[str]  # the modules that keep their own weights, such as norms, which no adapter can change
    token_tables: tuple[str, ...]  # those of them that are looked up by token, as per-layer embeddings are

    def linear_specs(self) -> list[LinearSpec]:
        return list(self.linears)

    def shard(self, split: Split) -> Self:
        raise NotImplementedError("ParallelConfig.check refuses to split a model that transformers runs.")
