"""What an adapter scores with, as its record says and as requests need it."""

from typing import Literal

from msgspec import Struct

Activation = Literal["softmax", "sigmoid", "tanh", "none"]


class Head(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How hidden states become scores. The weights are in the packed adapter, or with `yes_no` in the LM head.

    A `sequence` head scores a text by one of its tokens, and a `token` head scores each. A `value` head does either,
    beside the LM head. `yes_no` is the logit of one token, less that of another.
    """

    kind: Literal["sequence", "token", "value", "yes_no"]
    labels: tuple[str, ...]  # one for each score
    activation: Activation
    pad_token_id: int | None = None  # `sequence` reads the last token that is not this one
    token_ids: tuple[int, ...] = ()  # of `yes_no`: yes, and perhaps no

    @property
    def generates(self) -> bool:
        """Whether the model has kept its LM head."""
        return self.kind in ("value", "yes_no")


def default_labels(count: int) -> tuple[str, ...]:
    """As transformers names them."""
    return tuple(f"LABEL_{n}" for n in range(count))
