"""The scheduler: continuous batching with chunked prefill, over integers."""

from collections.abc import Container, Hashable, Mapping
from typing import assert_never

from loramux.app.common.messages import (
    Cancel,
    Drop,
    EngineOutputs,
    EngineRequest,
    EngineSettings,
    Failure,
    HostKVLoad,
    Load,
    Output,
    Pause,
    Pin,
    ResetPrefixCache,
    Resume,
    Unpin,
)
from loramux.app.common.priority import BACKGROUND
from loramux.app.engine.kv_cache.budget import Budget
from loramux.app.engine.kv_cache.copies import CopyQueue, PageKind
from loramux.app.engine.kv_cache.manager import KVCacheManager, PrefixHit
from loramux.app.engine.kv_cache.shared_pool import SharedAdapterCache
from loramux.app.engine.prompt import Tenant
from loramux.app.engine.scheduler.adapter_lanes import Lane
from loramux.app.engine.scheduler.batch import RunningBatch
from loramux.app.engine.scheduler.drafts import schedule_drafts
from loramux.app.engine.scheduler.encoder_cache import EncoderCache, ImageLimits
from loramux.app.engine.scheduler.interface import (
    ImageEncoded,
    MaskProgress,
    PagesCopied,
    PromptRows,
    SchedulerOutput,
    StepResult,
    Update,
)
from loramux.app.engine.scheduler.outbox import Outbox
from loramux.app.engine.scheduler.policy import gives_way, standing
from loramux.app.engine.scheduler.pool_balance import PoolBalance
from loramux.app.engine.scheduler.precedence import Precedence, StepShare
from loramux.app.engine.scheduler.request_queue import RequestQueue
from loramux.app.engine.scheduler.results import process_result
from loramux.app.engine.scheduler.step_costs import StepCosts, Work
from loramux.app.engine.scheduler.step_time import STREAMS, Ration, StepTime
from loramux.app.engine.sequence import Sequence
from loramux.app.engine.span import PAGE_SIZE, pages_for
from loramux.lora.memory.adapter_cache import AdapterCache, AdapterOp, CopyProgress

WORTH_WAITING = 4  # pages: a prompt that has this many in common with one that is being computed waits for them
STEPS_AHEAD = 3  # the pages that so many whole steps would evict are copied to the host tier beforehand


class Scheduler:
    """Decides what each step runs. Commands come in through `handle`, and all else through `update`.

    A step may be scheduled while the one before is still running, but no further ahead.
    """

    def __init__(
        self,
        settings: EngineSettings,
        budget: Budget,
        short_context: int | None = None,
        images: ImageLimits | None = None,
    ) -> None:
        self._settings, self._max_context = settings, budget.max_context
        self._max_running = settings.max_decoding
        dp_ranks = settings.tensor_parallel if settings.data_parallel_attention else 1
        shared = SharedAdapterCache(budget, dp_ranks) if budget.block_pages else None
        self.adapters = shared or AdapterCache(budget.adapter_bytes)
        kv_caches = [
            KVCacheManager(budget, self._max_running, shared.ranks[n] if shared else None) for n in range(dp_ranks)
        ]
        self._copies = CopyQueue()
        self._host_kind = PageKind.FULL if budget.pages else PageKind.WINDOW  # the one that is reported
        for n, kv_cache in enumerate(kv_caches if budget.host_pages else ()):
            kv_cache.add_host_tier(budget, STEPS_AHEAD * pages_for(settings.max_step_tokens), self._copies, n)
        self._outbox = Outbox()
        self._encoder_cache = EncoderCache(images or ImageLimits(), self.adapters.arrived)
        self.queue = RequestQueue(self.adapters, self._outbox, self._max_running, settings.max_queue_wait)
        self.batch = RunningBatch(kv_caches, self._max_running, short_context, self._encoder_cache)
        self._balance = PoolBalance(budget, shared, self.queue.lanes, self.batch, self._put_back) if shared else None
        self.asleep = self._told_to_pause = False
        self.costs = StepCosts()
        self._precedence = Precedence()
        self._unmasked: set[int] = set()  # sequences that sit out until their grammar's next mask has come
        self._accepted: dict[int, list[int]] = {}  # for `take_accepted`
        self._full = False  # the last step had no request slot or pages for the sequence whose turn it was
        self._arrivals: list[str] = []  # adapters that have reached the device since the last step
        self._steps = self._draft_tokens = 0
        self._token_budget = 0  # what the step that is being scheduled still has room for
        self._time = StepTime(self.costs, Work(), None)  # and how long its prompts may still take
        self._filling: list[Sequence] = []  # those whose prompts take part in it

    @property
    def paused(self) -> bool:
        return self.queue.paused_at is not None

    @property
    def busy(self) -> bool:
        sequences = self.batch.running or self.batch.preempted or self.queue.waiting
        return bool((sequences and not self.paused) or self.queue.pins or self._outbox or self.copying)

    @property
    def copying(self) -> bool:
        """Whether pages are on their way to or from the host tier."""
        return self._copies.busy

    def handle(self, command: EngineRequest | Cancel | Pin | Unpin | Drop, now: float) -> None:
        match command:
            case EngineRequest():
                self.queue.add(command, self._max_context, now)
            case Cancel():
                self._abort(command.id, None)
            case Pin():
                self.queue.pin(command, now)
            case Unpin():
                self.queue.unpin(command.key)
            case Drop():
                self.queue.lanes.drop(command.key)
            case _:
                assert_never(command)

    def control(self, command: Pause | Resume | ResetPrefixCache, now: float) -> None:
        """Only while no step is in flight."""
        match command:
            case Pause():
                self._told_to_pause = True
                self.queue.pause(now)
            case Resume():
                self._told_to_pause = False
                return None if self.asleep else self.queue.resume(now)
            case ResetPrefixCache():
                self.batch.reset_prefix_cache(command.preempt)
            case _:
                assert_never(command)
        self._outbox.outputs.append(Output(command.id, finish="stop"))

    def sleep(self, now: float) -> None:
        """Pause, and count on nothing that is on the device. Only while no step is in flight."""
        self.asleep, self._accepted = True, {}
        self.queue.pause(now)
        self.batch.reset_prefix_cache(preempt=True)
        self.adapters.suspend()

    def wake(self, now: float) -> None:
        self.asleep = False
        self.adapters.resume()
        if not self._told_to_pause:
            self.queue.resume(now)

    def refuse(self, request: EngineRequest, failure: Failure) -> None:
        for id in request.ids:
            self._outbox.abort(id, failure)

    def schedule(self, now: float, depths: Mapping[int, int]) -> SchedulerOutput:
        """The next step, which must be launched: a token for each decoding sequence, then prompts, then drafts.

        `depths` has the rows that sequences should get for draft tokens, by their ids.
        """
        output = SchedulerOutput()
        self._token_budget = self._settings.max_step_tokens
        if self._arrivals:
            self.queue.report_arrivals(self._arrivals, now)
            self._arrivals = []
        if self._balance:
            self._balance.assure(self.paused)
        self.queue.grant()
        if self.paused:  # adapters still come and go, so that a pinned id can be pushed
            if self._balance:
                self._balance.place(only_pins=True)
            self.queue.expire(now)
            output.images, output.adapter_ops = self._encoder_cache.take_evictions(), self.adapters.take_ops()
            return output
        contested = self._precedence.contested(self.queue.priorities, now)
        put_back = self._free_adapter_memory() if contested else set()
        contested &= bool(self.queue.priorities)  # a pin may have left no room for any that were put back
        preemptions = self.batch.preemptions
        if self._balance:
            self._balance.place(only_pins=False)
        if self._full:
            self._make_way()
        share = self._contested_share(put_back) if contested else StepShare(list(self.batch.running.values()))
        prefilling = self._schedule_decodes(share.sequences, output)
        self._filling = prefilling[:]
        if prefilling or self.queue.waiting or self.batch.preempted:
            patience = share.patience or (STREAMS if output.spans else None)
            self._time = StepTime(self.costs, Work.of(output.spans), patience)
        withheld = int(max(self._token_budget - share.prompt_tokens, 0))
        self._token_budget -= withheld
        skipped = {*put_back, *self._schedule_prefills(prefilling, output, share)}
        self._full = preemptions == self.batch.preemptions and not self._admit(output, skipped, share)
        self._token_budget += withheld
        if self._full:
            self.queue.lanes.batch_is_full()
        if self._balance:
            self._balance.rebalance(self._next() if self._full else None)
        if output.started:
            self._outbox.reached((each.prompt for each in output.started), "started", now)
        for sequence in output.prefilled + output.complete:
            sequence.prompt.prefilled = True
        if depths and contested:  # only those that yield to none
            first = min(self.queue.priorities[0], BACKGROUND - 1)
            depths = {each.id: depths.get(each.id, 0) for each in share.sequences if each.priority == first}
        if depths:
            rows = min(self._token_budget, self._max_running - len(output.spans))
            schedule_drafts(output, depths, rows, self.batch)
        for kv_cache in self.batch.kv_caches:
            kv_cache.end_step()
        output.copies = self._copies.take()
        self.queue.expire(now)
        output.images, output.adapter_ops = self._encoder_cache.take_work(), self.adapters.take_ops()
        return output

    def prefetch(self) -> list[AdapterOp]:
        """The next step's `adapter_ops` so far, handed over early so that their copies run beside the current one."""
        return self.adapters.take_ops()

    def take_accepted(self) -> dict[int, list[int]]:
        """By request slot, the tokens that the last result's drafts have gained. The sampler needs them at once."""
        accepted, self._accepted = self._accepted, {}
        return accepted

    def update(self, update: Update) -> None:
        match update:
            case CopyProgress():
                self.adapters.update(update)
                self._arrivals += update.arrived
            case StepResult():
                for sequence, last in process_result(update, self._outbox.outputs, self._accepted):
                    self._end(sequence, last)
                if update.seconds and not update.output.images:
                    self.costs.record(Work.of(update.output.spans), update.seconds)
                self._steps += 1
                self._draft_tokens += sum(len(draft.tokens) for draft in update.output.drafts.values())
                self.queue.grant()
            case PagesCopied():
                self._copies.update(update.ticket)
            case ImageEncoded():
                self._encoder_cache.finish(update.key)
            case MaskProgress():
                self._update_masks(update)
            case _:
                assert_never(update)

    def report(self) -> EngineOutputs:
        """All that has happened since the last call."""
        batch, adapters = self.batch, self.adapters
        load = Load(
            waiting=len(self.queue.waiting) + len(batch.preempted),
            running=len(batch.running),
            used_pages=sum(kv_cache.used for kv_cache in batch.kv_caches),
            adapter_bytes=adapters.used * self._settings.tensor_parallel,
            lent_pages=sum(kv_cache.lent for kv_cache in batch.kv_caches),
            preemptions=batch.preemptions,
            steps=self._steps,
            host_kv=self._host_load(),
            draft_tokens=self._draft_tokens,
        )
        return EngineOutputs(self._outbox.take(adapters.reading), load, *adapters.take_changes())

    def _host_load(self) -> HostKVLoad:
        tiers = [each.host[self._host_kind] for each in self.batch.kv_caches if each.host]
        counts = ((each.slots.total, each.slots.cached, each.spilled, each.restored) for each in tiers)
        return HostKVLoad(*map(sum, zip(*counts, strict=True)))

    def _free_adapter_memory(self) -> set[Hashable]:
        """Put later priorities back in the queue while their adapters keep a sooner one's out. Returns their tenants.

        Those start nothing in this step, as their last tokens may still be in flight.
        """
        tenants: set[Hashable] = set()
        while self.queue.priorities and (lanes := self.queue.lanes.in_the_way(self.queue.priorities[-1])):
            for lane in lanes:
                tenants.update(each.group.tenant for each in lane.started)
                self._put_back(lane)
            self.queue.grant()
        return tenants

    def _put_back(self, lane: Lane) -> None:
        for sequence in sorted(lane.started, key=lambda each: each.id):
            self.batch.preemptions += sequence.id in self.batch.running
            self.batch.remove(sequence)
            self._unmasked.discard(sequence.id)
        self.queue.put_back(lane)

    def _contested_share(self, skipped: Container[Hashable]) -> StepShare:
        running = self.batch.running.values()
        begun = [each for each in running if not each.decoding and each.computed < each.length]
        ready = [each for each in begun if each.id not in self._unmasked]
        turn = min((each.priority for each in (*ready, self._next(skipped)) if each), default=BACKGROUND)
        if any(each.images for each in begun if each.priority == turn):
            for sequence in begun:  # one that sits out must not keep the encoder's cache from those that it waits for
                if sequence.priority > turn:
                    self._encoder_cache.release(sequence)
        return self._precedence.share(running, self.queue.priorities[0], turn)

    def _schedule_decodes(self, sequences: list[Sequence], output: SchedulerOutput) -> list[Sequence]:
        """Returns those that can go on with their prompts."""
        batch, spans, sampled, prefilling = self.batch, output.spans, output.sampled, []
        for sequence in sequences:
            if not sequence.decoding:
                unfinished = sequence.request_slot >= 0 and sequence.computed < sequence.length
                if unfinished and batch.make_room(sequence, KVCacheManager.prepare):
                    prefilling.append(sequence)
                continue
            if sequence.length == sequence.limit:  # its last token is on the way
                continue
            start = sequence.computed
            if start == len(sequence.pages) * PAGE_SIZE and not batch.grow(sequence):
                continue
            spans.append(sequence.span(None, start + sequence.slack, 1, 1, sequence.slack))
            sampled.append(sequence)
            sequence.computed = start + 1
            sequence.length += 1
        output.sample_rows, output.hidden_rows = list(range(len(spans))), len(spans)
        self._token_budget -= len(spans)
        return [each for each in prefilling if each.id not in self._unmasked]

    def _schedule_prefills(self, prefilling: list[Sequence], output: SchedulerOutput, share: StepShare) -> set[Tenant]:
        """Go on with the prompts that have begun. Returns the tenants that have had their share of the step.

        Each gets the same, and one share is left for a tenant that waits. A tenant's long prompts leave half of its
        share to its short ones, which would otherwise wait for many steps.
        """
        if not (tenants := {each.group.tenant for each in prefilling}):
            return set()
        admitting = not self._full and share.starts
        waiting = self._next(tenants) if admitting else None
        shares = len(tenants) + (waiting is not None and waiting.priority <= share.priority)
        kinds = set(map(self._kind, prefilling))
        if admitting and any(long for _, long in kinds) and (first := self._next()) and first.group.tenant in tenants:
            kinds.add(self._kind(first))
        parts = {(tenant, long): shares * (1 + ((tenant, not long) in kinds)) for tenant, long in kinds}
        left = {kind: Ration(-(-self._token_budget // n), self._time.left / n) for kind, n in parts.items()}
        # An image that cannot be cut goes first, or the others might never leave it room.
        for sequence in sorted(prefilling, key=lambda x: (len(x.unbroken(x.computed)) == 1, x.group.tenant.running)):
            if self._token_budget and (ration := left[self._kind(sequence)]):
                self._schedule_chunk(sequence, output, ration)
        return tenants - {tenant for (tenant, _), ration in left.items() if ration}

    def _kind(self, sequence: Sequence) -> tuple[Tenant, bool]:
        """Its tenant, and whether its prompt is long: what is left of it exceeds a whole step."""
        return sequence.group.tenant, sequence.length - sequence.computed > self._settings.max_step_tokens

    def _rest_of_step(self) -> Ration:
        return Ration(self._token_budget, self._time.left)

    def _schedule_chunk(self, sequence: Sequence, output: SchedulerOutput, ration: Ration) -> None:
        """Add as much of a prompt as the ration has room for, and take that from it."""
        start, prompt, pooling, row = sequence.computed, sequence.prompt, sequence.pooling, output.hidden_rows
        room = min(sequence.length - start, ration.tokens, self._token_budget)
        in_time = self._time.cut(start, room, ration.seconds)
        wanted_end = sequence.chunk_end(start + in_time, start + self._token_budget)
        offered = self._encoder_cache.reach(sequence, wanted_end) - start
        if not offered:  # it waits for an image
            return
        self._time.spend(start, offered, ration, was_cut=in_time < room and in_time <= offered)
        ration.tokens -= offered
        if sequence.awaited_copy > self._copies.done:  # its room stays empty, or ever more would start and wait
            self._token_budget -= offered
            return
        end = self.batch.kv_caches[sequence.dp_rank].chunk(sequence, start + offered)
        if (end := sequence.chunk_end(end, end)) == start:  # the window's pages ran out within an image
            return
        samples = end == sequence.length < sequence.limit
        wanted = int(samples)
        if prompt.unscored and end > prompt.scored:
            positions = range(max(start, prompt.scored), min(end, sequence.prompt_length - 1))
            wanted, prompt.scored = end - positions.start, positions.stop
            output.scored.append(PromptRows(sequence, range(row, row + len(positions)), positions))
        elif pooling and (positions := pooling.take(end)):
            wanted = end - positions.start
            output.pooled.append(PromptRows(sequence, range(row, row + len(positions)), positions))
        output.spans.append(sequence.span(sequence.tokens[start:end], start, end - start, wanted))
        output.hidden_rows += wanted
        self._token_budget -= offered
        sequence.computed = end
        if samples:
            output.sampled.append(sequence)
            output.prefilled.append(sequence)
            output.sample_rows.append(output.hidden_rows - 1)
            sequence.decoding = True
            sequence.length += 1
        elif end == sequence.length:
            output.complete.append(sequence)
        elif end < len(sequence.tokens):
            output.following[sequence.request_slot] = sequence.tokens[end]

    def _admit(self, output: SchedulerOutput, skipped: set[Hashable], share: StepShare) -> bool:
        """Start sequences in turn. False if one lacked room. None passes it, so a long prompt cannot starve."""
        batch, promised = self.batch, 0  # request slots, to the choices that wait for their prompt's first
        starts = share.starts
        while starts and ((rest := self._rest_of_step()) or not batch.free_slots) and (sequence := self._next(skipped)):
            if sequence.priority > share.priority:
                break
            prompt, resumes = sequence.prompt, sequence.id not in sequence.prompt.waiting
            if prompt.prefilling and not resumes:
                promised += len(prompt.waiting)
                skipped.add(prompt if promised < len(batch.free_slots) else prompt.group)
                continue
            if not (batch.free_slots or (rest and batch.displace(sequence))):
                return False
            hit = batch.match(sequence)
            if not resumes and self._being_computed(hit):
                skipped.add((sequence.group.tenant, sequence.key))
                continue
            if not batch.fits(sequence, hit):
                if batch.displace(sequence):
                    continue
                return False
            if resumes:
                batch.preempted.remove(sequence)
            elif self.queue.start(sequence):
                sequence.cached_tokens = len(hit.pages) * PAGE_SIZE
                output.started.append(sequence)
            batch.add(sequence, hit)
            starts -= 1
            self._filling.append(sequence)
            self._schedule_chunk(sequence, output, rest)
        return True

    def _being_computed(self, hit: PrefixHit) -> bool:
        """Whether a prompt that has begun is yet to compute pages that would add to this hit.

        Pages that are cached already add to it only with a recurrent state, which is not left so close to another.
        """
        worthwhile = max(min(hit.known, len(hit.pages) + WORTH_WAITING - 1), WORTH_WAITING - 1)
        if worthwhile >= len(hit.keys):
            return False
        pages = ((each, max(worthwhile, each.published)) for each in self._filling)
        return any(page < len(hit.keys) and each.has_page(page, hit.keys[page]) for each, page in pages)

    def _next(self, skipped: Container[Hashable] = ()) -> Sequence | None:
        """Whose turn it is. At the same standing, a preempted sequence goes before a new one."""
        arrived = self.adapters.arrived  # after a sleep, the adapters of preempted sequences are loaded again
        preempted = (each for each in self.batch.preempted if each.key is None or each.key in arrived)
        waiting = [each for each in (*preempted, self.queue.peek(skipped)) if each]
        return min(
            (each for each in waiting if each.group.tenant not in skipped),
            key=lambda each: standing(each.group),
            default=None,
        )

    def _make_way(self) -> None:
        """Preempt those who hold more than their share, until the sequence whose turn it is can start."""
        batch, sequence = self.batch, self._next()
        if sequence is None or (sequence.prompt.prefilling and sequence not in batch.preempted):
            return
        if batch.runs_later_than(sequence):  # those go first, as it starts
            return
        while other := gives_way(batch.running.values(), sequence.group):
            if batch.free_slots and batch.fits(sequence, batch.match(sequence)):
                return
            batch.preempt(other)

    def _update_masks(self, masks: MaskProgress) -> None:
        """A sequence that missed its mask loses that sample. Once the mask is here, its last token runs again."""
        for id in masks.missed:
            sequence = self.batch.running[id]
            sequence.computed -= 1
            sequence.length -= 1
            sequence.decoding = False
            self._unmasked.add(id)
        self._unmasked.difference_update(masks.arrived)
        for id, failure in masks.failed:
            self._abort(id, failure)

    def _abort(self, id: int, failure: Failure | None) -> None:
        if id in self.queue.waiting:
            self.queue.remove(id, failure)
        elif sequence := self.batch.running.get(id) or next((s for s in self.batch.preempted if s.id == id), None):
            self._end(sequence, Output(id, finish="error" if failure else "cancelled", failure=failure))

    def _end(self, sequence: Sequence, last: Output) -> None:
        if sequence.id not in self.queue.waiting:
            self.batch.remove(sequence)
        self.queue.finish(sequence)
        self._unmasked.discard(sequence.id)
        sequence.ended, last.cached_tokens = True, sequence.cached_tokens
        self._outbox.last.append((last, sequence.key))
