"""`DraftHead`, the base of each kind of head."""

import torch
from torch import Tensor
from torch.nn import functional

from loramux.base_model.config import ModelConfig
from loramux.base_model.layers.base import ForwardBatch, Layer, LayerOutput, Step
from loramux.kernels.gemm.dense import DenseGemm
from loramux.kernels.operands import Norm


class DraftHead:
    """Its *features* [rows, hidden] are what a pass takes beside the tokens, and what it leaves for the next."""

    config: ModelConfig  # of its layers
    layers: list[Layer]  # numbered on from the decoder's, as their KV is in the same pages
    embedding: Tensor
    lm_head: DenseGemm
    vocabulary: Tensor | None = None  # the token of each logit, if it guesses only some
    taps: tuple[int, ...] = ()  # as `Decoder.taps`

    def features(self, batch: ForwardBatch) -> Tensor:
        """Of a batch that the decoder has run."""
        raise NotImplementedError

    def forward(self, ids: Tensor, features: Tensor, step: Step) -> Tensor:
        """ids [rows] int64 has the token after each row's. Those past the vocabulary count as its last."""
        raise NotImplementedError

    def logits(self, features: Tensor) -> Tensor:
        return self.lm_head(features)

    def guess(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's likeliest token, and its probability, which is 0 where the logits are not numbers."""
        odds, columns = self.logits(features).softmax(1, dtype=torch.float32).max(1)
        return columns if self.vocabulary is None else self.vocabulary[columns], odds.nan_to_num_(0.0)

    def embed(self, ids: Tensor) -> Tensor:
        return self.embedding.index_select(0, ids.clamp(0, len(self.embedding) - 1))

    def run_layers(self, stream: Tensor, x: Tensor, step: Step) -> Tensor:
        """The first layer gets x, and all add to `stream`, which is returned."""
        step, last = step._replace(batch=step.batch._replace(hidden=stream)), LayerOutput(None, x)
        for layer in self.layers:
            last = layer.forward(last, step)
        return stream.add_(step.ops.finish(*last))


def normed(x: Tensor, norm: Norm) -> Tensor:
    return functional.rms_norm(x, x.shape[1:], *norm)


def renamed(name: str, prefixes: dict[str, str]) -> str:
    return next((new + name.removeprefix(old) for old, new in prefixes.items() if name.startswith(old)), name)
