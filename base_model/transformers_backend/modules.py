"""What runs as the `forward` of a model's embedding, linear layers, MLPs, norms, routers, experts and head."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from loramux.base_model.linear import Linear
from loramux.base_model.specs.linear import LinearSpec
from loramux.base_model.transformers_backend.forward_pass import CURRENT
from loramux.base_model.transformers_backend.refusals import Unreproducible
from loramux.kernels.moe.operands import ExpertWeights, Routes
from loramux.kernels.operands import Activation, Norm


def embedding_forward(scale: float, ids: Tensor) -> Tensor:
    embedded = CURRENT.get().embed(ids)
    return embedded if scale == 1 else embedded * scale


def head_forward(hidden: Tensor) -> Tensor:
    return CURRENT.get().head(hidden)


def linear_forward(path: str, linear: Linear, place: int, x: Tensor) -> Tensor:
    """For the module that is the linear layer's slice at that place."""
    current = CURRENT.get()

    def product() -> Tensor:
        step, rows = current.step, _rows(path, x)
        return current.compute(path, (rows,), linear.spec.outputs, lambda: step.ops.finish(*step.linear(rows, linear)))

    y = current.slice_of(linear.spec, place, x, product) if len(linear.spec.slices) > 1 else product()
    return y.view(*x.shape[:-1], -1).to(x.dtype)


def mlp_forward(path: str, gate_up: Linear, activation: Activation, down: Linear, x: Tensor) -> Tensor:
    current, rows = CURRENT.get(), _rows(path, x)

    def product() -> Tensor:
        ops, (_, y) = current.step.ops, current.step.linear(rows, gate_up)
        return ops.finish(down, down.matmul(ops.activate(gate_up, y, activation, down)))

    return current.compute(path, (rows,), down.spec.outputs, product).view(*x.shape[:-1], -1).to(x.dtype)


def norm_forward(norm: Norm, dtype: torch.dtype, own: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """One kernel, where transformers' RMSNorm is eight. Ours was tried only on inputs of that dtype and width."""
    if CURRENT.get().own_norms or x.dtype != dtype or x.shape[-1:] != norm.weight.shape:
        return own(x)
    return functional.rms_norm(x.to(norm.weight.dtype), norm.weight.shape, *norm).to(dtype)


def experts_forward(
    path: str, gate_up: LinearSpec, experts: ExpertWeights, hidden_states: Tensor, top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Tensor:  # fmt: skip
    """The last three are named as in transformers' interface for experts."""
    current, rows = CURRENT.get(), _rows(path, hidden_states)
    routes = Routes(top_k_index.int().contiguous(), top_k_weights.float().contiguous())
    inputs, ops = (rows, routes.weights), current.step.ops
    y = current.compute(path, inputs, gate_up.inputs, lambda: ops.experts(gate_up, rows, routes, experts))
    return y.view(hidden_states.shape).to(hidden_states.dtype)


def router_forward(path: str, linear: Linear, own: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    """A router keeps its `own` forward, and its own GEMM, which may be in float32."""
    with _AdaptedRouter(path, linear):
        return own(*arguments, **named)


@dataclass
class _AdaptedRouter(TorchFunctionMode):
    """Applies adapters to the result of a router's GEMM, which is no module."""

    path: str
    linear: Linear

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        y = func(*args, **(kwargs or {}))
        if func is not functional.linear:
            return y
        current, linear, rows = CURRENT.get(), self.linear, _rows(self.path, args[0])

        def adapted() -> Tensor:
            logits: Tensor = y.view(len(rows), linear.spec.outputs)
            ops, rounded = current.step.ops, logits.to(rows.dtype)
            ops.input_for(rows, linear)
            if rounded.dtype == logits.dtype:
                return ops.finish(linear, logits)
            return logits + (ops.finish(linear, rounded.clone()).to(logits.dtype) - rounded)

        return current.compute(self.path, (rows,), linear.spec.outputs, adapted).view(y.shape).to(y.dtype)


def _rows(path: str, x: Tensor) -> Tensor:
    """[tokens, width], as the kernels take it."""
    like = CURRENT.get().step.batch.hidden
    rows = x.reshape(-1, x.shape[-1])
    if len(rows) != len(like):
        raise Unreproducible(f"{path} runs on other rows than one for each token, so they cannot be given adapters")
    return rows.to(like.dtype).contiguous()
