"""Finding the version that a caller names, and the errors that say why there is none."""

from collections.abc import Sequence
from itertools import groupby

from loramux.app.common.errors import Problem
from loramux.app.registry.store.records import Entry, Weights, weights_of
from loramux.app.registry.store.store import Store


async def served_version(store: Store, head: Entry, version: int | None) -> Entry:
    """None names the current one."""
    if head.content is None:
        raise unknown_adapter(head)
    return head if version is None else await kept_version(store, head, version)


async def kept_version(store: Store, head: Entry, version: int) -> Entry:
    """An unloaded id keeps versions too."""
    check_kept(head, version)
    return await store.version(head, version)


def check_kept(head: Entry, version: int) -> None:
    if not head.kept:
        raise unknown_adapter(head)
    if version in head.kept:
        return
    kept = f"It keeps {spell_versions(head.kept)}."
    if version > head.version:
        raise Problem("version_not_found", f"Adapter {head.id!r} has no version {version}. {kept}")
    detail = f"Version {version} of {head.id!r} was deleted or unloaded, or is older than --keep-versions keeps."
    raise Problem("version_retired", f"{detail} {kept}")


def tag_weights(head: Entry, tag: str) -> Weights:
    """A tag that is not split has one."""
    if not head.kept:
        raise unknown_adapter(head)
    if tag not in head.tags:  # a key that can only generate is not told the others
        raise Problem("tag_not_found", f"Adapter {head.id!r} has no tag {tag!r}. `loramux adapters tag` sets one.")
    return weights_of(head.tags[tag])


def main_version(weights: Weights) -> int:
    """The one that describes a split: that of the greatest weight, or the oldest of those."""
    return max(weights, key=weights.__getitem__)


def unknown_adapter(head: Entry) -> Problem:
    detail = f"No adapter {head.id!r} is registered. PUT /admin/adapters/{head.id} adds it."
    if head.kept:
        detail = (
            f"Adapter {head.id!r} was unloaded, and keeps {spell_versions(head.kept)}. "
            f'PUT {{"version": {head.kept[-1]}}} to /admin/adapters/{head.id} serves it again.'
        )
    return Problem("adapter_not_found", detail)


def spell_versions(versions: Sequence[int]) -> str:
    """Such as "versions 1, 4 to 6"."""
    runs = ([version for _, version in run] for _, run in groupby(enumerate(versions), lambda pair: pair[1] - pair[0]))
    spelled = ", ".join(f"{run[0]} to {run[-1]}" if run[1:] else str(run[0]) for run in runs)
    return f"versions {spelled}" if len(versions) > 1 else f"version {spelled}"
