"""The batch-invariant runner, for `--deterministic` on a CPU."""

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from loramux.app.engine.runner.model_runner import ModelRunner
from loramux.app.engine.runner.segments import HiddenStates
from loramux.app.engine.span import Span, split_drafts


class BatchInvariantRunner(ModelRunner):
    """Runs every token as a step of its own, and gives every row the head to itself: no call sees a second row.

    On a CPU, torch chooses its order of summation, and even its `exp`, by a tensor's shape.
    """

    def run(self, spans: list[Span]) -> Tensor:
        wanted = []
        for span in split_drafts(spans):
            for n in range(span.length):
                token, is_wanted = span.tokens and span.tokens[n : n + 1], n >= span.length - span.wanted
                wanted.append(
                    super().run([span._replace(tokens=token, start=span.start + n, length=1, wanted=int(is_wanted))])
                )
        return torch.cat(wanted)

    def normed(self, hidden: HiddenStates) -> Tensor:
        normed = super().normed
        return torch.cat([normed(hidden.select([row])) for row in range(len(hidden.values))])

    def logits(self, hidden: HiddenStates) -> Tensor:
        logits = super().logits
        rows = [logits(hidden.select([row]))[0] for row in range(len(hidden.values))]
        return pad_sequence(rows, batch_first=True, padding_value=-torch.inf)
