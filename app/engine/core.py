"""The engine core: commands in, one report a step out. A step is schedule, execute, sample, update.

`process.serve` calls `step` in a loop, and passes it the function that receives commands.
"""

import sys
import time
from collections import deque
from collections.abc import Callable

import torch
from msgspec.structs import replace
from torch import Tensor

from loramux.app.common.messages import (
    Command,
    Control,
    EngineOutputs,
    EngineRequest,
    EngineSettings,
    FinishDora,
    ForgetMemory,
    ForgetPixels,
    OpenMemory,
    Output,
    Pin,
    Pixels,
    Ready,
    Sleep,
    Wake,
)
from loramux.app.engine.dora import DoraFinisher
from loramux.app.engine.kv_cache.routed_experts import RoutedExpertsCache
from loramux.app.engine.pacing import Pacer
from loramux.app.engine.runner.batch_invariant import BatchInvariantRunner
from loramux.app.engine.runner.calibration import time_steps
from loramux.app.engine.runner.executor import Executor, InFlightBatch
from loramux.app.engine.runner.model_runner import ModelRunner
from loramux.app.engine.scheduler.interface import ImageEncoded, MaskProgress, PagesCopied
from loramux.app.engine.scheduler.scheduler import Scheduler
from loramux.app.engine.sleep import Sleeper
from loramux.app.engine.spec_decode.depths import RowPrices
from loramux.app.engine.spec_decode.drafter import Drafter
from loramux.app.engine.spec_decode.memories import Memories
from loramux.app.engine.spec_decode.reply_memory import ReplyMemory
from loramux.app.engine.spec_decode.verifier import Verifier, pinned_memory, read_drafts
from loramux.app.engine.structured_output.manager import StructuredOutputManager
from loramux.app.engine.validation import check_request

MASK_GRACE = 0.002  # seconds that masks get even when the device would have to wait for them
LEARNED_AT_ONCE = 8  # tokens that the memories of replies take in between two looks at the device


class EngineCore:
    """The loop that joins the scheduler, which decides in integers, to the executor, which drives the device."""

    def __init__(
        self,
        settings: EngineSettings,
        host: Tensor,
        overlap: bool | None = None,
        runner: ModelRunner | None = None,
        warm: bool = False,
    ) -> None:
        """With `overlap`, each step is launched before the last one's results are read. That helps only a GPU.

        With `warm`, the heaviest sampling runs once before the memory that is left is divided, and rows are timed.
        """
        row_by_row = settings.deterministic and settings.device == "cpu"
        self.runner = runner = runner or (BatchInvariantRunner if row_by_row else ModelRunner)(settings, host)
        settings = runner.settings
        self._on_gpu = on_gpu = runner.device.type == "cuda"
        self._memories = memories = Memories(pinned_memory if on_gpu else ReplyMemory)
        self.structured_output = grammars = StructuredOutputManager(settings.max_queue_wait, settings.speculate)
        runner.memory.trim()  # or the sampler's state would keep the larger blocks of the dummy steps from being freed
        with runner.memory.kept():
            head = runner.head.guess if runner.head else None
            verifier = Verifier(runner.carried, memories.tables, grammars.forced, head) if settings.speculate else None
            self.executor = Executor(runner, settings.deterministic, verifier)
        runner.settle(self.executor.warm if warm else None)
        images = runner.multimodal.limits if runner.multimodal else None
        self.scheduler = Scheduler(settings, runner.budget, runner.config.short_context, images)
        self._routed_shape = shape = runner.recorder.shape if runner.recorder else None
        kv_caches = self.scheduler.batch.kv_caches
        if shape:
            pages = 1 + kv_caches[0].pages.total
            self.executor.routed = RoutedExpertsCache(shape, len(kv_caches), pages, runner.budget.host_pages)
        self._sleeper = Sleeper(self.scheduler, runner)
        self._overlap = on_gpu if overlap is None else overlap
        prices = RowPrices(self.scheduler.costs if on_gpu else None, reads_once=runner.verifies)
        if warm and settings.speculate:
            launch = time_steps(runner, self.scheduler.costs, settings.max_decoding)
            prices.stall = 0.0 if runner.rewinds else launch
        self._drafter = Drafter(settings, memories, prices, self._overlap, ahead=runner.rewinds)
        self._settings = settings
        self._ranks = settings.tensor_parallel
        self._pacer = Pacer()
        self._dora = DoraFinisher(runner.row_norms(host))
        self._in_flight: InFlightBatch | None = None
        self._controls: deque[Control] = deque()  # they wait for the step in flight

    @property
    def busy(self) -> bool:
        beside_steps = bool(self._controls) or self._dora.busy or self._sleeper.busy or self._memories.behind
        return self.scheduler.busy or self._in_flight is not None or beside_steps

    def ready(self) -> Ready:
        runner, pages = self.runner, 1 + sum(each.total for each in self.scheduler.batch.kv_caches)
        mm_config = runner.multimodal.mm_config if runner.multimodal else None
        adapter_memory = self.scheduler.adapters.capacity * self._ranks
        scaled: dict[str, int] = {name: getattr(runner.settings, name) for name in runner.settings.scalable}
        return Ready(
            runner.max_context, pages, adapter_memory, runner.max_vocab_size, mm_config, self._routed_shape, scaled
        )

    def handle(self, command: Command) -> None:
        runner = self.runner
        if isinstance(command, Pixels | ForgetPixels):
            runner.handle_pixels(command)
        elif isinstance(command, OpenMemory | ForgetMemory):
            self._memories.handle(command)
        elif isinstance(command, FinishDora):
            self._dora.add(command)
        elif isinstance(command, Control):
            self._controls.append(command)
        elif isinstance(command, EngineRequest) and (failure := check_request(command, runner, self._settings)):
            self.scheduler.refuse(command, failure)
        elif isinstance(command, EngineRequest | Pin) and command.adapter:
            self.scheduler.handle(replace(command, adapter=runner.own_part(command.adapter)), time.monotonic())
        else:
            self.scheduler.handle(command, time.monotonic())

    @torch.inference_mode()
    def step(self, meanwhile: Callable[[], None] = lambda: None) -> EngineOutputs:
        """Launch the next step, then finish the one before it. `meanwhile` is called while the device is busy.

        A step with grammars or drafts is sampled in the next turn, while its decoder runs: that takes the last result.
        """
        scheduler, executor, grammars = self.scheduler, self.executor, self.structured_output
        drafter, previous = self._drafter, self._in_flight
        idle = self._await_turn(previous, meanwhile)  # for the slack that the host has, and never past the device

        while self._controls and not (previous or self._sleeper.busy):
            if copier := self.runner.copier:  # a sleep takes the pages' memory away
                copier.finish()
                scheduler.update(PagesCopied(copier.progress()))
            if isinstance(control := self._controls.popleft(), Sleep | Wake):
                self._sleeper.begin(control)
            else:
                scheduler.control(control, time.monotonic())

        batch = None
        if not (previous and (self._controls or drafter.holds_up(previous.output))):  # then it only finishes `previous`
            output = scheduler.schedule(time.monotonic(), drafter.depths)
            grammars.start(output.started)
            batch = executor.execute(output)  # syncs with the copies of `previous`'s inputs, but not with its kernels
            if batch and batch.encoded:
                scheduler.update(ImageEncoded(batch.encoded))
            if batch:
                batch.guessing = drafter.plan(output, scheduler.batch.running.values())
            if batch and output.sampled and not (batch.guessing or grammars.sequences_in(output)):
                executor.sample(batch, masks={})

        if self._overlap:
            finishing, self._in_flight = previous, batch
        else:
            finishing = batch
            self._sample_with_masks(batch, meanwhile, lambda: batch is None or batch.done.query())
        if finishing:
            idle += self._wait(meanwhile, finishing.done.query)  # the host-device sync of every step
            scheduler.update(executor.result(finishing))
            executor.accept(scheduler.take_accepted())
        if finishing and self._in_flight and self._in_flight.output.only_decodes:
            self._pacer.record(idle)

        self._poll(wait_ms=0 if batch or finishing else 1)  # with nothing to run, leave the processor to the grammars
        report = scheduler.report()
        self._update_drafts(finishing, report.outputs)
        grammars.advance(report.outputs, drafter.drafts)
        report.outputs += self._dora.advance(has_weights=not scheduler.asleep) + self._sleeper.advance()
        return report

    def _update_drafts(self, finished: InFlightBatch | None, outputs: list[Output]) -> None:
        if finished:
            made = read_drafts(finished.guesses) if finished.guesses else []
            self._drafter.record(finished.output, outputs, finished.guessing, made)
            if not self._in_flight:
                self._drafter.replan(self.scheduler.batch.running.values())
        if not self._on_gpu:  # where the host never waits
            self._memories.learn(sys.maxsize)
        elif not (finished or self._in_flight):
            self._memories.learn(LEARNED_AT_ONCE)

    def _await_turn(self, previous: InFlightBatch | None, meanwhile: Callable[[], None]) -> float:
        """Put scheduling off until a request comes or the device is about to run dry. Returns the seconds waited.

        If `previous` has grammars or drafts, it is sampled here.
        """
        waiting, deadline, idle = self.scheduler.queue.waiting, self._pacer.deadline(), 0.0
        queued = len(waiting)

        def due() -> bool:
            return time.perf_counter() > deadline

        if previous:
            idle += self._sample_with_masks(previous, meanwhile, due)
            idle += self._wait(meanwhile, lambda: len(waiting) > queued or due() or previous.done.query())
        self._poll()
        return idle

    def _sample_with_masks(
        self, batch: InFlightBatch | None, meanwhile: Callable[[], None], due: Callable[[], bool]
    ) -> float:
        """Sample a step that was put off, once any masks are here or it is `due`. Returns the seconds waited.

        A sequence whose mask is late loses this step, and the others go on.
        """
        if batch is None or batch.logits is None:  # sampled already, or with nothing to sample
            return 0.0
        grammars = self.structured_output
        sequences, grace = grammars.sequences_in(batch.output), grammars.asked + MASK_GRACE
        self._poll()
        idle = self._wait(meanwhile, lambda: grammars.ready(sequences) or (time.perf_counter() >= grace and due()))
        self._drafter.fill(batch.output)
        masks, missed = grammars.take_masks(sequences, batch.output.drafts)
        self.executor.sample(batch, masks)
        self.scheduler.update(MaskProgress(missed=missed))
        self._drafter.shorten(missed)
        return idle

    def _wait(self, meanwhile: Callable[[], None], until: Callable[[], bool]) -> float:
        """Spin, while commands, adapters' copies, masks and learning go on. Returns the seconds that it took."""
        started = time.perf_counter()
        while not until():
            meanwhile()
            self._poll()
            self._memories.learn(LEARNED_AT_ONCE)
        return time.perf_counter() - started

    def _poll(self, wait_ms: int = 0) -> None:
        """Tell the scheduler of what goes on beside the steps."""
        if not self.executor.holds_pages:  # an adapter's arrival may move pages
            self.runner.pool.apply(self.scheduler.prefetch())
            self.scheduler.update(self.runner.pool.progress())
        if (copier := self.runner.copier) and self.scheduler.copying:
            self.scheduler.update(PagesCopied(copier.progress()))
        if self.structured_output.sequences:
            self.scheduler.update(self.structured_output.receive(wait_ms))
