"""The embedding, the final norm and the LM head on a GPU, in a few launches for any number of adapters."""

from contextlib import nullcontext

import torch
from torch import Tensor

from loramux.kernels.compiling.triton_variants import rehearsal
from loramux.kernels.lora.embedding import adapt_embedding
from loramux.kernels.lora.head import finish_logits, replace_logits, replace_norms
from loramux.kernels.lora.row_lists import Changes, TableChange
from loramux.kernels.lora.table import ALIGNMENT, UNIT
from loramux.kernels.operands import Norm
from loramux.lora import embedding_head as e
from loramux.lora.backends.torch_embedding_head import AdapterRows, TorchEmbeddingHead

# The tensor that gives each field of a `TableChange`: by its length for the SIZES, and else by its offset.
SIZES = {"vocab", "replaced", "rank"}
OF_EMBEDDING = {"replaced": e.EMBED_IDS, "ids": e.EMBED_IDS, "rows": e.EMBED_ROWS}
OF_EMBEDDING |= {"rank": e.EMBED_B, "a": e.EMBED_A, "b": e.EMBED_B, "gain": e.EMBED_GAIN}
OF_NORM = {"norm": e.NORM}
OF_HEAD = {"vocab": e.VOCABULARY, "replaced": e.HEAD_IDS, "ids": e.HEAD_IDS, "rows": e.HEAD_ROWS, "rank": e.HEAD_A}
OF_HEAD |= {"a": e.HEAD_A, "b": e.HEAD_B, "scale": e.HEAD_SCALE, "gain": e.HEAD_GAIN, "bias": e.HEAD_BIAS}


class TritonEmbeddingHead(TorchEmbeddingHead):
    """It launches only the kernels that some adapter of the step needs."""

    def __init__(self, table: Tensor, arena: Tensor) -> None:
        super().__init__(table)
        self._arena = arena

    def warm(self, logit_dtype: torch.dtype) -> None:
        """Compile the kernels, on a tile that has no row."""
        arena, x = self._arena, self.table[:1].clone()
        idle, logits = [(TableChange(), [-1])], x.new_empty(1, len(self.table), dtype=logit_dtype)
        with rehearsal() if arena.is_cuda else nullcontext():  # the interpreter compiles nothing
            adapt_embedding(idle, arena, x.new_zeros(1, dtype=torch.int64), x)
            replace_norms(idle, arena, x, 1.0, x)
            replace_logits(idle, arena, x, logits)
            finish_logits(idle, arena, x, logits, len(self.table))

    def embed(self, adapters: AdapterRows, ids: Tensor, embedded: Tensor) -> None:
        if changes := self._changes(adapters, OF_EMBEDDING):
            adapt_embedding(changes, self._arena, ids, embedded)

    def normalize(self, adapters: AdapterRows, hidden: Tensor, norm: Norm, normed: Tensor) -> None:
        if changes := self._changes(adapters, OF_NORM):
            replace_norms(changes, self._arena, hidden.contiguous(), norm.eps, normed)

    def head(self, adapters: AdapterRows, normed: Tensor, logits: Tensor) -> None:
        changes, vocab, normed = self._changes(adapters, OF_HEAD), len(self.table), normed.contiguous()
        if replacing := [(change, rows) for change, rows in changes if change.replaced]:
            replace_logits(replacing, self._arena, normed, logits)
        if changes:
            finish_logits(changes, self._arena, normed, logits, vocab)

    def _changes(self, adapters: AdapterRows, names: dict[str, str]) -> Changes:
        """Of the adapters that have any of those tensors."""
        changes = []
        for resident, rows in adapters:
            start, extras = resident.layout.extras_start, resident.layout.extras
            if fields := {
                field: extras[name].shape[0] if field in SIZES else (start + extras[name].offset) // UNIT
                for field, name in names.items()
                if name in extras
            }:
                fields.setdefault("vocab", len(self.table))
                changes.append((TableChange(resident.offset // ALIGNMENT, **fields), rows))
        return changes
