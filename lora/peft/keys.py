"""From the names in a weights file to the modules of the base that they belong to, and their roles there."""

import re
from dataclasses import dataclass, field
from enum import Enum
from typing import Literal

from torch import Tensor

from loramux.base_model.loader.names import TOWERS, module_name, tower_name, with_usual_root
from loramux.base_model.specs.linear import HEAD
from loramux.base_model.specs.vision import TOWER
from loramux.lora.adapter import AdapterRejected, quote
from loramux.lora.peft.files import MLX


class Role(Enum):
    """What a saved tensor is to its module, by PEFT's name for it."""

    A = "lora_A.weight"
    B = "lora_B.weight"
    B_BIAS = "lora_B.bias"
    EMBEDDING_A = "lora_embedding_A"
    EMBEDDING_B = "lora_embedding_B"
    MAGNITUDE = "lora_magnitude_vector"
    TOKENS = "trainable_tokens_delta"
    WEIGHT = "weight"
    BIAS = "bias"
    COPY = "modules_to_save.weight"  # a second name for WEIGHT
    COPY_BIAS = "modules_to_save.bias"
    UNDERLYING = "base_layer.weight"  # the weight beneath one of PEFT's wrappers, which a tied module shares


WHOLE = Role.WEIGHT, Role.UNDERLYING  # either holds a module's whole weight, and the first counts
Shapes = dict[Role, tuple[int | str, ...]]  # a name stands for a size that the adapter chooses
ROLES = {role.value: role for role in Role} | {
    "lora_magnitude_vector.weight": Role.MAGNITUDE,
    "original_module.weight": Role.UNDERLYING,
}
TRAINING_WRAPPERS = re.compile(r"(?:_checkpoint_wrapped_module|_fsdp_wrapped_module|_orig_mod)\.")
PEFT_PREFIX = re.compile(r"(?:module\.|base_model\.model\.)*")
MODEL_PREFIX = re.compile(r"(?:model\.|language_model\.)*")
TRAINING_STATE = re.compile(
    r"\.(?:lora_velora_embed|lora_monteclora_sampler|trainable_tokens_original|original_module\.bias)(?:\.|$)"
)
KEY = re.compile(
    r"(?P<path>[\w.]+?)\.(?P<wrapped>(?:base_layer\.|token_adapter\.){0,3})(?:(?P<plain>weight|bias)|"
    r"(?P<kind>lora_\w+|trainable_tokens_delta|modules_to_save|original_module)"
    r"(?:\.(?!weight$|bias$)(?P<name>[^.]+))?(?P<parameter>\.weight|\.bias)?)"
)
MAX_KEY_LENGTH = 512
EXPERT_PARAMETERS = (
    ".experts.gate_up_proj",
    ".experts.up_proj",
    ".experts.down_proj",
    "_proj_bias",
    ".e_score_correction_bias",
    ".per_expert_scale",
)
WHOLE_EXPERTS = (
    "replaces a tensor of a mixture of experts, which can only take low-rank updates. Move it from modules_to_save to "
    "target_parameters and train again, or merge the adapter with merge_and_unload() and serve the result as a base."
)
RECURRENCE = re.compile(r"\.(?:linear_attn|mamba|mixer)\.(?:modules_to_save\.)?(?:conv1d|A_log|dt_bias|D)\b")
OWN_RECURRENCE = (
    "changes a recurrent layer's convolution or decay, which all of a batch's requests share. Train only the layer's "
    'projections and norm, with bias="none" or "lora_only", or merge the adapter with merge_and_unload() and serve the '
    "result as a base."
)
HEAD_NAMES = (HEAD, "unembed_tokens")  # the second is Tinker's
INNER = "base_layer"  # with two of a module's parameters targeted, PEFT nests one pair in the other


@dataclass
class SavedModule:
    """What the file holds for one module."""

    path: str  # as the trainer's model named it, which is what the config's patterns match
    tensors: dict[Role, Tensor] = field(default_factory=dict)
    keys: dict[Role, str] = field(default_factory=dict)


def medium_of(key: str) -> Literal["text", "vision", "audio"]:
    """Which part of a multimodal model a tensor belongs to."""
    path = PEFT_PREFIX.sub("", TRAINING_WRAPPERS.sub("", key), count=1)
    return "text" if not TOWERS.match(path) else "vision" if tower_name(path).startswith(TOWER) else "audio"


def _parse(key: str) -> re.Match[str] | None:
    """A tower's tensor that is no module's weight, such as Gemma's projection, counts as a module of its own."""
    plain = TRAINING_WRAPPERS.sub("", key)
    return KEY.fullmatch(plain) or (KEY.fullmatch(f"{plain}.weight") if medium_of(key) == "vision" else None)


def group_by_module(tensors: dict[str, Tensor]) -> dict[str, SavedModule]:
    """By the module's path in the base. Refuses any name that is not one of PEFT's for LoRA."""
    modules: dict[str, SavedModule] = {}
    adapter_names: set[str] = set()
    unknown = []
    for key, tensor in tensors.items():
        if TRAINING_STATE.search(key):
            continue
        if RECURRENCE.search(key):
            raise AdapterRejected(f"{quote(key)} {OWN_RECURRENCE}")
        match = _parse(key) if len(key) <= MAX_KEY_LENGTH else None
        if not match or not (role := ROLES.get(match["plain"] or match["kind"] + (match["parameter"] or ""))):
            unknown.append(key)
            continue
        if role is Role.WEIGHT and match["wrapped"]:
            role = Role.UNDERLYING
        path = PEFT_PREFIX.sub("", match["path"], count=1)
        inner = module_name(MODEL_PREFIX.sub("", with_usual_root(path), count=1))
        if inner.endswith(".experts") and match["wrapped"]:
            inner += f".{INNER}"
        name = tower_name(inner) if TOWERS.match(path) else HEAD if inner in HEAD_NAMES else f"model.{inner}"
        module = modules.setdefault(name, SavedModule(path))
        if match["name"]:
            adapter_names.add(match["name"])
        if role in module.keys or len(adapter_names) > 1:
            raise AdapterRejected(
                f"The file holds more than one adapter: {quote(key)} belongs to a second. "
                "Save each by itself, with PeftModel.save_pretrained."
            )
        module.tensors[role], module.keys[role] = tensor, key
    if any(key.endswith((".lora_a", ".lora_b")) for key in unknown):
        raise AdapterRejected(MLX)
    if whole := [key for key in unknown if key.endswith(EXPERT_PARAMETERS)]:
        raise AdapterRejected(f"{quote(min(whole))} {WHOLE_EXPERTS}")
    if unknown:
        raise AdapterRejected(
            f"{len(unknown)} of the adapter's tensors are not ones that PEFT saves for LoRA, such as "
            f"{quote(min(unknown))}. Save the adapter with PeftModel.save_pretrained, or remove them if they "
            "play no part in generating text."
        )
    for module in modules.values():
        for copy, role in ((Role.COPY, Role.WEIGHT), (Role.COPY_BIAS, Role.BIAS)):
            if copy in module.keys:
                module.tensors.setdefault(role, module.tensors.pop(copy))
                module.keys.setdefault(role, module.keys.pop(copy))
    return modules
