"""Whether ours can stand in for a module of transformers. Each is tried on a small random weight."""

import inspect
from collections.abc import Callable
from copy import copy
from typing import Any, get_args

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from loramux.base_model.transformers_backend.refusals import Unreproducible
from loramux.base_model.transformers_backend.spec import GATE_UP
from loramux.kernels.elementwise.reference import activate, rms_norm
from loramux.kernels.moe.operands import ExpertWeights, Routes, Stack
from loramux.kernels.moe.reference import run_experts
from loramux.kernels.operands import Activation, Norm, activation_inputs

SIZES = 2.0 ** torch.arange(-14, 15, device="cpu")[:, None]  # of rows, from below a norm's epsilon to past any limit


def check_linear(path: str, module: nn.Module) -> None:
    if type(module).forward in (nn.Linear.forward, Conv1D.forward):
        return
    x, weight, bias = _random((3, 16), (8, 16), (8,))
    own = {"weight": weight} | ({} if module.bias is None else {"bias": bias})
    if not _gives(functional.linear(x, weight, own.get("bias")), module, own, x):
        raise Unreproducible(f"{path} is a {type(module).__name__}, which is not a plain linear layer")


def embedding_scale(path: str, module: nn.Embedding) -> float:
    """By the attribute that PEFT scales an embedding's update with."""
    scale = float(getattr(module, "embed_scale", 1.0))
    [row], ids = _random((1, module.embedding_dim)), torch.zeros(1, 1, dtype=torch.int64)
    if not _gives(row[None] * scale, module, {"weight": row.expand(module.num_embeddings, -1)}, ids):
        raise Unreproducible(f"{path} is a {type(module).__name__}, which does more than look tokens up and scale them")
    return scale


def experts_activation(path: str, module: nn.Module, count: int) -> Activation:
    """Rows go to the first and last experts in turn, and grow until they pass any limit that the activation has."""
    x, gate_up, down, weights = _random((12, 16), (count, 16, 16), (count, 16, 8), (12, 1))
    x, chosen = x * 2.0 ** torch.arange(-4, 8)[:, None], torch.arange(len(x))[:, None] % 2 * (count - 1)
    gated: list[Activation] = [each for each in get_args(Activation) if activation_inputs(each) == 2]
    for activation in gated if getattr(module, "num_experts", count) == count else ():
        ours = ExpertWeights((Stack(gate_up.flatten(0, 1), 16),), (Stack(down.flatten(0, 1), 16),), activation)
        expected = run_experts(x, Routes(chosen, weights), ours)
        if _gives(expected, module, {"gate_up_proj": gate_up, "down_proj": down}, x, chosen, weights):
            return activation
    raise Unreproducible(f"the experts of {path} are not all gated MLPs with an activation that our kernels have")


def mlp_activation(module: Any) -> Activation | None:
    """If all that the module does is down_proj(activation(gate_proj(x)) * up_proj(x))."""
    weighted = {name.partition(".")[0] for name in module.state_dict()}
    if weighted != {*GATE_UP, "down_proj"} or not _takes_one_input(module):
        return None
    inputs, inner = module.gate_proj.in_features, module.gate_proj.out_features
    x, gate, up, down = _random((1, len(SIZES), inputs), (inner,), (inner,), (inner,))
    x, picked, small = x * SIZES, torch.arange(inner) % inputs, copy(module)
    small._modules = module._modules | {  # linear maps that need no matrix
        "gate_proj": lambda x: x[..., picked] * gate,
        "up_proj": lambda x: x[..., picked].flip(-1) * up,
        "down_proj": lambda x: (x * down)[..., torch.arange(module.down_proj.out_features) % inner],
    }
    y = torch.cat([small.gate_proj(x[0]), small.up_proj(x[0])], 1)
    activations: tuple[Activation, ...] = ("silu", "gelu_pytorch_tanh")
    return next((each for each in activations if _is(small.down_proj(activate(y, each, False).values), small, x)), None)


def rms_norm_of(module: Any, dtype: torch.dtype) -> Norm | None:
    """If the module is an RMSNorm over its input's last dimension, whose gain is its weight or one more than that."""
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if list(module.state_dict()) != ["weight"] or module.weight.ndim != 1 or not isinstance(eps, float):
        return None
    x, weight = _random((2, len(SIZES), len(module.weight)), module.weight.shape)
    if not _takes_one_input(module) or module.weight.dtype != dtype:
        return None
    inputs = (x * SIZES, (x * SIZES)[None])  # rows, and heads
    for offset in (0, 1):
        if all(_gives(rms_norm(x, Norm(weight + offset, eps)), module, {"weight": weight}, x) for x in inputs):
            kept = module(x.to(module.weight)).dtype == dtype
            return Norm(module.weight.float() + 1 if offset else module.weight.data, eps) if kept else None
    return None


def _takes_one_input(module: nn.Module) -> bool:
    return len(inspect.signature(module.forward).parameters) == 1


def _random(*shapes: tuple[int, ...]) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in shapes]


def _gives(expected: Tensor, module: nn.Module, weights: dict[str, Tensor], *inputs: Any) -> bool:
    return _is(expected, lambda: functional_call(module, weights, inputs))


def _is(expected: Tensor, function: Callable[..., Tensor], *inputs: Any) -> bool:
    try:
        found = function(*inputs)
        return bool(((found - expected).norm(dim=-1) <= 1e-5 * expected.norm(dim=-1)).all())
    except (AttributeError, RuntimeError, TypeError, ValueError):  # it has other weights, arguments or results
        return False
