"""The fairness policy: whose sequence starts next, and whose gives way when the batch is full.

The soonest priority goes first, and there the tenant with the fewest running sequences. Within a tenant, adapters take
turns, and within an adapter its groups do. Only a group that crowds its tenant, with over an eighth of its running
sequences, goes after the others.
"""

from bisect import insort
from collections import OrderedDict
from collections.abc import Collection, Container, Hashable, Iterator

from loramux.app.engine.prompt import Group, SharedPrompt, Tenant
from loramux.app.engine.sequence import Sequence

CROWD = 8
TURN = 16  # choices of one prompt that start together, while its pages are cached

Line = OrderedDict[Group, OrderedDict[SharedPrompt, None]]  # one tenant's prompts for one adapter
Order = OrderedDict[Tenant, OrderedDict[str | None, Line]]  # the lines of one priority, by their adapters' keys


def standing(group: Group) -> tuple[int, int, int]:
    """The lower goes first."""
    running = group.tenant.running
    return group.tenant.priority, running, group.running if group.running * CROWD > running else 0


def gives_way(running: Collection[Sequence], waiting: Group) -> Sequence | None:
    """The youngest sequence of whoever would come after `waiting` even without it, and so cannot take it back.

    It is of the same priority: `RunningBatch.displace` sees to later ones.
    """
    own = waiting.tenant
    if own.running_groups == len(running):  # all are its own, with one sequence each: the usual backlog
        return None
    peers = (each for each in running if each.priority == own.priority)
    groups = {each.group: None for each in peers if each.group.running > 1 or each.group.tenant is not own}
    others = [each for each in groups if each.tenant.running - 1 > own.running]
    crowds = [
        each for each in groups if each.tenant is own and each.running - 1 > max(waiting.running, own.running / CROWD)
    ]
    if not (others or crowds):
        return None
    largest = max(reversed(others or crowds), key=lambda group: (group.tenant.running, group.running))
    return [sequence for sequence in running if sequence.group is largest][-1]


class Turns:
    """The prompts that wait, in the order of their turns. Only those whose adapter's key is open are offered."""

    def __init__(self) -> None:
        self._lines: dict[str | None, dict[Tenant, Line]] = {}
        self._open: set[str | None] = set()
        self._orders: dict[int, Order] = {}  # the lines of open keys, by priority
        self._priorities: list[int] = []  # those, sorted

    def prompts(self, key: str | None) -> Iterator[SharedPrompt]:
        return (prompt for line in self._lines.get(key, {}).values() for each in line.values() for prompt in each)

    def add(self, prompt: SharedPrompt) -> None:
        tenant = prompt.group.tenant
        line = self._lines.setdefault(prompt.key, {}).setdefault(tenant, OrderedDict())
        line.setdefault(prompt.group, OrderedDict())[prompt] = None
        if prompt.key in self._open:
            self._offer(tenant, prompt.key, line)

    def remove(self, prompt: SharedPrompt) -> None:
        group, lines = prompt.group, self._lines[prompt.key]
        line = lines[group.tenant]
        del line[group][prompt]
        if not line[group]:
            del line[group]
        if not line:
            del lines[group.tenant]
            if prompt.key in self._open:
                self._withhold(group.tenant, prompt.key)
        if not lines:
            del self._lines[prompt.key]

    def open(self, key: str | None) -> None:
        if key not in self._open:
            self._open.add(key)
            for tenant, line in self._lines.get(key, {}).items():
                self._offer(tenant, key, line)

    def close(self, key: str | None) -> None:
        if key in self._open:
            self._open.remove(key)
            for tenant in self._lines.get(key, {}):
                self._withhold(tenant, key)

    def next(self, skipped: Container[Hashable], arrived: Container[str]) -> SharedPrompt | None:
        """`skipped` may hold tenants, groups, prompts, and pairs of a tenant and a key."""
        best: SharedPrompt | None = None
        for priority in self._priorities:
            for tenant in self._orders[priority]:
                if tenant not in skipped and (best is None or tenant.running < best.group.tenant.running):
                    best = self._next_of(tenant, skipped, arrived) or best
                    if best and not best.group.tenant.running:
                        break
            if best:
                break
        return best

    def took(self, prompt: SharedPrompt) -> None:
        """One of its choices is about to start."""
        tenant, order = prompt.group.tenant, self._orders[prompt.priority]
        order.move_to_end(tenant)
        order[tenant].move_to_end(prompt.key)
        if len(prompt.waiting) % TURN == 1:
            order[tenant][prompt.key].move_to_end(prompt.group)

    def _next_of(self, tenant: Tenant, skipped: Container[Hashable], arrived: Container[str]) -> SharedPrompt | None:
        best: SharedPrompt | None = None
        for key, line in self._orders[tenant.priority][tenant].items():
            if (tenant, key) in skipped or not (key is None or key in arrived):
                continue
            for group, prompts in line.items():
                if group not in skipped and (best is None or standing(group) < standing(best.group)):
                    best = next((prompt for prompt in prompts if prompt not in skipped), best)
                    if best and not standing(best.group)[-1]:
                        return best
        return best

    def _offer(self, tenant: Tenant, key: str | None, line: Line) -> None:
        if tenant.priority not in self._orders:
            self._orders[tenant.priority] = OrderedDict()
            insort(self._priorities, tenant.priority)
        self._orders[tenant.priority].setdefault(tenant, OrderedDict())[key] = line

    def _withhold(self, tenant: Tenant, key: str | None) -> None:
        order = self._orders[tenant.priority]
        del order[tenant][key]
        if not order[tenant]:
            del order[tenant]
        if not order:
            del self._orders[tenant.priority]
            self._priorities.remove(tenant.priority)
