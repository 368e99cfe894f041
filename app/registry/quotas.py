"""What a key may keep in the store: the files and the logs of the ids under its prefixes."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from loramux.app.common.errors import Problem
from loramux.app.registry.metadata import is_growth, is_move
from loramux.app.registry.scope import Scope
from loramux.app.registry.store.records import Entry
from loramux.app.registry.store.store import Store

DEFAULT = 256 << 30
SHARE = 4  # by default a key also gets no more than this part of the room that others leave on a disk
ENTRY_BYTES = 4096  # a log is never removed, and each of its entries takes a block of the disk
SPARE_MOVES = 256  # of tags, by a key that is over its quota: it must be able to undo a release
IDS_A_CHANGE = 32  # counting again costs each change about this many reads
RECOUNT = 60.0  # seconds after which a count is too old, as other replicas and other keys change ids too


class _Account:
    """What the ids under some prefixes take, as far as this replica knows."""

    def __init__(self, store: Store, prefixes: list[str]) -> None:
        self.total, self.spare_moves = 0, SPARE_MOVES
        self.charges: set[Charge] = set()
        self._store, self._prefixes = store, prefixes
        self._ids: dict[str, tuple[int, int]] = {}  # the last entry's number, and the id's bytes
        self._counting = asyncio.Lock()
        self._counted, self._changes = -RECOUNT, 0

    @property
    def staged(self) -> int:
        return sum(charge.staged for charge in self.charges)

    def of(self, id: str) -> int:
        return self._ids.get(id, (0, 0))[1]

    async def cost(self, state: Entry, entries: int) -> int:
        return sum(kept.size for kept in await self._store.kept(state)) + entries * ENTRY_BYTES

    async def record(self, head: Entry) -> None:
        if head.number > self._ids.get(head.id, (0, 0))[0]:
            cost = await self.cost(head, head.number)
            self.total += cost - self.of(head.id)
            self._ids[head.id] = head.number, cost

    async def count(self, since: float) -> None:
        """Read every id, unless a count has begun since that time."""
        async with self._counting:
            if self._counted < since:
                began = time.monotonic()
                async for head in self._store.heads(self._prefixes):
                    if isinstance(head, Entry):
                        await self.record(head)
                self._counted, self._changes = began, 0

    async def count_if_due(self) -> None:
        self._changes += 1
        await self.count(time.monotonic() - (0 if self._changes * IDS_A_CHANGE >= len(self._ids) else RECOUNT))


class Charge:
    """One change's claim on the disk and on its key's quota, while it is under way."""

    def __init__(self, store: Store, id: str, limit: int | None, account: _Account | None) -> None:
        self._objects, self._id, self._given, self._account = store.objects, id, limit, account
        self.staged = self._growth = 0
        self._began = time.monotonic()

    async def stage(self, size: int) -> None:
        """Files on their way in may exceed the quota by what the id holds, since they may take its place."""
        self._objects.staging.check_room(size)
        if account := self._account:
            await self._check(account, lambda: account.staged + size - account.of(self._id))
            self.staged += size

    async def admit(self, head: Entry, state: Entry) -> None:
        """Refuses a new version, tag or label that would leave the key over its quota, unless it frees room."""
        self._growth = 0
        if (account := self._account) and (state.version != head.version or is_growth(head, state)):
            await account.record(head)
            growth = await account.cost(state, head.number + 1) - account.of(self._id)
            if growth <= 0:
                return
            try:
                await self._check(account, lambda: sum(other._growth for other in account.charges) + growth)
                account.spare_moves = SPARE_MOVES
            except Problem as problem:
                if not (problem.code == "quota_exceeded" and account.spare_moves and is_move(head, state)):
                    raise
                account.spare_moves -= 1
            self._growth = growth

    async def record(self, head: Entry) -> None:
        if self._account:
            await self._account.record(head)
            self._growth = 0

    async def _check(self, account: _Account, more: Callable[[], int]) -> None:
        if more() <= 0:
            return
        if account.total + more() > self._limit(account):
            await account.count(self._began)  # something may have been deleted elsewhere
        if account.total + more() > (limit := self._limit(account)):
            raise Problem(
                "quota_exceeded",
                f"This key's adapters take {account.total:,} bytes of the store, and this change would put them over "
                f"its quota of {limit:,}. Delete some, or ask the operator to raise the key's `max_store_bytes`.",
            )

    def _limit(self, account: _Account) -> int:
        if self._given or "://" in self._objects.location:  # a bucket's room has no end
            return self._given or DEFAULT
        return min(DEFAULT, (self._objects.staging.free_bytes() + account.total + account.staged) // SHARE)


class Quotas:
    """One account for each set of prefixes."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._accounts: dict[tuple[str, ...], _Account] = {}

    @asynccontextmanager
    async def charge(self, scope: Scope, head: Entry) -> AsyncIterator[Charge]:
        if scope.sees_all and scope.max_store_bytes is None:
            yield Charge(self._store, head.id, None, None)
            return
        prefixes = scope.within("")
        account = self._accounts.setdefault(tuple(prefixes), _Account(self._store, prefixes))
        account.charges.add(charge := Charge(self._store, head.id, scope.max_store_bytes, account))
        try:
            await account.count_if_due()
            await account.record(head)
            yield charge
        finally:
            account.charges.remove(charge)
