"""The sampler: from logits to tokens, without waiting for the device."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from loramux.app.common.messages import IMPOSSIBLE, Logprob
from loramux.app.common.sampling_params import SamplingParams, TokenRules
from loramux.app.engine.sample.adjustments import Adjuster
from loramux.app.engine.sample.logits_processors import PROCESSORS
from loramux.app.engine.sample.logprobs import LogprobTensors, compute_logprobs
from loramux.app.engine.sample.rows import LogitRows, Mask, NewSequence
from loramux.app.engine.sample.sampling_mask import SamplingMasks, compute_masks
from loramux.app.engine.sample.token_rules import HUGE
from loramux.app.engine.transfer import download, upload
from loramux.kernels.sampling.operands import ROW, RowSettings
from loramux.kernels.sampling.reference import mix
from loramux.kernels.sampling.select import select_sampling

SLOT = np.dtype(  # what only the host needs to know of a request slot
    [
        ("mixed_seed", np.int64),
        ("vocab_size", np.int64),
        ("top_logprobs", np.int64),
        ("random", np.bool_),
        ("plain", np.bool_),  # it is greedy, and nothing changes its logits or scores other tokens than its own
        ("raw_logprobs", np.bool_),  # of other tokens too. Its own token's alone is the kernels' work
        ("processed_logprobs", np.bool_),
        ("sampling_mask", np.bool_),
    ],
    align=True,
)
EVERY_OPTION = SamplingParams(  # for `warm`
    max_new_tokens=2,
    min_new_tokens=1,
    stop_token_ids=[0],
    logit_bias={1: 1.0},
    rules=msgspec.msgpack.encode(TokenRules(suppressed_first=[2])),
    repetition_penalty=1.1,
    temperature=0.7,
    top_k=5,
    top_p=0.9,
    min_p=0.1,
    top_logprobs=20,
    logprob_token_ids=[1],
    sampling_mask=True,
)


class SamplerOutput(NamedTuple):
    """A step's samples. All but `drawn` are on the host, to be read once the step has finished."""

    drawn: Tensor  # `Drawn.tokens`, on the device
    outcomes: Tensor  # `Drawn.outcomes`
    settings: NDArray[np.void]  # each row's `ROW`
    logprobs: Sequence[tuple[Mask, LogprobTensors]] = ()
    sampling_masks: SamplingMasks | None = None

    def read(self) -> tuple[list[int], dict[int, Logprob]]:
        """Each row's token, or -1 where its logits were NaN or left no choice, and the logprobs by row."""
        outcomes, scored = self.outcomes.numpy(), self.settings["wants_logprob"].nonzero()[0]
        tokens = outcomes[:, 0].astype(np.int64).tolist()
        by_row = {
            row: Logprob(IMPOSSIBLE if logprob == -math.inf else logprob, [])
            for row, logprob in zip(scored.tolist(), outcomes[scored, 1].tolist(), strict=True)
        }
        for mask, logprobs in self.logprobs:
            by_row.update(zip(np.flatnonzero(mask).tolist(), logprobs.read(), strict=True))
        if self.sampling_masks:
            self.sampling_masks.add_to(by_row, tokens)
        return tokens, by_row


class Sampler:
    """Runs the logits processors and the sampling kernels, which give each row a token.

    A sequence's state lives in its request slot, since the host has not seen its last token at the next step's launch.
    """

    def __init__(self, last_tokens: Tensor, max_vocab_size: int, deterministic: bool = False) -> None:
        """last_tokens [request slots] int64 receives each token that is sampled."""
        self._last_tokens, self._device, self._deterministic = last_tokens, last_tokens.device, deterministic
        self._kernels = select_sampling(self._device)
        self._slots, self._settings = np.zeros(len(last_tokens), SLOT), np.zeros(len(last_tokens), ROW)
        self._positions = np.zeros(len(last_tokens), np.int64)  # of each one's next token
        self._named: dict[int, list[int]] = {}  # the `logprob_token_ids` of the request slots that have some
        self._processors = [kind(last_tokens) for kind in PROCESSORS]
        self._adjuster = Adjuster(self._settings, max_vocab_size, self._device)
        self._bits = upload(1 << np.arange(8, dtype=np.uint8), self._device)
        self._plain_step: tuple[list[int], RowSettings, int] | None = None  # the last such, with its rows' vocabulary

    def start(self, slot: int, new: NewSequence) -> None:
        settings, random = new.settings, new.settings.temperature > 0
        scored, processed = settings.logprobs or settings.top_logprobs > 0, settings.processed_logprobs
        others, masked = bool(settings.top_logprobs or settings.logprob_token_ids), scored and settings.sampling_mask
        self._settings[slot] = 0
        own = self._settings[slot]
        own["slot"], own["mask"], own["temperature"], own["top_p"] = slot, -1, 1, 1
        own["wants_logprob"] = scored and not (processed or others)
        own["wants_scores"] = (scored and processed) or masked
        if random:
            own["temperature"] = min(max(settings.temperature, 1 / HUGE), HUGE)
            own["top_k"] = settings.top_k if 0 < settings.top_k < new.vocab_size else 0
            own["top_p"] = max(settings.top_p, 1 / HUGE)
        own["log_min_p"] = math.log(settings.min_p) if random and settings.min_p > 0 else -math.inf
        changed = self._adjuster.start(slot, new)
        for processor in self._processors:
            processor.active[slot] = processor.start(slot, new)
            changed |= processor.active[slot]
        logprobs = scored and others and not processed, scored and processed, masked
        seed, plain = mix(np.array([settings.seed]))[0], not (random or changed or any(logprobs))
        self._slots[slot] = seed, new.vocab_size, settings.top_logprobs, random, plain, *logprobs
        self._positions[slot], self._plain_step = len(new.tokens), None
        self._named.pop(slot, None)
        if settings.logprob_token_ids:
            self._named[slot] = settings.logprob_token_ids

    def sample(
        self,
        logits: Tensor,
        slots: list[int],
        masks: dict[int, bytes] | None = None,
        drafts: Sequence[Sequence[int]] = (),
    ) -> SamplerOutput:
        """logits [rows, width], which this may overwrite; one request slot for each row.

        `masks` has, for some rows, one bit for each token, lowest first: whether it may be sampled.
        `drafts` is as in `LogitRows`. Such a row changes nothing in its slot: `advance` does, once it has proved right.
        """
        if self._plain_step and self._plain_step[0] == slots and not (masks or drafts):
            _, settings, width = self._plain_step  # still on the device. A plain row has no use for its position
            logits = logits[:, :width]
            tokens, outcomes = self._kernels.sample(logits, logits, settings, self._last_tokens)
            return SamplerOutput(tokens, download(outcomes), settings.host)
        rows = self._next_rows(slots, drafts)
        options = self._slots.take(rows.slots)
        sizes = options["vocab_size"]
        logits = logits[:, : sizes.max()]
        if (narrowest := sizes.min()) < logits.shape[1]:
            columns = torch.arange(narrowest, logits.shape[1], device=self._device)
            logits[:, narrowest:].masked_fill_(columns >= rows.upload(sizes.copy())[:, None], -torch.inf)
        settings = self._upload_settings(rows, options, list(masks or ()))
        if narrowest == logits.shape[1] and options["plain"].all() and not (masks or drafts):
            self._plain_step = slots.copy(), settings, logits.shape[1]
        x = self._process(logits, rows, settings, list((masks or {}).values()))
        tokens, outcomes = self._kernels.sample(x, logits, settings, self._last_tokens)
        self._adjuster.count_sampled(tokens, settings, rows.first_draft)
        output = SamplerOutput(tokens, download(outcomes), settings.host)
        return self._with_logprobs(output, logits, x, rows, options)

    def advance(self, accepted: dict[int, list[int]]) -> None:
        """Move request slots past the tokens that their rows of drafts have gained."""
        slots, last = upload(np.array([[*accepted], [tokens[-1] for tokens in accepted.values()]]), self._device)
        self._last_tokens.index_copy_(0, slots, last)
        self._positions[[*accepted]] += [len(tokens) for tokens in accepted.values()]
        self._adjuster.count_accepted(accepted)

    def warm(self, logits: Callable[[int], Tensor], vocab_size: int) -> None:
        """Run every path, so that no request waits for a kernel to compile or load. `logits` makes that many rows.

        That includes the step that takes the most memory, in which all rows but one have every option.
        """
        anything, slots, replace = b"\xff" * -(-vocab_size // 8), len(self._slots), msgspec.structs.replace
        plain, processed = SamplingParams(max_new_tokens=2), replace(EVERY_OPTION, processed_logprobs=True)
        top_k = replace(plain, temperature=1.0, top_k=5)
        if self._device.type == "cuda":
            from loramux.kernels.compiling.triton_variants import rehearsal  # these need the `cuda` extra
            from loramux.kernels.sampling.fused import launch_every_variant

            dtype = logits(1).dtype
            with rehearsal():
                launch_every_variant(dtype, self._last_tokens)
        for rows in sorted({slots, min(slots, 24), min(slots, 3), 1}, reverse=True):
            for first, others in ((top_k, plain), (EVERY_OPTION, EVERY_OPTION), (plain, processed)):
                text = [0]
                for slot in range(rows):
                    narrower = others is processed and slot == 1
                    self.start(slot, NewSequence(others if slot else first, vocab_size - narrower, text, 1))
                for masked in (0, rows):
                    self.sample(logits(rows), list(range(rows)), dict.fromkeys(range(masked), anything))
                    text.append(0)
        for power in range(slots.bit_length()):  # torch keeps pinned blocks by powers of two
            self._adjuster.upload_masks([anything] * 2**power, vocab_size)

    def _next_rows(self, slots: list[int], drafts: Sequence[Sequence[int]]) -> LogitRows:
        index = np.array(slots)
        rows = LogitRows(index, self._positions[index], drafts, self._device)
        self._positions[index[: rows.first_draft]] += 1
        if drafts:
            rows.positions[rows.first_draft :] += np.fromiter(map(len, drafts), np.int64)
        return rows

    def _upload_settings(self, rows: LogitRows, options: NDArray[np.void], masked: list[int]) -> RowSettings:
        self._adjuster.allow_stops(rows)
        own = self._settings.take(rows.slots)
        own["key"] = (mix(options["mixed_seed"] + rows.positions) | 1) * options["random"]
        own["is_draft"][rows.first_draft :] = 1
        if masked:
            own["mask"][masked] = np.arange(len(masked))
        return RowSettings(own, rows.upload(own.view(np.int64).reshape(len(own), -1)))

    def _process(self, logits: Tensor, rows: LogitRows, settings: RowSettings, masks: list[bytes]) -> Tensor:
        """What the kernels draw from: the logits themselves, unless something changes them or wants the scores."""
        x, own = logits, settings.host
        for processor in self._processors:
            if (active := processor.active[rows.slots]).any():
                if x is logits:
                    x = logits.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
                x = rows.change(x, active, processor.apply)
        if x is not logits or masks or (own["is_biased"] + own["is_penalized"] + own["wants_scores"]).any():
            x = self._kernels.adjust(x, settings, self._adjuster.operands(rows, masks, x.shape[1]))
        return x

    def _with_logprobs(
        self, output: SamplerOutput, logits: Tensor, scores: Tensor, rows: LogitRows, options: NDArray[np.void]
    ) -> SamplerOutput:
        """Add those that take further passes: alternatives, named tokens, processed logprobs and sampling masks."""
        logprobs, masks = [], None
        for mask, source in ((options["raw_logprobs"], logits), (options["processed_logprobs"], scores)):
            if mask.any():
                counts = options["top_logprobs"][mask].tolist()
                named = [self._named.get(slot, []) for slot in rows.slots[mask].tolist()]
                chosen = rows.select(output.drawn, mask)
                found = compute_logprobs(rows.select(source, mask), chosen, counts, self._deterministic, named)
                logprobs.append((mask, found))
        if (wanted := options["sampling_mask"]).any():
            drawn = rows.select(scores, wanted), rows.select(output.drawn, wanted)
            masks = compute_masks(*drawn, wanted, options["random"], self._bits)
        return output._replace(logprobs=logprobs, sampling_masks=masks)
