"""The embedding, the final norm and the LM head in a loop over a step's adapters: the CPU path, and the reference."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from loramux.kernels.operands import Norm
from loramux.lora import embedding_head
from loramux.lora.backends.backend import Segment
from loramux.lora.memory.pool import Resident

AdapterRows = Sequence[tuple[Resident, list[int]]]


def rows_by_adapter(segments: Iterable[Segment]) -> AdapterRows:
    """Each adapter that changes the embedding, the final norm or the head, with all of its rows."""
    found: dict[int, tuple[Resident, list[int]]] = {}
    for start, end, resident in segments:
        if resident and resident.layout.changes_embedding_or_head:
            found.setdefault(resident.offset, (resident, []))[1].extend(range(start, end))
    return list(found.values())


class TorchEmbeddingHead:
    """Each method is given the base's result for all rows, and changes the adapters' rows in place."""

    def __init__(self, table: Tensor) -> None:
        """`table` is the base's embedding."""
        self.table = table

    def warm(self, logit_dtype: torch.dtype) -> None:
        """Do now what would delay the first step."""

    def embed(self, adapters: AdapterRows, ids: Tensor, embedded: Tensor) -> None:
        for resident, rows in adapters:
            embedded[rows] = embedding_head.embed(resident.adapter.extras, ids[rows], self.table)

    def normalize(self, adapters: AdapterRows, hidden: Tensor, norm: Norm, normed: Tensor) -> None:
        for resident, rows in adapters:
            if (weight := resident.adapter.extras.get(embedding_head.NORM)) is not None:
                normed[rows] = functional.rms_norm(hidden[rows], hidden.shape[1:], weight, norm.eps)

    def head(self, adapters: AdapterRows, normed: Tensor, logits: Tensor) -> None:
        """The logits are wide enough for any of the adapters, and hold -inf past the base's vocabulary."""
        for resident, rows in adapters:
            changed = embedding_head.head(resident.adapter.extras, normed[rows], logits[rows, : len(self.table)])
            logits[rows] = functional.pad(changed, (0, logits.shape[1] - changed.shape[1]), value=-torch.inf)
