"""The bytes of the KV cache's host tier, and the copies to and from it. `kv_cache/host_cache.py` has the integers.

A slot on the host holds one page of all layers. So a piece of a copy is one kernel between the layers and a staging
buffer, and one transfer for each run of slots. Both go on a stream of their own.
"""

import mmap
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from loramux.app.common.free_memory import total_memory
from loramux.app.engine.kv_cache.budget import Budget
from loramux.app.engine.kv_cache.copies import PageCopies, PageKind
from loramux.app.engine.runner.host_memory import page_lock
from loramux.app.engine.runner.kv_memory import KVMemory
from loramux.app.engine.transfer import upload
from loramux.base_model.config import ModelRejected
from loramux.kernels.kv_copy.reference import PageCopy

PIECE = 32 << 20  # bytes. A step's own inputs and results may wait for one piece, under a millisecond over PCIe 5
AT_ONCE = 8  # pieces that one look sends, which takes the host about a millisecond
UNDER_WAY = 32  # pieces. With many more, the stream's queue would fill up and the host would wait


class HostPages:
    """The tier's memory. For a GPU it is page-locked on a thread, while the weights load."""

    def __init__(self, size: int, device: torch.device) -> None:
        if size > (total := total_memory()):
            raise ModelRejected(f"The server may use {total >> 20} MiB of host memory. Lower --host-kv-memory.")
        self.size = size
        self._data = torch.frombuffer(mmap.mmap(-1, size), dtype=torch.uint8)
        on_gpu = device.type == "cuda"
        self._locking = ThreadPoolExecutor(1).submit(page_lock, self._data, "--host-kv-memory") if on_gpu else None

    def locked(self) -> Tensor:
        if self._locking:
            self._locking.result()
        return self._data


class _Piece(NamedTuple):
    order: PageCopies
    pages: NDArray[np.int32]
    slots: NDArray[np.int32]  # ascending, and counted from 1
    after: Any  # an event, behind the steps that were launched before it was ordered


class KVCopier:
    """Carries out the scheduler's `PageCopies` in their order. Only `finish` waits for the device."""

    def __init__(self, kv: KVMemory, device: torch.device, dp_rank: int) -> None:
        """It takes its device memory now, and copies nothing before `divide`."""
        self._kv, self._device, self._dp_rank = kv, device, dp_rank
        self._module = torch.get_device_module(device)
        self._copies = {kind: _page_copy(own) for kind in PageKind if (own := kv.parts(kind))}
        largest = max(copy.record_bytes for copy in self._copies.values())
        self._staging = torch.empty(max(PIECE, largest), dtype=torch.uint8, device=device)
        self._slots: dict[PageKind, Tensor] = {}
        self._unsent: deque[_Piece] = deque()
        self._sent: deque[tuple[int, Any]] = deque()  # each piece's ticket, and an event behind it
        self._last = 0  # the last ticket that it was given
        first = torch.zeros(1, dtype=torch.int32, device=device)
        for copy in self._copies.values():  # compiles the kernels
            records = self._staging[None, : copy.record_bytes]
            copy.gather(first, records)
            copy.scatter(first, records)

    @property
    def busy(self) -> bool:
        return bool(self._unsent or self._sent)

    def divide(self, host: Tensor, budget: Budget) -> None:
        for kind, copy in self._copies.items():
            size = budget.host_slots[kind] * copy.record_bytes
            self._slots[kind], host = host[:size].view(-1, copy.record_bytes), host[size:]

    def submit(self, orders: list[PageCopies]) -> None:
        self._last, after = orders[-1].ticket, self._module.Event()
        after.record()
        for order in orders:
            if order.dp_rank == self._dp_rank and order.kind in self._copies:
                slots, pages = np.array(sorted(zip(order.slots, order.pages, strict=True)), np.int32).T
                count = len(self._staging) // self._copies[order.kind].record_bytes
                starts = range(0, len(pages), count)
                self._unsent += (_Piece(order, pages[at : at + count], slots[at : at + count], after) for at in starts)

    def progress(self) -> int:
        """Send the next pieces. Returns the last ticket that is done."""
        while self._sent and self._sent[0][1].query():
            self._sent.popleft()
        for _ in range(min(len(self._unsent), UNDER_WAY - len(self._sent), AT_ONCE)):
            self._send()
        return self._sent[0][0] - 1 if self._sent else self._last

    def hold_steps(self, ticket: int) -> None:
        """Make the steps that are launched from now on wait for the copies up to that one."""
        while self._unsent and self._unsent[0].order.ticket <= ticket:
            self._send()
        if events := [event for own, event in self._sent if own <= ticket]:
            events[-1].wait()

    def finish(self) -> None:
        self.hold_steps(self._last)
        self._module.synchronize()
        self._sent.clear()

    def _send(self) -> None:
        order, pages, slots, after = self._unsent.popleft()
        copy, host, stream = self._copies[order.kind], self._slots[order.kind], self._kv.copy_stream
        records = self._staging[: len(pages) * copy.record_bytes].view(len(pages), -1)
        # States count from 1. Pages can move, so their places are looked up as late as this.
        places = pages - 1 if order.kind == PageKind.STATE else self._kv.places(pages, order.kind == PageKind.WINDOW)
        ends = [*(np.flatnonzero(np.diff(slots) != 1) + 1).tolist(), len(slots)]
        runs = [(records[a:b], host[slots[a] - 1 : slots[b - 1]]) for a, b in zip([0, *ends], ends, strict=False)]
        stream.wait_event(after)
        with self._module.stream(stream):
            on_device = upload(np.ascontiguousarray(places), self._device)
            if order.to_host:
                copy.gather(on_device, records)
                for staged, kept in runs:
                    kept.copy_(staged, non_blocking=True)
            else:
                for staged, kept in runs:
                    staged.copy_(kept, non_blocking=True)
                copy.scatter(on_device, records)
        done = self._module.Event()
        done.record(stream)
        self._sent.append((order.ticket, done))


def _page_copy(parts: list[Tensor]) -> PageCopy:
    if not parts[0].is_cuda:
        return PageCopy(parts)
    from loramux.kernels.kv_copy.triton_copy import TritonPageCopy

    return TritonPageCopy(parts)
