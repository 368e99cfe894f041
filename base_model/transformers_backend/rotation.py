"""Leaves a model's RoPE to the kernel that writes the KV cache, where that gives the same result.

transformers has no interface for RoPE. Each model's file has a function for it, which ours replaces during a pass.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from loramux.kernels.elementwise.reference import rope
from loramux.kernels.operands import HeadLayout, QkvTarget

FUNCTION = "apply_rotary_pos_emb"


def file_with_rope(attention: Any) -> ModuleType | None:
    """The one whose function this attention module would call."""
    owner = next(kind for kind in type(attention).__mro__ if "forward" in vars(kind))
    file = sys.modules[owner.__module__]
    return file if hasattr(file, FUNCTION) else None


@contextmanager
def replaced(file: ModuleType | None, ours: Any) -> Iterator[None]:
    """`ours` gets the file's own function before its arguments."""
    if file is None:
        yield
        return
    setattr(file, FUNCTION, partial(ours, own := getattr(file, FUNCTION)))
    try:
        yield
    finally:
        setattr(file, FUNCTION, own)


def cos_sin_table(cos: Tensor, sin: Tensor) -> Tensor:
    """As `QkvTarget.cos_sin`, with a row for each token. The model's are [1, tokens, width], with each angle twice."""
    half = cos.shape[2] // 2
    return torch.cat([cos[0, :, :half], sin[0, :, :half]], 1).float()


def is_plain(own: Any, arguments: tuple[Any, ...]) -> bool:
    """Whether this call rotates queries and keys as our kernel does. It is tried on random heads and angles."""
    if [getattr(each, "ndim", 0) for each in arguments] != [4, 4, 3, 3]:
        return False
    q, k, cos, sin = arguments
    (_, heads, tokens, width), half = q.shape, cos.shape[2] // 2
    if width % 2 or k.shape[2:] != q.shape[2:] or not cos.shape == sin.shape == (1, tokens, 2 * half):
        return False
    if 2 * half > width or not all(x[..., :half].equal(x[..., half:]) for x in (cos, sin)):
        return False
    generator = torch.Generator().manual_seed(0)
    both = torch.randn(tokens, heads + k.shape[1], width, generator=generator)
    cos, sin = torch.randn(2, 1, tokens, half, generator=generator).repeat(1, 1, 1, 2)
    rows, ours = torch.arange(tokens), torch.empty_like(both)
    target = QkvTarget(cos_sin_table(cos, sin), rows, rows, ours, torch.empty(2, tokens, 1, 0, width))
    rope(both.flatten(1), None, HeadLayout(width), target)
    theirs = torch.cat(own(*both.transpose(0, 1)[None].split([heads, k.shape[1]], 1), cos, sin), 1)
    return theirs[0].transpose(0, 1).allclose(ours, atol=1e-5)
