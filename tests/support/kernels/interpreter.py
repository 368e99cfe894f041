"""Makes Triton's interpreter sum as tensor cores do."""

import numpy as np
import pytest


@pytest.fixture
def tensor_core_sums(monkeypatch):
    """Its `tl.dot` is numpy's, which on some processors sums in an order that follows a value's place in the tile."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    multiply = InterpreterBuilder.create_dot

    def in_steps_of_16(self, a, b, total, *options):
        for at in range(0, a.data.shape[-1], 16):  # as tensor cores do. In float64, the order within a step is lost
            parts = (
                TensorHandle(a.data[..., at : at + 16], a.dtype),
                TensorHandle(b.data[..., at : at + 16, :], b.dtype),
            )
            exact = multiply(self, *parts, TensorHandle(total.data.astype(np.float64), tl.float64), *options)
            total = TensorHandle(exact.data.astype(total.data.dtype), total.dtype)
        return total

    monkeypatch.setattr(InterpreterBuilder, "create_dot", in_steps_of_16)
