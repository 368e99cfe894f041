"""What each request slot adds to its logits or takes from them: biases, bans and penalties."""

from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from loramux.app.common.sampling_params import SamplingParams
from loramux.app.engine.sample.rows import LogitRows, NewSequence
from loramux.app.engine.sample.token_rules import HUGE, load_rules
from loramux.app.engine.transfer import upload
from loramux.kernels.sampling.operands import ALIGNMENT, Adjustments, RowSettings


class Adjuster:
    """Keeps the operands of the `adjust` kernel, and its fields in each request slot's `ROW`.

    The bias has `logit_bias`, the constant biases and bans of `TokenRules`, and the ban on stop tokens until
    `min_new_tokens`. The counts of tokens are for the repetition, presence and frequency penalties.
    """

    def __init__(self, settings: NDArray[np.void], max_vocab_size: int, device: torch.device) -> None:
        self._settings, self._device, self._width = settings, device, max_vocab_size + -max_vocab_size % ALIGNMENT
        self._bias = torch.empty(len(settings), self._width, dtype=torch.float32, device=device)
        self._seen = torch.empty_like(self._bias, dtype=torch.int32)
        self._two = self._seen.new_full((1,), 2)
        self._no_masks = self._seen.new_zeros((1, 1), dtype=torch.uint8)
        self._may_stop_at = np.full(len(settings), -1)  # the position at which the ban on stop tokens ends
        self._params: dict[int, SamplingParams] = {}

    def start(self, slot: int, new: NewSequence) -> bool:
        """Returns whether the sequence's logits need adjusting."""
        may_stop_at = new.prompt_length + min(new.settings.min_new_tokens, 2**31)
        bans_stops = bool(new.settings.stop_token_ids) and len(new.tokens) < may_stop_at
        self._params[slot], self._may_stop_at[slot] = new.settings, may_stop_at if bans_stops else -1
        return self._set_bias(slot, bans_stops) | self._set_penalties(slot, new)

    def allow_stops(self, rows: LogitRows) -> None:
        """End the ban on stop tokens in the request slots that have reached `min_new_tokens`."""
        for slot in rows.slots[rows.positions == self._may_stop_at[rows.slots]].tolist():
            self._set_bias(slot, bans_stops=False)

    def operands(self, rows: LogitRows, masks: list[bytes], width: int) -> Adjustments:
        drafts = self._two.expand(len(rows.slots), 1)[:, :0]
        if rows.drafts and self._settings["is_penalized"][rows.slots[rows.first_draft :]].any():
            lengths = np.fromiter(map(len, rows.drafts), np.int64)
            padded = np.full((len(rows.slots), lengths.max()), -1, np.int32)
            padded[rows.first_draft :][np.arange(padded.shape[1]) < lengths[:, None]] = [*chain(*rows.drafts)]
            drafts = rows.upload(padded)
        return Adjustments(self._bias, self._seen, drafts, self.upload_masks(masks, width) if masks else self._no_masks)

    def upload_masks(self, masks: list[bytes], width: int) -> Tensor:
        size = -(-width // 8)
        joined = bytearray().join(mask[:size].ljust(size, b"\0") for mask in masks)
        return upload(np.frombuffer(joined, np.uint8).reshape(len(masks), size), self._device)

    def count_sampled(self, tokens: Tensor, rows: RowSettings, first_draft: int) -> None:
        """Slots with no penalty are counted too, as picking the others out would cost more. Nothing reads theirs."""
        if rows.host["is_penalized"][:first_draft].any():
            self._count(torch.add(tokens, rows.slots, alpha=self._width)[:first_draft])

    def count_accepted(self, accepted: dict[int, list[int]]) -> None:
        penalized = (slot for slot in accepted if self._settings["is_penalized"][slot])
        if places := [slot * self._width + token for slot in penalized for token in accepted[slot]]:
            self._count(upload(np.array(places), self._device))

    def _count(self, places: Tensor) -> None:
        self._seen.view(-1).index_add_(0, places, self._two.expand(len(places)))

    def _set_bias(self, slot: int, bans_stops: bool) -> bool:
        params = self._params[slot]
        rules = load_rules(params.rules)
        biased = self._settings["is_biased"][slot] = bool(bans_stops or params.logit_bias or rules.has_constant_bias)
        if biased:
            bias = np.zeros(self._width, np.float32)
            ids = [id for id in params.logit_bias if 0 <= id < len(bias)]
            bias[ids] = np.clip([params.logit_bias[id] for id in ids], -HUGE, HUGE)
            rules.add_constant_bias(bias)
            if bans_stops:
                bias[[id for id in params.stop_token_ids if 0 <= id < len(bias)]] = -np.inf
            self._bias[slot] = upload(bias, self._device)
        return biased

    def _set_penalties(self, slot: int, new: NewSequence) -> bool:
        params, own, limit = new.settings, self._settings[slot], HUGE**0.5
        if params.repetition_penalty == 1 and not (params.presence_penalty or params.frequency_penalty):
            return False
        own["is_penalized"], own["repetition_penalty"] = 1, min(max(params.repetition_penalty, 1 / HUGE), HUGE)
        own["presence_penalty"] = min(max(params.presence_penalty, -limit), limit)
        own["frequency_penalty"] = min(max(params.frequency_penalty, -limit), limit)
        ids = upload(np.array(new.tokens, np.int64), self._device)
        self._seen[slot].zero_().index_fill_(0, ids[: new.prompt_length], 1)
        if len(ids) > new.prompt_length:
            self._count(ids[new.prompt_length :] + slot * self._width)
        return True
