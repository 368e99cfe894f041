"""The registry as one caller may see it. Routes reach adapters only through this.

An id outside the caller's prefixes is never looked up, so no answer depends on whether it is registered.
"""

from collections.abc import AsyncIterable, AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from typing import TypeVar

import structlog
from msgspec import UNSET
from msgspec.structs import replace

from loramux.app.api.auth.callers import Caller
from loramux.app.api.serving.admission import Admission
from loramux.app.api.serving.context import current_context
from loramux.app.common.errors import Problem
from loramux.app.registry.changes import Change, IfMatch
from loramux.app.registry.export import Archive
from loramux.app.registry.leases import Lease
from loramux.app.registry.metadata import Edits
from loramux.app.registry.registry import Registry
from loramux.app.registry.sources.limits import NoAdapter
from loramux.app.registry.splits import Draws
from loramux.app.registry.store.ids import check_id, parse_reference
from loramux.app.registry.store.records import Entry
from loramux.app.registry.versions import unknown_adapter
from loramux.app.registry.views import AdapterDetail, AdapterPage, AdapterRecord

log = structlog.get_logger()
Record = TypeVar("Record", bound=AdapterRecord)


class Adapters:
    """One caller's view of the registry."""

    def __init__(self, registry: Registry, admission: Admission, caller: Caller) -> None:
        self._registry, self._admission, self._caller = registry, admission, caller

    async def lease(self, refs: list[tuple[str, float]], draws: Draws | None) -> Lease:
        with self._discreetly():
            return await self._registry.lease(refs, self._caller, draws)

    async def describe(self, reference: str) -> AdapterDetail:
        self._check_seen(reference)
        with self._discreetly():
            return self._shown(await self._registry.describe(reference))

    @asynccontextmanager
    async def export(self, reference: str, base_template: dict[str, bytes]) -> AsyncIterator[Archive]:
        """It counts against the key's limits as a change does."""
        self._check_seen(reference)
        with self._admission.admit_change(self._caller), self._discreetly():
            async with self._registry.export(reference, self._caller, base_template) as archive:
                yield archive

    async def page(
        self, prefix: str = "", cursor: str = "", limit: int = 100, labels: Sequence[str] = ()
    ) -> AdapterPage:
        with self._discreetly():
            page = await self._registry.page(prefix, cursor, limit, self._caller, labels)
        return replace(page, adapters=[self._shown(record) for record in page.adapters])

    async def put(
        self, id: str, source: str, pinned: bool | None, if_match: IfMatch, create_only: bool, edits: Edits
    ) -> tuple[AdapterRecord, bool]:
        """Returns the current version's record, and whether the id is new."""
        with self._changing(id, pinned, if_match, creates=True):
            record, created = await self._registry.put(
                id, source, pinned, if_match, self._caller, create_only, edits=edits
            )
        return self._shown(record), created

    async def upload(
        self, id: str, body: AsyncIterable[bytes], boundary: str, if_match: IfMatch, create_only: bool
    ) -> tuple[AdapterRecord, bool]:
        with self._changing(id, None, if_match, creates=True):
            record, created = await self._registry.upload(id, body, boundary, if_match, self._caller, create_only)
        return self._shown(record), created

    async def roll_back(
        self, id: str, version: int, pinned: bool | None, if_match: IfMatch, edits: Edits
    ) -> AdapterRecord:
        with self._changing(id, pinned, if_match):
            return self._shown(await self._registry.roll_back(id, version, pinned, if_match, self._caller, edits))

    async def amend(self, id: str, pinned: bool | None, if_match: IfMatch, edits: Edits) -> AdapterRecord:
        with self._changing(id, pinned, if_match):
            return self._shown(await self._registry.amend(id, pinned, if_match, self._caller, edits))

    async def load(self, id: str, source: str, pinned: bool | None = None) -> AdapterRecord:
        """As `put`, for other servers' load routes. Such a version is kept only until `unload`."""
        try:
            with self._changing(id, pinned, None, creates=True):
                record, _ = await self._registry.put(id, source, pinned, scope=self._caller, origin="load")
        except NoAdapter as problem:  # trainers repeat a 404, as a shared disk may show the files only later
            if problem.code == "invalid_source":
                raise
            raise Problem("source_not_found/load", problem.detail) from problem
        return self._shown(record)

    async def unload(self, id: str) -> None:
        with self._changing(id, None, None):
            await self._registry.unload(id)

    async def delete(self, id: str, if_match: IfMatch) -> None:
        with self._changing(id, None, if_match):
            await self._registry.delete(id, if_match)

    def _check_seen(self, reference: str) -> None:
        id, _ = parse_reference(reference)
        if not self._caller.sees(id):
            raise unknown_adapter(Entry(id=id))

    @contextmanager
    def _changing(self, id: str, pinned: bool | None, if_match: IfMatch, creates: bool = False) -> Iterator[None]:
        caller = self._caller
        current_context.get().changed = check_id(id)
        caller.check_pin(pinned)
        with self._admission.admit_change(caller), self._discreetly():
            if caller.sees(id):
                yield
            elif creates:
                detail = f"This key can register only ids that start with one of {list(caller.prefixes)}. Name one."
                raise Problem("outside_prefixes", detail)
            else:
                Change(id, if_match=if_match).check(Entry(id=id))
                raise unknown_adapter(Entry(id=id))

    @contextmanager
    def _discreetly(self) -> Iterator[None]:
        """A fault of the store names the server's own paths and buckets."""
        try:
            yield
        except Problem as problem:
            if self._caller.sees_all or not problem.code.startswith("store_"):
                raise
            log.warning("The store failed a request", cause=problem.detail)
            detail = "The server's store has failed. Try again, or give the operator this reply's X-Request-Id."
            raise Problem(problem.code, detail) from None

    def _shown(self, record: Record) -> Record:
        """Where an adapter is in memory tells of the replicas, and of how much others use them."""
        if not self._caller.sees_all:
            record.tier = UNSET
            if isinstance(record, AdapterDetail):
                record.residency = UNSET
        return record
