"""Which adapters hold device memory for the requests that wait, and which must drain to make room.

Each adapter has a lane. A lane whose adapter does not fit is blocked. Blocked lanes get room in their order of
arrival, with tenants alternating: the lanes that will drain soonest are closed to new requests, and a later lane passes
the first blocked one only with room that it does not count on. Among the other lanes, `policy.py` chooses.

A lane has the soonest priority of its requests. Sooner lanes get room first and are never closed for later ones. Nor do
they wait for later ones to drain: those are `in_the_way`, and their sequences go back to the queue.
"""

from bisect import insort
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from loramux.app.common.messages import HostAdapter
from loramux.app.common.priority import NORMAL
from loramux.app.engine.prompt import SharedPrompt, Tenant
from loramux.app.engine.scheduler.policy import Turns
from loramux.app.engine.sequence import Sequence
from loramux.lora.memory.adapter_cache import AdapterCache
from loramux.lora.memory.extents import aligned

LOOKAHEAD = 32  # blocked lanes that one pass considers, so that a long queue does not slow the steps


@dataclass(eq=False, slots=True)
class Lane:
    """All that wants one adapter."""

    key: str | None  # None: the base model
    size: int
    waiting: int = 0  # sequences
    started: set[Sequence] = field(default_factory=set)
    unfinished: Counter[int] = field(default_factory=Counter)  # both of those, by priority
    priority: int = NORMAL  # the soonest of them. A pin counts as normal
    pin: HostAdapter | None = None
    dropped: bool = False
    blocked: bool = False
    tenant: Tenant | None = None  # while it is blocked: whom it counts for, and its round
    round: int = 0

    def drain_time(self) -> tuple[int, int, int]:
        """An order, soonest first. A later priority need not drain at all."""
        return -self.priority, self.waiting, max((each.limit - each.length for each in self.started), default=0)


class AdapterLanes(dict[str | None, Lane]):
    """The lanes by their keys. It holds their adapters in the cache, and opens the turns of those that may start."""

    def __init__(self, cache: AdapterCache, turns: Turns, max_running: int) -> None:
        self.held: dict[Lane, None] = {}  # an ordered set
        self.blocked: list[Lane] = []  # by priority, then by round, then by arrival
        self.unpinned_bytes = cache.capacity
        self._cache, self._turns, self._max_running = cache, turns, max_running
        self._closed: dict[Lane, int] = {}  # held lanes that are draining -> how many more each may start
        self._claimant: Lane | None = None  # the first blocked lane
        self._claimed: set[Lane] = set()  # the closed lanes whose room it counts on

    def of(self, adapter: HostAdapter | None) -> Lane:
        """Its lane, which may be new. `refresh` must follow."""
        key, size = (adapter.key, aligned(adapter.size)) if adapter else (None, 0)
        return self.setdefault(key, Lane(key, size))

    def start(self, sequence: Sequence) -> None:
        lane = self[sequence.key]
        lane.started.add(sequence)
        if lane in self._closed:
            self._closed[lane] -= 1
        self.refresh(lane)

    def batch_is_full(self) -> None:
        """Closed lanes may fill one batch. Any more would only lengthen the wait for their room."""
        for lane in [lane for lane, quota in self._closed.items() if quota and lane.started]:
            self._closed[lane] = 0
            self.refresh(lane)

    def set_pin(self, lane: Lane, pin: HostAdapter | None) -> None:
        self.unpinned_bytes -= lane.size * ((pin is not None) - (lane.pin is not None))
        lane.pin = pin
        if pin is not None:
            if lane in self._claimed:
                self._claimant = None
            self._reopen(lane)
        self.refresh(lane)

    def set_limit(self, limit: int) -> None:
        """Change what adapters may hold. Under a lower limit, the first blocked lane needs more lanes to drain."""
        if limit < self._cache.limit:
            self._claimant = None
        self._cache.limit = limit

    def prompts(self, lane: Lane) -> Iterator[SharedPrompt]:
        """Those that wait in it."""
        return self._turns.prompts(lane.key)

    def drop(self, key: str) -> None:
        if key in self:
            self[key].dropped = True
        else:
            self._cache.evict(key)

    def too_large(self, lane: Lane) -> bool:
        return lane.pin is None and lane.size > self.unpinned_bytes

    def grant(self) -> Lane | None:
        """Give room to the blocked lanes that can have it, which loads their adapters, and make room for the rest.

        It stops at a lane that is too large, and returns it. Call it again once that lane's requests have ended.
        """
        while lane := self._next_to_grant():
            if self.too_large(lane):
                return lane
            source = lane.pin or next(self._turns.prompts(lane.key)).adapter
            assert source is not None
            self._cache.hold(source.key, source.offset, source.size)
            self.held[lane] = None
            self._unblock(lane)
            self.refresh(lane)
        for lane in [lane for lane in self._closed if not self.blocked or lane.priority < self.blocked[0].priority]:
            self._reopen(lane)
            self.refresh(lane)
        if self.blocked:
            first = [lane for lane in self.blocked[:LOOKAHEAD] if lane.priority == self.blocked[0].priority]
            # At most half of the pool drains at once, so that the other half keeps the device busy.
            unpinned = self.unpinned_bytes + self._cache.limit - self._cache.capacity
            wanted = min(sum(lane.size for lane in first), unpinned // 2)
            coming = self._cache.room + sum(lane.size for lane in self._closed)
            self._close((lane for lane in self.held if lane not in self._closed), wanted - coming)
        return None

    def in_the_way(self, latest: int) -> list[Lane]:
        """Lanes that only later priorities keep on the device, if their room is all that the first blocked one lacks.

        `latest` is the priority of any request.
        """
        if not self.blocked or (first := self.blocked[0]).priority >= latest:
            return []
        later = [lane for lane in self.held if lane.pin is None and self._held_for(lane) > first.priority]
        later.sort(key=lambda lane: (self._held_for(lane), -len(lane.started)))
        chosen, lacking = [], first.size - self._cache.room
        while later and lacking > 0:
            chosen.append(later.pop())
            lacking -= chosen[-1].size
        return chosen if lacking <= 0 else []

    def give_up(self, lane: Lane) -> None:
        """Release the adapter of a lane whose sequences are all in the queue."""
        self._closed[lane] = 0
        self.refresh(lane)

    def refresh(self, lane: Lane) -> None:
        """Put a lane where it belongs after a change: held or not, open or closed, blocked or gone."""
        self._rank(lane)
        may_start = bool(lane.waiting) and self._closed.get(lane) != 0
        if lane.key is not None and lane in self.held and not (may_start or lane.started or lane.pin):
            del self.held[lane]
            self._cache.release(lane.key)
            self._reopen(lane)
        if may_start and (lane.key is None or lane in self.held):
            self._turns.open(lane.key)
        else:
            self._turns.close(lane.key)
        if lane.key is None or lane in self.held:
            return
        if not (lane.waiting or lane.pin):
            self._unblock(lane)
            del self[lane.key]
            if lane.dropped:
                self._cache.evict(lane.key)
        elif not lane.blocked:
            self._block(lane)

    def _rank(self, lane: Lane) -> None:
        priority = min(lane.unfinished, default=lane.priority if lane.pin is None else NORMAL)
        priority = priority if lane.pin is None else min(priority, NORMAL)
        if priority != lane.priority:
            if lane.blocked or lane in self.held:  # the first blocked lane may now count on others
                self._claimant = None
            self._unblock(lane)
            lane.priority = priority

    def _held_for(self, lane: Lane) -> int:
        """The soonest priority that can use a held lane. Those who wait in a closed one cannot."""
        return min(each.priority for each in lane.started) if self._closed.get(lane) == 0 else lane.priority

    def _next_to_grant(self) -> Lane | None:
        room = self._cache.room
        for place, lane in enumerate(self.blocked[:LOOKAHEAD]):
            if lane.size <= room or self.too_large(lane):
                return lane
            if place == 0:
                if lane is not self._claimant:
                    self._claimant, self._claimed = lane, self._close(self.held, lane.size - room)
                room = min(room, room + sum(each.size for each in self._claimed) - lane.size)
        return None

    def _block(self, lane: Lane) -> None:
        """A round has one lane of each tenant, and a tenant that has none joins the current one."""
        first = next((each for each in self._turns.prompts(lane.key) if each.priority == lane.priority), None)
        lane.blocked, lane.tenant = True, first.group.tenant if first else None
        after_its_own = (each.round + 1 for each in reversed(self.blocked) if each.tenant is lane.tenant)
        current = next((each.round for each in self.blocked if each.priority == lane.priority), 0)
        lane.round = next(after_its_own, current)
        insort(self.blocked, lane, key=lambda each: (each.priority, each.round))

    def _unblock(self, lane: Lane) -> None:
        if lane.blocked:
            lane.blocked = False
            self.blocked.remove(lane)
        if lane is self._claimant:
            self._claimant = None

    def _close(self, lanes: Iterable[Lane], size: int) -> set[Lane]:
        """Close enough of `lanes` to free `size` bytes. Each may still start one batch of what it has waiting."""
        chosen: set[Lane] = set()
        if size <= 0:
            return chosen
        no_sooner = (lane for lane in lanes if lane.pin is None and lane.priority >= self.blocked[0].priority)
        for lane in sorted(no_sooner, key=Lane.drain_time):
            chosen.add(lane)
            self._closed.setdefault(lane, min(lane.waiting, max(self._max_running - len(lane.started), 0)))
            if not self._closed[lane]:
                self._turns.close(lane.key)
            size -= lane.size
            if size <= 0:
                break
        return chosen

    def _reopen(self, lane: Lane) -> None:
        self._closed.pop(lane, None)
        self._claimed.discard(lane)
