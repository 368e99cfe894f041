"""The adapter cache: which adapters are on the device, and where. It needs no torch, and `AdapterPool` follows it."""

import time
from collections import OrderedDict
from typing import NamedTuple

from msgspec import Struct

from loramux.lora.memory.extents import Extents, aligned


class LoadAdapter(Struct, tag=True):
    key: str
    source: int  # its offset in the host arena
    size: int
    offset: int  # in the device's arena


class EvictAdapter(Struct, tag=True):
    """Its copy, if that is still under way, is abandoned."""

    key: str


class MoveAdapters(Struct, tag=True):
    """A compaction. Each adapter moves downwards, in this order."""

    offsets: dict[str, int]


class ResizeArena(Struct, tag=True):
    """The arena takes memory at its end from the KV cache, or gives some back. No adapter lies in that memory."""

    size: int
    pages: list[list[int]]  # for each data-parallel rank: those that the KV cache gives up, or gets


AdapterOp = LoadAdapter | EvictAdapter | MoveAdapters | ResizeArena


class CopyProgress(NamedTuple):
    """How far the pool is with its copies, once it has been given every operation so far."""

    arrived: dict[str, bool]  # those that steps may use from now on, with whether each changes the vision tower
    reading: set[str]  # those whose bytes in the host arena a copy may still read


class AdapterCache:
    """The contents of the device's arena. Held adapters stay; of the others, the least recently used go first."""

    def __init__(self, size: int) -> None:
        self._extents = Extents(size)
        self.capacity = self._extents.size  # the bytes that pins and any one more adapter can count on
        self.limit = self.capacity  # the most that may be held now
        self.held = 0
        self.unplaced: dict[str, int] = {}  # held adapters that wait for their memory, with its size
        self.arrived: dict[str, bool] = {}  # as in CopyProgress, for all that are here
        self.reading: set[str] = set()
        self._places: dict[str, tuple[int, int]] = {}  # offsets and sizes
        self._sources: dict[str, tuple[int, int]] = {}  # the same in the host arena, for those that are held
        self._placed = 0  # the part of `held` that has its memory
        self._idle: OrderedDict[str, int] = OrderedDict()  # each with the time of its release
        self._suspended = False
        self._ops: list[AdapterOp] = []
        self._changes: dict[str, bool] = {}

    @property
    def used(self) -> int:
        return self._extents.used

    @property
    def room(self) -> int:
        """The bytes that may still be held. It is negative while more is held than a new limit allows."""
        return self.limit - self.held

    def hold(self, key: str, source: int, size: int) -> None:
        """Keep an adapter until `release`, loading it from `source` in the host arena if it is not here.

        It must not be held already, and `room` must be at least `aligned(size)`. Others may be evicted or moved.
        """
        self.held += aligned(size)
        self._sources[key] = source, size
        if self._idle.pop(key, None) is None:
            self.unplaced[key] = aligned(size)
            self.place(key)
        else:
            self._placed += aligned(size)

    def place(self, key: str) -> None:
        """Load an adapter of `unplaced`, if its memory can be had now."""
        if self._suspended or not self._make_room(self.unplaced[key]):
            return
        self._placed += self.unplaced.pop(key)
        source, size = self._sources[key]
        while (offset := self._extents.take(size)) is None:
            self._move(self._extents.compact(size))
        self._places[key] = offset, size
        self.reading.add(key)
        self._ops.append(LoadAdapter(key, source, size, offset))

    def release(self, key: str) -> None:
        """Every step that uses the adapter must have been launched."""
        size = aligned(self._sources.pop(key)[1])
        self.held -= size
        if self.unplaced.pop(key, None) is None:
            self._placed -= size
            self._idle[key] = time.monotonic_ns()
            if key not in self.arrived:
                self.evict(key)

    def suspend(self) -> None:
        """Empty the arena, and load nothing until `resume`. Held adapters stay held, and no step may use them."""
        self._suspended = True
        for key, (source, size) in list(self._sources.items()):
            self.release(key)
            self.evict(key)
            self.hold(key, source, size)
        for key in list(self._idle):
            self.evict(key)

    def resume(self) -> None:
        self._suspended = False
        for key in list(self.unplaced):
            self.place(key)

    def evict(self, key: str) -> None:
        """Free an adapter's extent, if it is here and not held."""
        if key in self._idle:
            del self._idle[key]
            self._extents.give(self._places.pop(key)[0])
            self._ops.append(EvictAdapter(key))
            if self.arrived.pop(key, None) is not None:
                self._note(key, False)

    def take_ops(self) -> list[AdapterOp]:
        """What the pool must do, in order, to match."""
        ops, self._ops = self._ops, []
        return ops

    def update(self, progress: CopyProgress) -> None:
        assert not self._ops, "the pool is behind"
        self.reading = progress.reading
        self.arrived |= progress.arrived
        for key in progress.arrived:
            self._note(key, True)

    def take_changes(self) -> tuple[list[str], list[str]]:
        """The keys that came and the keys that went since the last call. None is in both."""
        changes, self._changes = self._changes, {}
        return [key for key, here in changes.items() if here], [key for key, here in changes.items() if not here]

    def _note(self, key: str, here: bool) -> None:
        if self._changes.pop(key, None) is None:
            self._changes[key] = here

    def _make_room(self, size: int) -> bool:
        """See to it that so many bytes of the arena are free. False if they cannot be yet."""
        while self._extents.size - self.used < size:
            self.evict(next(iter(self._idle)))
        return True

    def _move(self, moves: list[tuple[int, int]]) -> None:
        keys = {offset: key for key, (offset, _) in self._places.items()}
        offsets = {keys[old]: new for old, new in moves}
        self._places |= {key: (offset, self._places[key][1]) for key, offset in offsets.items()}
        self._ops.append(MoveAdapters(offsets))
