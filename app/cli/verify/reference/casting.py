"""Runs a model in another dtype, or on another device, than it is held in: one layer at a time.

So an 8B model that is stored in 16 GB runs in float32 with about 5 GB more, and a GPU needs room for only a layer.
"""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from typing import Any

import torch
from accelerate import init_empty_weights
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import DynamicCache
from transformers.modeling_layers import GradientCheckpointingLayer

from loramux.app.cli.verify.reference.four_bits import Nf4Rounding
from loramux.app.cli.verify.trials import Arithmetic, Quantize, Rounding

FP8 = torch.float8_e4m3fn
FP8_MAX = torch.finfo(FP8).max
WHOLE_UNITS = GradientCheckpointingLayer, BaseTunerLayer, AuxiliaryTrainingWrapper  # they read their children's weights
# What 8 bits leave alone: heads, routers, gates of one column a head, and MLA's absorbed projection.
NEVER_QUANTIZED = re.compile(r"(?:^|\.)(?:lm_head|score|gate|shared_expert_gate|in_proj_[ab]|kv_b_proj)$|\.router\b")


def rounded(x: Tensor, form: Rounding, dim: int = -1) -> Tensor:
    """In float32, with one scale along `dim`."""
    x = x.float()
    scale = x.abs().amax(dim, keepdim=True).clamp(min=1e-12) * (1 / (FP8_MAX if form == "fp8" else 127))
    return ((x / scale).to(FP8).float() if form == "fp8" else (x / scale).round()) * scale


class Fp8Cache(DynamicCache):
    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        keys, values = (x.clamp(-FP8_MAX, FP8_MAX).to(FP8).to(x.dtype) for x in (key_states, value_states))
        return super().update(keys, values, *args, **kwargs)


class Float32Sums(TorchFunctionMode):
    """Multiplies 16-bit matrices as a GPU does, by summing in float32. Most CPUs do that many times faster."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.linear and not kwargs and args[0].is_cpu and args[0].dtype != torch.float32:
            return func(*(each.float() for each in args if each is not None)).to(args[0].dtype)
        return func(*args, **(kwargs or {}))


class Caster:
    """Gives each part of a model its weights in the wanted form just before it runs, and takes them back after."""

    def __init__(self, base: Any, quantize: Quantize | None, device: str) -> None:
        """`base` has no adapter yet."""
        self._quantize, self._device = quantize if quantize in ("fp8", "int8") else None, device
        self._nf4 = Nf4Rounding(quantize == "nf4") if quantize and not self._quantize else None
        linears = ((name, module) for name, module in base.named_modules() if type(module) is nn.Linear)
        self._linear_weights = {module.weight for name, module in linears if name not in ("lm_head", "score")}
        self._projections: list[nn.Module] = []
        self._input_dims: dict[Tensor, int] = {}  # of the weights that `--quantize` rounds
        for name, module in base.named_modules():
            stacks = [each for each in module.parameters(recurse=False) if each.ndim == 3 and name.endswith(".experts")]
            if stacks or (isinstance(module, nn.Linear) and not NEVER_QUANTIZED.search(name)):
                self._projections.append(module)
                dim = -2 if getattr(module, "is_transposed", False) else -1
                self._input_dims |= dict.fromkeys(stacks or [module.weight], dim)
        restore_constants(base)
        for module in base.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(device))

    @contextmanager
    def computing(self, model: nn.Module, arithmetic: Arithmetic) -> Iterator[None]:
        """LoRA's own matrices stay in float32, as PEFT keeps them."""
        dtype, held = getattr(torch, arithmetic.dtype), {weight: weight.data for weight in model.parameters()}
        of_lora = {weight for name, weight in model.named_parameters() if ".lora_" in name}

        def give(unit: nn.Module, _: object) -> None:
            for weight in unit.parameters():
                values = held[weight].to(self._device)
                if self._quantize and weight in self._input_dims:
                    values = rounded(values, self._quantize, self._input_dims[weight])
                elif self._nf4 and weight in self._linear_weights:
                    values = self._nf4.rounded(weight, values)
                weight.data = values if weight in of_lora else values.to(dtype)

        def take(unit: nn.Module, *_: object) -> None:
            for weight in unit.parameters():
                weight.data = held[weight]

        def round_input(_: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            assert arithmetic.inputs
            return rounded(args[0], arithmetic.inputs).to(args[0].dtype), *args[1:]

        with ExitStack() as hooks, torch.no_grad(), Float32Sums():
            for unit in units(model):
                hooks.enter_context(unit.register_forward_pre_hook(give))
                hooks.enter_context(unit.register_forward_hook(take))
            for module in self._projections if arithmetic.inputs else ():
                hooks.enter_context(module.register_forward_pre_hook(round_input))
            yield


def units(module: nn.Module) -> Iterator[nn.Module]:
    """The modules that are cast as a whole. Together they have every weight."""
    if isinstance(module, WHOLE_UNITS) or any(True for _ in module.parameters(recurse=False)):
        yield module
    else:
        for child in module.children():
            yield from units(child)


def restore_constants(model: Any) -> None:
    """A 16-bit load rounds some that are in no file, such as Gemma's scale of embeddings."""
    stored = model.state_dict().keys()
    if lossy := [name for name, each in model.named_buffers() if each.itemsize == 2 and name not in stored]:
        with init_empty_weights(include_buffers=False):
            exact = type(model)._from_config(deepcopy(model.config), dtype=torch.float32)
        for name in lossy:
            model.get_buffer(name).data = exact.get_buffer(name)
