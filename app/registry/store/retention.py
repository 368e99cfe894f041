"""How many versions each id keeps. The number is the store's, so that no server can lower it by leaving out a flag."""

import structlog
from msgspec import Struct

from loramux.app.registry.store.objects import Objects
from loramux.app.registry.store.records import Kept, seal, unseal

log = structlog.get_logger()

RETENTION = "retention.json"
DEFAULT = 10


class Retention(Struct):
    keep_versions: int


async def set_retention(objects: Objects, keep_versions: int) -> None:
    if await objects.read(RETENTION) != (data := seal(Retention(keep_versions))):
        await objects.replace(RETENTION, data)


async def retain(objects: Objects, versions: list[Kept]) -> list[Kept]:
    """Those that stay of an id's versions, of which the last is new. While the number is in doubt, all do."""
    data = await objects.read(RETENTION)
    if data is None and len(versions) <= DEFAULT + 1:  # an id that has more was given a number that is not recorded
        return versions[-DEFAULT:]
    try:
        return versions[-unseal(data or b"", Retention).keep_versions :]
    except ValueError:
        log.warning(f"Keeping every version, as {RETENTION} is missing or damaged. Start once with --keep-versions")
        return versions
