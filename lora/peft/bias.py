"""The bias of a module's update, for the decoder and for the vision tower."""

from torch import Tensor

from loramux.lora.adapter import Pair
from loramux.lora.peft.keys import Role


def added_bias(tensors: dict[Role, Tensor], pair: Pair | None, base: Tensor, gain: Tensor | None) -> Tensor:
    """[outputs] float32, as is the base's bias, which is zero where it has none.

    PEFT gives gain·(W·x + s·B·A·x) + its bias + s·(B's bias). The y that we multiply holds the base's bias too.
    """
    bias = tensors.get(Role.BIAS, base).float() - (base if gain is None else gain * base)
    return bias + pair.scale * tensors[Role.B_BIAS].float() if pair and Role.B_BIAS in tensors else bias
