"""DoRA's gain: its trained magnitudes over the row norms of W + s·B·A, which PEFT does not store."""

from collections.abc import Iterable

import torch
from torch import Tensor

from loramux.lora.adapter import AdapterRejected, Pair


def dora_gain(module: str, magnitude: Tensor, pair: Pair, weight_blocks: Iterable[Tensor]) -> Tensor:
    """[outputs] float32. `weight_blocks` are W's rows in order, in float32."""
    a = pair.a.to(torch.float32, copy=True)  # BLAS rounds by alignment, which a mapped file leaves to chance
    parts = [(torch.linalg.vector_norm(block, dim=1), block @ a.T) for block in weight_blocks]
    norms, projected = (torch.cat(column) for column in zip(*parts, strict=True))
    return gain_of(module, magnitude, squared_norms(Pair(a, pair.b, pair.scale), norms, projected))


def squared_norms(pair: Pair, norms: Tensor, projected: Tensor) -> Tensor:
    """[outputs] float64, of the rows of W + s·B·A. `norms` are those of W's rows, and `projected` is W·Aᵀ.

    A row's is |w|² + 2·b·(A·w) + b·(A·Aᵀ)·b, where b is that row of s·B, so s·B·A is never formed.
    """
    a, b = pair.a.float(), pair.b.double() * pair.scale
    return norms.double().square() + (b * (2 * projected.double() + b @ (a @ a.T).double())).sum(1)


def gain_of(module: str, magnitude: Tensor, squares: Tensor) -> Tensor:
    gain = (magnitude / squares.sqrt()).float()
    if not gain.isfinite().all():
        raise AdapterRejected(
            f"A row of {module} is zero or overflows with the adapter applied, so DoRA cannot normalize it, here or "
            "in PEFT. Check that this is the base that the adapter was trained on, or train it without that module."
        )
    return gain
