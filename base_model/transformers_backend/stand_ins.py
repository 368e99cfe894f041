"""Whether ours can stand in for a module of transformers. Each is tried on a small random weight."""

from typing import Any, get_args

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from loramux.base_model.transformers_backend.refusals import Unreproducible
from loramux.kernels.moe.operands import ExpertWeights, Routes, Stack
from loramux.kernels.moe.reference import run_experts
from loramux.kernels.operands import Activation, activation_inputs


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


def _random(*shapes: tuple[int, ...]) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in shapes]


def _gives(expected: Tensor, module: nn.Module, weights: dict[str, Tensor], *inputs: Any) -> bool:
    try:
        found = functional_call(module, weights, inputs)
        return bool(((found - expected).norm(dim=-1) <= 1e-5 * expected.norm(dim=-1)).all())
    except (RuntimeError, TypeError, ValueError):  # it has other weights, arguments or results than a plain one
        return False
