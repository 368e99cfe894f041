"""The one form that every adapter is read into."""

from dataclasses import dataclass, field

from torch import Tensor


class AdapterRejected(Exception):
    """The adapter cannot be served exactly. The message names the cause and the cure."""


@dataclass(frozen=True)
class Pair:
    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    scale: float


@dataclass(frozen=True)
class SiteUpdate:
    """Turns the base's y, with the base's bias already in it, into gain·(y + scale·B·A·x) + bias."""

    pairs: tuple[Pair | None, ...]  # one for each slice
    gain: Tensor | None = None  # [outputs] float32
    bias: Tensor | None = None  # [outputs] float32
    norm: Tensor | None = None  # [inputs]: replaces the weight of the norm before the site


@dataclass(frozen=True)
class Adapter:
    sites: dict[int, SiteUpdate]  # by Site.index
    ends: dict[str, Tensor] = field(default_factory=dict)  # for the embedding, the final norm and the head
