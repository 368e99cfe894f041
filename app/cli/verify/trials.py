"""What the server and the reference both know of: sequences to score, and how the server computes."""

from dataclasses import dataclass, field
from typing import Literal

Rounding = Literal["fp8", "int8"]
Quantize = Literal["fp8", "int8", "nf4", "nf4-single"]  # the values of `--quantize`
WINDOW = 2048  # only so many of a sequence's last tokens are scored, as each takes a whole row of logits


@dataclass(frozen=True)
class Trial:
    """A sequence, and the numbers that the server gave for it."""

    prompt: list[int]
    values: list[float]  # the logprobs of the sequence's last tokens, or a classifier's scores end to end
    reply: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)  # the lengths of the prefixes that a sequence classifier scored


@dataclass(frozen=True)
class Arithmetic:
    """What is rounded on the way through a model, beside its weights."""

    dtype: str = "float32"
    inputs: Rounding | None = None  # of the base's projections
    fp8_cache: bool = False

    def __str__(self) -> str:
        parts = self.dtype, self.inputs and f"{self.inputs} activations", self.fp8_cache and "an fp8 KV cache"
        return ", ".join(part for part in parts if part)


EXACT = Arithmetic()
