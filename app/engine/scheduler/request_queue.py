"""The queue of requests that wait, and which adapters hold device memory for them.

Each adapter has a lane. A lane whose adapter does not fit is blocked. Blocked lanes get room in their order of
arrival, with tenants alternating: the lanes that will drain soonest are closed to new requests, and a later lane passes
the first blocked one only with room that it does not count on. Among the other lanes, `turns.py` chooses.
"""

from collections import OrderedDict
from collections.abc import Container, Hashable, Iterable
from dataclasses import dataclass, field
from itertools import islice
from typing import Literal

from loramux.app.common.messages import EngineRequest, Failure, HostAdapter, Output, Pin
from loramux.app.engine.prompt import Group, Prompt, Tenant
from loramux.app.engine.scheduler.outbox import Outbox
from loramux.app.engine.scheduler.policy import Rounds, Turns
from loramux.app.engine.sequence import Sequence
from loramux.lora.memory.extents import aligned
from loramux.lora.memory.pool import AdapterPool

LOOKAHEAD = 32  # blocked lanes that one pass considers, so that a long queue does not slow the steps


@dataclass(eq=False, slots=True)
class Lane:
    key: str | None  # None: the base model
    size: int
    waiting: int = 0  # sequences
    started: set[Sequence] = field(default_factory=set)
    pin: HostAdapter | None = None
    dropped: bool = False

    def drain_time(self) -> tuple[int, int]:
        """An order, soonest first."""
        return self.waiting, max((each.limit - each.length for each in self.started), default=0)


class FairQueue:
    def __init__(self, pool: AdapterPool, outbox: Outbox, seats: int, max_wait: float) -> None:
        self._pool = pool
        self._outbox = outbox
        self._seats = seats
        self._max_wait = max_wait
        self._waiting: dict[int, Prompt] = {}  # by the id of each choice that has not started
        self._tenants: dict[str, Tenant] = {}
        self._groups: dict[int, Group] = {}
        self._deadlines: OrderedDict[Group, float] = OrderedDict()  # of those that have not begun, oldest first
        self._next: Sequence | None = None  # the last that `peek` gave
        self._lanes: dict[str | None, Lane] = {}
        self._held: dict[Lane, str] = {}  # lanes whose adapters the pool holds
        self._turns = Turns()  # the keys of lanes that may start a sequence are open
        self._blocked: Rounds[Lane] = Rounds()
        self._closed: dict[Lane, int] = {}  # held lanes that are draining -> how many more each may start
        self._claimant: Lane | None = None  # the first blocked lane
        self._claimed: set[Lane] = set()  # the closed lanes whose room it counts on
        self._pinned_bytes = 0
        self._pins: dict[int, tuple[Lane, float]] = {}  # unanswered, with their deadlines

    def __len__(self) -> int:
        return len(self._waiting)

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._pins)

    def add(self, submit: EngineRequest, max_context: int, now: float) -> None:
        id = submit.id if submit.group is None else submit.group
        if id not in self._groups:
            tenant = self._tenants.setdefault(submit.tenant, Tenant(submit.tenant))
            tenant.groups += 1
            self._groups[id] = group = Group(id, tenant)
            self._deadlines[group] = now + self._max_wait
        request, lane = Prompt(submit, self._groups[id], max_context), self._lane(submit.adapter)
        request.group.waiting[request] = None
        request.group.unfinished += submit.n
        self._waiting.update(dict.fromkeys(request.waiting, request))
        self._turns.add(request)
        lane.waiting += submit.n
        self._settle(lane)
        self.grant()

    def peek(self, skipped: Container[Hashable] = ()) -> Sequence | None:
        """The sequence whose turn it is, among those whose adapter is ready. See `Turns.next` for `skipped`."""
        if (request := self._turns.next(skipped, self._pool.ready)) is None:
            return None
        id = next(iter(request.waiting))
        if self._next is None or self._next.id != id:
            self._next = Sequence(request, id)
        return self._next

    def start(self, sequence: Sequence) -> None:
        """Take a sequence out of the queue. Its adapter stays on the device until `finish`.

        Its group has now begun, and the rest of it waits for as long as it takes.
        """
        lane, request = self._lanes[sequence.key], sequence.request
        self._deadlines.pop(sequence.group, None)
        self._turns.took(request)
        self._leave(request, sequence.id)
        request.started += 1
        lane.started.add(sequence)
        if lane in self._closed:
            self._closed[lane] -= 1
        self._settle(lane)

    def finish(self, sequence: Sequence) -> None:
        lane = self._lanes[sequence.key]
        lane.started.remove(sequence)
        sequence.request.started -= 1
        self._count_end(sequence.group)
        self._settle(lane)

    def batch_is_full(self) -> None:
        """Closed lanes may fill one batch. Any more would only lengthen the wait for their room."""
        for lane in [lane for lane, quota in self._closed.items() if quota and lane.started]:
            self._closed[lane] = 0
            self._settle(lane)

    def cancel(self, id: int, failure: Failure | None = None) -> None:
        if id in self._waiting:
            self._remove(id, failure)

    def pin(self, command: Pin, now: float) -> None:
        lane = self._lane(command.adapter)
        if lane.pin is None and lane.size > self._unpinned_bytes:
            detail = (
                f"Pinning this adapter takes {lane.size:,} bytes of device memory, and {self._unpinned_bytes:,} of "
                f"{self._pool.capacity:,} are not pinned. Unpin another adapter, or raise --adapter-memory."
            )
            failure = Failure("no_room_to_pin", detail)
            self._outbox.add_last(Output(command.id, finish="error", failure=failure), None)
        else:
            self._set_pin(lane, command.adapter)
            self._pins[command.id] = lane, now + self._max_wait
        self._settle(lane)
        self.grant()

    def unpin(self, key: str) -> None:
        if lane := self._lanes.get(key):
            self._answer_pins(lane, "cancelled")
            self._set_pin(lane, None)
            self._settle(lane)

    def drop(self, key: str) -> None:
        if lane := self._lanes.get(key):
            lane.dropped = True
        else:
            self._pool.evict(key)

    def expire(self, now: float) -> None:
        """End the groups that have waited too long to begin, and answer the pins whose adapters have arrived."""
        while self._deadlines and self._deadlines[group := next(iter(self._deadlines))] < now:
            starved = self._lanes[next(iter(group.waiting)).key] in self._blocked
            detail = f"The request waited {self._max_wait:g} s " + (
                "for its adapter to fit on the device. Retry later, or raise --adapter-memory."
                if starved
                else "in the queue, because the server is overloaded. Retry later, or add a replica."
            )
            self._fail(group.waiting, Failure("queue_timeout", detail))
        for lane, deadline in list(self._pins.values()):
            if lane in self._held:
                if not self._pool.reading(self._held[lane]):
                    self._answer_pins(lane, "stop")
            elif deadline < now and lane.pin:
                detail = (
                    f"Running requests kept the device memory that this adapter needs for {self._max_wait:g} s. "
                    "Retry later, or raise --adapter-memory."
                )
                self._answer_pins(lane, "error", Failure("no_room_to_pin", detail))
                self._set_pin(lane, None)
                self._settle(lane)

    def grant(self) -> None:
        """Give room to the blocked lanes that can have it, which starts their copies, and make room for the rest."""
        while self._blocked and self._grant_one():
            pass
        if self._blocked:
            # At most half of the pool drains at once, so that the other half keeps the device busy.
            wanted = min(sum(lane.size for lane in islice(self._blocked, LOOKAHEAD)), self._unpinned_bytes // 2)
            coming = self._pool.room + sum(lane.size for lane in self._closed)
            self._close((lane for lane in self._held if lane not in self._closed), wanted - coming)
        elif self._closed:
            self._claimant = None
            for lane in list(self._closed):
                self._reopen(lane)
                self._settle(lane)

    @property
    def _unpinned_bytes(self) -> int:
        return self._pool.capacity - self._pinned_bytes

    def _grant_one(self) -> bool:
        room = self._pool.room
        for place, lane in enumerate(islice(self._blocked, LOOKAHEAD)):
            if lane.pin is None and lane.size > self._unpinned_bytes:
                self._refuse(lane)
                return True
            if lane.size <= room:
                self._hold(lane)
                return True
            if place == 0:
                if lane is not self._claimant:
                    self._claimant, self._claimed = lane, self._close(self._held, lane.size - room)
                room = min(room, room + sum(each.size for each in self._claimed) - lane.size)
        return False

    def _hold(self, lane: Lane) -> None:
        source = lane.pin or next(self._turns.requests(lane.key)).adapter
        assert source is not None
        self._pool.hold(source.key, source.offset, source.size)
        self._held[lane] = source.key
        self._unblock(lane)
        self._settle(lane)

    def _unblock(self, lane: Lane) -> None:
        self._blocked.discard(lane)
        if lane is self._claimant:
            self._claimant = None

    def _close(self, lanes: Iterable[Lane], size: int) -> set[Lane]:
        """Close enough of `lanes` to free `size` bytes. Each may still start one batch of what it has waiting."""
        chosen: set[Lane] = set()
        if size <= 0:
            return chosen
        for lane in sorted((lane for lane in lanes if lane.pin is None), key=Lane.drain_time):
            chosen.add(lane)
            self._closed.setdefault(lane, min(lane.waiting, max(self._seats - len(lane.started), 0)))
            if not self._closed[lane]:
                self._turns.close(lane.key)
            size -= lane.size
            if size <= 0:
                break
        return chosen

    def _reopen(self, lane: Lane) -> None:
        self._closed.pop(lane, None)
        self._claimed.discard(lane)

    def _refuse(self, lane: Lane) -> None:
        needs = f"The adapter needs {lane.size:,} bytes of device memory"
        if lane.size > self._pool.capacity:
            detail = f"{needs}, and adapters have {self._pool.capacity:,}. Raise --adapter-memory."
            failure = Failure("adapter_too_large/device", detail)
        else:
            detail = (
                f"{needs}, and pinned adapters leave {self._unpinned_bytes:,}. Unpin one, or raise --adapter-memory."
            )
            failure = Failure("no_adapter_room", detail)
        self._fail(self._turns.requests(lane.key), failure)

    def _fail(self, requests: Iterable[Prompt], failure: Failure) -> None:
        for id in [id for request in requests for id in request.waiting]:
            self._remove(id, failure)

    def _remove(self, id: int, failure: Failure | None) -> None:
        request = self._waiting[id]
        self._leave(request, id)
        self._count_end(request.group)
        self._outbox.add_last(Output(id, finish="error" if failure else "cancelled", failure=failure), request.key)
        self._settle(self._lanes[request.key])

    def _leave(self, request: Prompt, id: int) -> None:
        del self._waiting[id], request.waiting[id]
        self._lanes[request.key].waiting -= 1
        self._next = None
        if not request.waiting:
            self._turns.remove(request)
            del request.group.waiting[request]

    def _count_end(self, group: Group) -> None:
        group.unfinished -= 1
        if not group.unfinished:
            del self._groups[group.id]
            self._deadlines.pop(group, None)
            group.tenant.groups -= 1
            if not group.tenant.groups:
                del self._tenants[group.tenant.name]

    def _set_pin(self, lane: Lane, pin: HostAdapter | None) -> None:
        self._pinned_bytes += lane.size * ((pin is not None) - (lane.pin is not None))
        lane.pin = pin
        if pin is not None:
            if lane in self._claimed:
                self._claimant = None
            self._reopen(lane)

    def _answer_pins(
        self, lane: Lane, finish: Literal["stop", "cancelled", "error"], failure: Failure | None = None
    ) -> None:
        for id in [id for id, (pinned, _) in self._pins.items() if pinned is lane]:
            del self._pins[id]
            self._outbox.add_last(Output(id, finish=finish, failure=failure), lane.key)

    def _lane(self, adapter: HostAdapter | None) -> Lane:
        key, size = (adapter.key, aligned(adapter.size)) if adapter else (None, 0)
        if key not in self._lanes:
            self._lanes[key] = Lane(key, size)
        return self._lanes[key]

    def _settle(self, lane: Lane) -> None:
        """Put a lane where it belongs after a change."""
        may_start = bool(lane.waiting) and self._closed.get(lane) != 0
        if lane in self._held and not (may_start or lane.started or lane.pin):
            self._pool.release(self._held.pop(lane))
            self._reopen(lane)
        if may_start and (lane.key is None or lane in self._held):
            self._turns.open(lane.key)
        else:
            self._turns.close(lane.key)
        if lane.key is None or lane in self._held:
            return
        if lane.waiting or lane.pin:
            if lane not in self._blocked:
                first = next(self._turns.requests(lane.key), None)
                self._blocked.add(lane, first.group.tenant if first else None)
        else:
            self._unblock(lane)
            del self._lanes[lane.key]
            if lane.dropped:
                self._pool.evict(lane.key)
