"""Gathers pages of the KV cache from all layers into rows of one buffer, and scatters them back: the reference.

A *part* is [places, bytes] in uint8, such as one layer's keys. Its rows may lie far apart. A *record* is one place's
rows of all parts, one after another.
"""

from itertools import accumulate

from torch import Tensor


class PageCopy:
    """places [n] int32, records [n, `record_bytes`] uint8. The places of a scatter differ."""

    def __init__(self, parts: list[Tensor]) -> None:
        self._parts = parts
        *self._offsets, self.record_bytes = accumulate((part.shape[1] for part in parts), initial=0)

    def gather(self, places: Tensor, records: Tensor) -> None:
        for part, offset in zip(self._parts, self._offsets, strict=True):
            records[:, offset : offset + part.shape[1]] = part[places]

    def scatter(self, places: Tensor, records: Tensor) -> None:
        for part, offset in zip(self._parts, self._offsets, strict=True):
            part[places] = records[:, offset : offset + part.shape[1]]
