"""The running batch: the sequences that hold a request slot and KV cache, and those that were preempted from it."""

from collections import deque
from collections.abc import Callable

from loramux.app.engine.kv_cache.manager import KVCacheManager, PrefixHit
from loramux.app.engine.scheduler.encoder_cache import EncoderCache
from loramux.app.engine.sequence import Sequence
from loramux.app.engine.span import PAGE_SIZE


class RunningBatch:
    """The sequences that have started and not ended. It gives out what they need, and the scheduler says to whom.

    Pages and request slots are given up without waiting for the device: it runs steps in order, so whoever gets them
    next comes after every step that was launched with them.
    """

    def __init__(
        self, kv_caches: list[KVCacheManager], max_running: int, short_context: int | None, encoder_cache: EncoderCache
    ) -> None:
        # With data-parallel attention a sequence's KV is all on one rank, and each rank has its own prefix cache.
        self.kv_caches = kv_caches
        self.free_slots = list(reversed(range(max_running)))
        self.running: dict[int, Sequence] = {}  # by priority, and then oldest first
        self.preempted: deque[Sequence] = deque()  # oldest first
        self.preemptions = 0
        self._short_context = short_context
        self._encoder_cache = encoder_cache

    def match(self, sequence: Sequence) -> PrefixHit:
        """Choose its data-parallel rank, and return what the prefix cache there has for it."""
        if self._short_context and sequence.length > self._short_context and not sequence.long:
            sequence.lengthen()
        hits = [kv_cache.match(sequence) for kv_cache in self.kv_caches]
        sequence.dp_rank = max(range(len(hits)), key=lambda n: self.kv_caches[n].available + len(hits[n].pages))
        return hits[sequence.dp_rank]

    def fits(self, sequence: Sequence, hit: PrefixHit) -> bool:
        return self.kv_caches[sequence.dp_rank].fits(sequence, hit)

    def add(self, sequence: Sequence, hit: PrefixHit) -> None:
        self.kv_caches[sequence.dp_rank].admit(sequence, hit)
        sequence.request_slot = self.free_slots.pop()
        out_of_order = self.runs_later_than(sequence)
        self.running[sequence.id] = sequence
        if out_of_order:
            self.running = dict(sorted(self.running.items(), key=lambda item: item[1].priority))
        sequence.group.running += 1
        sequence.group.tenant.running_groups += sequence.group.running == 1
        sequence.group.tenant.running += 1

    def remove(self, sequence: Sequence) -> None:
        if self.running.pop(sequence.id, None) is None:
            return self.preempted.remove(sequence)
        self.kv_caches[sequence.dp_rank].release(sequence)
        self._encoder_cache.release(sequence)
        self.free_slots.append(sequence.request_slot)
        sequence.group.running -= 1
        sequence.group.tenant.running_groups -= not sequence.group.running
        sequence.group.tenant.running -= 1
        sequence.request_slot, sequence.computed, sequence.decoding = -1, 0, False
        sequence.accepted = {}

    def preempt(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self.preempted.appendleft(sequence)
        self.preemptions += 1

    def runs_later_than(self, sequence: Sequence) -> bool:
        """Whether any that runs has a later priority."""
        return bool(self.running) and next(reversed(self.running.values())).priority > sequence.priority

    def displace(self, sequence: Sequence) -> bool:
        """Preempt the last sequence, if its priority is later. It must have no span in the step being scheduled."""
        if found := self.runs_later_than(sequence):
            self.preempt(next(reversed(self.running.values())))
        return found

    def reset_prefix_cache(self, preempt: bool) -> None:
        """Unless they are preempted, the running sequences go on with what they hold."""
        if preempt:
            for sequence in list(reversed(self.running.values())):
                self.preempt(sequence)
        for kv_cache in self.kv_caches:
            kv_cache.reset_prefix_cache()
        self._encoder_cache.reset()

    def grow(self, sequence: Sequence) -> bool:
        """Give a decoding sequence its next page. False if it was preempted instead."""
        if sequence.computed == self._short_context:  # LongRoPE's frequencies change here, so it is computed again
            self.preempt(sequence)
            return False
        return self.make_room(sequence, KVCacheManager.grow)

    def grow_for_drafts(self, sequence: Sequence) -> bool:
        """Add a page, if no other sequence is about to need it and LongRoPE's frequencies stay as they are."""
        kv_cache, end = self.kv_caches[sequence.dp_rank], len(sequence.pages) * PAGE_SIZE
        return kv_cache.available > kv_cache.sequences and end != self._short_context and kv_cache.add_page(sequence)

    def make_room(self, sequence: Sequence, take: Callable[[KVCacheManager, Sequence], bool]) -> bool:
        """Preempt the last sequences of its rank until it can take what it needs. False if that reached it."""
        while not take(self.kv_caches[sequence.dp_rank], sequence):
            last = next(each for each in reversed(self.running.values()) if each.dp_rank == sequence.dp_rank)
            self.preempt(last)
            if last is sequence:
                return False
        return True
