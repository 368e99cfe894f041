"""The logits processors: one class for each sampling option, in transformers' order.

A new option is a subclass of `LogitsProcessor`, with a place in one of the two lists at the end of this file.
Its field goes into `SamplingParams`, and a value for it into `EVERY_OPTION` in sampler.py, so that it is warmed.
"""

import math
from array import array
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from loramux.app.common.sampling_params import SamplingParams
from loramux.app.engine.sample.rows import LogitRows, NewSequence
from loramux.app.engine.sample.token_rules import ANY, HUGE, RuleIndex, joined, load_rules
from loramux.app.engine.transfer import upload
from loramux.kernels.sampling import reference as sampling


class LogitsProcessor:
    """One sampling option, for all request slots. It must not wait for the device."""

    def __init__(self, last_tokens: Tensor, width: int, kernels: Any, deterministic: bool) -> None:
        self.active = np.zeros(len(last_tokens), np.bool_)  # by request slot: what `start` returned
        self.last_tokens, self.width, self.kernels, self.deterministic = last_tokens, width, kernels, deterministic
        self.values = np.zeros(len(last_tokens), np.float32)  # room for its setting, by request slot
        self.allocate()

    def allocate(self) -> None:
        """Make whatever else it keeps for each request slot."""

    def start(self, slot: int, new: NewSequence) -> bool:
        """Note a sequence's settings. Returns whether its rows need `apply`."""
        raise NotImplementedError

    def apply(self, x: Tensor, rows: LogitRows) -> Tensor:
        """x [rows, at most width] float32, which it may overwrite. Banned tokens and padding hold -inf already."""
        raise NotImplementedError


class LogitBias(LogitsProcessor):
    """`logit_bias`, the constant biases and bans of `TokenRules`, and the ban on stop tokens until `min_new_tokens`."""

    def allocate(self) -> None:
        self._bias = self.last_tokens.new_empty((len(self.active), self.width), dtype=torch.float32)
        self._may_stop_at = np.zeros(len(self.active), np.int64)  # the position at which that ban ends, or -1
        self._settings: dict[int, SamplingParams] = {}

    def start(self, slot: int, new: NewSequence) -> bool:
        may_stop_at = new.prompt_length + min(new.settings.min_new_tokens, 2**31)
        bans_stops = bool(new.settings.stop_token_ids) and len(new.tokens) < may_stop_at
        self._settings[slot], self._may_stop_at[slot] = new.settings, may_stop_at if bans_stops else -1
        return self._set(slot, bans_stops)

    def apply(self, x: Tensor, rows: LogitRows) -> Tensor:
        for slot in rows.slots[rows.positions == self._may_stop_at[rows.slots]].tolist():
            self._bias[slot] = 0
            self.active[slot] = self._set(slot, bans_stops=False)
        return x.add_(self._bias[:, : x.shape[1]].index_select(0, rows.device_slots))

    def _set(self, slot: int, bans_stops: bool) -> bool:
        settings = self._settings[slot]
        rules = load_rules(settings.rules)
        if not (bans_stops or settings.logit_bias or rules.has_constant_bias):
            return False
        bias = np.zeros(self.width, np.float32)
        ids = [id for id in settings.logit_bias if 0 <= id < len(bias)]
        bias[ids] = np.clip([settings.logit_bias[id] for id in ids], -HUGE, HUGE)
        rules.add_constant_bias(bias)
        if bans_stops:
            bias[[id for id in settings.stop_token_ids if 0 <= id < len(bias)]] = -np.inf
        self._bias[slot] = upload(bias, self._bias.device)
        return True


class TextRules(LogitsProcessor):
    """The biases and bans that depend on the text so far, such as `bad_words` and `no_repeat_ngram_size`."""

    def allocate(self) -> None:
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


class Penalties(LogitsProcessor):
    """The repetition, presence and frequency penalties."""

    def allocate(self) -> None:
        self.values = np.zeros((len(self.active), 3), np.float32)
        # Twice the times that a token was generated, plus one if the prompt has it.
        self._seen = self.last_tokens.new_empty((len(self.active), self.width), dtype=torch.int32)

    def start(self, slot: int, new: NewSequence) -> bool:
        settings, limit = new.settings, HUGE**0.5
        repetition, *added = settings.repetition_penalty, settings.presence_penalty, settings.frequency_penalty
        if repetition == 1 and not any(added):
            return False
        self.values[slot] = min(max(repetition, 1 / HUGE), HUGE), *(min(max(each, -limit), limit) for each in added)
        ids = np.asarray(new.tokens, np.int64)
        seen = 2 * np.bincount(ids[new.prompt_length :], minlength=self.width).astype(np.int32)
        seen[ids[: new.prompt_length]] |= 1
        self._seen[slot] = upload(seen, self._seen.device)
        return True

    def apply(self, x: Tensor, rows: LogitRows) -> Tensor:
        seen = self._seen[:, : x.shape[1]].index_select(0, rows.device_slots)
        _count(seen, enumerate(rows.drafts, rows.first_draft))
        repetition, presence, frequency = rows.upload(self.values[rows.slots])[:, :, None].unbind(1)
        x = torch.where(seen > 0, torch.where(x > 0, x / repetition, x * repetition), x)
        counts = seen >> 1
        return x.sub_(counts * frequency).sub_((counts > 0) * presence)

    def count_sampled(self, tokens: Tensor, rows: LogitRows) -> None:
        if (mask := self.active[rows.slots[: rows.first_draft]]).any():
            _count_at(self._seen, rows.select((rows.device_slots * self.width + tokens)[: rows.first_draft], mask))

    def count_accepted(self, accepted: dict[int, list[int]]) -> None:
        _count(self._seen, ((slot, tokens) for slot, tokens in accepted.items() if self.active[slot]))


def _count(seen: Tensor, generated: Iterable[tuple[int, Sequence[int]]]) -> None:
    """Add tokens that the host knows to rows of `seen`."""
    if places := [row * seen.shape[1] + token for row, tokens in generated for token in tokens]:
        _count_at(seen, upload(np.array(places), seen.device))


def _count_at(seen: Tensor, places: Tensor) -> None:
    seen.view(-1).index_add_(0, places, torch.full_like(places, 2, dtype=torch.int32))


class TopK(LogitsProcessor):
    """Keeps the `top_k` likeliest tokens."""

    def start(self, slot: int, new: NewSequence) -> bool:
        self.values[slot] = min(new.settings.top_k, new.vocab_size)
        return 0 < new.settings.top_k < new.vocab_size

    def apply(self, x: Tensor, rows: LogitRows) -> Tensor:
        def keep(x: Tensor, rows: LogitRows) -> Any:
            return self.kernels.keep_top_k(x, rows.upload(self.values[rows.slots].astype(np.int32)))

        return rows.change(x, self.values[rows.slots] < x.shape[1], keep)


class TopP(LogitsProcessor):
    """Keeps the fewest tokens whose probabilities reach `top_p`."""

    def start(self, slot: int, new: NewSequence) -> bool:
        self.values[slot] = max(new.settings.top_p, 1 / HUGE)
        return bool(self.values[slot] < 1)

    def apply(self, x: Tensor, rows: LogitRows) -> Tensor:
        keep = sampling.keep_top_p if self.deterministic else self.kernels.keep_top_p
        return keep(x, rows.upload(self.values[rows.slots]))


class MinP(LogitsProcessor):
    """Keeps the tokens that are at least `min_p` times as likely as the likeliest."""

    def start(self, slot: int, new: NewSequence) -> bool:
        self.values[slot] = math.log(new.settings.min_p or 1)
        return new.settings.min_p > 0

    def apply(self, x: Tensor, rows: LogitRows) -> Tensor:
        return x.masked_fill_(x < rows.upload(self.values[rows.slots])[:, None], -torch.inf)


BEFORE_TEMPERATURE: list[type[LogitsProcessor]] = [LogitBias, TextRules, Penalties]  # then comes the grammar's mask
# These see only the rows that are not greedy. Each row's largest value is 0, unless the row is broken.
AFTER_TEMPERATURE: list[type[LogitsProcessor]] = [TopK, TopP, MinP]
