"""The engine: commands in, one report a step out."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple, assert_never

import numpy as np
import torch
from torch import Tensor

from loramux.app.common.messages import (
    Cancel,
    Command,
    Drop,
    EngineOutputs,
    EngineRequest,
    EngineSettings,
    Failure,
    ForgetPixels,
    Load,
    Output,
    Pin,
    Pixels,
    Ready,
    Unpin,
)
from loramux.app.engine.pacing import Pacer
from loramux.app.engine.runner.batch_invariant import BatchInvariantRunner
from loramux.app.engine.runner.model_runner import ModelRunner
from loramux.app.engine.runner.pooler import Sums, add_up, sum_rows
from loramux.app.engine.sample.logprobs import LogprobTensors, compute_logprobs
from loramux.app.engine.sample.sampler import Sampler, SamplerOutput
from loramux.app.engine.scheduler.scheduler import WITHDRAWN, PromptRows, Scheduler, SchedulerOutput
from loramux.app.engine.sequence import Sequence
from loramux.app.engine.spec_decode.drafter import Drafter
from loramux.app.engine.structured_output.manager import StructuredOutputManager
from loramux.app.engine.transfer import upload

SCORED_ROWS = 256  # prompt rows whose logits exist at once
MASK_GRACE = 0.002  # seconds that masks get even when the device would have to wait for them


class Undrawn(NamedTuple):
    """A step's logits, while its grammars work out what may follow the tokens of the step before."""

    logits: Tensor
    seats: list[int]
    guessed: list[list[int]]
    guided: dict[int, Sequence]  # by row


@dataclass(slots=True)
class InFlightBatch:
    """A step that has been launched."""

    plan: SchedulerOutput
    prompt_scores: list[tuple[Sequence, LogprobTensors]]
    sums: Sums | None
    draw: SamplerOutput | None = None
    undrawn: Undrawn | None = None
    withdrawn: list[int] = field(default_factory=list)  # rows whose masks came too late
    done: Any = None  # an event, after the copies of its results


class EngineCore:
    def __init__(
        self, settings: EngineSettings, host: Tensor, overlap: bool | None = None, runner: ModelRunner | None = None
    ) -> None:
        """With `overlap`, each step is launched before the last one's results are read. That helps only a GPU."""
        self._deterministic, lone = settings.deterministic, settings.deterministic and settings.device == "cpu"
        self.runner = runner = runner or (BatchInvariantRunner if lone else ModelRunner)(settings, host)
        images = runner.multimodal.limits if runner.multimodal else None
        self.scheduler = Scheduler(settings, runner.budget, runner.pool, runner.config.short_context, images)
        self.structured_output = StructuredOutputManager(self.scheduler, settings.max_queue_wait)
        self.steps = 0
        self._sampler = Sampler(runner.last_tokens, runner.max_vocab_size, settings.deterministic)
        self._overlap = runner.device.type == "cuda" if overlap is None else overlap
        self._speculator = Drafter(settings, self.scheduler, self._overlap)
        self._event = torch.get_device_module(runner.device).Event
        self._flight: InFlightBatch | None = None
        self._pacer = Pacer()

    @property
    def busy(self) -> bool:
        return self.scheduler.busy or self._flight is not None

    def ready(self) -> Ready:
        runner, pages = self.runner, 1 + sum(dp_rank.total for dp_rank in self.scheduler.kv_caches)
        sight = runner.multimodal.sight if runner.multimodal else None
        return Ready(runner.max_context, pages, runner.pool.capacity, runner.max_vocab_size, sight)

    @torch.inference_mode()
    def warm(self) -> None:
        """Compile and load the kernels that follow the decoder."""
        runner = self.runner

        def logits(rows: int) -> Tensor:
            hidden = torch.ones(rows, runner.config.hidden, dtype=runner.dtype, device=runner.device)
            return runner.logits(hidden.index_select(0, upload(np.arange(rows), runner.device)), [None] * rows)

        if runner.multimodal:
            runner.multimodal.warm()
        self._sampler.warm(logits, runner.config.vocab_size)
        tokens = upload(np.zeros(SCORED_ROWS, np.int64), runner.device)
        compute_logprobs(logits(SCORED_ROWS), tokens, [1] * SCORED_ROWS, self._deterministic)
        for counts in ([1], [1, 2], [1, 40, 4000], [2] * 200):
            add_up(torch.ones(sum(counts), runner.config.hidden, dtype=runner.dtype, device=runner.device), counts)
        torch.get_device_module(runner.device).synchronize()

    @torch.inference_mode()
    def handle(self, command: Command) -> None:
        scheduler = self.scheduler
        match command:
            case EngineRequest():
                if failure := self._check(command):
                    for id in command.ids:
                        scheduler.outbox.add_last(Output(id, finish="error", failure=failure), None)
                else:
                    scheduler.submit(command, time.monotonic())
            case Cancel():
                scheduler.cancel(command.id)
            case Pin():
                scheduler.queue.pin(command, time.monotonic())
            case Unpin():
                scheduler.queue.unpin(command.key)
            case Drop():
                scheduler.queue.drop(command.key)
            case Pixels() | ForgetPixels():
                assert self.runner.multimodal
                self.runner.multimodal.handle(command)
            case _:
                assert_never(command)

    @torch.inference_mode()
    def step(self, meanwhile: Callable[[], None] = lambda: None) -> EngineOutputs:
        """Launch the next step, then finish the one before it. `meanwhile` is called while the device is busy.

        While guesses pay, each step is finished before the next is planned.
        """
        pool, scheduler, structured_output, speculator = (
            self.runner.pool,
            self.scheduler,
            self.structured_output,
            self._speculator,
        )
        queued, deadline = len(scheduler.queue), self._pacer.deadline()

        def time_to_plan() -> bool:
            return len(scheduler.queue) > queued or time.perf_counter() > deadline

        idle = self._draw_guided(self._flight, meanwhile, deadline)
        idle += self._wait(self._flight, meanwhile, time_to_plan)
        if structured_output.sequences:
            structured_output.receive()
        add_guesses = speculator.add_to if speculator.guesses else None
        plan = SchedulerOutput(0) if speculator.pays and self._flight else scheduler.plan(time.monotonic(), add_guesses)
        structured_output.start(plan.started)
        flight = self._launch(plan) if plan.spans or plan.images else None
        if overlapped := self._overlap and not speculator.guesses:
            flight, self._flight = self._flight, flight
        else:
            self._draw_guided(flight, meanwhile, None)
        idle += self._wait(flight, meanwhile, lambda: False)
        if flight is not None:
            self._finish(flight)
            if overlapped and plan.spans and not (plan.prefills or plan.images):
                self._pacer.record(idle)
        elif structured_output.sequences and not (plan.spans or plan.images):
            structured_output.receive(wait_ms=1)  # with nothing to run, leave the processor to the grammars
        outputs = scheduler.outbox.take()
        speculator.choose(in_flight=self._flight is not None)
        if structured_output.sequences:
            structured_output.follow(outputs, speculator.guesses)
        waiting, totals = len(scheduler.queue) + len(scheduler.preempted), (self.steps, speculator.guessed)
        load = Load(waiting, len(scheduler.running), scheduler.used_pages, pool.used, scheduler.preemptions, *totals)
        return EngineOutputs(outputs, load, *pool.take_changes())

    def _wait(self, flight: InFlightBatch | None, meanwhile: Callable[[], None], enough: Callable[[], bool]) -> float:
        """The host's only wait for the device. Commands and adapter copies go on during it. Returns its seconds."""
        started = time.perf_counter()
        while flight is not None and not (enough() or flight.done.query()):
            meanwhile()
            self.runner.pool.advance()
        self.runner.pool.advance()
        return time.perf_counter() - started

    def _launch(self, plan: SchedulerOutput) -> InFlightBatch:
        runner, images = self.runner, plan.images
        if runner.multimodal:
            runner.multimodal.seated = {
                each.request_slot: each.images for each in self.scheduler.running.values() if each.images
            }
            if finished := runner.multimodal.encode(images, runner.pool):
                self.scheduler.encoder_cache.finish(finished)
        flight = self._run_decoder(plan) if plan.spans else InFlightBatch(plan, [], None)
        flight.done = done = self._event()
        done.record()
        used = [span.adapter for span in plan.spans] + [view.adapter for view in (*images.whole, images.piece) if view]
        runner.pool.mark_used({key for key in used if key is not None}, done)
        return flight

    def _run_decoder(self, plan: SchedulerOutput) -> InFlightBatch:
        runner = self.runner
        hidden = runner.run(plan.spans)
        prompt_scores = [(rows.sequence, scores) for rows in plan.prompts for scores in self._score(hidden, rows)]
        flight = InFlightBatch(plan, prompt_scores, sum_rows(runner, hidden, plan.pooled) if plan.pooled else None)
        if plan.drawing:
            for each in plan.fresh:
                self._sampler.start(each.request_slot, each.sampling, each.vocab_size, each.tokens, each.prompt_length)
            if len(plan.rows) < plan.wanted:
                hidden = hidden.index_select(0, upload(np.array(plan.rows), runner.device))
            adapters = [each.key if each.computed > each.adapter_start else None for each in plan.drawing]
            seats, guessed = [each.request_slot for each in plan.drawing], []
            for guess in plan.guesses.values():
                each, count = guess.sequence, len(guess.tokens)
                adapters += each.adapters_at(range(each.computed, each.computed + count))
                seats += [each.request_slot] * count
                guessed += [guess.tokens[:end] for end in range(1, count + 1)]
            logits, following = runner.logits(hidden, adapters), self.structured_output.sequences
            if following and (guided := {row: each for row, each in enumerate(plan.drawing) if each.id in following}):
                flight.undrawn = Undrawn(logits, seats, guessed, guided)
            else:
                flight.draw = self._sampler.sample(logits, seats, guessed=guessed)
        return flight

    def _draw_guided(
        self, flight: InFlightBatch | None, meanwhile: Callable[[], None], deadline: float | None
    ) -> float:
        """Sample a step that has grammars, whose masks are made while its decoder runs. Returns the seconds waited.

        A row whose mask misses the deadline, or without one the decoder's end, is withdrawn, and the others go on.
        """
        if flight is None or flight.undrawn is None:
            return 0.0
        (logits, seats, guessed, guided), structured_output, flight.undrawn = (
            flight.undrawn,
            self.structured_output,
            None,
        )
        started, until = time.perf_counter(), max(deadline or 0, structured_output.asked + MASK_GRACE)
        sequences = [*guided.values()]
        structured_output.receive()
        while not structured_output.ready(sequences):
            if time.perf_counter() >= until and (deadline is not None or flight.done.query()):
                break
            meanwhile()
            self.runner.pool.advance()
            structured_output.receive()
        waited, masks = time.perf_counter() - started, {}
        for row, sequence in guided.items():
            if sequence.ended:
                continue
            guess = flight.plan.guesses.get(row)
            if sequence.id in structured_output.masks:
                masks[row], *ahead = structured_output.masks.pop(sequence.id)
                if guess:
                    del guess.tokens[len(ahead) :]  # the grammar rules those out
                    masks.update(enumerate(ahead[: len(guess.tokens)], guess.row))
            else:
                self.scheduler.withdraw(sequence)
                flight.withdrawn.append(row)
                if guess:
                    self._speculator.shorten(sequence)
        flight.draw = self._sampler.sample(logits, seats, dict(sorted(masks.items())), guessed)
        flight.done = self._event()
        flight.done.record()
        return waited

    def _score(self, hidden: Tensor, rows: PromptRows) -> list[LogprobTensors]:
        sequence, scores = rows.sequence, []
        for skipped in range(0, len(rows.positions), SCORED_ROWS):
            positions, row = rows.positions[skipped : skipped + SCORED_ROWS], rows.row + skipped
            adapters = sequence.adapters_at(positions)
            logits = self.runner.logits(hidden[row : row + len(positions)], adapters)[:, : sequence.vocab_size]
            following = np.array(sequence.tokens[positions.start + 1 : positions.stop + 1], np.int64)
            counts = [sequence.sampling.top_logprobs] * len(positions)
            scores.append(compute_logprobs(logits, upload(following, self.runner.device), counts, self._deterministic))
        return scores

    def _finish(self, flight: InFlightBatch) -> None:
        for sequence, scores in flight.prompt_scores:
            assert sequence.request.scores is not None
            sequence.request.scores += scores.read()
        drawn, by_row = flight.draw.read() if flight.draw else ([], {})
        for row in (row for row, each in by_row.items() if math.isnan(each.logprob)):  # an infinite logit can be drawn
            drawn[row] = -1
        for row in flight.withdrawn:
            drawn[row] = WITHDRAWN
        if flight.sums:
            flight.sums.add_to_sequences()
        self.scheduler.accept(flight.plan, drawn, by_row)
        guesses = flight.plan.guesses.values()
        if gained := {
            each.sequence.request_slot: each.gained for each in guesses if each.gained and not each.sequence.ended
        }:
            self._sampler.advance(gained)
        self.steps += 1

    def _check(self, request: EngineRequest) -> Failure | None:
        """The API has checked these too, but an index out of range on the device would end every request."""
        ids, runner = request.input_ids, self.runner
        if runner.config.headless and not request.pooling:
            detail = "This model was saved without a head, so it only gives embeddings. Use /v1/embeddings."
            return Failure("not_supported", detail)
        if not 0 < len(ids) <= runner.max_context - (request.sampling.max_new_tokens > 0):
            detail = f"The prompt has {len(ids)} tokens. With the reply, it must have 1 to {runner.max_context}."
            return Failure("prompt_too_long" if ids else "empty_prompt", detail)
        vocab_size = min(request.vocab_size, runner.max_vocab_size if request.adapter else runner.config.vocab_size)
        if min(ids) < 0 or max(ids) >= vocab_size:
            return Failure("invalid_token", f"Token ids must be from 0 to {vocab_size - 1}.")
        if (vision := runner.config.vision) and not request.images and (vision.token,) * 2 in pairwise(ids):
            detail = "The prompt has an image's tokens, which do not carry the image. Send it in `messages`."
            return Failure("invalid_request", detail)
        return None
