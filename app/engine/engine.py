"""The engine: commands in, one report a step out."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple, assert_never

import numpy as np
import torch
from torch import Tensor

from loramux.app.engine.pacing import Pacer
from loramux.app.engine.runner import Runner
from loramux.app.engine.sampler import Draw, Sampler
from loramux.app.engine.scheduler import Plan, PromptRows, Scheduler
from loramux.app.engine.scores import Scores, score
from loramux.app.engine.sequence import Sequence
from loramux.app.engine.transfer import upload
from loramux.app.messages import (
    Cancel,
    Command,
    Drop,
    EngineSettings,
    Failure,
    Load,
    Output,
    Pin,
    Report,
    Submit,
    Unpin,
)

SCORED_ROWS = 256  # prompt rows whose logits exist at once


class Flight(NamedTuple):
    """A step that has been launched."""

    plan: Plan
    prompt_scores: list[tuple[Sequence, Scores]]
    draw: Draw | None
    done: Any  # an event, after the copies of its results


class Engine:
    def __init__(self, settings: EngineSettings, host: Tensor, overlap: bool | None = None) -> None:
        """With `overlap`, each step is launched before the last one's results are read. That helps only a GPU."""
        self.runner = runner = Runner(settings, host)
        self.scheduler = Scheduler(settings, runner.pages, runner.max_context, runner.pool, runner.config.short_context)
        self.steps = 0
        self._sampler = Sampler(runner.last_tokens, runner.max_vocab_size)
        self._overlap = runner.device.type == "cuda" if overlap is None else overlap
        self._event = torch.get_device_module(runner.device).Event
        self._flight: Flight | None = None
        self._pacer = Pacer()

    @property
    def busy(self) -> bool:
        return self.scheduler.busy or self._flight is not None

    @torch.inference_mode()
    def warm(self) -> None:
        """Compile and load the kernels that follow the decoder."""
        runner = self.runner

        def logits(rows: int) -> Tensor:
            hidden = torch.ones(rows, runner.config.hidden, dtype=runner.dtype, device=runner.device)
            return runner.logits(hidden.index_select(0, upload(np.arange(rows), runner.device)), [None] * rows)

        self._sampler.warm(logits, runner.config.vocab_size)
        score(logits(SCORED_ROWS), upload(np.zeros(SCORED_ROWS, np.int64), runner.device), [1] * SCORED_ROWS)
        torch.get_device_module(runner.device).synchronize()

    @torch.inference_mode()
    def handle(self, command: Command) -> None:
        scheduler = self.scheduler
        match command:
            case Submit():
                if failure := self._check(command):
                    scheduler.outbox.add_last(Output(command.id, finish="error", failure=failure), None)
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
            case _:
                assert_never(command)

    @torch.inference_mode()
    def step(self, meanwhile: Callable[[], None] = lambda: None) -> Report:
        """Launch the next step, then finish the one before it. `meanwhile` is called while the device is busy."""
        pool, scheduler = self.runner.pool, self.scheduler
        queued, deadline = len(scheduler.queue), self._pacer.deadline()

        def time_to_plan() -> bool:
            return len(scheduler.queue) > queued or time.perf_counter() > deadline

        idle = self._wait(self._flight, meanwhile, time_to_plan)
        plan = scheduler.plan(time.monotonic())
        flight = self._launch(plan) if plan.spans else None
        if self._overlap:
            flight, self._flight = self._flight, flight
        idle += self._wait(flight, meanwhile, lambda: False)
        if flight is not None:
            self._finish(flight)
            if plan.spans and not plan.filled:
                self._pacer.record(idle)
        waiting = len(scheduler.queue) + len(scheduler.preempted)
        load = Load(waiting, len(scheduler.running), scheduler.pages.used, pool.used, scheduler.preemptions, self.steps)
        return Report(scheduler.outbox.take(), load, *pool.take_changes())

    def _wait(self, flight: Flight | None, meanwhile: Callable[[], None], enough: Callable[[], bool]) -> float:
        """The host's only wait for the device. Commands and adapter copies go on during it. Returns its seconds."""
        started = time.perf_counter()
        while flight is not None and not (enough() or flight.done.query()):
            meanwhile()
            self.runner.pool.advance()
        self.runner.pool.advance()
        return time.perf_counter() - started

    def _launch(self, plan: Plan) -> Flight:
        runner = self.runner
        hidden = runner.run(plan.spans)
        prompt_scores = [(rows.sequence, scores) for rows in plan.prompts for scores in self._score(hidden, rows)]
        draw = None
        if plan.drawing:
            for each in plan.fresh:
                self._sampler.start(each.seat, each.sampling, each.vocab_size, each.tokens, each.prompt_length)
            if len(plan.rows) < plan.wanted:
                hidden = hidden.index_select(0, upload(np.array(plan.rows), runner.device))
            adapters = [each.key if each.computed > each.adapter_start else None for each in plan.drawing]
            draw = self._sampler.sample(runner.logits(hidden, adapters), [each.seat for each in plan.drawing])
        done = self._event()
        done.record()
        runner.pool.mark_used({span.adapter for span in plan.spans if span.adapter is not None}, done)
        return Flight(plan, prompt_scores, draw, done)

    def _score(self, hidden: Tensor, rows: PromptRows) -> list[Scores]:
        sequence, scores = rows.sequence, []
        for skipped in range(0, len(rows.positions), SCORED_ROWS):
            positions, row = rows.positions[skipped : skipped + SCORED_ROWS], rows.row + skipped
            adapters = [sequence.key if position >= sequence.adapter_start else None for position in positions]
            logits = self.runner.logits(hidden[row : row + len(positions)], adapters)[:, : sequence.vocab_size]
            following = np.array(sequence.tokens[positions.start + 1 : positions.stop + 1], np.int64)
            counts = [sequence.sampling.top_logprobs] * len(positions)
            scores.append(score(logits, upload(following, self.runner.device), counts))
        return scores

    def _finish(self, flight: Flight) -> None:
        for sequence, scores in flight.prompt_scores:
            assert sequence.prompt_scores is not None
            sequence.prompt_scores += scores.read()
        drawn, by_row = flight.draw.read() if flight.draw else ([], {})
        self.scheduler.accept(flight.plan, drawn, by_row)
        self.steps += 1

    def _check(self, request: Submit) -> Failure | None:
        """The API has checked these too, but an index out of range on the device would end every request."""
        ids, runner = request.input_ids, self.runner
        if not 0 < len(ids) <= runner.max_context - (request.sampling.max_new_tokens > 0):
            detail = f"The prompt has {len(ids)} tokens. With the reply, it must have 1 to {runner.max_context}."
            return Failure(422, "prompt_too_long" if ids else "empty_prompt", detail)
        vocab_size = min(request.vocab_size, runner.max_vocab_size if request.adapter else runner.config.vocab_size)
        if min(ids) < 0 or max(ids) >= vocab_size:
            return Failure(400, "invalid_token", f"Token ids must be from 0 to {vocab_size - 1}.")
        return None
