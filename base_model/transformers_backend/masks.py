"""Reads an attention layer's window from the model's own rule for its mask, which costs no forward pass."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.masking_utils import sdpa_mask

from loramux.base_model.transformers_backend.refusals import NOT_CAUSAL, Unreproducible


class MaskRule(NamedTuple):
    """What a model gave to transformers' mask interface."""

    arguments: dict[str, Any]

    def seen(self, first: int, end: int, keys: int) -> Tensor:
        """[end - first, keys] bool: which positions the tokens at those positions attend to."""
        rule = {name: self.arguments[name] for name in ("mask_function", "use_vmap", "device")}
        mask = sdpa_mask(1, end - first, keys, first, allow_is_causal_skip=False, **rule)
        assert mask is not None
        return mask[0, 0]

    def window(self, path: str, context: int) -> int | None:
        """How many tokens a token sees, if not all of the context. Refuses any other pattern."""
        last = self.seen(context - 1, context, context)[0]
        window, keys = int(last.sum()), torch.arange(context, device=last.device)
        for position in sorted({0, window - 1, window, window + 1, *range(context - 1, 0, -(context // 7 + 1))}):
            if not 0 <= position < context:
                continue
            seen = self.seen(position, position + 1, context)[0]
            if seen[position + 1 :].any():
                raise Unreproducible(f"{path} {NOT_CAUSAL}")
            if not seen.equal((keys <= position) & (keys > position - window)):
                raise Unreproducible(
                    f"{path} attends in chunks or by another pattern than all earlier tokens or a sliding window"
                )
        return window if window < context else None
