"""The bytes of the KV cache, the recurrent states and the adapters' arena. `kv_cache/shared_pool.py` has the integers.

A shared pool is one buffer of blocks. A block holds a few pages of every layer, or else adapters:

    buffer   | block 0 | the arena's blocks → | ← the other pages' blocks |
    block    | layer 0's keys: page, page, … | its values | layer 1's keys | …

A layer's cache is a view that starts at its part of block 0, and runs through the whole buffer. Kernels therefore see
the usual [halves, pages, page size, ...], of which only some pages are the layer's own. A page's index there is its
*place*, and is the same for all layers. Pages move when the arena grows, so their numbers are looked up in each step.
"""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from loramux.app.engine.kv_cache.budget import Budget
from loramux.app.engine.kv_cache.copies import PageKind
from loramux.app.engine.runner.device_memory import DeviceMemory, Region
from loramux.app.engine.span import PAGE_SIZE
from loramux.app.engine.transfer import upload
from loramux.base_model.layers.kv_cache import LayerState, PagedState, RecurrentState
from loramux.lora.memory.adapter_cache import ResizeArena
from loramux.lora.memory.pool import MOVE_CHUNK, Arena

Places = NDArray[np.int32]
Used = Callable[[Budget], list[range]]  # the bytes of a region that a budget needs


def keeps_window_pages(state: PagedState, budget: Budget) -> bool:
    return bool(state.window and budget.window)


def pooled_states(states: Mapping[int, LayerState], budget: Budget) -> dict[int, PagedState]:
    """The layers whose kind of pages may share a pool with adapters."""
    paged = {number: state for number, state in states.items() if isinstance(state, PagedState)}
    return {number: state for number, state in paged.items() if keeps_window_pages(state, budget) != bool(budget.pages)}


class KVMemory:
    """Owns the tensors, whose addresses never change. They have the shapes of `most`, and memory as `commit` says."""

    def __init__(self, states: Mapping[int, LayerState], most: Budget, memory: DeviceMemory, rank: int = 0) -> None:
        """It starts with just the memory that dummy steps touch."""
        self.paged: dict[int, Tensor] = {}
        self.recurrent: dict[int, tuple[Tensor, ...]] = {}
        self._memory, self._rank, self._pool_has_windows = memory, rank, not most.pages
        self._regions: list[tuple[Region, Used]] = []
        self._pool: _Blocks | None = None
        if most.block_pages:
            pooled = pooled_states(states, most)
            self._pool = _Blocks(self._reserve(lambda budget: [range(_pool_bytes(budget))], most), pooled, most)
            self.paged, arena = self._pool.paged, self._pool.arena
        else:
            arena = self._reserve(lambda budget: [range(budget.adapter_bytes)], most)
        self.arena = Arena(arena, self.resize)
        self._device = torch.get_device_module(arena.device)
        self.copy_stream = self._device.Stream(priority=-1)  # for the host tier, whose kernels are short
        self._windowed = {
            n for n, each in states.items() if isinstance(each, PagedState) and keeps_window_pages(each, most)
        }
        for number, state in states.items():
            if isinstance(state, RecurrentState):
                self.recurrent[number] = tuple(self._slots(shape, dtype, most) for shape, dtype in state.tensors)
            elif number not in self.paged:
                self.paged[number] = self._pages(state, most)
        first = 2 * most.block_pages or 1  # a pool's arena starts in its second block
        least = {"pages": first, "window_pages": first, "states": 1, "adapter_bytes": 1}
        self.commit(most._replace(**{name: min(count, getattr(most, name)) for name, count in least.items()}))

    def commit(self, budget: Budget) -> None:
        """Give the tensors memory for this budget, all zeros."""
        for region, used in self._regions:
            region.commit(used(budget))
        if self._pool:
            self._pool.reset(budget)

    def places(self, pages: Sequence[int] | Places, window: bool = False) -> Places:
        """Where these pages lie in the tensors of `paged`, for work that is launched now."""
        numbers = np.asarray(pages, np.int32)
        return self._pool.places.take(numbers) if self._pool and window == self._pool_has_windows else numbers

    def parts(self, kind: PageKind) -> list[Tensor]:
        """All that the layers keep of a kind, each as [places, bytes]."""
        if kind == PageKind.STATE:
            tensors = [tensor for own in self.recurrent.values() for tensor in own]
        else:
            layers = (own for n, own in self.paged.items() if (n in self._windowed) == (kind == PageKind.WINDOW))
            tensors = [half for own in layers for half in own]
        return [tensor.view(len(tensor), -1).view(torch.uint8) for tensor in tensors]

    def resize(self, op: ResizeArena) -> None:
        """Between the host tier's copies, as it moves pages."""
        assert self._pool
        compute = self._device.current_stream()
        compute.wait_stream(self.copy_stream)
        self._pool.resize(op.size, np.array(op.pages[self._rank % len(op.pages)], np.int32))
        self.copy_stream.wait_stream(compute)

    def _reserve(self, used: Used, most: Budget) -> Tensor:
        self._regions.append((region := self._memory.reserve(used(most)[-1].stop), used))
        return region.tensor()

    def _pages(self, state: PagedState, most: Budget) -> Tensor:
        def count(budget: Budget) -> int:
            return budget.window_pages if keeps_window_pages(state, most) else budget.pages

        def used(budget: Budget) -> list[range]:
            starts = (half * count(most) * page for half in range(state.halves))
            return [range(start, start + count(budget) * page) for start in starts]

        page = state.page_bytes(PAGE_SIZE) // state.halves
        return self._reserve(used, most).view(state.dtype).view(state.shape(count(most), PAGE_SIZE))

    def _slots(self, shape: tuple[int, ...], dtype: torch.dtype, most: Budget) -> Tensor:
        slot = math.prod(shape) * dtype.itemsize
        return self._reserve(lambda budget: [range(budget.states * slot)], most).view(dtype).view(-1, *shape)


class _Blocks:
    """A shared pool's buffer, and where each page is in it. All its layers have pages of one shape."""

    def __init__(self, buffer: Tensor, states: dict[int, PagedState], most: Budget) -> None:
        state = next(iter(states.values()))
        self._pages, self._bytes = most.block_pages, most.block_bytes  # of a block
        parts = state.halves * len(states)
        self._span = parts * self._pages  # places from one block to the next
        self._blocks = buffer.view(torch.int64).view(len(buffer) // self._bytes, parts, self._pages, -1)
        self.arena = buffer[self._bytes :]
        flat = buffer.view(state.dtype).view(-1, PAGE_SIZE, *state.token)
        shape = state.shape(len(flat) - self._span + self._pages, PAGE_SIZE)
        strides = self._pages * flat.stride(0), *flat.stride()
        self.paged = {
            number: flat[n * state.halves * self._pages :].as_strided(shape, strides) for n, number in enumerate(states)
        }

    def reset(self, budget: Budget) -> None:
        """The pages with the highest numbers start as the arena's, as in `SharedPages`."""
        numbers = np.arange(budget.pool_pages, dtype=np.int32).reshape(-1, self._pages)
        self.places: Places = np.empty(budget.pool_pages, np.int32)  # by the pages' numbers
        self._contents = np.empty_like(numbers)  # [blocks, pages]: the number of the page in each place
        self._first = 1 + budget.adapter_bytes // self._bytes  # the block after the arena
        self._put(np.concatenate([numbers[:1], numbers[:0:-1]]).ravel(), self._places_in(0, len(numbers)))

    def resize(self, size: int, pages: Places) -> None:
        before, self._first = self._first, 1 + size // self._bytes
        if self._first < before:
            self._blocks[self._first : before].zero_()  # attention may read a slot that it masks, which must be finite
            return self._put(pages, self._places_in(self._first, before))
        in_the_way = self._contents[before : self._first].ravel()
        moving, free = np.setdiff1d(in_the_way, pages), self.places[np.setdiff1d(pages, in_the_way)]
        if len(moving):
            indices = np.array([*np.divmod(self.places[moving], self._span), *np.divmod(free, self._span)], np.int64)
            at_once = max(MOVE_CHUNK * self._pages // self._bytes, 1)
            for block, page, to_block, to_page in upload(indices, self._blocks.device).split(at_once, 1):
                self._blocks[to_block, :, to_page] = self._blocks[block, :, page]
            self._put(moving, free)

    def _put(self, pages: Places, places: Places) -> None:
        self.places[pages] = places
        self._contents[np.divmod(places, self._span)] = pages

    def _places_in(self, first: int, end: int) -> Places:
        """All those of a range of blocks."""
        return np.array(np.arange(first, end)[:, None] * self._span + np.arange(self._pages), np.int32).ravel()


def _pool_bytes(budget: Budget) -> int:
    return budget.pool_pages // budget.block_pages * budget.block_bytes
