"""The adapter cache: which adapters are on the device, and where. It needs no torch, and `AdapterPool` follows it."""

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


AdapterOp = LoadAdapter | EvictAdapter | MoveAdapters


class CopyProgress(NamedTuple):
    """How far the pool is with its copies, once it has been given every operation so far."""

    arrived: dict[str, bool]  # those that steps may use from now on, with whether each changes the vision tower
    reading: set[str]  # those whose bytes in the host arena a copy may still read


class AdapterCache:
    """The contents of the device's arena. Held adapters stay; of the others, the least recently used go first."""

    def __init__(self, size: int) -> None:
        self._extents = Extents(size)
        self.capacity = self._extents.size
        self.room = self.capacity  # bytes that are not held
        self.arrived: dict[str, bool] = {}  # as in CopyProgress, for all that are here
        self.reading: set[str] = set()
        self._places: dict[str, tuple[int, int]] = {}  # offsets and sizes
        self._idle: OrderedDict[str, None] = OrderedDict()
        self._ops: list[AdapterOp] = []
        self._changes: dict[str, bool] = {}

    @property
    def used(self) -> int:
        return self._extents.used

    def hold(self, key: str, source: int, size: int) -> None:
        """Keep an adapter until `release`, loading it from `source` in the host arena if it is not here.

        It must not be held already, and `room` must be at least `aligned(size)`. Others may be evicted or moved.
        """
        self.room -= aligned(size)
        if key in self._idle:
            del self._idle[key]
            return
        while self.capacity - self.used < aligned(size):
            self.evict(next(iter(self._idle)))
        while (offset := self._extents.take(size)) is None:
            self._compact(size)
        self._places[key] = offset, size
        self.reading.add(key)
        self._ops.append(LoadAdapter(key, source, size, offset))

    def release(self, key: str) -> None:
        """Every step that uses the adapter must have been launched."""
        self.room += aligned(self._places[key][1])
        self._idle[key] = None
        if key not in self.arrived:
            self.evict(key)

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

    def _compact(self, size: int) -> None:
        keys = {offset: key for key, (offset, _) in self._places.items()}
        offsets = {keys[old]: new for old, new in self._extents.compact(size)}
        self._places |= {key: (offset, self._places[key][1]) for key, offset in offsets.items()}
        self._ops.append(MoveAdapters(offsets))
