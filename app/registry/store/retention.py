"""How many versions each id keeps. The number is the store's, so that no server can lower it by leaving out a flag."""

import structlog
from msgspec import Struct
from msgspec.structs import replace

from loramux.app.registry.store.objects import Objects
from loramux.app.registry.store.records import Entry, seal, unseal

log = structlog.get_logger()

RETENTION = "retention.json"
DEFAULT = 10


class Retention(Struct):
    keep_versions: int


async def set_retention(objects: Objects, keep_versions: int) -> None:
    if await objects.read(RETENTION) != (data := seal(Retention(keep_versions))):
        await objects.replace(RETENTION, data)


async def retain(objects: Objects, state: Entry) -> Entry:
    """For a state whose last version is new: the last few versions stay, and those that a tag names."""
    assert state.versions
    count, tagged = await _count(objects, len(state.versions) - len(state.spared)), state.tagged
    if count is None:
        return state
    spared = [kept for kept in state.versions[:-count] if kept.version in tagged]
    return replace(state, spared=tuple(kept.version for kept in spared)).keeping([*spared, *state.versions[-count:]])


async def _count(objects: Objects, versions: int) -> int | None:
    """How many stay of so many. While that is in doubt it is None, and all do."""
    data = await objects.read(RETENTION)
    if data is None and versions <= DEFAULT + 1:  # an id that has more was given a number that is not recorded
        return DEFAULT
    try:
        return unseal(data or b"", Retention).keep_versions
    except ValueError:
        log.warning(f"Keeping every version, as {RETENTION} is missing or damaged. Start once with --keep-versions")
        return None
