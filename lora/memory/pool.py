"""The device tier: one arena at a fixed address, in which each adapter is one extent."""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from loramux.base_model.specs.linear import LinearSpec
from loramux.lora.adapter import Adapter
from loramux.lora.memory.adapter_cache import (
    AdapterOp,
    CopyProgress,
    EvictAdapter,
    LoadAdapter,
    MoveAdapters,
    ResizeArena,
)
from loramux.lora.memory.packed import PackedLayout, read_layout, unpack

# Copies go out in pieces of this size (2 ms over PCIe 5), and only while less than that is under way. So a step's
# own uploads, a small adapter, and a step that waits for a copy are never far behind a large adapter.
PIECE = 96 << 20
MOVE_CHUNK = 32 << 20  # the most scratch memory that compaction takes


class Arena(NamedTuple):
    """The memory that adapters may come to have. Its owner is told how much of it they use."""

    data: Tensor  # uint8
    resize: Callable[[ResizeArena], None]  # launches its work on the current stream


class Resident:
    """An adapter's extent in the arena."""

    layout: PackedLayout  # these two are known once its copy has begun
    rank: int

    def __init__(self, pool: "AdapterPool", offset: int, size: int) -> None:
        self.offset = offset
        self.size = size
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
    """The adapters' bytes on the device. It loads, evicts and moves them as an `AdapterCache` has decided.

    Copies run on their own stream; steps and compaction run on the current one. No method waits for the device.
    """

    def __init__(self, arena: Arena, host: Tensor, specs: list[LinearSpec], dtype: torch.dtype) -> None:
        self.linear_specs = specs
        self.dtype = dtype
        self.arena, self._resize = arena
        self._host = host
        self._residents: dict[str, Resident] = {}
        self._unsent: OrderedDict[str, Tensor] = OrderedDict()  # the host's bytes that each one still lacks
        self._pieces: deque[Piece] = deque()
        self._arrived: dict[str, bool] = {}  # since the last `progress`
        self._device = torch.get_device_module(self.arena.device)
        self._stream = self._device.Stream()
        self._stream.wait_stream(self._device.current_stream())  # queued work may still use the arena's memory

    def __getitem__(self, key: str) -> Resident:
        return self._residents[key]

    @property
    def copying(self) -> bool:
        return bool(self._pieces or self._unsent)

    def apply(self, ops: list[AdapterOp]) -> None:
        for op in ops:
            match op:
                case LoadAdapter():
                    self._residents[op.key] = Resident(self, op.offset, op.size)
                    self._load(op)
                    self.advance()
                case EvictAdapter(key):
                    self._evict(key)
                case MoveAdapters(offsets):
                    with self._between_copies():
                        self._move(offsets)
                case ResizeArena():
                    with self._between_copies():
                        self._resize(op)

    def advance(self) -> None:
        """Send the next pieces. Adapters take turns."""
        while self._pieces and self._pieces[0].done.query():
            self._pieces.popleft()
        while self._unsent and sum(piece.size for piece in self._pieces) < PIECE:
            key, missing = self._unsent.popitem(last=False)
            resident, source = self._residents[key], missing[:PIECE]
            start = resident.size - len(missing)
            with self._device.stream(self._stream):
                resident.data[start : start + len(source)].copy_(source, non_blocking=True)
            done = self._device.Event()
            done.record(self._stream)
            self._pieces.append(Piece(key, len(source), done))
            if len(missing) > PIECE:
                self._unsent[key] = missing[PIECE:]
            else:
                resident.arrival, self._arrived[key] = done, resident.layout.has_tower

    def progress(self) -> CopyProgress:
        """Advance, and tell how far the copies are."""
        self.advance()
        arrived, self._arrived = self._arrived, {}
        return CopyProgress(arrived, {*self._unsent, *(piece.key for piece in self._pieces)})

    def acquire(self, keys: Iterable[str], done: Any) -> None:
        """Let the step that is launched next read these adapters, which have arrived, until its event `done`.

        The device waits for their last pieces, and no copy overwrites them before that event.
        """
        for key in keys:
            resident = self._residents[key]
            resident.last_use = done
            if resident.arrival is not None:
                self._device.current_stream().wait_event(resident.arrival)
                resident.arrival = None

    def _load(self, op: LoadAdapter) -> None:
        self._send(op.key, self._host[op.source : op.source + op.size])

    def _send(self, key: str, source: Tensor) -> None:
        resident, layout = self._residents[key], read_layout(source, self.linear_specs)
        assert len(source) <= resident.size
        resident.size, resident.layout, resident.rank = len(source), layout, layout.rank
        self._unsent[key] = source

    def _evict(self, key: str) -> None:
        self._unsent.pop(key, None)
        self._arrived.pop(key, None)
        if (last_use := self._residents.pop(key).last_use) is not None:
            self._stream.wait_event(last_use)

    @contextmanager
    def _between_copies(self) -> Iterator[None]:
        """What is launched meanwhile comes after the copies so far, and before all later ones."""
        compute = self._device.current_stream()
        compute.wait_stream(self._stream)
        yield
        self._stream.wait_stream(compute)

    def _move(self, offsets: dict[str, int]) -> None:
        for key, offset in offsets.items():
            resident = self._residents[key]
            self._move_down(resident.offset, offset, resident.size)
            resident.offset = offset

    def _move_down(self, old: int, new: int, size: int) -> None:
        chunk = max(old - new, MOVE_CHUNK)
        for start in range(0, size, chunk):
            length = min(chunk, size - start)
            source = self.arena[old + start : old + start + length]
            overlaps = length > old - new
            self.arena[new + start : new + start + length].copy_(source.clone() if overlaps else source)
