"""The embedding, and the final norm with the head. They run outside the graphs, each row as its adapter has them."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from loramux.app.engine.runner.segments import HiddenStates
from loramux.base_model.decoder import Decoder
from loramux.base_model.layers.base import ForwardBatch
from loramux.lora.backends.backend import Segment
from loramux.lora.backends.select import select_embedding_head
from loramux.lora.backends.torch_embedding_head import AdapterRows, rows_by_adapter
from loramux.lora.embedding_head import VOCABULARY

WIDTH_STEP = 16  # by which added tokens widen the logits, as Triton compiles anew for rows that are aligned otherwise


class EmbeddingAndHead:
    """The layers before and after the decoder, with the adapters' changes to them."""

    def __init__(self, decoder: Decoder, head: Callable[[Tensor], Tensor], arena: Tensor, dtype: torch.dtype) -> None:
        """`head` is the GEMM with the decoder's head, and `dtype` that of its result."""
        self._decoder, self._head, self._config = decoder, head, decoder.config
        self._backend = select_embedding_head(decoder.embedding, arena)
        self._backend.warm(dtype)

    def embed(self, ids: Tensor, segments: list[Segment], batch: ForwardBatch) -> None:
        """Fill the batch's `embedded` and `ids`."""
        table, out = self._decoder.embedding, batch.embedded
        torch.index_select(table, 0, torch.clamp(ids, max=len(table) - 1, out=batch.ids), out=out)
        self._backend.embed(rows_by_adapter(segments), ids, out)
        if self._config.embedding_scale != 1:
            out *= self._config.embedding_scale

    def normed(self, hidden: HiddenStates) -> Tensor:
        """[rows, hidden] after the final norm of each row's adapter."""
        normed = self._final_norm(hidden.values, rows_by_adapter(hidden.segments))
        return normed if (scale := self._decoder.head_input_scale) == 1 else normed / scale

    def _final_norm(self, hidden: Tensor, adapters: AdapterRows) -> Tensor:
        if (norm := self._decoder.norm) is None:
            return hidden
        normed = functional.rms_norm(hidden, hidden.shape[1:], *norm)
        self._backend.normalize(adapters, hidden, norm, normed)
        return normed

    def logits(self, hidden: HiddenStates) -> Tensor:
        """[rows, at least any row's vocabulary], for each row's adapter. Columns past a row's own hold -inf."""
        vocab, adapters = self._config.vocab_size, rows_by_adapter(hidden.segments)
        normed = self._final_norm(hidden.values, adapters)
        logits = self._head(normed)
        sizes = (own.shape[0] for each, _ in adapters if (own := each.layout.extras.get(VOCABULARY)))
        if (added := max(sizes, default=vocab) - vocab) > 0:
            logits = functional.pad(logits, (0, added + -added % WIDTH_STEP), value=-torch.inf)
        self._backend.head(adapters, normed, logits)
        if self._decoder.head_bias is not None:
            logits[:, :vocab] += self._decoder.head_bias
        if cap := self._config.logit_cap:
            absent = logits.isneginf() if adapters else None
            logits.div_(cap).tanh_().mul_(cap)
            if absent is not None:
                logits.masked_fill_(absent, -torch.inf)
        return logits if self._config.logit_scale == 1 else logits.mul_(self._config.logit_scale)
