"""The activation functions, for any kernel that applies one."""

import triton
import triton.language as tl

from loramux.kernels import operands

LIMIT, STEEPNESS = tl.constexpr(operands.LIMIT), tl.constexpr(operands.STEEPNESS)


@triton.jit
def activated(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        x = gate * tl.sigmoid(gate) * up
    elif ACTIVATION == "relu2":  # whose one input is given as both
        x = tl.maximum(gate, 0.0) * up
    elif ACTIVATION == "clamped":
        gate = tl.minimum(gate, LIMIT)
        x = gate * tl.sigmoid(STEEPNESS * gate) * (tl.clamp(up, -LIMIT, LIMIT) + 1)
    else:  # (1 + tanh(z)) / 2 is sigmoid(2z), and the first constant is twice the root of 2 over pi
        x = gate * tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)) * up
    return x
