"""The one form that every adapter is read into. Importing this does not import torch."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


class AdapterRejected(Exception):
    """The adapter cannot be served exactly. The message names the cause and the cure."""


def quote(value: object, limit: int = 160) -> str:
    """Something from the user's files, as one short printable line for a message."""
    shown = repr(value)
    return shown if len(shown) <= limit else f"{shown[:limit]}..."


def is_common(factor: Tensor) -> bool:
    """Whether it is one matrix that all experts have."""
    return factor.ndim == 3 and factor.stride(0) == 0


def distinct(factor: Tensor) -> Tensor:
    """The factor, or only the first expert's if it is common."""
    return factor[:1] if is_common(factor) else factor


@dataclass(frozen=True)
class Pair:
    """LoRA's two low-rank matrices for one module, which add scale·B·A·x to its output.

    At a linear layer of an MoE, both tensors have a leading dimension for the expert. Its stride is 0 in a factor that
    all experts have in common.
    """

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    scale: float

    @property
    def rank(self) -> int:
        return self.a.shape[-2]


@dataclass(frozen=True)
class LinearUpdate:
    """What an adapter does to one linear layer.

    Turns the base's y, with the base's bias already in it, into gain·(y + scale·B·A·x) + bias.
    """

    pairs: tuple[Pair | None, ...]  # one for each slice
    gain: Tensor | None = None  # [outputs] float32
    bias: Tensor | None = None  # [outputs] float32
    norm: Tensor | None = None  # [LinearSpec.norm_size]: replaces the weights of the layer's norms


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter's tensors, whichever PEFT variant it was saved as."""

    updates: dict[int, LinearUpdate]  # by LinearSpec.index
    extras: dict[str, Tensor] = field(default_factory=dict)  # of the embedding, the heads and the vision tower
