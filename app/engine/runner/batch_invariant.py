"""`--deterministic` on a CPU, where torch chooses its order of summation, and even its `exp`, by a tensor's shape.

So every token is a step of its own, and every row has the head to itself: no call ever sees a second row.
"""

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from loramux.app.engine.runner.model_runner import ModelRunner
from loramux.app.engine.span import Span


class BatchInvariantRunner(ModelRunner):
    def run(self, spans: list[Span]) -> Tensor:
        wanted = []
        for span in spans:
            for n in range(span.length):
                token, is_wanted = span.tokens and span.tokens[n : n + 1], n >= span.length - span.wanted
                wanted.append(
                    super().run([span._replace(tokens=token, start=span.start + n, length=1, wanted=int(is_wanted))])
                )
        return torch.cat(wanted)

    def normed(self, hidden: Tensor, adapters: list[str | None]) -> Tensor:
        normed = super().normed
        return torch.cat([normed(row[None].clone(), [key]) for row, key in zip(hidden, adapters, strict=True)])

    def logits(self, hidden: Tensor, adapters: list[str | None]) -> Tensor:
        logits = super().logits
        rows = [logits(row[None].clone(), [key])[0] for row, key in zip(hidden, adapters, strict=True)]
        return pad_sequence(rows, batch_first=True, padding_value=-torch.inf)
