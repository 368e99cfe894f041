"""The logits processors: sampling options that are written in torch, and run before the fused kernels.

A new option is a subclass of `LogitsProcessor`, with a place in the list at the end of this file. Its field goes into
`SamplingParams`, and a value for it into `EVERY_OPTION` in sampler.py, so that it is warmed. The options that most
requests have are fields of `ROW` instead (kernels/sampling/operands.py), which the kernels apply.
"""

from array import array
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from loramux.app.engine.sample.rows import LogitRows, NewSequence
from loramux.app.engine.sample.token_rules import ANY, RuleIndex, joined, load_rules


class LogitsProcessor:
    """One sampling option, for all request slots. It must not wait for the device."""

    def __init__(self, last_tokens: Tensor) -> None:
        self.active = np.zeros(len(last_tokens), np.bool_)  # by request slot: what `start` returned
        self.last_tokens = last_tokens

    def start(self, slot: int, new: NewSequence) -> bool:
        """Note a sequence's settings. Returns whether its rows need `apply`."""
        raise NotImplementedError

    def apply(self, x: Tensor, rows: LogitRows) -> Tensor:
        """x [rows, width] float32, which it may overwrite. Columns past a row's vocabulary hold -inf."""
        raise NotImplementedError


class TextRules(LogitsProcessor):
    """The biases and bans that depend on the text so far, such as `bad_words` and `no_repeat_ngram_size`."""

    def __init__(self, last_tokens: Tensor) -> None:
        super().__init__(last_tokens)
        self._texts: dict[int, tuple[RuleIndex, Sequence[int], int]] = {}  # with the tokens and the prompt's length

    def start(self, slot: int, new: NewSequence) -> bool:
        rules = load_rules(new.settings.rules)
        self._texts[slot] = rules, new.tokens, new.prompt_length
        return rules.depends_on_text

    def apply(self, x: Tensor, rows: LogitRows) -> Tensor:
        found = []
        for row, (slot, position) in enumerate(zip(rows.slots.tolist(), rows.positions.tolist(), strict=True)):
            rules, known, prompt_length = self._texts[slot]
            if row >= rows.first_draft:
                known = array("i", known) + array("i", rows.drafts[row - rows.first_draft])
            found.append(rules.changes(known, position, prompt_length))
        changes, row_of = joined(found), np.repeat(np.arange(len(found)), [len(each) for each in found])
        if (within := changes["token"] < x.shape[1]).any():
            if not within.all():
                changes, row_of = changes[within], row_of[within]
            places, slots, after = rows.upload(
                np.stack([row_of * x.shape[1] + changes["token"], rows.slots[row_of], changes["after"]])
            )
            other = (after != ANY) & (after != self.last_tokens.index_select(0, slots))
            x.view(-1).index_add_(0, places, rows.upload(changes["bias"].copy()).masked_fill_(other, 0))
        return x


PROCESSORS: list[type[LogitsProcessor]] = [TextRules]  # in the order in which they run
