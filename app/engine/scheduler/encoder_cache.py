"""The encoder cache, the scheduler's side of the vision tower: which images a step encodes, and which are kept.

Small images are encoded whole, in the step that first needs them. A large one takes a piece of many steps, and its
sequence sits out until then.
"""

from collections import Counter, OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from loramux.app.common.messages import PlacedImage
from loramux.app.engine.prompt import Tenant
from loramux.app.engine.sequence import Sequence

LARGE_IMAGES = 3  # of the largest size, which may be under way or kept at once
A_TENANT = 2  # images under way, so that there is always room for another's


class ImageLimits(NamedTuple):
    """What the vision tower may be given, in tokens."""

    largest: int = 0
    step: int = 0  # what a step may encode whole
    at_once: int | None = None  # in how many images, if that is limited too

    @property
    def kept(self) -> int:
        return LARGE_IMAGES * self.largest + self.step


class ImageKey(NamedTuple):
    """An image as one adapter sees it."""

    digest: bytes
    rows: int
    columns: int
    adapter: str | None  # None if it leaves the tower alone

    @property
    def tokens(self) -> int:
        return self.rows * self.columns

    @staticmethod
    def of(image: PlacedImage, adapter: str | None) -> "ImageKey":
        return ImageKey(image.digest, image.rows, image.columns, adapter)


@dataclass(slots=True)
class ImageWork:
    """The tower's part of a step, in this order, before the decoder."""

    evicted: list[ImageKey] = field(default_factory=list)  # encoded, or under way
    whole: list[ImageKey] = field(default_factory=list)
    piece: ImageKey | None = None

    def __bool__(self) -> bool:
        return bool(self.evicted or self.whole or self.piece)


class EncoderCache:
    """The encoded images. A sequence claims one until it has passed it; unclaimed, the least recently used goes."""

    def __init__(self, limits: ImageLimits, changes_tower: Mapping[str, bool]) -> None:
        """`changes_tower` has every adapter that is on the device."""
        self._limits, self._changes_tower = limits, changes_tower
        self._kept: OrderedDict[ImageKey, None] = OrderedDict()  # encoded, or under way
        self._under_way: OrderedDict[ImageKey, Tenant] = OrderedDict()  # they take turns
        self._claims: dict[Sequence, dict[int, ImageKey]] = {}  # by the position after the image
        self._users: Counter[ImageKey] = Counter()
        self._work = ImageWork()

    def reach(self, sequence: Sequence, end: int) -> int:
        """Provide the images of a chunk up to `end`. Returns how far it can go in this step, which may be nowhere."""
        for image in sequence.images:
            after = image.end
            if after <= sequence.computed or image.start >= end:
                continue
            key = ImageKey.of(image, sequence.key if sequence.key and self._changes_tower[sequence.key] else None)
            if key in self._kept or self._begin(key, sequence.group.tenant):
                self._kept.move_to_end(key)
                if after not in (claims := self._claims.setdefault(sequence, {})):
                    claims[after] = key
                    self._users[key] += 1
            if key in self._under_way or key not in self._kept:
                return max(image.start, sequence.computed)
        return end

    def take_work(self) -> ImageWork:
        """Once the rest of a step is scheduled."""
        work, self._work = self._work, ImageWork()
        if self._under_way:
            work.piece = next(iter(self._under_way))
            self._under_way.move_to_end(work.piece)
        for sequence, claims in self._claims.items():
            for after in [after for after in claims if after <= sequence.computed]:
                self._unclaim(claims.pop(after))
        return work

    def take_evictions(self) -> ImageWork:
        """For a step that encodes nothing."""
        work, self._work = self._work, ImageWork()
        return work

    def reset(self) -> None:
        """Evict every image that no sequence claims."""
        for key in [key for key in self._kept if key not in self._users]:
            self._evict(key)

    def finish(self, key: ImageKey) -> None:
        """Its last piece has been launched."""
        self._under_way.pop(key, None)

    def release(self, sequence: Sequence) -> None:
        for key in self._claims.pop(sequence, {}).values():
            self._unclaim(key)

    def _begin(self, key: ImageKey, tenant: Tenant) -> bool:
        limits, small = self._limits, key.tokens <= self._limits.step
        claimed = sum(each.tokens for each in self._users)
        if claimed and claimed + key.tokens > limits.kept - (0 if small else limits.step):
            return False
        whole = self._work.whole
        if small and sum(each.tokens for each in whole) + key.tokens <= limits.step and len(whole) != limits.at_once:
            whole.append(key)
        elif not small and [*self._under_way.values()].count(tenant) < A_TENANT:
            self._under_way[key] = tenant
        else:
            return False
        excess = sum(each.tokens for each in self._kept) + key.tokens - limits.kept
        for each in [each for each in self._kept if each not in self._users]:
            if excess > 0:
                self._evict(each)
                excess -= each.tokens
        self._kept[key] = None
        return True

    def _unclaim(self, key: ImageKey) -> None:
        self._users[key] -= 1
        if not self._users[key]:
            del self._users[key]
            if self._under_way.pop(key, None):
                self._evict(key)

    def _evict(self, key: ImageKey) -> None:
        del self._kept[key]
        self._work.evicted.append(key)
