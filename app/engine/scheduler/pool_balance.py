"""How much of the shared pool adapters may hold, so that neither they nor the sequences' pages starve.

Adapters can always get their share, `Budget.adapter_bytes`, beside those that are pinned. If sequences hold that
memory, no new one starts in it, and the adapter is loaded once enough have ended. Beyond their share, adapters get
memory only for requests that then have the request slots and the pages to start. They lose it again as soon as a
sequence waits for pages.
"""

from collections.abc import Callable, Iterable

from loramux.app.engine.kv_cache.budget import Budget
from loramux.app.engine.kv_cache.shared_pool import SharedAdapterCache
from loramux.app.engine.prompt import Tenant
from loramux.app.engine.scheduler.adapter_lanes import AdapterLanes, Lane
from loramux.app.engine.scheduler.batch import RunningBatch
from loramux.app.engine.scheduler.policy import gives_way
from loramux.app.engine.sequence import Sequence
from loramux.app.engine.span import pages_for


class PoolBalance:
    """Sets the adapter cache's limit, and preempts for adapters whose requests would preempt for their pages."""

    def __init__(
        self,
        budget: Budget,
        cache: SharedAdapterCache,
        lanes: AdapterLanes,
        batch: RunningBatch,
        put_back: Callable[[Lane], object],
    ) -> None:
        """`put_back` returns a lane's sequences to the queue, and so releases its adapter."""
        self._share, self._page_bytes = budget.adapter_bytes, budget.block_bytes // budget.block_pages
        self._block_pages = budget.block_pages
        self._most = budget.pool_pages * self._page_bytes - budget.block_bytes  # page 0's block is never lent
        self._cache, self._lanes, self._batch, self._put_back = cache, lanes, batch, put_back

    def assure(self, paused: bool) -> None:
        """Raise the limit for new pins, and for an adapter that is larger than the share.

        In a pause no lane drains, so a pin may also have memory that only frozen sequences could have used.
        """
        cache = self._cache
        pins = sum(lane.size for lane in self._lanes.blocked if lane.pin) if paused else 0
        self._lanes.set_limit(max(cache.limit, self._assured(), pins and min(cache.held + pins, self._most)))

    def place(self, only_pins: bool) -> None:
        """Load the held adapters whose memory can be had. No sequence may have a span in this step yet."""
        cache, tenants = self._cache, set[Tenant]()
        for key in sorted(cache.unplaced, key=lambda key: self._lanes[key].priority):
            cache.place(key)
            lane = self._lanes[key]
            while key in cache.unplaced and (lane.pin or not only_pins) and (other := self._gives_way(lane, tenants)):
                self._batch.preempt(other)
                cache.place(key)

    def rebalance(self, stuck: Sequence | None) -> None:
        """After a step's sequences have started. `stuck` is the one whose turn it is, if it could not."""
        cache, assured = self._cache, self._assured()
        if stuck is None:
            if self._lanes.blocked and not self._batch.preempted:
                self._lanes.set_limit(max(cache.limit, cache.held + self._affordable()))
        elif max(cache.limit, cache.held) > assured and self._batch.free_slots and not self._fits(stuck):
            self._release_for(stuck, assured)
            wanted = cache.held - pages_for(stuck.length) * self._page_bytes
            self._lanes.set_limit(max(assured, min(cache.limit, wanted)))

    def _assured(self) -> int:
        """At most the cache's capacity, beside which any one sequence fits."""
        lanes, capacity = self._lanes, self._cache.capacity
        first = lanes.blocked[0].size if lanes.blocked else 0
        return min(capacity, capacity - lanes.unpinned_bytes + max(self._share, first))

    def _gives_way(self, lane: Lane, refused: set[Tenant]) -> Sequence | None:
        """As for a sequence that lacks pages. `refused` collects the tenants for which nobody does."""
        running = self._batch.running.values()
        if (last := next(reversed(running), None)) is None or lane.pin or last.priority > lane.priority:
            return last
        group = next(self._lanes.prompts(lane)).group
        if group.tenant not in refused and (other := gives_way(running, group)):
            return other
        refused.add(group.tenant)
        return None

    def _affordable(self) -> int:
        """The bytes of the first blocked lanes whose requests could start, after those that wait in the others."""
        batch, lanes = self._batch, self._lanes
        slots = len(batch.free_slots)
        pages = min(each.available - each.promised for each in self._cache.ranks) - len(batch.running)
        spare = (pages - self._block_pages) * self._page_bytes  # the arena is rounded up to blocks

        def start(lanes: Iterable[Lane]) -> None:
            nonlocal slots, spare
            for prompt in (prompt for lane in lanes if lane.waiting for prompt in self._lanes.prompts(lane)):
                if slots <= 0:
                    return
                slots -= len(prompt.waiting)
                spare -= (pages_for(len(prompt.tokens)) + len(prompt.waiting)) * self._page_bytes

        start([*lanes.held, *filter(None, [lanes.get(None)])])
        size = 0
        for lane in lanes.blocked:
            if slots <= 0:
                break
            start([lane])
            if size + lane.size > spare:
                break
            size += lane.size
        return size

    def _release_for(self, stuck: Sequence, assured: int) -> None:
        """Lanes that only wait would keep their memory for good, as none of their requests passes `stuck`.

        They keep it while a running sequence may yet make the room, unless their priority is later.
        """
        batch, lanes = self._batch, self._lanes
        in_use = {each.key for each in batch.running.values()}
        waiting = [lane for lane in reversed(lanes.held) if lane.pin is None and lane.key not in in_use]
        for lane in sorted(waiting, key=lambda lane: (lane.key == stuck.key, -lane.priority)):
            if self._cache.held <= assured or (in_use and lane.priority <= stuck.priority) or self._fits(stuck):
                return
            self._put_back(lane)

    def _fits(self, sequence: Sequence) -> bool:
        return self._batch.fits(sequence, self._batch.match(sequence))
