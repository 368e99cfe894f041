"""The executor: launches a `SchedulerOutput` on the device, and reads its result. Nothing here waits for a step."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from loramux.app.engine.kv_cache.copies import PageCopies
from loramux.app.engine.kv_cache.routed_experts import RoutedExpertsCache, RoutedPages
from loramux.app.engine.runner.model_runner import ModelRunner
from loramux.app.engine.runner.pooler import Pooler
from loramux.app.engine.runner.router_recorder import RecordedRows
from loramux.app.engine.runner.segments import HiddenStates, head_segments
from loramux.app.engine.runner.timed_event import timed_event
from loramux.app.engine.sample.logprobs import LogprobTensors, compute_logprobs
from loramux.app.engine.sample.rows import NewSequence
from loramux.app.engine.sample.sampler import Sampler, SamplerOutput
from loramux.app.engine.scheduler.encoder_cache import ImageKey
from loramux.app.engine.scheduler.interface import NO_TOKEN, UNMASKED, PromptRows, SchedulerOutput, StepResult
from loramux.app.engine.spec_decode.drafter import Guessing
from loramux.app.engine.spec_decode.guesser import Guesses
from loramux.app.engine.spec_decode.verifier import Verifier
from loramux.app.engine.transfer import upload

SCORED_ROWS = range(32, 256)  # prompt rows whose logits exist at once: as many as may decode, within these bounds


@dataclass(slots=True)
class InFlightBatch:
    """A step that has been launched. Its host tensors may be read once `done` has passed."""

    output: SchedulerOutput
    started: Any  # an event, before its first kernel
    done: Any  # an event, after all that has been launched of it so far
    encoded: ImageKey | None = None  # a large image whose last piece it has
    prompt_logprobs: list[list[LogprobTensors]] = field(default_factory=list)
    pooled: list[Tensor] = field(default_factory=list)
    logits: Tensor | None = None  # on the device, until they are sampled
    request_slots: list[int] = field(default_factory=list)  # of their rows
    samples: SamplerOutput | None = None
    unmasked: list[int] = field(default_factory=list)  # rows that lacked their grammars' masks
    guessing: Guessing | None = None  # what is to be guessed after its samples
    guesses: Guesses | None = None
    recorded: list[RecordedRows] = field(default_factory=list)  # the routers' choices
    copied: list[PageCopies] = field(default_factory=list)  # since the step before, for those to follow
    routed: dict[int, RoutedPages] = field(default_factory=dict)  # for the sequences that ask for those, by their ids


class Executor:
    """Joins the model runner, the pooler and the sampler. A step is `execute`, `sample`, and at last `result`."""

    def __init__(self, runner: ModelRunner, deterministic: bool, verifier: Verifier | None = None) -> None:
        self._runner, self._deterministic = runner, deterministic
        self.routed: RoutedExpertsCache | None = None  # set once the number of pages is known
        self._scored_rows = min(max(len(runner.last_tokens), SCORED_ROWS.start), SCORED_ROWS.stop)
        self._sampler = Sampler(runner.last_tokens, runner.max_vocab_size, deterministic)
        self._verifier = verifier
        self.holds_pages = False  # no page may move, as a draft head is still to write to those of the last step
        self._copied: list[PageCopies] = []
        self._pooler = Pooler(runner, deterministic)

    def execute(self, output: SchedulerOutput) -> InFlightBatch | None:
        """Launch a step as far as its logits. None if the model has nothing to run."""
        runner, images = self._runner, output.images
        runner.pool.apply(output.adapter_ops)
        if runner.copier and output.copies:
            runner.copier.submit(output.copies)
            self._copied += output.copies
        if not output:
            return None
        batch = InFlightBatch(output, timed_event(runner.device), timed_event(runner.device))
        batch.copied, self._copied = self._copied, []
        users = (*output.spans, *images.whole, images.piece)
        adapters = {each.adapter for each in users if each and each.adapter}
        runner.pool.acquire(adapters, batch.done)
        batch.started.record()
        batch.encoded = runner.encode(images)
        if output.spans:
            hidden = HiddenStates(runner.run(output.spans), head_segments(output.spans, runner.pool, adapters))
            if self.routed and runner.recorder:
                asking = (each for each in (*output.sampled, *output.complete) if each.routed_from is not None)
                batch.routed = {each.id: self.routed.view(each.dp_rank, each.pages) for each in asking}
                batch.recorded = runner.recorder.take()
            batch.prompt_logprobs = [self._score(hidden, part) for part in output.scored]
            if output.pooled:
                batch.pooled = self._pooler.pool(hidden, output.pooled)
            if output.sampled:
                batch.request_slots = self._prepare_sampler(output)
                batch.logits = runner.logits(hidden.select(output.sample_rows))
                self.holds_pages = runner.head is not None
            elif runner.head:
                runner.head.follow(output, None)
        batch.done.record()
        return batch

    def sample(self, batch: InFlightBatch, masks: dict[int, bytes | None]) -> None:
        """`masks` has the rows that follow grammars, with None for each whose mask is missing."""
        assert batch.logits is not None
        drafts = [each.tokens[: n + 1] for each in batch.output.drafts.values() for n in range(each.rows)]
        batch.unmasked = [row for row, mask in masks.items() if mask is None]
        present = {row: mask for row, mask in sorted(masks.items()) if mask is not None}
        batch.samples, batch.logits = self._sampler.sample(batch.logits, batch.request_slots, present, drafts), None
        if head := self._runner.head:
            head.follow(batch.output, batch.samples.drawn)
            self.holds_pages = False
        if self._verifier and batch.guessing:
            drawn, unmasked = batch.samples.drawn, set(batch.unmasked)
            batch.guesses = self._verifier.run(batch.output, batch.request_slots, drawn, unmasked, batch.guessing)
        batch.done.record()

    def accept(self, accepted: dict[int, list[int]]) -> None:
        """Tell the sampler what the last step's drafts have gained, by request slot, before it samples the next."""
        if accepted:
            self._sampler.advance(accepted)

    def result(self, batch: InFlightBatch) -> StepResult:
        tokens, logprobs = batch.samples.read() if batch.samples else ([], {})
        for row, each in logprobs.items():
            if math.isnan(each.logprob):  # an infinite logit can be sampled
                tokens[row] = NO_TOKEN
        for row in batch.unmasked:
            tokens[row] = UNMASKED
        prompt_logprobs = [[each for piece in pieces for each in piece.read()] for pieces in batch.prompt_logprobs]
        pooled = [each.numpy() for each in batch.pooled]
        if self.routed:
            self.routed.follow(batch.copied)
            for spans, chosen in batch.recorded:
                self.routed.write(spans, chosen.numpy())
        seconds = batch.started.elapsed_time(batch.done) / 1e3
        return StepResult(batch.output, tokens, logprobs, prompt_logprobs, pooled, batch.routed, seconds)

    @torch.inference_mode()
    def warm(self) -> None:
        """Compile and load the kernels that run outside the decoder."""
        runner = self._runner

        def ones(rows: int) -> Tensor:
            return torch.ones(rows, runner.config.hidden, dtype=runner.dtype, device=runner.device)

        def logits(rows: int) -> Tensor:
            return runner.logits(HiddenStates(ones(rows + 1)).select(range(rows)))

        if runner.multimodal:
            runner.multimodal.warm()
        self._sampler.warm(logits, runner.config.vocab_size)
        tokens = upload(np.zeros(self._scored_rows, np.int64), runner.device)
        compute_logprobs(logits(self._scored_rows), tokens, [1] * self._scored_rows, self._deterministic)
        self._pooler.warm()
        if self._verifier:
            self._verifier.warm()
        torch.get_device_module(runner.device).synchronize()

    def _prepare_sampler(self, output: SchedulerOutput) -> list[int]:
        """Returns the request slot of each row that is to be sampled."""
        for each in output.prefilled:
            new = NewSequence(each.sampling, each.prompt.vocab_size, each.tokens, each.prompt_length)
            self._sampler.start(each.request_slot, new)
        slots = [each.request_slot for each in output.sampled]
        return slots + [slots[row] for row, draft in output.drafts.items() for _ in range(draft.rows)]

    def _score(self, hidden: HiddenStates, part: PromptRows) -> list[LogprobTensors]:
        runner, sequence, pieces = self._runner, part.sequence, []
        for at in range(0, len(part.rows), self._scored_rows):
            rows, positions = (each[at : at + self._scored_rows] for each in (part.rows, part.positions))
            logits = runner.logits(hidden.select(rows))[:, : sequence.prompt.vocab_size]
            following = np.array(sequence.tokens[positions.start + 1 : positions.stop + 1], np.int64)
            counts = [sequence.sampling.top_logprobs] * len(rows)
            named = [sequence.sampling.named_in_prompt(position + 1, sequence.prompt_length) for position in positions]
            pieces.append(
                compute_logprobs(logits, upload(following, runner.device), counts, self._deterministic, named)
            )
        return pieces
