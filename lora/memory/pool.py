"""The device tier: one arena at a fixed address, in which each adapter is one extent."""

from collections import OrderedDict, deque
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from loramux.base_model.specs.linear import LinearSpec
from loramux.lora.adapter import Adapter
from loramux.lora.memory.extents import Extents, aligned
from loramux.lora.memory.packed import read_layout, unpack

# Copies go out in pieces of this size (2 ms over PCIe 5), and only while less than that is under way. So a step's
# own uploads, a small adapter, and a step that waits for a copy are never far behind a large adapter.
PIECE = 96 << 20
MOVE_CHUNK = 32 << 20  # the most scratch memory that compaction takes


class Resident:
    """An adapter's extent in the arena."""

    def __init__(self, pool: "AdapterPool", offset: int, source: Tensor) -> None:
        self.offset = offset
        self.size = len(source)
        self.layout = read_layout(source, pool.linear_specs)
        self.rank = self.layout.rank
        self.missing = source  # the host's bytes that have not been sent yet
        self.arrival: Any = None  # the event after its last piece, until the compute stream is ordered behind it
        self.last_use: Any = None  # the event after the last step that read it
        self._pool = pool
        self._views: tuple[int, Adapter] | None = None

    @property
    def data(self) -> Tensor:
        return self._pool.arena[self.offset : self.offset + self.size]

    @property
    def adapter(self) -> Adapter:
        if self._views is None or self._views[0] != self.offset:
            self._views = self.offset, unpack(self.layout, self.data, self._pool.linear_specs, self._pool.dtype)
        return self._views[1]


class Piece(NamedTuple):
    key: str
    size: int
    done: Any  # an event


class AdapterPool:
    """Adapters that are held stay. The others remain as a cache, and the least recently used go first.

    Copies run on their own stream; steps and compaction run on the current one. No method waits for the device.
    """

    def __init__(
        self, size: int, host: Tensor, specs: list[LinearSpec], dtype: torch.dtype, device: torch.device
    ) -> None:
        self.linear_specs = specs
        self.dtype = dtype
        self.arena = torch.empty(size, dtype=torch.uint8, device=device)
        self._host = host
        self._extents = Extents(size)
        self.capacity = self._extents.size
        self.room = self.capacity  # bytes that are not held
        self._residents: dict[str, Resident] = {}
        self._idle: OrderedDict[str, None] = OrderedDict()
        self._unsent: OrderedDict[str, Resident] = OrderedDict()
        self._pieces: deque[Piece] = deque()
        self._changes: dict[str, bool] = {}
        self._device = torch.get_device_module(self.arena.device)
        self._stream = self._device.Stream()
        self._stream.wait_stream(self._device.current_stream())  # queued work may still use the arena's memory

    def __getitem__(self, key: str) -> Resident:
        return self._residents[key]

    @property
    def used(self) -> int:
        return self._extents.used

    @property
    def copying(self) -> bool:
        return bool(self._pieces or self._unsent)

    def hold(self, key: str, offset: int, size: int) -> None:
        """Keep an adapter until `release`, copying it from `offset` in the host arena if it is not here.

        It must not be held already, and `room` must be at least `aligned(size)`. Others may be evicted or moved.
        """
        self.room -= aligned(size)
        if key in self._idle:
            del self._idle[key]
            return
        while self.capacity - self.used < aligned(size):
            self.evict(next(iter(self._idle)))
        while (place := self._extents.take(size)) is None:
            self._compact(size)
        self._residents[key] = self._unsent[key] = Resident(self, place, self._host[offset : offset + size])
        self.advance()

    def mark_used(self, keys: Iterable[str], done: Any) -> None:
        """Note that a launched step reads these adapters until the event `done`. No copy overwrites them before."""
        for key in keys:
            self._residents[key].last_use = done

    def release(self, key: str) -> None:
        """Every step that uses the adapter must have been launched and marked."""
        resident = self._residents[key]
        self.room += aligned(resident.size)
        if self._unsent.pop(key, None):
            self._extents.give(self._residents.pop(key).offset)
            return
        self._idle[key] = None

    def evict(self, key: str) -> None:
        """Free an adapter's extent, if it is here and not held."""
        if key in self._idle:
            del self._idle[key]
            resident = self._residents.pop(key)
            if resident.last_use is not None:
                self._stream.wait_event(resident.last_use)
            self._extents.give(resident.offset)
            self._note(key, False)

    def ready(self, key: str) -> bool:
        """Whether steps launched from now on may use this held adapter. The device waits for its last piece."""
        if key in self._unsent:
            return False
        resident = self._residents[key]
        if resident.arrival is not None:
            self._device.current_stream().wait_event(resident.arrival)
            resident.arrival = None
        return True

    def reading(self, key: str) -> bool:
        """Whether a copy may still read this adapter's bytes in the host arena."""
        return key in self._unsent or any(piece.key == key for piece in self._pieces)

    def advance(self) -> None:
        """Send the next pieces. Adapters take turns."""
        while self._pieces and self._pieces[0].done.query():
            self._pieces.popleft()
        while self._unsent and sum(piece.size for piece in self._pieces) < PIECE:
            key, resident = self._unsent.popitem(last=False)
            source, start = resident.missing[:PIECE], resident.size - len(resident.missing)
            resident.missing = resident.missing[PIECE:]
            with self._device.stream(self._stream):
                resident.data[start : start + len(source)].copy_(source, non_blocking=True)
            done = self._device.Event()
            done.record(self._stream)
            self._pieces.append(Piece(key, len(source), done))
            if len(resident.missing):
                self._unsent[key] = resident
            else:
                resident.arrival = done
                self._note(key, True)

    def take_changes(self) -> tuple[list[str], list[str]]:
        """The keys that came and the keys that went since the last call. None is in both."""
        changes, self._changes = self._changes, {}
        return [key for key, here in changes.items() if here], [key for key, here in changes.items() if not here]

    def _note(self, key: str, here: bool) -> None:
        if self._changes.pop(key, None) is None:
            self._changes[key] = here

    def _compact(self, size: int) -> None:
        compute = self._device.current_stream()
        compute.wait_stream(self._stream)
        by_offset = {resident.offset: resident for resident in self._residents.values()}
        for old, new in self._extents.compact(size):
            resident = by_offset[old]
            self._move_down(old, new, resident.size)
            resident.offset = new
        self._stream.wait_stream(compute)

    def _move_down(self, old: int, new: int, size: int) -> None:
        chunk = max(old - new, MOVE_CHUNK)
        for start in range(0, size, chunk):
            length = min(chunk, size - start)
            source = self.arena[old + start : old + start + length]
            overlaps = length > old - new
            self.arena[new + start : new + start + length].copy_(source.clone() if overlaps else source)
