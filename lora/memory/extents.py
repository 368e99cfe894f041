"""An allocator of byte ranges in an arena. It holds no memory itself."""

from bisect import bisect_left, insort

from loramux.kernels.lora.table import ALIGNMENT


def aligned(size: int) -> int:
    """The bytes that an extent of this size takes up."""
    return -(-max(size, 1) // ALIGNMENT) * ALIGNMENT


class Extents:
    """Best fit, with neighbouring holes merged."""

    def __init__(self, size: int) -> None:
        self.size = size // ALIGNMENT * ALIGNMENT
        self.used = 0
        self._taken: dict[int, int] = {}  # offset -> size
        self._holes: list[tuple[int, int]] = []  # (size, offset), sorted
        self._hole_ends: dict[int, int] = {}  # by their starts
        self._hole_starts: dict[int, int] = {}  # by their ends
        self._add_hole(0, self.size)

    def take(self, size: int) -> int | None:
        """Return the offset of a new extent, or None if no hole is large enough."""
        size = aligned(size)
        index = bisect_left(self._holes, (size, 0))
        if index == len(self._holes):
            return None
        room, offset = self._holes[index]
        self._remove_hole(offset, offset + room)
        self._add_hole(offset + size, offset + room)
        self._taken[offset] = size
        self.used += size
        return offset

    def give(self, offset: int) -> None:
        size = self._taken.pop(offset)
        self.used -= size
        start, end = self._hole_starts.get(offset, offset), self._hole_ends.get(offset + size, offset + size)
        self._remove_hole(start, offset)
        self._remove_hole(offset + size, end)
        self._add_hole(start, end)

    def compact(self, size: int) -> list[tuple[int, int]]:
        """Merge holes into one of at least `size`, moving as few bytes as can be. That much must be free.

        Returns each moved extent's old and new offset, in the order to move them. All move downwards.
        """
        size = aligned(size)
        holes = sorted(self._hole_ends.items())
        runs = []  # (bytes between the holes, first hole, last hole)
        first = free = 0
        for last, (start, end) in enumerate(holes):
            free += end - start
            while free >= size:
                runs.append((end - holes[first][0] - free, first, last))
                free -= holes[first][1] - holes[first][0]
                first += 1
        _, first, last = min(runs)
        for start, end in holes[first : last + 1]:
            self._remove_hole(start, end)
        moves, cursor = [], holes[first][0]
        for offset in sorted(offset for offset in self._taken if holes[first][0] < offset < holes[last][0]):
            moves.append((offset, cursor))
            self._taken[cursor] = self._taken.pop(offset)
            cursor += self._taken[cursor]
        self._add_hole(cursor, holes[last][1])
        return moves

    def resize(self, size: int) -> list[tuple[int, int]]:
        """Move the arena's end to `size`, which is aligned and at least `used`. Returns moves, as `compact` does."""
        moves = self._refill(size) or self._slide(size)
        for old, new in moves:
            self._taken[new] = self._taken.pop(old)
        self.size, self._holes, self._hole_ends, self._hole_starts, end = size, [], {}, {}, 0
        for offset in sorted(self._taken):
            self._add_hole(end, offset)
            end = offset + self._taken[offset]
        self._add_hole(end, size)
        return moves

    def _refill(self, end: int) -> list[tuple[int, int]]:
        """Moves that put the extents which reach past `end` into holes before it. There are none unless all fit."""
        holes = sorted((min(stop, end) - start, start) for start, stop in self._hole_ends.items() if start < end)
        moves = []
        for size, offset in sorted(((n, at) for at, n in self._taken.items() if at + n > end), reverse=True):
            if (index := bisect_left(holes, (size, 0))) == len(holes):
                return []
            room, start = holes.pop(index)
            insort(holes, (room - size, start + size))
            moves.append((offset, start))
        return moves

    def _slide(self, end: int) -> list[tuple[int, int]]:
        """Moves that close the last holes, until no extent reaches past `end`."""
        staying, moving, size = sorted(self._taken), [], 0
        while (cursor := staying[-1] + self._taken[staying[-1]] if staying else 0) + size > end:
            moving.append(staying.pop())
            size += self._taken[moving[-1]]
        moves = []
        for offset in reversed(moving):
            moves.append((offset, cursor))
            cursor += self._taken[offset]
        return moves

    def _add_hole(self, start: int, end: int) -> None:
        if start < end:
            insort(self._holes, (end - start, start))
            self._hole_ends[start], self._hole_starts[end] = end, start

    def _remove_hole(self, start: int, end: int) -> None:
        if start < end:
            del self._holes[bisect_left(self._holes, (end - start, start))]
            del self._hole_ends[start], self._hole_starts[end]
