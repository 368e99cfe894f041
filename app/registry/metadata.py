"""An id's tags and labels: the edits that callers may make, their limits, and the filter by label."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from loramux.app.common.errors import Problem
from loramux.app.registry.store.ids import check_tag
from loramux.app.registry.store.records import Entry, Tagged, weights_of
from loramux.app.registry.versions import check_kept

MAX_TAGS = 64
MAX_SPLIT = 8  # versions
MAX_WEIGHT = 1_000_000
MAX_LABELS = 64
MAX_LABEL_NAME = 128
MAX_LABEL_BYTES = 8192  # all of an id's together, as JSON. Each entry of its log repeats them
T = TypeVar("T")


@dataclass(frozen=True)
class Edits:
    """Tags and labels to set, or with None to remove. Those that it leaves out stay."""

    tags: Mapping[str, Tagged | None] = field(default_factory=dict)
    labels: Mapping[str, str | None] = field(default_factory=dict)

    def __post_init__(self) -> None:
        """Twice the limits lets one edit replace all that an id has."""
        if len(self.tags) > 2 * MAX_TAGS:
            raise _too_many_tags()
        if len(self.labels) > 2 * MAX_LABELS:
            raise _too_many_labels()
        for tag, target in self.tags.items():
            _check_target(check_tag(tag), target)
        for name in self.labels:
            _check_label_name(name)

    def __bool__(self) -> bool:
        return bool(self.tags or self.labels)

    def apply(self, state: Entry) -> Entry:
        moved = {tag: None if target is None else _tidy(target) for tag, target in self.tags.items()}
        tags, labels = _merged(state.tags, moved), _merged(state.labels, self.labels)
        if (tags, labels) == (state.tags, state.labels):
            return state
        if len(tags) > MAX_TAGS:
            raise _too_many_tags()
        if len(labels) > MAX_LABELS or len(msgspec.json.encode(labels)) > MAX_LABEL_BYTES:
            raise _too_many_labels()
        state = replace(state, tags=tags, labels=labels, revision=state.revision + 1)
        for version in sorted(state.tagged):
            check_kept(state, version)
        return state


NO_EDITS = Edits()


def newly_tagged(before: Entry, after: Entry) -> set[int]:
    """The versions that some tag names, which it did not before."""
    return {version for _, version in _pairs(after) - _pairs(before)}


def is_growth(before: Entry, after: Entry) -> bool:
    """Whether tags or labels changed in another way than by losing some. Ending a split only loses versions."""
    old, new = ({*_pairs(entry), *entry.labels.items()} for entry in (before, after))
    return before.revision != after.revision and not new < old


def is_move(before: Entry, after: Entry) -> bool:
    """Whether there is no new version, tag or label. Tags may name other versions, as when a release is undone."""
    fewer = after.tags.keys() <= before.tags.keys() and after.labels.items() <= before.labels.items()
    return fewer and after.version == before.version


def has_labels(head: Entry, wanted: Iterable[str]) -> bool:
    """Each of `wanted` is NAME=VALUE, or NAME for any value."""
    asked = (each.partition("=") for each in wanted)
    return all(head.labels.get(name) == value if equals else name in head.labels for name, equals, value in asked)


def _pairs(entry: Entry) -> set[tuple[str, int]]:
    return {(tag, version) for tag, target in entry.tags.items() for version in weights_of(target)}


def _merged(old: Mapping[str, T], edits: Mapping[str, T | None]) -> dict[str, T]:
    return {name: value for name, value in sorted({**old, **edits}.items()) if value is not None}


def _tidy(target: Tagged) -> Tagged:
    weights = weights_of(target)
    return dict(sorted(weights.items())) if len(weights) > 1 else min(weights)


def _check_target(tag: str, target: Tagged | None) -> None:
    if target is None:
        return
    weights = weights_of(target)
    if not 1 <= len(weights) <= MAX_SPLIT:
        raise Problem("invalid_tag", f"Tag {tag!r} names {len(weights):,} versions. Name from 1 to {MAX_SPLIT}.")
    if min(weights) < 1:
        raise Problem("invalid_tag", f"Tag {tag!r} names version {min(weights)}. Versions count up from 1.")
    if not any(weights.values()) or not all(0 <= weight <= MAX_WEIGHT for weight in weights.values()):
        raise Problem("invalid_tag", f"Give tag {tag!r} weights from 0 to {MAX_WEIGHT:,}, with at least one above 0.")


def _check_label_name(name: str) -> None:
    if not 1 <= len(name) <= MAX_LABEL_NAME or "=" in name or not name.isprintable():
        raise Problem(
            "invalid_label",
            f"{name[: 2 * MAX_LABEL_NAME]!r} is not a label's name. A name is 1 to {MAX_LABEL_NAME} printable "
            "characters, without '='.",
        )


def _too_many_tags() -> Problem:
    return Problem("invalid_tag", f"An adapter may have {MAX_TAGS} tags. Remove some.")


def _too_many_labels() -> Problem:
    detail = f"An adapter may have {MAX_LABELS} labels, of {MAX_LABEL_BYTES:,} bytes together. Remove or shorten some."
    return Problem("invalid_label", detail)
