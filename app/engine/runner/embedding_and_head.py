"""The embedding, and the final norm with the head. They run outside the graphs, each row as its adapter has them."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from loramux.app.engine.runner.segments import HiddenStates
from loramux.app.engine.transfer import upload
from loramux.base_model.decoder import Decoder
from loramux.base_model.layers.base import ForwardBatch
from loramux.kernels.gemm.dense import in_blocks
from loramux.lora import embedding_head
from loramux.lora.backends.backend import Segment
from loramux.lora.memory.pool import Resident


class EmbeddingAndHead:
    """The layers before and after the decoder, with the adapters' changes to them."""

    def __init__(self, decoder: Decoder, head: Callable[[Tensor], Tensor]) -> None:
        """`head` is the GEMM with the decoder's head."""
        self._decoder, self._head = decoder, head
        self._config, self._device = decoder.config, decoder.embedding.device

    def embed(self, ids: Tensor, segments: list[Segment], batch: ForwardBatch) -> None:
        """Fill the batch's `embedded` and `ids`."""
        table, out = self._decoder.embedding, batch.embedded
        torch.index_select(table, 0, torch.clamp(ids, max=len(table) - 1, out=batch.ids), out=out)
        for start, end, resident in segments:
            if resident and resident.layout.changes_embedding_or_head:
                embed = partial(embedding_head.embed, resident.adapter.extras, base_table=table)
                out[start:end] = self._by_rows(embed, ids[start:end])
        if self._config.embedding_scale != 1:
            out *= self._config.embedding_scale

    def _by_rows(self, function: Callable[..., Tensor], *rows: Tensor) -> Tensor:
        return in_blocks(function, *rows) if self._decoder.batch_invariant else function(*rows)

    def normed(self, hidden: HiddenStates) -> Tensor:
        """[rows, hidden] after the final norm of each row's adapter."""
        normed, scale = self._final_norm(hidden.values, self._by_adapter(hidden)), self._decoder.head_input_scale
        return normed if scale == 1 else normed / scale

    def _by_adapter(self, hidden: HiddenStates) -> list[tuple[dict[str, Tensor], Tensor]]:
        """The tensors of each adapter that changes the final norm or the head, and its rows."""
        rows: dict[Resident | None, list[int]] = defaultdict(list)
        for start, end, resident in hidden.segments:
            rows[resident] += range(start, end)
        return [(each.adapter.extras, upload(np.array(own), self._device)) for each, own in rows.items() if each]

    def _final_norm(self, hidden: Tensor, groups: list[tuple[dict[str, Tensor], Tensor]]) -> Tensor:
        if self._decoder.norm is None:
            return hidden
        (weight, eps), shape = self._decoder.norm, hidden.shape[1:]
        normed = functional.rms_norm(hidden, shape, weight, eps)
        for own, rows in groups:
            normed[rows] = functional.rms_norm(hidden[rows], shape, embedding_head.final_norm_weight(own, weight), eps)
        return normed

    def logits(self, hidden: HiddenStates) -> Tensor:
        """[rows, vocabulary], for each row's adapter. Columns past a row's own vocabulary hold -inf."""
        vocab, groups = self._config.vocab_size, self._by_adapter(hidden)
        normed = self._final_norm(hidden.values, groups)
        logits = self._head(normed)
        width = max([vocab, *(embedding_head.vocab_size(own, vocab) for own, _ in groups)])
        if width > vocab:
            logits = functional.pad(logits, (0, width - vocab), value=-torch.inf)
        for own, rows in groups:
            changed = self._by_rows(partial(embedding_head.head, own), normed[rows], logits[rows, :vocab])
            logits[rows] = functional.pad(changed, (0, width - changed.shape[1]), value=-torch.inf)
        if self._decoder.head_bias is not None:
            logits[:, :vocab] += self._decoder.head_bias
        if cap := self._config.logit_cap:
            absent = logits.isneginf() if groups else None
            logits.div_(cap).tanh_().mul_(cap)
            if absent is not None:
                logits.masked_fill_(absent, -torch.inf)
        return logits if self._config.logit_scale == 1 else logits.mul_(self._config.logit_scale)
