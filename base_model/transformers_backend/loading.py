"""Loads transformers' model. Our linear layers and experts hold the large weights, and it holds only the rest."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from loramux.base_model.linear import Linear
from loramux.base_model.loader.checkpoint import Checkpoint
from loramux.base_model.loader.linear import load_linear
from loramux.base_model.loader.moe import load_stacks
from loramux.base_model.loader.progress import with_progress
from loramux.base_model.transformers_backend import modules, stand_ins
from loramux.base_model.transformers_backend.refusals import Unreproducible
from loramux.base_model.transformers_backend.skeleton import build_skeleton, parts
from loramux.base_model.transformers_backend.spec import ModuleNames, TransformersSpec
from loramux.kernels.moe.operands import ExpertWeights
from loramux.kernels.ops import select_gemms


def load_model(checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device) -> tuple[Any, dict[int, Linear]]:
    """The model, which runs only within a `ForwardPass`, and `Decoder.linears`."""
    [spec] = checkpoint.config.layer_specs_of(TransformersSpec)
    model, gemms = build_skeleton(checkpoint.config.stated, dtype), select_gemms(device)
    derive_buffers(model)
    specs = {each.fused_module or part.module: each for each in checkpoint.linear_specs for part in each.slices}
    found, nothing = list(parts(model)), torch.empty(0, dtype=dtype, device=device)
    linears: dict[int, Linear] = {}
    for path, module, part in with_progress(found, len(found)):
        name = spec.names.of(path)
        if part == "embedding":
            _take_over(module, partial(modules.embedding_forward, stand_ins.embedding_scale(path, module)), nothing)
        elif part == "head":
            stand_ins.check_linear(path, module)
            _take_over(module, modules.head_forward, nothing)
        elif part == "linear":
            stand_ins.check_linear(path, module)
            if (own := specs[name]).index not in linears:
                linears[own.index] = load_linear(checkpoint, own, dtype, device, gemms)
            place = [each.module for each in own.slices].index(name)
            _take_over(module, partial(modules.linear_forward, path, linears[own.index], place), nothing)
        elif part == "experts":
            pair = specs[f"{name}.gate_up_proj"], specs[f"{name}.down_proj"]
            activation = stand_ins.experts_activation(path, module, pair[0].experts)
            gate_up, down = (load_stacks(checkpoint, each, dtype, device) for each in pair)
            experts = ExpertWeights(gate_up, down, activation)
            _take_over(module, partial(modules.experts_forward, path, pair[0], experts), nothing)
        elif part == "router":
            linear = load_linear(checkpoint, specs[name], dtype, device, gemms)
            module.forward = partial(modules.router_forward, path, linear, module.forward)
    _load_the_rest(model, checkpoint, spec.names, dtype)
    by_name = {each.spec.slices[0].module: each for each in linears.values()}
    for path, module in model.to(device).named_modules():
        _fuse(
            path, module, [by_name.get(spec.names.of(f"{path}.{each}")) for each in ("gate_proj", "down_proj")], dtype
        )
    return model, linears


def _fuse(path: str, module: Any, mlp: list[Linear | None], dtype: torch.dtype) -> None:
    """Run a plain gated MLP or RMSNorm in fewer kernels. Any other module keeps its own code."""
    gate_up, down = mlp
    if gate_up and down and len(gate_up.spec.slices) == 2 and not down.spec.unquantized:
        if activation := stand_ins.mlp_activation(module):
            gate_up = replace(gate_up, spec=replace(gate_up.spec, kind="gate_up"))  # which only `activate` may finish
            module.forward = partial(modules.mlp_forward, path, gate_up, activation, down)
    elif "forward" not in vars(module) and (norm := stand_ins.rms_norm_of(module, dtype)):
        module.forward = partial(modules.norm_forward, norm, dtype, module.forward)


def derive_buffers(model: Any) -> None:
    """Those that no checkpoint has, such as RoPE's frequencies, as `from_pretrained` makes them."""
    for path, buffer in list(model.named_non_persistent_buffers(remove_duplicate=False)):
        owner, _, name = path.rpartition(".")
        setattr(model.get_submodule(owner), name, torch.zeros_like(buffer, device="cpu"))
    model.initialize_weights()


def _take_over(module: nn.Module, forward: Callable[..., Tensor], nothing: Tensor) -> None:
    """Its weights become empty, so a model can ask for their dtype, but fails if it uses their values itself."""
    for name, _ in list(module.named_parameters(recurse=False)):
        setattr(module, name, nn.Parameter(nothing, requires_grad=False))
    module.forward = forward


def _load_the_rest(model: Any, checkpoint: Checkpoint, names: ModuleNames, dtype: torch.dtype) -> None:
    in_float32, loaded = [glob.replace("*", ".*") for glob in model._get_dtype_plan(dtype)], {}
    for path, empty in model.state_dict().items():
        if empty.numel():  # those that we took over have none
            stored = checkpoint.fitting(names.of(path), empty.shape)
            if stored.is_floating_point() != empty.is_floating_point() or stored.itemsize < min(empty.itemsize, 2):
                raise Unreproducible(f"{path} is quantized, and only its linear layers and experts may be")
            kept = any(re.search(pattern, path) for pattern in in_float32)
            loaded[path] = stored.to(torch.float32 if kept else empty.dtype, copy=True)
    model.load_state_dict(loaded, strict=False, assign=True)
