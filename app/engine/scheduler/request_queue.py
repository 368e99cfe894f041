"""The request queue: the choices and the pins that wait, and how they end if they cannot be served."""

from bisect import insort
from collections import OrderedDict
from collections.abc import Container, Hashable, Iterable
from typing import Literal

from loramux.app.common.messages import EngineRequest, Failure, Output, Pin
from loramux.app.common.priority import NORMAL
from loramux.app.engine.prompt import Group, SharedPrompt, Tenant
from loramux.app.engine.scheduler.adapter_lanes import AdapterLanes, Lane
from loramux.app.engine.scheduler.outbox import Outbox
from loramux.app.engine.scheduler.policy import Turns
from loramux.app.engine.sequence import Sequence
from loramux.lora.memory.adapter_cache import AdapterCache


class RequestQueue:
    """What waits to start. `Turns` says whose turn it is, and `AdapterLanes` whose adapter gets device memory."""

    def __init__(self, adapters: AdapterCache, outbox: Outbox, max_running: int, max_wait: float) -> None:
        self._adapters, self._outbox, self._max_wait = adapters, outbox, max_wait
        self._turns = Turns()
        self.lanes = AdapterLanes(adapters, self._turns, max_running)
        self.waiting: dict[int, SharedPrompt] = {}  # by the id of each choice
        self.priorities: list[int] = []  # of all that wait or have started, sorted: one for each Tenant
        self.pins: dict[int, tuple[Lane, float]] = {}  # unanswered, with their deadlines
        self.paused_at: float | None = None  # a group's wait does not count from then on
        self._tenants: dict[tuple[str, int], Tenant] = {}
        self._groups: dict[int, Group] = {}
        self._deadlines: OrderedDict[Group, float] = OrderedDict()  # of those that have not begun, oldest first
        self._put_back: dict[int, Sequence] = {}  # those of `waiting` that had started
        self._next: Sequence | None = None  # the last that `peek` gave

    def add(self, request: EngineRequest, max_context: int, now: float) -> None:
        id = request.id if request.group is None else request.group
        if id not in self._groups:
            named = request.tenant, request.priority
            tenant = self._tenants.setdefault(named, Tenant(*named))
            if not tenant.groups:
                insort(self.priorities, tenant.priority)
            tenant.groups += 1
            self._groups[id] = group = Group(id, tenant)
            if tenant.priority <= NORMAL:
                self._deadlines[group] = self._waited_until(now) + self._max_wait
        prompt, lane = SharedPrompt(request, self._groups[id], max_context), self.lanes.of(request.adapter)
        prompt.group.waiting[prompt] = None
        prompt.group.unfinished += request.n
        self.waiting.update(dict.fromkeys(prompt.waiting, prompt))
        self._turns.add(prompt)
        lane.waiting += request.n
        lane.unfinished[prompt.priority] += request.n
        self.lanes.refresh(lane)
        self.grant()

    def peek(self, skipped: Container[Hashable] = ()) -> Sequence | None:
        """The sequence whose turn it is, among those whose adapter has arrived. See `Turns.next` for `skipped`."""
        if (prompt := self._turns.next(skipped, self._adapters.arrived)) is None:
            return None
        id = next(iter(prompt.waiting))
        if self._next is None or self._next.id != id:
            self._next = self._put_back.get(id) or Sequence(prompt, id)
        return self._next

    def start(self, sequence: Sequence) -> bool:
        """Take a sequence out of the queue, and say whether it is new. Its adapter stays until `finish` or `put_back`.

        Its group has now begun, and the rest of it waits for as long as it takes.
        """
        new = sequence.id not in self._put_back
        self._deadlines.pop(sequence.group, None)
        self._turns.took(sequence.prompt)
        self._leave(sequence.id)
        sequence.prompt.started += 1
        self.lanes.start(sequence)
        return new

    def put_back(self, lane: Lane) -> None:
        """Free a lane's device memory. Its sequences have left the batch, and will go on where they stopped."""
        for sequence in sorted(lane.started, key=lambda each: each.id):
            prompt = sequence.prompt
            if not prompt.waiting:
                prompt.group.waiting[prompt] = None
                self._turns.add(prompt)
            prompt.waiting[sequence.id] = None
            prompt.waiting.move_to_end(sequence.id, last=False)
            prompt.started -= 1
            self.waiting[sequence.id], self._put_back[sequence.id] = prompt, sequence
        lane.waiting += len(lane.started)
        lane.started.clear()
        self.lanes.give_up(lane)

    def report_arrivals(self, keys: list[str], now: float) -> None:
        """These adapters have reached the device since the last step."""
        for key in keys:
            self._outbox.reached(self._turns.prompts(key), "adapter_on_device", now)

    def finish(self, sequence: Sequence) -> None:
        if sequence.id in self._put_back:  # its last step was still in flight
            self._leave(sequence.id)
        else:
            self.lanes[sequence.key].started.remove(sequence)
            sequence.prompt.started -= 1
        self._count_end(sequence.prompt)

    def remove(self, id: int, failure: Failure | None) -> None:
        """End a choice that waits."""
        if id in self._put_back:
            self._put_back[id].ended = True
        prompt = self._leave(id)
        self._outbox.abort(id, failure, prompt.key)
        self._count_end(prompt)

    def pin(self, command: Pin, now: float) -> None:
        lanes, lane = self.lanes, self.lanes.of(command.adapter)
        if lanes.too_large(lane):
            detail = (
                f"Pinning this adapter takes {lane.size:,} bytes of device memory, and {lanes.unpinned_bytes:,} of "
                f"{self._adapters.capacity:,} are not pinned. Unpin another adapter, or raise --adapter-memory."
            )
            self._outbox.abort(command.id, Failure("no_room_to_pin", detail))
            lanes.refresh(lane)
        else:
            self.pins[command.id] = lane, now + self._max_wait
            lanes.set_pin(lane, command.adapter)
        self.grant()

    def unpin(self, key: str | None, failure: Failure | None = None) -> None:
        if lane := self.lanes.get(key):
            self._answer_pins(lane, "error" if failure else "cancelled", failure)
            self.lanes.set_pin(lane, None)

    def grant(self) -> None:
        """Load the adapters that there is room for, and refuse the requests whose adapters cannot fit."""
        while lane := self.lanes.grant():
            needs, capacity = f"The adapter needs {lane.size:,} bytes of device memory", self._adapters.capacity
            if lane.size > capacity:
                detail = f"{needs}, and adapters have {capacity:,}. Raise --adapter-memory."
                failure = Failure("adapter_too_large/device", detail)
            else:
                left = self.lanes.unpinned_bytes
                detail = f"{needs}, and pinned adapters leave {left:,}. Unpin one, or raise --adapter-memory."
                failure = Failure("no_adapter_room", detail)
            self._fail(self._turns.prompts(lane.key), failure)

    def pause(self, now: float) -> None:
        self.paused_at = self._waited_until(now)

    def resume(self, now: float) -> None:
        for group in self._deadlines:
            self._deadlines[group] += now - self._waited_until(now)
        self.paused_at = None

    def expire(self, now: float) -> None:
        """End the groups that have waited too long to begin, and answer the pins whose adapters have arrived."""
        while self._deadlines and self._deadlines[group := next(iter(self._deadlines))] < self._waited_until(now):
            starved = self.lanes[next(iter(group.waiting)).key].blocked
            detail = f"The request waited {self._max_wait:g} s " + (
                "for its adapter to fit on the device. Retry later, or raise --adapter-memory."
                if starved
                else "in the queue, because the server is overloaded. Retry later, or add a replica."
            )
            self._fail(group.waiting, Failure("queue_timeout", detail))
        for lane, deadline in list(self.pins.values()):
            if lane in self.lanes.held:
                if lane.key not in self._adapters.reading:
                    self._answer_pins(lane, "stop")
            elif deadline < now and lane.pin:
                detail = (
                    f"Running requests kept the device memory that this adapter needs for {self._max_wait:g} s. "
                    "Retry later, or raise --adapter-memory."
                )
                self.unpin(lane.key, Failure("no_room_to_pin", detail))

    def _waited_until(self, now: float) -> float:
        return now if self.paused_at is None else self.paused_at

    def _fail(self, prompts: Iterable[SharedPrompt], failure: Failure) -> None:
        for id in [id for prompt in prompts for id in prompt.waiting]:
            self.remove(id, failure)

    def _leave(self, id: int) -> SharedPrompt:
        prompt, self._next = self.waiting.pop(id), None
        del prompt.waiting[id]
        self._put_back.pop(id, None)
        self.lanes[prompt.key].waiting -= 1
        if not prompt.waiting:
            self._turns.remove(prompt)
            del prompt.group.waiting[prompt]
        return prompt

    def _count_end(self, prompt: SharedPrompt) -> None:
        lane, group = self.lanes[prompt.key], prompt.group
        lane.unfinished[prompt.priority] -= 1
        if not lane.unfinished[prompt.priority]:
            del lane.unfinished[prompt.priority]
        self.lanes.refresh(lane)
        group.unfinished -= 1
        if not group.unfinished:
            del self._groups[group.id]
            self._deadlines.pop(group, None)
            group.tenant.groups -= 1
            if not group.tenant.groups:
                del self._tenants[group.tenant.name, prompt.priority]
                self.priorities.remove(prompt.priority)

    def _answer_pins(
        self, lane: Lane, finish: Literal["stop", "cancelled", "error"], failure: Failure | None = None
    ) -> None:
        for id in [id for id, (pinned, _) in self.pins.items() if pinned is lane]:
            del self.pins[id]
            self._outbox.last.append((Output(id, finish=finish, failure=failure), lane.key))
