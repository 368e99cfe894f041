"""An adapter's changes to the vision tower. They travel in `Adapter.extras`, as MODULE:FIELD of a `ModuleUpdate`."""

import math
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from loramux.base_model.loader.checkpoint import Checkpoint
from loramux.base_model.specs.vision import TOWER, VisionSpec
from loramux.base_model.vision.interface import ModuleUpdate, ModuleUpdates
from loramux.base_model.vision.modules import tower_modules
from loramux.base_model.vision.weights import TowerWeights
from loramux.lora.adapter import Pair
from loramux.lora.peft.bias import added_bias
from loramux.lora.peft.dora import dora_gain
from loramux.lora.peft.keys import WHOLE, Role, SavedModule, Shapes
from loramux.lora.peft.shapes import embedding_shapes, linear_shapes


def tower_shapes(modules: Mapping[str, SavedModule], vision: VisionSpec) -> dict[str, Shapes]:
    """Of the tower's modules that the adapter has. A convolution's tensors get the shapes of the GEMM that it is."""
    shapes: dict[str, Shapes] = {}
    for name, module in modules.items():
        if not (name.startswith(TOWER) and name in tower_modules(vision)):
            continue
        kind, shape, has_bias = tower_modules(vision)[name]
        if kind in ("linear", "convolution"):
            shapes[name] = linear_shapes(shape[0], math.prod(shape[1:]), has_bias)
        elif kind == "embedding":
            shapes[name] = embedding_shapes(shape[0], shape[1])
        else:
            shapes[name] = dict.fromkeys([*WHOLE, *[Role.BIAS] * has_bias], shape)
        for role, tensor in module.tensors.items():
            if kind == "convolution" and tensor.ndim == len(shape):
                module.tensors[role] = tensor.flatten(0 if role is Role.MAGNITUDE else 1)
    return shapes


def read_tower(
    modules: Mapping[str, SavedModule], pairs: Mapping[str, Pair], checkpoint: Checkpoint, outline: bool
) -> dict[str, Tensor]:
    """With `outline`, gains and biases have only the right shapes. So do they for a base that lacks its tower."""
    names = [name for name in modules if name.startswith(TOWER)]
    if not names:
        return {}
    base = TowerWeights(checkpoint.folder, checkpoint.config, checkpoint.quantize)
    extras: dict[str, Tensor] = {}
    for name in names:
        update = _update(name, modules[name].tensors, pairs.get(name), None if outline or not base.present else base)
        extras |= _entries(name, update)
    return extras


def tower_pair(name: str, pair: Pair) -> dict[str, Tensor]:
    return _entries(name, _low_rank(pair))


def tower_updates(extras: Mapping[str, Tensor]) -> ModuleUpdates:
    fields: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in extras.items():
        if name.startswith(TOWER):
            module, _, field = name.partition(":")
            fields[module][field] = tensor
    return {module: ModuleUpdate(**own) for module, own in fields.items()}


def _entries(name: str, update: ModuleUpdate) -> dict[str, Tensor]:
    return {f"{name}:{field}": tensor for field, tensor in update._asdict().items() if tensor is not None}


def _low_rank(pair: Pair | None) -> ModuleUpdate:
    return ModuleUpdate(a=pair.a, b=pair.b, scale=torch.tensor([pair.scale])) if pair else ModuleUpdate()


def _update(name: str, tensors: dict[Role, Tensor], pair: Pair | None, base: TowerWeights | None) -> ModuleUpdate:
    weight = tensors.get(Role.WEIGHT, tensors.get(Role.UNDERLYING))
    update = _low_rank(pair)._replace(weight=weight)
    vectors = [tensors[role] for role in (Role.MAGNITUDE, Role.BIAS, Role.B_BIAS) if role in tensors]
    if not vectors:
        return update
    gain, bias = torch.ones(len(vectors[0])), torch.zeros(len(vectors[0]))
    if base:
        if pair and Role.MAGNITUDE in tensors:
            rows = base.weight(name) if weight is None else weight.float()
            gain = dora_gain(name, tensors[Role.MAGNITUDE], pair, [rows])
        bias = added_bias(tensors, pair, base.bias(name), gain)
    return update._replace(gain=gain if Role.MAGNITUDE in tensors else None, bias=bias)
