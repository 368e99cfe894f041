"""The KV cache manager: what sequences hold of one device's KV memory, and what its prefix cache can give them."""

from array import array
from typing import NamedTuple

from loramux.app.engine.kv_cache.budget import Budget
from loramux.app.engine.kv_cache.copies import CopyQueue, PageKind
from loramux.app.engine.kv_cache.host_cache import HostCache
from loramux.app.engine.kv_cache.page_pool import PagePool
from loramux.app.engine.kv_cache.recurrent_state import RecurrentStateManager
from loramux.app.engine.kv_cache.sliding_window import SlidingWindowManager
from loramux.app.engine.sequence import Sequence
from loramux.app.engine.span import PAGE_SIZE, pages_for

TAIL = 8  # tokens at a prompt's end that its chat's next turn may lack: templates drop an opening of the reasoning
WORTH_COPYING = 4  # pages. Fewer are computed again, which takes less time than to wait for them
PAGES_A_STATE = 64  # of those that are copied out ahead of eviction, as a prompt leaves a snapshot or two


class PrefixHit(NamedTuple):
    """What the prefix cache has for a sequence."""

    keys: list[bytes]  # of the pages that a sequence may take from the cache
    pages: list[int]  # the full pages that it gets, with 0 for each that is on the host
    known: int  # how many are cached. The others lack the window pages or the state that would have to go with them


class KVCacheManager:
    """Gives sequences their pages, window pages and recurrent states, and keeps those as a prefix cache.

    Every sequence has full pages for all its tokens. Where all layers have windows, these stand for no memory.
    """

    def __init__(self, budget: Budget, max_running: int, shared: PagePool | None = None) -> None:
        """`shared` has the first kind of pages that has memory, if those are in one pool with the adapters."""
        pages = budget.pages
        if not pages:
            most_sequences = min(-(-budget.window_pages // pages_for(budget.window)), max_running)
            pages = budget.window_pages + pages_for(budget.max_context) * most_sequences
        first = shared or PagePool(budget.pool_pages)
        self.pages, in_window = (first, PagePool(budget.window_pages)) if budget.pages else (PagePool(pages), first)
        self.window = SlidingWindowManager(in_window, budget.window) if budget.window else None
        self.states = RecurrentStateManager(budget.states) if budget.states else None
        self.sequences = 0
        self._others = [each for each in (self.window, self.states) if each]
        self._pools = ([self.pages] if budget.pages else []) + [each.pool for each in self._others]
        self._filled: list[Sequence] = []
        self.host: dict[PageKind, HostCache] = {}

    def add_host_tier(self, budget: Budget, ahead: int, copies: CopyQueue, dp_rank: int) -> None:
        """So many pages `ahead` of eviction are copied to the host."""
        pools = self.pages, self.window.pool if self.window else None, self.states.pool if self.states else None
        for kind, pool, slots in zip(PageKind, pools, budget.host_slots, strict=True):
            if pool:
                own = ahead // PAGES_A_STATE if kind == PageKind.STATE else ahead
                self.host[kind] = HostCache(pool, slots, own, copies, dp_rank, kind)

    @property
    def total(self) -> int:
        """Pages of the first kind that has memory."""
        return self._pools[0].total

    @property
    def lent(self) -> int:
        """Of `total`, those whose memory held adapters have."""
        return self.total - self._pools[0].used - self._pools[0].available

    @property
    def available(self) -> int:
        """How many times a sequence could get its next page."""
        return min(self.pages.available, self.window.pool.available) if self.window else self.pages.available

    @property
    def used(self) -> int:
        """Of those that are not lent, the share that sequences hold of the kind that is closest to running out."""
        total = self.total - self.lent
        return max(-(-pool.used * total // (pool.used + pool.available or 1)) for pool in self._pools)

    def match(self, sequence: Sequence) -> PrefixHit:
        reusable = min(sequence.reusable, _last_mark(sequence)) if self.states else sequence.reusable
        keys = sequence.page_keys(reusable // PAGE_SIZE)
        pages = self.pages.match(keys)
        if 0 in pages and len(pages) - pages.index(0) < WORTH_COPYING:
            del pages[pages.index(0) :]
        count = len(pages)
        while (fewer := min((each.resumable(keys, count) for each in self._others), default=count)) < count:
            count = fewer
        return PrefixHit(keys, pages[:count], len(pages))

    def fits(self, sequence: Sequence, hit: PrefixHit) -> bool:
        """With a page to spare for each running sequence, or the next steps would preempt the new one again."""
        keys, missing = hit.keys[: len(hit.pages)], pages_for(sequence.length) - len(hit.pages)
        return (
            missing + self.pages.count_idle(hit.pages) + self.sequences + self.pages.promised <= self.pages.available
            and (not self.window or self.window.fits(keys, missing, self.sequences))
            and (not self.states or self.states.fits(sequence, keys))
        )

    def admit(self, sequence: Sequence, hit: PrefixHit) -> None:
        for host in self.host.values():
            host.begin_admission()
        keys = hit.keys[: len(hit.pages)]
        cached = self.pages.claim(keys)
        missing = pages_for(sequence.length) - len(cached)
        sequence.pages = array("i", cached + [self.pages.take() for _ in range(missing)])
        sequence.published, sequence.computed = len(cached), len(cached) * PAGE_SIZE
        sequence.marks = [hit.known * PAGE_SIZE] + ([] if sequence.pooling else [_last_mark(sequence)])
        self.sequences += 1
        for each in self._others:
            each.admit(sequence, keys)
        more = {PageKind.FULL: 0, PageKind.WINDOW: missing, PageKind.STATE: len(sequence.marks)}
        tickets = [host.end_admission(keys, more[kind]) for kind, host in self.host.items()]
        sequence.awaited_copy = max(tickets, default=0)

    def grow(self, sequence: Sequence) -> bool:
        """Give a decoding sequence its next page. False if there is no room."""
        added = self.add_page(sequence)
        if added and self.states:
            self.states.follow_reply(sequence)
        return added

    def add_page(self, sequence: Sequence) -> bool:
        """As `grow`, for a page that only draft tokens reach so far."""
        if self.window:
            self._publish(sequence)
            self.window.trim(sequence)
        if not self.pages.available or (self.window and not self.window.grow(sequence)):
            return False
        sequence.pages.append(self.pages.take())
        return True

    def prepare(self, sequence: Sequence) -> bool:
        """See to it that a prompt's next chunk can have one token, or a whole two-way image. False if not."""
        end = sequence.unbroken(sequence.computed).stop
        return not self.window or self.window.chunk(sequence, end) == end

    def chunk(self, sequence: Sequence, end: int) -> int:
        """Provide for the next chunk of a prompt, and return where it ends: at `end` or before."""
        self._filled.append(sequence)
        if self.window:
            end = self.window.chunk(sequence, end)
        return self.states.chunk(sequence, end) if self.states else end

    def end_step(self) -> None:
        """Once a step is scheduled: offer what it computes to later steps, and give up what only it needs."""
        for host in self.host.values():
            host.look_ahead()
        for sequence in self._filled:
            self._publish(sequence)
            if self.window:
                self.window.trim(sequence)
        self._filled.clear()
        if self.states:
            self.states.end_step()

    def release(self, sequence: Sequence) -> None:
        self._publish(sequence)
        self.pages.release(reversed(sequence.pages))  # a prefix is of no use without its start, so that goes last
        sequence.pages = array("i")
        self.sequences -= 1
        for each in self._others:
            each.release(sequence)

    def reset_prefix_cache(self) -> None:
        for pool in self.pages, *(each.pool for each in self._others):
            pool.forget_keys()
        for host in self.host.values():
            host.reset()

    def _publish(self, sequence: Sequence) -> None:
        full = min(sequence.computed, len(sequence.tokens)) // PAGE_SIZE
        keys = sequence.page_keys(full)
        for index in range(sequence.published, full):
            self.pages.publish(sequence.pages[index], keys[index])
            if self.window:
                self.window.pool.publish(sequence.window_pages[index], keys[index])
        sequence.published = full


def _last_mark(sequence: Sequence) -> int:
    return max(len(sequence.tokens) - TAIL, 0) // PAGE_SIZE * PAGE_SIZE
