"""The sampler: from logits to tokens, without waiting for the device."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
from torch import Tensor

from loramux.app.common.messages import Logprob
from loramux.app.common.sampling_params import SamplingParams, TokenRules
from loramux.app.engine.sample.logits_processors import AFTER_TEMPERATURE, BEFORE_TEMPERATURE, Penalties
from loramux.app.engine.sample.logprobs import LogprobTensors, compute_logprobs
from loramux.app.engine.sample.rows import LogitRows, Mask, NewSequence
from loramux.app.engine.sample.sampling_mask import SamplingMasks, compute_masks
from loramux.app.engine.sample.token_rules import HUGE
from loramux.app.engine.transfer import download, upload
from loramux.kernels.sampling import reference as sampling

SLOT = np.dtype(
    [
        ("seed", np.int64),
        ("position", np.int64),  # of the next token
        ("top_logprobs", np.int64),
        ("temperature", np.float32),
        ("random", np.bool_),
        ("raw_logprobs", np.bool_),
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
    """A step's samples, as host tensors to be read once it has finished."""

    tokens: Tensor
    peaks: Tensor  # each row's largest logit
    logprobs: list[tuple[Mask, LogprobTensors]]
    sampling_masks: SamplingMasks | None

    def read(self) -> tuple[list[int], dict[int, Logprob]]:
        """Each row's token, or -1 where its logits were NaN or left no choice, and the logprobs by row."""
        tokens = np.where(self.peaks.float().numpy() > -np.inf, self.tokens.numpy(), -1).tolist()
        by_row: dict[int, Logprob] = {}
        for mask, logprobs in self.logprobs:
            by_row.update(zip(np.flatnonzero(mask).tolist(), logprobs.read(), strict=True))
        if self.sampling_masks:
            self.sampling_masks.add_to(by_row, tokens)
        return tokens, by_row


class Sampler:
    """Runs the logits processors, and samples a token for each row.

    A sequence's state lives in its request slot, since the host has not seen its last token at the next step's launch.
    """

    def __init__(self, last_tokens: Tensor, max_vocab_size: int, deterministic: bool = False) -> None:
        """last_tokens [request slots] int64 receives each token that is sampled."""
        self._last_tokens, self._device, self._deterministic = last_tokens, last_tokens.device, deterministic
        self._kernels: Any = sampling
        if self._device.type == "cuda":
            from loramux.kernels.sampling import cuda as sampling_cuda

            self._kernels = sampling_cuda
        given = last_tokens, max_vocab_size, self._kernels, deterministic
        self._before = [kind(*given) for kind in BEFORE_TEMPERATURE]
        self._after = [kind(*given) for kind in AFTER_TEMPERATURE]
        [self._penalties] = (each for each in self._before if isinstance(each, Penalties))
        self._slots = np.zeros(len(last_tokens), SLOT)
        self._vocab_sizes = np.zeros(len(last_tokens), np.int64)
        self._named: dict[int, list[int]] = {}  # the `logprob_token_ids` of the request slots that have some
        self._plain = np.zeros(len(last_tokens), np.bool_)  # greedy, with no processor and no logprobs
        self._bits = upload(1 << np.arange(8, dtype=np.uint8), self._device)
        self._uploaded: tuple[list[int], Tensor] = [], last_tokens[:0]

    def start(self, slot: int, new: NewSequence) -> None:
        settings, random = new.settings, new.settings.temperature > 0
        temperature = min(max(settings.temperature, 1 / HUGE), HUGE) if random else 1
        scored, processed = settings.logprobs or settings.top_logprobs > 0, settings.processed_logprobs
        logprobs = scored and not processed, scored and processed, scored and settings.sampling_mask
        self._slots[slot] = settings.seed, len(new.tokens), settings.top_logprobs, temperature, random, *logprobs
        self._vocab_sizes[slot] = new.vocab_size
        self._named.pop(slot, None)
        if settings.logprob_token_ids:
            self._named[slot] = settings.logprob_token_ids
        for processor in self._before:
            processor.active[slot] = processor.start(slot, new)
        for processor in self._after:
            processor.active[slot] = random and processor.start(slot, new)
        self._plain[slot] = not (random or scored or any(processor.active[slot] for processor in self._before))

    def sample(
        self,
        logits: Tensor,
        slots: list[int],
        masks: dict[int, bytes] | None = None,
        drafts: Sequence[Sequence[int]] = (),
    ) -> SamplerOutput:
        """logits [rows, width], which this may overwrite; one request slot for each row.

        `masks` has, for some rows in rising order, one bit for each token, lowest first: whether it may be sampled.
        `drafts` is as in `LogitRows`. Such a row changes nothing in its slot: `advance` does, once it has proved right.
        """
        index, certain = np.array(slots), len(slots) - len(drafts)
        if slots != self._uploaded[0]:
            self._uploaded = slots, upload(index, self._device)
        sizes, device_slots = self._vocab_sizes[index], self._uploaded[1]
        logits = logits[:, : sizes.max()]
        if (narrowest := sizes.min()) < logits.shape[1]:
            columns = torch.arange(narrowest, logits.shape[1], device=self._device)
            logits[:, narrowest:].masked_fill_(columns >= upload(sizes, self._device)[:, None], -torch.inf)
        logprobs: list[tuple[Mask, LogprobTensors]] = []
        drawn_from = None
        if not masks and self._plain[index].all():
            peaks, tokens = logits.max(1)
        else:
            rows = LogitRows(index, self._slots["position"][index], drafts, self._device, device_slots)
            rows.positions[certain:] += np.array([len(each) for each in drafts], np.int64)
            self._slots["position"][index[:certain]] += 1
            peaks, tokens, logprobs, drawn_from = self._process_and_sample(logits, rows, masks)
        self._last_tokens.index_copy_(0, device_slots[:certain], tokens[:certain])
        return SamplerOutput(download(tokens), download(peaks), logprobs, drawn_from)

    def advance(self, accepted: dict[int, list[int]]) -> None:
        """Move request slots past the tokens that their rows of drafts have gained."""
        slots, last = upload(np.array([[*accepted], [tokens[-1] for tokens in accepted.values()]]), self._device)
        self._last_tokens.index_copy_(0, slots, last)
        self._slots["position"][[*accepted]] += [len(tokens) for tokens in accepted.values()]
        self._penalties.count_accepted(accepted)

    def warm(self, logits: Callable[[int], Tensor], vocab_size: int) -> None:
        """Run every path, so that no request waits for a kernel to compile or load. `logits` makes that many rows."""
        anything, slots = b"\xff" * -(-vocab_size // 8), len(self._slots)
        plain, processed = (
            SamplingParams(max_new_tokens=2),
            msgspec.structs.replace(EVERY_OPTION, processed_logprobs=True),
        )
        for rows in sorted({slots, min(slots, 24), min(slots, 3), 1}, reverse=True):
            for kinds in ([plain], [EVERY_OPTION], [plain, EVERY_OPTION, processed]):
                text = [0]
                for slot in range(rows):
                    narrower = len(kinds) > 1 and slot == 1
                    self.start(slot, NewSequence(kinds[slot % len(kinds)], vocab_size - narrower, text, 1))
                for masked in (0, 0, 1, rows):
                    self.sample(logits(rows), list(range(rows)), dict.fromkeys(range(masked), anything))
                    text.append(0)
        for power in range(slots.bit_length()):  # torch keeps pinned blocks by powers of two
            self._upload_masks([anything] * 2**power, vocab_size)

    def _process_and_sample(
        self, logits: Tensor, rows: LogitRows, masks: dict[int, bytes] | None
    ) -> tuple[Tensor, Tensor, list[tuple[Mask, LogprobTensors]], SamplingMasks | None]:
        options = self._slots[rows.slots]
        x = logits.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        for processor in self._before:
            x = rows.change(x, processor.active[rows.slots], processor.apply)
        if masks:
            masked = np.zeros(len(x), np.bool_)
            masked[list(masks)] = True
            bits = self._upload_masks(list(masks.values()), x.shape[1])
            forbidden = ((bits[:, :, None] & self._bits) == 0).flatten(1)[:, : x.shape[1]]
            x = rows.change(x, masked, lambda x, _: x.masked_fill_(forbidden, -torch.inf))
        peaks, tokens = x.clamp_(max=torch.finfo(torch.float32).max).max(1)
        if options["random"].any():
            temperatures = rows.upload(options["temperature"].copy())
            x.sub_(peaks[:, None]).div_(temperatures[:, None]).nan_to_num_(0.0, neginf=-torch.inf)
            for processor in self._after:
                x = rows.change(x, processor.active[rows.slots], processor.apply)
            seeds = sampling.mix(torch.from_numpy(options["seed"].copy()))
            keys = sampling.mix(seeds + torch.from_numpy(rows.positions)).numpy()
            sampled = self._kernels.gumbel_argmax(x, rows.upload((keys | 1) * options["random"]))
            tokens = torch.where(peaks > -torch.inf, sampled, tokens)  # a broken row's token must still embed
        self._penalties.count_sampled(tokens, rows)
        logprobs = []
        for mask, source in ((options["raw_logprobs"], logits), (options["processed_logprobs"], x)):
            if mask.any():
                source, chosen = rows.select(source, mask), rows.select(tokens, mask)
                counts = options["top_logprobs"][mask].tolist()
                named = [self._named.get(slot, []) for slot in rows.slots[mask].tolist()]
                logprobs.append((mask, compute_logprobs(source, chosen, counts, self._deterministic, named)))
        if not (wanted := options["sampling_mask"]).any():
            return peaks, tokens, logprobs, None
        drawn = rows.select(x, wanted), rows.select(tokens, wanted)
        return (
            peaks,
            tokens,
            logprobs,
            compute_masks(*drawn, wanted, options["random"], self._bits, self._deterministic),
        )

    def _upload_masks(self, masks: list[bytes], width: int) -> Tensor:
        """[masks, at least width / 8] uint8."""
        size = -(-width // 8)
        joined = bytearray().join(mask[:size].ljust(size, b"\0") for mask in masks)
        return upload(np.frombuffer(joined, np.uint8).reshape(len(masks), size), self._device)
