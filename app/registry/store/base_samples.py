"""A few values of each of a base's tensors, which tell it from a fine-tune that has the same embedding.

A cast moves each value by no more than its rounding. A quantizer that rounds moves them much further, but never swaps
the order of two that share a scale, and a fine-tune does. So does a quantizer that calibrates.
A scale near zero that is itself rounded, as in double quantization, may change its sign and reverse a whole group.
"""

import numpy as np
from msgspec import Struct

GROUP = 16  # in every format, so many neighbours share a scale
ROUNDING = 1.25 / 256  # bfloat16's relative error, and float16's
SMALLEST = 2.0**-23  # twice float16's least step


class Sample(Struct, frozen=True, array_like=True):
    values: bytes  # float32, little-endian. Those of a linear module come in whole groups
    quantized: bool


class Samples(Struct, frozen=True, tag=True):
    """Of one checkpoint. The packer takes them."""

    tensors: dict[str, Sample]

    @property
    def quantized(self) -> bool:
        return any(sample.quantized for sample in self.tensors.values())


class KnownBase(Struct, frozen=True):
    """The checkpoints that a store takes for its base."""

    checkpoints: list[Samples]


def first_difference(one: Samples, other: Samples) -> str | None:
    """The name of a tensor that is neither a cast nor a rounding of the same values in both."""
    shared = sorted(one.tensors.keys() & other.tensors.keys())
    return next((name for name in shared if _differ(one.tensors[name], other.tensors[name])), None)


def _differ(one: Sample, other: Sample) -> bool:
    if len(one.values) != len(other.values):
        return True
    a, b = (np.nan_to_num(np.frombuffer(sample.values, "<f4")).astype(np.float64) for sample in (one, other))
    if one.quantized or other.quantized:
        a, b = a.reshape(-1, GROUP, 1), b.reshape(-1, GROUP, 1)
        swapped, kept = (((a > a.mT) & other).any((1, 2)) for other in (b < b.mT, b > b.mT))
        return bool((swapped & kept).any())
    return bool((abs(a - b) > ROUNDING * np.maximum(abs(a), abs(b)) + SMALLEST).any())
