"""A tower's modules and their shapes, from the config alone."""

from collections.abc import Iterator
from copy import deepcopy
from functools import lru_cache
from typing import Any

import torch
from torch import nn

from loramux.base_model.loader.names import tower_name
from loramux.base_model.models.towers import TOWER_TYPES
from loramux.base_model.specs.vision import CHANNELS, TOWER, TowerModule, VisionSpec

QWEN = "model.visual"
PATCHES, POSITIONS, MERGER = f"{QWEN}.patch_embed.proj", f"{QWEN}.pos_embed", f"{QWEN}.merger"


def deepstack_merger(level: int) -> str:
    return f"{QWEN}.deepstack_merger_list.{level}"


@lru_cache(maxsize=1)
def tower_modules(vision: VisionSpec) -> dict[str, TowerModule]:
    """By our names."""
    if TOWER_TYPES[vision.model_type].native:
        return _qwen_modules(vision)
    return {name: described for name, _, _, described in skeleton_modules(tower_skeleton(vision, torch.float32))}


def _qwen_modules(vision: VisionSpec) -> dict[str, TowerModule]:
    hidden, merged, modules = vision.hidden, vision.hidden * vision.merge**2, {}

    def add(at: str, norms: dict[str, int], linears: dict[str, tuple[int, int]]) -> None:
        modules.update({f"{at}.{name}": TowerModule("norm", (width,), True) for name, width in norms.items()})
        modules.update({f"{at}.{name}": TowerModule("linear", shape, True) for name, shape in linears.items()})

    modules[PATCHES] = TowerModule("convolution", (hidden, CHANNELS, vision.frames, vision.patch, vision.patch), True)
    modules[POSITIONS] = TowerModule("embedding", (vision.stated.vision_config.num_position_embeddings, hidden))
    block = {"attn.qkv": (3 * hidden, hidden), "attn.proj": (hidden, hidden)}
    block |= {"mlp.linear_fc1": (vision.intermediate, hidden), "mlp.linear_fc2": (hidden, vision.intermediate)}
    for n in range(vision.depth):
        add(f"{QWEN}.blocks.{n}", {"norm1": hidden, "norm2": hidden}, block)
    for at in MERGER, *map(deepstack_merger, range(len(vision.deepstack))):
        linears = {"linear_fc1": (merged, merged), "linear_fc2": (vision.outputs, merged)}
        add(at, {"norm": hidden if at == MERGER else merged}, linears)
    return modules


def tower_skeleton(vision: VisionSpec, dtype: torch.dtype) -> Any:
    """transformers' model on the meta device, with only the parts that an image passes through."""
    from transformers import AutoModel  # slow to import

    # The implementations are named here, as config.json could name ones to download.
    own = {"attn_implementation": "eager", "experts_implementation": "eager", "trust_remote_code": False}
    with torch.device("meta"):
        model = AutoModel.from_config(deepcopy(vision.stated), dtype=dtype, **own)
    for name, _ in list(model.named_children()):
        if not f"model.{name}.".startswith(TOWER):
            delattr(model, name)
    return model.eval().requires_grad_(False)


def skeleton_modules(model: Any) -> Iterator[tuple[str, Any, str, TowerModule]]:
    """Our name for each, the torch module that holds it, the attribute that its weight is, and its description."""
    tensors = model.state_dict()
    for key, tensor in tensors.items():
        path, _, attribute = key.rpartition(".")
        module, shape, has_bias = model.get_submodule(path), tuple(tensor.shape), f"{path}.bias" in tensors
        if attribute == "weight":
            described = TowerModule("norm", shape, has_bias)
            if isinstance(module, nn.Linear):
                described = described._replace(kind="linear")
            elif isinstance(module, nn.Conv2d | nn.Conv3d):
                described = described._replace(kind="convolution")
            elif isinstance(module, nn.Embedding):
                described = described._replace(kind="embedding")
            yield tower_name(path), module, attribute, described
        elif attribute != "bias":
            yield tower_name(key), module, attribute, TowerModule("bare", shape)
