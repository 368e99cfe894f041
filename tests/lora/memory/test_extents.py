import random

import pytest

from loramux.lora.memory.extents import ALIGNMENT, Extents, aligned


@pytest.mark.parametrize("seed", range(10))
def test_extents_never_overlap_and_all_memory_comes_back(seed):
    rng, extents, taken = random.Random(seed), Extents(100 * ALIGNMENT + 7), {}
    for _ in range(500):
        size = rng.randrange(1, 20 * ALIGNMENT)
        if aligned(size) > extents.size - extents.used or (taken and rng.random() < 0.3):
            extents.give(offset := rng.choice(list(taken)))
            del taken[offset]
            continue
        if (offset := extents.take(size)) is None:
            for old, new in extents.compact(size):
                assert new < old
                taken[new] = taken.pop(old)
            offset = extents.take(size)
        taken[offset] = aligned(size)
        edges = [edge for start in sorted(taken) for edge in (start, start + taken[start])]
        assert edges == sorted(edges) and edges[-1] <= 100 * ALIGNMENT
        assert offset % ALIGNMENT == 0
        assert extents.used == sum(taken.values())
    for offset in taken:
        extents.give(offset)
    assert extents.take(100 * ALIGNMENT) == 0


def test_compaction_moves_the_fewest_bytes():
    extents = Extents(15 * ALIGNMENT)
    offsets = [extents.take(units * ALIGNMENT) for units in (1, 9, 1, 2, 1, 1)]
    for offset in offsets[::2]:
        extents.give(offset)
    assert extents.compact(2 * ALIGNMENT) == [(offsets[3], offsets[2])]
