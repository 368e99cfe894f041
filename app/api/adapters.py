"""The registry as one caller may see it. Routes reach adapters only through this."""

from collections.abc import AsyncIterable

from loramux.app.api.callers import Caller
from loramux.app.registry.registry import IfMatch, Lease, Registry
from loramux.app.registry.views import AdapterDetail, AdapterPage, AdapterRecord


class Adapters:
    def __init__(self, registry: Registry, caller: Caller) -> None:
        self._registry, self._caller = registry, caller

    async def lease(self, refs: list[tuple[str, float]]) -> Lease:
        return await self._registry.lease(refs)

    async def describe(self, reference: str) -> AdapterDetail:
        return await self._registry.describe(reference)

    async def page(self, prefix: str = "", cursor: str = "", limit: int = 100) -> AdapterPage:
        return await self._registry.page(prefix, cursor, limit)

    async def put(
        self, id: str, source: str, pinned: bool | None = None, if_match: IfMatch = None
    ) -> tuple[AdapterRecord, bool]:
        """Returns the current version's record, and whether the id is new."""
        return await self._registry.put(id, source, pinned, if_match)

    async def upload(
        self, id: str, body: AsyncIterable[bytes], boundary: str, if_match: IfMatch = None
    ) -> tuple[AdapterRecord, bool]:
        return await self._registry.upload(id, body, boundary, if_match)

    async def roll_back(
        self, id: str, version: int, pinned: bool | None = None, if_match: IfMatch = None
    ) -> AdapterRecord:
        return await self._registry.roll_back(id, version, pinned, if_match)

    async def set_pinned(self, id: str, pinned: bool, if_match: IfMatch = None) -> AdapterRecord:
        return await self._registry.set_pinned(id, pinned, if_match)

    async def delete(self, id: str, if_match: IfMatch = None) -> None:
        await self._registry.delete(id, if_match)
