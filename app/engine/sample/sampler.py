"""From logits to tokens, without waiting for the device.

The order is transformers': biases and bans, penalties, the grammar's mask, temperature, top-k, top-p, min-p. A
sequence's state lives in its seat, because the host has not seen its last token when the next step is launched.
"""

from array import array
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from loramux.app.common.messages import Logprob
from loramux.app.common.sampling_params import SamplingParams, TokenRules
from loramux.app.engine.sample.logprobs import LogprobTensors, compute_logprobs
from loramux.app.engine.sample.token_rules import ANY, HUGE, Rules, load_rules
from loramux.app.engine.transfer import download, upload
from loramux.kernels.sampling import reference as sampling

SEAT = np.dtype(
    [
        ("seed", np.int64),
        ("position", np.int64),  # of the next token
        ("may_stop_at", np.int64),  # the position at which its stop tokens are allowed again, or -1
        ("vocab_size", np.int64),
        ("top_logprobs", np.int64),
        ("top_k", np.int32),  # 0: off
        ("top_p", np.float32),
        ("log_min_p", np.float32),
        ("temperature", np.float32),
        ("penalties", np.float32, 3),  # repetition, presence, frequency
        ("biased", np.bool_),
        ("follows_text", np.bool_),  # its rules depend on its tokens
        ("penalized", np.bool_),
        ("random", np.bool_),
        ("raw_scores", np.bool_),
        ("processed_scores", np.bool_),
    ],
    align=True,
)
Mask = NDArray[np.bool_]
Guessed = Sequence[Sequence[int]]


class SamplerOutput(NamedTuple):
    """Host tensors, to be read once their step has finished."""

    tokens: Tensor
    peaks: Tensor  # each row's largest logit
    scores: list[tuple[Mask, LogprobTensors]]

    def read(self) -> tuple[list[int], dict[int, Logprob]]:
        """Each row's token, or -1 where its logits were NaN or left no choice, and the scores by row."""
        tokens = np.where(self.peaks.float().numpy() > -np.inf, self.tokens.numpy(), -1).tolist()
        by_row: dict[int, Logprob] = {}
        for mask, scores in self.scores:
            by_row.update(zip(np.flatnonzero(mask).tolist(), scores.read(), strict=True))
        return tokens, by_row


class Sampler:
    def __init__(self, last_tokens: Tensor, max_vocab_size: int, deterministic: bool = False) -> None:
        """last_tokens [seats] int64 receives each token that is drawn."""
        self._last_tokens = last_tokens
        self._device = last_tokens.device
        self._kernels: Any = sampling
        if self._device.type == "cuda":
            from loramux.kernels.sampling import cuda as sampling_cuda

            self._kernels = sampling_cuda
        self._score = partial(compute_logprobs, deterministic=deterministic)
        self._keep_top_p = sampling.keep_top_p if deterministic else self._kernels.keep_top_p
        shape = len(last_tokens), max_vocab_size
        self._bias = torch.empty(shape, dtype=torch.float32, device=self._device)
        # Twice the times that a token was generated, plus one if the prompt has it.
        self._seen = torch.empty(shape, dtype=torch.int32, device=self._device)
        self._seats = np.zeros(len(last_tokens), SEAT)
        self._plain = np.zeros(len(last_tokens), np.bool_)  # greedy, with nothing added and no scores
        self._bits = upload(1 << np.arange(8, dtype=np.uint8), self._device)
        self._settings: dict[int, SamplingParams] = {}
        self._texts: dict[int, tuple[Rules, Sequence[int], int]] = {}  # with the tokens and the prompt's length
        self._uploaded: tuple[list[int], Tensor] = [], last_tokens[:0]

    def start(
        self, seat: int, settings: SamplingParams, vocab_size: int, tokens: Sequence[int], prompt_length: int
    ) -> None:
        """Give a seat to a sequence. `tokens` is its prompt and, after a preemption, what it has generated.

        The caller goes on adding the drawn tokens to `tokens`, and may be one behind.
        """
        rules = load_rules(settings.rules) if settings.rules else None
        self._texts.pop(seat, None)
        if rules and rules.depends_on_text:
            self._texts[seat] = rules, tokens, prompt_length
        may_stop_at = prompt_length + min(settings.min_new_tokens, 2**31)
        bans_stops = bool(settings.stop_token_ids) and len(tokens) < may_stop_at
        biased = bans_stops or bool(settings.logit_bias or (rules and rules.has_constant_bias))
        penalties = (
            min(max(settings.repetition_penalty, 1 / HUGE), HUGE),
            *(
                min(max(each, -(HUGE**0.5)), HUGE**0.5)
                for each in (settings.presence_penalty, settings.frequency_penalty)
            ),
        )
        penalized = penalties != (1, 0, 0)
        random = settings.temperature > 0
        scored = settings.logprobs or settings.top_logprobs > 0
        self._seats[seat] = (
            settings.seed,
            len(tokens),
            may_stop_at if bans_stops else -1,
            vocab_size,
            settings.top_logprobs,
            settings.top_k if random and 0 < settings.top_k < vocab_size else 0,
            max(settings.top_p, 1 / HUGE) if random else 1,
            np.log(settings.min_p) if random and settings.min_p > 0 else -np.inf,
            min(max(settings.temperature, 1 / HUGE), HUGE) if random else 1,
            penalties,
            biased,
            seat in self._texts,
            penalized,
            random,
            scored and not settings.processed_logprobs,
            scored and settings.processed_logprobs,
        )
        self._plain[seat] = not (biased or seat in self._texts or penalized or random or scored)
        self._settings[seat] = settings
        if biased:
            self._set_bias(seat, bans_stops)
        if penalized:
            ids = np.asarray(tokens, np.int64)
            seen = 2 * np.bincount(ids[prompt_length:], minlength=self._seen.shape[1]).astype(np.int32)
            seen[ids[:prompt_length]] |= 1
            self._seen[seat] = upload(seen, self._device)

    def sample(
        self, logits: Tensor, seats: list[int], masks: dict[int, bytes] | None = None, guessed: Guessed = ()
    ) -> SamplerOutput:
        """logits [rows, width], which this may overwrite; one seat for each row.

        `masks` has, for some rows in rising order, one bit for each token, lowest first: whether it may be drawn.
        The last rows may follow guesses. `guessed` has for each of those the tokens that its seat is to take as
        generated. Such a row changes nothing in the seat: `advance` does, once the guesses have proved right.
        """
        index = np.array(seats)
        if seats != self._uploaded[0]:
            self._uploaded = seats, upload(index, self._device)
        sizes = self._seats["vocab_size"][index]
        logits = logits[:, : sizes.max()]
        if (narrowest := sizes.min()) < logits.shape[1]:
            columns = torch.arange(narrowest, logits.shape[1], device=self._device)
            logits[:, narrowest:].masked_fill_(columns >= self._upload(sizes)[:, None], -torch.inf)
        scores: list[tuple[Mask, LogprobTensors]] = []
        if not masks and self._plain[index].all():
            peaks, tokens = logits.max(1)
        else:
            peaks, tokens, scores = self._sample_all_kinds(logits, index, self._uploaded[1], masks, guessed)
        if guessed:
            self._last_tokens.index_copy_(0, self._uploaded[1][: -len(guessed)], tokens[: -len(guessed)])
        else:
            self._last_tokens.index_copy_(0, self._uploaded[1], tokens)
        return SamplerOutput(download(tokens), download(peaks), scores)

    def advance(self, gained: dict[int, list[int]]) -> None:
        """Move seats past the tokens that their rows of guesses drew."""
        seats, last = upload(np.array([[*gained], [tokens[-1] for tokens in gained.values()]]), self._device)
        self._last_tokens.index_copy_(0, seats, last)
        self._seats["position"][[*gained]] += [len(tokens) for tokens in gained.values()]
        penalized = self._seats["penalized"]
        self._count(self._seen, {seat: tokens for seat, tokens in gained.items() if penalized[seat]}.items())

    def warm(self, logits: Callable[[int], Tensor], vocab_size: int) -> None:
        """Run every path, so that no request waits for a kernel to compile or load. `logits` makes that many rows."""
        everything: dict[str, Any] = {
            "min_new_tokens": 1,
            "stop_token_ids": [0],
            "logit_bias": {1: 1.0},
            "rules": msgspec.msgpack.encode(TokenRules(suppressed_first=[2])),
            "repetition_penalty": 1.1,
            "temperature": 0.7,
            "top_k": 5,
            "top_p": 0.9,
            "min_p": 0.1,
            "top_logprobs": 20,
        }
        anything = b"\xff" * -(-vocab_size // 8)
        plain, raw = SamplingParams(max_new_tokens=2), SamplingParams(max_new_tokens=2, **everything)
        processed = SamplingParams(max_new_tokens=2, processed_logprobs=True, **everything)
        for rows in sorted({len(self._seats), min(len(self._seats), 24), min(len(self._seats), 3), 1}, reverse=True):
            for kinds in ([plain], [raw], [plain, raw, processed]):
                for seat in range(rows):
                    narrower = len(kinds) > 1 and seat == 1
                    self.start(seat, kinds[seat % len(kinds)], vocab_size - narrower, [0], 1)
                for masked in (0, 0, 1, rows):
                    self.sample(logits(rows), list(range(rows)), dict.fromkeys(range(masked), anything))
        for power in range(len(self._seats).bit_length()):  # torch keeps pinned blocks by powers of two
            self._upload_masks([anything] * 2**power, vocab_size)

    def _sample_all_kinds(
        self, logits: Tensor, index: NDArray[np.int64], seats: Tensor, masks: dict[int, bytes] | None, guessed: Guessed
    ) -> tuple[Tensor, Tensor, list[tuple[Mask, LogprobTensors]]]:
        rows, width = self._seats[index], logits.shape[1]
        certain = len(rows) - len(guessed)
        self._seats["position"][index[:certain]] += 1
        if guessed:
            rows["position"][certain:] += [len(tokens) for tokens in guessed]
        for seat in index[rows["position"] == rows["may_stop_at"]].tolist():
            self._set_bias(seat, bans_stops=False)

        def add_bias(x: Tensor, mask: Mask) -> Tensor:
            return x.add_(self._bias[:, :width].index_select(0, self._select(seats, mask)))

        def penalize(x: Tensor, mask: Mask) -> Tensor:
            seen = self._seen[:, :width].index_select(0, self._select(seats, mask))
            self._count(seen, enumerate(compress(guessed, mask[certain:]), int(mask[:certain].sum())))
            repetition, presence, frequency = self._upload(rows["penalties"][mask])[:, :, None].unbind(1)
            x = torch.where(seen > 0, torch.where(x > 0, x / repetition, x * repetition), x)
            counts = seen >> 1
            return x.sub_(counts * frequency).sub_((counts > 0) * presence)

        x = logits.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        x = self._change(x, rows["biased"], add_bias)
        if rows["follows_text"].any():
            self._apply_rules(x, rows, index, guessed)
        x = self._change(x, rows["penalized"], penalize)
        if masks:
            guided = np.zeros(len(rows), np.bool_)
            guided[list(masks)] = True
            bits = self._upload_masks(list(masks.values()), width)
            forbidden = ((bits[:, :, None] & self._bits) == 0).flatten(1)[:, :width]
            x = self._change(x, guided, lambda x, _: x.masked_fill_(forbidden, -torch.inf))
        peaks, tokens = x.clamp_(max=torch.finfo(torch.float32).max).max(1)
        if rows["random"].any():
            x = self._filter(x.sub_(peaks[:, None]), rows)
            keys = sampling.mix(
                sampling.mix(torch.from_numpy(rows["seed"].copy())) + torch.from_numpy(rows["position"].copy())
            )
            drawn = self._kernels.gumbel_argmax(x, self._upload((keys.numpy() | 1) * rows["random"]))
            tokens = torch.where(peaks > -torch.inf, drawn, tokens)  # a broken row's token must still embed
        if (mask := rows["penalized"][:certain]).any():
            _count_at(self._seen, self._select((seats * self._seen.shape[1] + tokens)[:certain], mask))
        counts = rows["top_logprobs"]
        scores = [
            (mask, self._score(self._select(source, mask), self._select(tokens, mask), counts[mask].tolist()))
            for mask, source in ((rows["raw_scores"], logits), (rows["processed_scores"], x))
            if mask.any()
        ]
        return peaks, tokens, scores

    def _apply_rules(self, x: Tensor, rows: NDArray[np.void], index: NDArray[np.int64], guessed: Guessed) -> None:
        """Add the biases and bans that depend on each row's text."""
        certain, ruled, found = len(rows) - len(guessed), np.flatnonzero(rows["follows_text"]), []
        for row in ruled.tolist():
            rules, known, prompt_length = self._texts[index[row]]
            if row >= certain:
                known = array("i", known) + array("i", guessed[row - certain])
            found.append(rules.changes(known, int(rows["position"][row]), prompt_length))
        changes, row_of = np.concatenate(found), np.repeat(ruled, [len(each) for each in found])
        if (within := changes["token"] < x.shape[1]).any():
            changes, row_of = changes[within], row_of[within]
            places, seats, after = self._upload(
                np.stack([row_of * x.shape[1] + changes["token"], index[row_of], changes["after"]])
            )
            other = (after != ANY) & (after != self._last_tokens.index_select(0, seats))
            x.view(-1).index_add_(0, places, self._upload(changes["bias"]).masked_fill_(other, 0))

    def _filter(self, x: Tensor, rows: NDArray[np.void]) -> Tensor:
        """x [rows, width] has 0 as each row's largest, or else is broken."""

        def top_k(x: Tensor, mask: Mask) -> Tensor:
            return self._kernels.keep_top_k(x, self._upload(rows["top_k"][mask]))  # type: ignore[no-any-return]

        def top_p(x: Tensor, mask: Mask) -> Tensor:
            return self._keep_top_p(x, self._upload(rows["top_p"][mask]))

        def min_p(x: Tensor, mask: Mask) -> Tensor:
            return x.masked_fill_(x < self._upload(rows["log_min_p"][mask])[:, None], -torch.inf)

        x.div_(self._upload(rows["temperature"])[:, None]).nan_to_num_(0.0, neginf=-torch.inf)
        x = self._change(x, (rows["top_k"] > 0) & (rows["top_k"] < x.shape[1]), top_k)
        x = self._change(x, rows["top_p"] < 1, top_p)
        return self._change(x, rows["log_min_p"] > -np.inf, min_p)

    def _count(self, seen: Tensor, generated: Iterable[tuple[int, Sequence[int]]]) -> None:
        """Add tokens that the host knows to rows of `seen`."""
        if places := [row * seen.shape[1] + token for row, tokens in generated for token in tokens]:
            _count_at(seen, upload(np.array(places), self._device))

    def _upload_masks(self, masks: list[bytes], width: int) -> Tensor:
        """[masks, at least width / 8] uint8."""
        size = -(-width // 8)
        joined = bytearray().join(mask[:size].ljust(size, b"\0") for mask in masks)
        return upload(np.frombuffer(joined, np.uint8).reshape(len(masks), size), self._device)

    def _set_bias(self, seat: int, bans_stops: bool) -> None:
        settings = self._settings[seat]
        bias = np.zeros(self._bias.shape[1], np.float32)
        ids = [id for id in settings.logit_bias if 0 <= id < len(bias)]
        bias[ids] = np.clip([settings.logit_bias[id] for id in ids], -HUGE, HUGE)
        if rules := load_rules(settings.rules) if settings.rules else None:
            rules.add_constant_bias(bias)
        if bans_stops:
            bias[[id for id in settings.stop_token_ids if 0 <= id < len(bias)]] = -np.inf
        self._bias[seat] = upload(bias, self._device)
        self._seats["biased"][seat] = bans_stops or bool(ids or (rules and rules.has_constant_bias))

    def _change(self, x: Tensor, mask: Mask, change: Callable[[Tensor, Mask], Tensor]) -> Tensor:
        """Apply `change` to the rows in `mask`. The others cost nothing."""
        if not mask.any():
            return x
        if mask.all():
            return change(x, mask)
        rows = self._upload(np.flatnonzero(mask))
        return x.index_copy_(0, rows, change(x.index_select(0, rows), mask))

    def _select(self, x: Tensor, mask: Mask) -> Tensor:
        return x if mask.all() else x.index_select(0, self._upload(np.flatnonzero(mask)))

    def _upload(self, values: NDArray[Any]) -> Tensor:
        return upload(values.copy(), self._device)  # a record's fields are strided


def _count_at(seen: Tensor, places: Tensor) -> None:
    seen.view(-1).index_add_(0, places, torch.full_like(places, 2, dtype=torch.int32))
