"""The fairness policy: whose sequence starts next, and whose gives way when the batch is full.

The tenant with the fewest running sequences goes first. Within a tenant, adapters take turns, and within an adapter
its groups do. Only a group that crowds its tenant, with over an eighth of its running sequences, goes after the others.
"""

from bisect import insort
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Container, Hashable, Iterator
from itertools import count
from typing import Generic, TypeVar

from loramux.app.engine.prompt import Group, Prompt, Tenant
from loramux.app.engine.sequence import Sequence

T = TypeVar("T", bound=Hashable)

CROWD = 8
TURN = 16  # choices of one prompt that start together, while its pages are cached

Line = OrderedDict[Group, OrderedDict[Prompt, None]]  # one tenant's requests for one adapter


def priority(group: Group) -> tuple[int, int]:
    """The lower goes first."""
    running = group.tenant.running
    return running, group.running if group.running * CROWD > running else 0


def gives_way(running: Collection[Sequence], waiting: Group) -> Sequence | None:
    """The youngest sequence of whoever would rank behind `waiting` even without it, and so cannot take it back."""
    own = waiting.tenant
    groups = {each.group: None for each in running if each.group.running > 1 or each.group.tenant is not own}
    others = [each for each in groups if each.tenant.running - 1 > own.running]
    crowds = [
        each for each in groups if each.tenant is own and each.running - 1 > max(waiting.running, own.running / CROWD)
    ]
    if not (others or crowds):
        return None
    largest = max(reversed(others or crowds), key=lambda group: (group.tenant.running, group.running))
    return [sequence for sequence in running if sequence.group is largest][-1]


class Turns:
    """The requests that wait. Only those whose adapter's key is open are offered."""

    def __init__(self) -> None:
        self._lines: dict[str | None, dict[Tenant, Line]] = {}
        self._open: set[str | None] = set()
        self._order: OrderedDict[Tenant, OrderedDict[str | None, Line]] = OrderedDict()  # the lines of open keys

    def __bool__(self) -> bool:
        return bool(self._lines or self._open or self._order)

    def requests(self, key: str | None) -> Iterator[Prompt]:
        return (request for line in self._lines.get(key, {}).values() for each in line.values() for request in each)

    def add(self, request: Prompt) -> None:
        tenant = request.group.tenant
        line = self._lines.setdefault(request.key, {}).setdefault(tenant, OrderedDict())
        line.setdefault(request.group, OrderedDict())[request] = None
        if request.key in self._open:
            self._order.setdefault(tenant, OrderedDict())[request.key] = line

    def remove(self, request: Prompt) -> None:
        group, lines = request.group, self._lines[request.key]
        line = lines[group.tenant]
        del line[group][request]
        if not line[group]:
            del line[group]
        if not line:
            del lines[group.tenant]
            if request.key in self._open:
                self._withhold(group.tenant, request.key)
        if not lines:
            del self._lines[request.key]

    def open(self, key: str | None) -> None:
        if key not in self._open:
            self._open.add(key)
            for tenant, line in self._lines.get(key, {}).items():
                self._order.setdefault(tenant, OrderedDict())[key] = line

    def close(self, key: str | None) -> None:
        if key in self._open:
            self._open.remove(key)
            for tenant in self._lines.get(key, {}):
                self._withhold(tenant, key)

    def next(self, skipped: Container[Hashable], ready: Callable[[str], bool]) -> Prompt | None:
        """`skipped` may hold tenants, groups, requests, and pairs of a tenant and a key."""
        best: Prompt | None = None
        for tenant in self._order:
            if tenant not in skipped and (best is None or tenant.running < best.group.tenant.running):
                best = self._next_of(tenant, skipped, ready) or best
                if best and not best.group.tenant.running:
                    break
        return best

    def took(self, request: Prompt) -> None:
        """One of its choices is about to start."""
        tenant = request.group.tenant
        self._order.move_to_end(tenant)
        self._order[tenant].move_to_end(request.key)
        if len(request.waiting) % TURN == 1:
            self._order[tenant][request.key].move_to_end(request.group)

    def _next_of(self, tenant: Tenant, skipped: Container[Hashable], ready: Callable[[str], bool]) -> Prompt | None:
        best: Prompt | None = None
        for key, line in self._order[tenant].items():
            if (tenant, key) in skipped or not (key is None or ready(key)):
                continue
            for group, requests in line.items():
                if group not in skipped and (best is None or priority(group) < priority(best.group)):
                    best = next((request for request in requests if request not in skipped), best)
                    if best and not priority(best.group)[1]:
                        return best
        return best

    def _withhold(self, tenant: Tenant, key: str | None) -> None:
        del self._order[tenant][key]
        if not self._order[tenant]:
            del self._order[tenant]


class Rounds(Generic[T]):
    """An ordered set in which tenants alternate: a round has one item of each, and a newcomer joins the current one."""

    def __init__(self) -> None:
        self._items: list[tuple[int, int, T]] = []  # by round, then by arrival
        self._places: dict[T, tuple[tuple[int, int, T], Tenant | None]] = {}
        self._last: dict[Tenant | None, int] = {}  # the round of each one's last item
        self._counts: Counter[Tenant | None] = Counter()
        self._arrivals = count()

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[T]:
        return (item for _, _, item in self._items)

    def __contains__(self, item: T) -> bool:
        return item in self._places

    def add(self, item: T, tenant: Tenant | None) -> None:
        current = self._items[0][0] if self._items else 0
        self._last[tenant] = max(self._last.get(tenant, -1) + 1, current)
        self._counts[tenant] += 1
        self._places[item] = (self._last[tenant], next(self._arrivals), item), tenant
        insort(self._items, self._places[item][0])

    def discard(self, item: T) -> None:
        if item in self._places:
            place, tenant = self._places.pop(item)
            self._items.remove(place)
            self._counts[tenant] -= 1
            if not self._counts[tenant]:
                del self._counts[tenant], self._last[tenant]
