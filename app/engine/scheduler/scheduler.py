"""Continuous batching over integers: which tokens each step runs, and in which pages."""

import math
from collections import deque
from collections.abc import Callable, Container, Hashable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from loramux.app.common.messages import EngineRequest, EngineSettings, Failure, Logprob, Output
from loramux.app.engine.kv_cache.budget import Budget
from loramux.app.engine.kv_cache.manager import KVCacheManager, PrefixHit
from loramux.app.engine.prompt import Tenant
from loramux.app.engine.scheduler.encoder_cache import EncoderCache, ImageLimits, ImageWork
from loramux.app.engine.scheduler.outbox import Outbox
from loramux.app.engine.scheduler.policy import gives_way, priority
from loramux.app.engine.scheduler.request_queue import FairQueue
from loramux.app.engine.sequence import Sequence
from loramux.app.engine.span import PAGE_SIZE, Span
from loramux.app.engine.spec_decode.draft_tokens import DraftTokens
from loramux.lora.memory.pool import AdapterPool

WORTH_WAITING = 4  # pages: a sequence waits one step for this many that another is computing, and then shares them
WITHDRAWN = -2  # in place of a token that is to be drawn again
NO_TOKEN = Failure(
    "no_valid_token",
    "No token can be chosen: the logits are not numbers, or min_new_tokens, the grammar and generation_config.json "
    "together rule out all of them. If the adapter overflows float16, serve it with --dtype bfloat16.",
)
NO_SCORES = Failure(
    "no_valid_token",
    "The prompt cannot be scored: the logits are not numbers. "
    "If the adapter overflows float16, serve it with --dtype bfloat16.",
)
NO_EMBEDDING = Failure(
    "no_valid_embedding",
    "The hidden states are not numbers. If the adapter overflows float16, serve it with --dtype bfloat16.",
)


class PromptRows(NamedTuple):
    """Hidden rows from `row` on, of the prompt positions in `positions`."""

    sequence: Sequence
    row: int
    positions: range


@dataclass(slots=True)
class SchedulerOutput:
    budget: int  # tokens that the step still has room for
    spans: list[Span] = field(default_factory=list)
    images: ImageWork = field(default_factory=ImageWork)
    started: list[Sequence] = field(default_factory=list)  # those that have just left the queue
    wanted: int = 0  # hidden rows
    drawing: list[Sequence] = field(default_factory=list)  # those that get a token
    rows: list[int] = field(default_factory=list)  # the hidden row of each of those, and then of each guess
    fresh: list[Sequence] = field(default_factory=list)  # those among them that are new to their seats
    guesses: dict[int, DraftTokens] = field(default_factory=dict)  # by their sequence's place in `drawing`
    prompts: list[PromptRows] = field(default_factory=list)  # whose next tokens are to be scored
    pooled: list[PromptRows] = field(default_factory=list)  # which go into embeddings
    complete: list[Sequence] = field(default_factory=list)  # those that asked for no tokens, and end with this step
    prefills: bool = False  # some chunk is longer than one token
    filling: set[bytes] = field(default_factory=set)  # the keys of the pages that those chunks complete


class Scheduler:
    """A step may be planned while the one before is still running, but no further ahead.

    Pages, seats and adapters are given up without waiting for the device: it runs steps in order, so whoever
    gets them next comes after every step that was launched with them.
    """

    def __init__(
        self,
        settings: EngineSettings,
        budget: Budget,
        pool: AdapterPool,
        short_context: int | None = None,
        images: ImageLimits | None = None,
    ) -> None:
        seats = min(settings.max_running, settings.max_step_tokens)
        # With data-parallel attention a sequence's KV is all on one rank, its dp_rank. Each has its own prefix cache.
        kv_caches = settings.tensor_parallel if settings.data_parallel_attention else 1
        self.kv_caches = [KVCacheManager(budget, seats) for _ in range(kv_caches)]
        self.outbox = Outbox(pool)
        self.queue = FairQueue(pool, self.outbox, seats, settings.max_queue_wait)
        self.encoder_cache = EncoderCache(images or ImageLimits(), pool)
        self.running: dict[int, Sequence] = {}  # oldest first
        self.preempted: deque[Sequence] = deque()  # oldest first
        self.preemptions = 0
        self._settings = settings
        self._max_context = budget.max_context
        self._short_context = short_context
        self._seats = list(reversed(range(seats)))
        self._full = False  # the last plan had no request_slot or pages for the sequence whose turn it was

    @property
    def busy(self) -> bool:
        return bool(self.running or self.preempted or self.queue.busy or self.outbox)

    @property
    def used_pages(self) -> int:
        return sum(dp_rank.used for dp_rank in self.kv_caches)

    def submit(self, request: EngineRequest, now: float) -> None:
        self.queue.add(request, self._max_context, now)

    def cancel(self, id: int, failure: Failure | None = None) -> None:
        sequence = self.running.get(id) or next((each for each in self.preempted if each.id == id), None)
        if sequence is None:
            self.queue.cancel(id, failure)
        else:
            self._end(sequence, Output(id, failure=failure), "error" if failure else "cancelled")

    def withdraw(self, sequence: Sequence) -> None:
        """Take back its draw in the last plan, once all plans before are accepted.

        When it is no longer `held`, its last token runs again, as a chunk that sets up its request_slot anew.
        """
        sequence.computed -= 1
        sequence.length -= 1
        sequence.decoding, sequence.held = False, True

    def plan(self, now: float, extend: Callable[[SchedulerOutput], None] | None = None) -> SchedulerOutput:
        """The next step: a token for each decoding sequence, then prompts in what room is left. It must be launched.

        `extend` may add rows and take pages for them. It comes before the step's own pages are given up to later steps.
        """
        self.queue.grant()
        plan = SchedulerOutput(self._settings.max_step_tokens)
        preemptions = self.preemptions
        if self._full:
            self._make_way()
        served = self._plan_prompts(self._plan_decodes(plan), plan)
        self._full = preemptions == self.preemptions and not self._admit(plan, {*served})
        if self._full:
            self.queue.batch_is_full()
        for sequence in plan.fresh + plan.complete:
            sequence.request.prefilled = True
        plan.images = self.encoder_cache.take_work()
        if extend:
            extend(plan)
        for dp_rank in self.kv_caches:
            dp_rank.settle()
        self.queue.expire(now)
        return plan

    def accept(self, plan: SchedulerOutput, drawn: list[int], scores: dict[int, Logprob]) -> None:
        """Take in a step's results: for each row a token, or -1 if it had no choice, and a score if it wanted one."""
        for sequence in plan.complete:
            if not sequence.ended and self._send_scores(sequence):
                self._complete(sequence)
        outputs, guesses = self.outbox.outputs, plan.guesses
        for row, (sequence, token) in enumerate(zip(plan.drawing, drawn, strict=not guesses)):
            if sequence.ended:
                continue
            if token < 0:
                if token != WITHDRAWN:
                    self._end(sequence, Output(sequence.id, failure=NO_TOKEN), "error")
                continue
            output, tokens = Output(sequence.id, [token]), sequence.tokens
            if row in scores:
                output.scores = [scores[row]]
            if len(tokens) == sequence.prompt_length:
                if not self._send_scores(sequence):
                    continue
                output.cached_tokens = sequence.cached_tokens
            tokens.append(token)
            if guesses and row in guesses:
                token = guesses[row].confirm(output, drawn, scores)
            if token in sequence.stops:
                self._end(sequence, output, "stop")
            elif len(tokens) == sequence.limit:
                self._end(sequence, output, "length")
            else:
                outputs.append(output)
        self.queue.grant()  # copies into the room that this freed then run beside the next step

    def spare_page(self, sequence: Sequence) -> bool:
        """Add a page for guesses, if no other sequence is about to need it and LongRoPE's angles stay as they are."""
        dp_rank, end = self.kv_caches[sequence.dp_rank], len(sequence.pages) * PAGE_SIZE
        return dp_rank.available > dp_rank.sequences and end != self._short_context and dp_rank.grow(sequence)

    def _send_scores(self, sequence: Sequence) -> bool:
        """Before a sequence's first Output: its prompt's scores, unless another choice has sent them.

        False if they are not numbers, which ends it.
        """
        if (scores := sequence.request.scores) is None:
            return True
        if any(math.isnan(score.logprob) for score in scores):
            self._end(sequence, Output(sequence.id, failure=NO_SCORES), "error")
            return False
        self.outbox.outputs.append(Output(sequence.id, prompt_scores=scores))
        sequence.request.scores = None
        return True

    def _complete(self, sequence: Sequence) -> None:
        if sequence.embedding is None:
            self._end(sequence, Output(sequence.id), "length")
        elif np.isfinite(sequence.embedding).all():
            self._end(sequence, Output(sequence.id, embedding=sequence.embedding.tobytes()), "length")
        else:
            self._end(sequence, Output(sequence.id, failure=NO_EMBEDDING), "error")

    def _plan_decodes(self, plan: SchedulerOutput) -> list[Sequence]:
        """Returns the running sequences that are part of the way through their prompts."""
        spans, drawing, unfilled = plan.spans, plan.drawing, []
        for sequence in list(self.running.values()):
            if not sequence.decoding:
                filling = sequence.request_slot >= 0 and sequence.computed < sequence.length
                if filling and self._make_room(sequence, self.kv_caches[sequence.dp_rank].prepare):
                    unfilled.append(sequence)
                continue
            if sequence.length == sequence.limit:  # its last token is on the way
                continue
            start, pages = sequence.computed, sequence.pages
            if start == len(pages) * PAGE_SIZE and not self._grow(sequence):
                continue
            span = (
                None, start, 1, pages, sequence.request_slot, sequence.key, sequence.adapter_start, 1,
                False, sequence.window_pages, sequence.state, sequence.dp_rank,
            )  # fmt: skip
            spans.append(tuple.__new__(Span, span))  # with no Python call for each token
            drawing.append(sequence)
            sequence.computed = start + 1
            sequence.length += 1
        plan.rows = list(range(len(spans)))
        plan.wanted = len(spans)
        plan.budget -= len(spans)
        return unfilled

    def _grow(self, sequence: Sequence) -> bool:
        if sequence.computed == self._short_context:  # LongRoPE's angles change here, so it is computed again
            self._preempt(sequence)
            return False
        return self._make_room(sequence, self.kv_caches[sequence.dp_rank].grow)

    def _make_room(self, sequence: Sequence, take: Callable[[Sequence], bool]) -> bool:
        """Preempt the youngest sequences of its dp_rank until it can take what it needs. False if that reached it."""
        while not take(sequence):
            youngest = next(each for each in reversed(self.running.values()) if each.dp_rank == sequence.dp_rank)
            self._preempt(youngest)
            if youngest is sequence:
                return False
        return True

    def _preempt(self, sequence: Sequence) -> None:
        self._vacate(sequence)
        self.preempted.appendleft(sequence)
        self.preemptions += 1

    def _plan_prompts(self, unfilled: list[Sequence], plan: SchedulerOutput) -> set[Tenant]:
        """Go on with the prompts that have begun. Returns the tenants that have had their share of the step.

        Each gets the same, and one share is left for a tenant that waits.
        """
        if not (unfilled := [each for each in unfilled if not each.held]):
            return set()
        tenants = {each.group.tenant for each in unfilled}
        shares = len(tenants) + (not self._full and self._next(tenants) is not None)
        left = dict.fromkeys(tenants, -(-plan.budget // shares))
        for sequence in sorted(unfilled, key=lambda each: each.group.tenant.running):
            if room := min(before := plan.budget, left[sequence.group.tenant]):
                self._plan_chunk(sequence, plan, room)
                left[sequence.group.tenant] -= before - plan.budget
        return {tenant for tenant in tenants if not left[tenant]}

    def _plan_chunk(self, sequence: Sequence, plan: SchedulerOutput, room: int) -> None:
        start, request = sequence.computed, sequence.request
        offered = self.encoder_cache.reach(sequence, min(sequence.length, start + room)) - start
        if not offered:  # it waits for an image
            return
        end = self.kv_caches[sequence.dp_rank].chunk(sequence, start + offered)
        last = end == sequence.length
        draws = last and sequence.length < sequence.limit
        wanted = int(draws)
        if request.unscored and end > request.scored:
            first = max(start, request.scored)
            wanted = end - first
            request.scored = min(end, sequence.prompt_length - 1)
            plan.prompts.append(PromptRows(sequence, plan.wanted, range(first, request.scored)))
        elif sequence.pooling and end > sequence.pooled:
            wanted = end - sequence.pooled
            plan.pooled.append(PromptRows(sequence, plan.wanted, range(sequence.pooled, end)))
            sequence.pooled = end
        tokens, key = sequence.tokens[start:end], sequence.key
        plan.spans.append(
            Span(
                tokens,
                start,
                end - start,
                sequence.pages,
                sequence.request_slot,
                key,
                sequence.adapter_start,
                wanted,
                sequence.long,
                sequence.window_pages,
                sequence.state,
                sequence.dp_rank,
            )
        )
        plan.budget -= offered
        plan.wanted += wanted
        plan.prefills |= end - start > 1
        plan.filling.update(sequence.page_keys(end // PAGE_SIZE)[start // PAGE_SIZE :])
        sequence.computed = end
        if draws:
            plan.drawing.append(sequence)
            plan.fresh.append(sequence)
            plan.rows.append(plan.wanted - 1)
            sequence.decoding = True
            sequence.length += 1
        elif last:
            plan.complete.append(sequence)

    def _admit(self, plan: SchedulerOutput, skipped: set[Hashable]) -> bool:
        """Start sequences in turn. False if one lacked room. None passes it, so a long prompt cannot starve."""
        promised = 0  # seats, to the choices that wait for their prompt's first
        while (plan.budget or not self._seats) and (sequence := self._next(skipped)):
            request, resumes = sequence.request, sequence.id not in sequence.request.waiting
            if request.prefilling and not resumes:
                promised += len(request.waiting)
                skipped.add(request if promised < len(self._seats) else request.group)
                continue
            if not self._seats:
                return False
            hit = self._match(sequence)
            ahead = len(hit.pages) + WORTH_WAITING - 1
            if not resumes and ahead < len(hit.keys) and hit.keys[ahead] in plan.filling:
                skipped.add((sequence.group.tenant, sequence.key))
                continue
            if not self._fits(sequence, hit):
                return False
            if resumes:
                self.preempted.remove(sequence)
            else:
                self.queue.start(sequence)
                sequence.cached_tokens = len(hit.pages) * PAGE_SIZE
                plan.started.append(sequence)
            self._seat(sequence, hit)
            self._plan_chunk(sequence, plan, plan.budget)
        return True

    def _next(self, skipped: Container[Hashable] = ()) -> Sequence | None:
        """Whose turn it is. At the same rank, a preempted sequence goes before a new one."""
        waiting = [each for each in (*self.preempted, self.queue.peek(skipped)) if each]
        return min(
            (each for each in waiting if each.group.tenant not in skipped),
            key=lambda each: priority(each.group),
            default=None,
        )

    def _make_way(self) -> None:
        """Preempt those who hold more than their share, until the sequence whose turn it is can start."""
        if (sequence := self._next()) is None or (sequence.request.prefilling and sequence not in self.preempted):
            return
        while other := gives_way(self.running.values(), sequence.group):
            if self._seats and self._fits(sequence, self._match(sequence)):
                return
            self._preempt(other)

    def _match(self, sequence: Sequence) -> PrefixHit:
        """Choose its dp_rank, and return what the prefix cache there has for it."""
        if self._short_context and sequence.length > self._short_context and not sequence.long:
            sequence.lengthen()
        hits = [dp_rank.match(sequence) for dp_rank in self.kv_caches]
        sequence.dp_rank = max(range(len(hits)), key=lambda n: self.kv_caches[n].available + len(hits[n].pages))
        return hits[sequence.dp_rank]

    def _fits(self, sequence: Sequence, hit: PrefixHit) -> bool:
        return self.kv_caches[sequence.dp_rank].fits(sequence, hit)

    def _seat(self, sequence: Sequence, hit: PrefixHit) -> None:
        self.kv_caches[sequence.dp_rank].admit(sequence, hit)
        sequence.request_slot = self._seats.pop()
        self.running[sequence.id] = sequence
        sequence.group.running += 1
        sequence.group.tenant.running += 1

    def _vacate(self, sequence: Sequence) -> None:
        self.kv_caches[sequence.dp_rank].release(sequence)
        self.encoder_cache.release(sequence)
        self._seats.append(sequence.request_slot)
        del self.running[sequence.id]
        sequence.group.running -= 1
        sequence.group.tenant.running -= 1
        sequence.request_slot, sequence.computed, sequence.decoding = -1, 0, False

    def _end(self, sequence: Sequence, output: Output, finish: Literal["stop", "length", "cancelled", "error"]) -> None:
        if sequence.request_slot >= 0:
            self._vacate(sequence)
        else:
            self.preempted.remove(sequence)
        sequence.ended = True
        self.queue.finish(sequence)
        output.finish, output.cached_tokens = finish, sequence.cached_tokens
        self.outbox.add_last(output, sequence.key)
