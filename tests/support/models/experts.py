"""Tiny mixtures of experts, and each way that PEFT writes an adapter for them."""

import re
from dataclasses import dataclass

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

from tests.support.adapters.kinds import Kind, edit_config, edit_tensors
from tests.support.models.families import GRANITE, make_family

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
PROJECTIONS = ["gate_proj", "up_proj", "down_proj"]
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
ROUTERS = ["gate.weight", "router.weight"]
MODELS = {  # as in Granite 1B, the gate-up of this Granite is square
    "mixtral": {"intermediate_size": 48, "num_local_experts": 5, "sliding_window": 9},
    "qwen3_moe": {"moe_intermediate_size": 40, "num_experts": 12, "num_experts_per_tok": 3, "mlp_only_layers": [1]},
    "granitemoe": GRANITE | {"intermediate_size": 32, "num_local_experts": 6, "num_experts_per_tok": 3},
    "glm4_moe": {"moe_intermediate_size": 24, "n_routed_experts": 12, "num_experts_per_tok": 3, "head_dim": 16}
    | {"n_group": 3, "topk_group": 2, "routed_scaling_factor": 2.5, "n_shared_experts": 2}
    | {"use_qk_norm": True, "attention_bias": True},
}


def edit_weights(folder, edit):
    tensors = edit({key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()})
    save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, folder / "model.safetensors")
    return folder


def make_moe(folder, family, dtype=torch.float32, **overrides):
    def fill_router(tensors):
        for key, tensor in tensors.items():
            if ".mlp.gate." in key:
                tensor.normal_(0, 0.1 if tensor.ndim == 1 else tensor.shape[1] ** -0.5)
        return tensors

    make_family(folder, family, dtype, **MODELS[family] | overrides)
    return edit_weights(folder, fill_router) if family == "glm4_moe" else folder  # whose correction starts at zero


class _Expert(torch.nn.Module):
    def __init__(self, *weights):
        super().__init__()
        for name, weight in zip(PROJECTIONS, weights, strict=True):
            setattr(self, name, torch.nn.Linear(*weight.shape[::-1], bias=False, device="meta"))
            getattr(self, name).weight = torch.nn.Parameter(weight.detach())

    def forward(self, x):
        return self.down_proj(functional.silu(self.gate_proj(x)) * self.up_proj(x))


class _Apart(torch.nn.ModuleList):
    def forward(self, x, chosen, weights):
        total = torch.zeros_like(x)
        for n in chosen.unique().tolist():
            tokens, places = torch.where(chosen == n)
            total[tokens] += (self[n](x[tokens]) * weights[tokens, places, None]).to(x.dtype)
        return total


@dataclass(frozen=True)
class Apart(Kind):
    """On a model with a module for each expert's projections, as transformers 4 has."""

    def base(self, model_folder, dtype, device):
        model = super().base(model_folder, dtype, device)
        for block in [module for module in model.modules() if hasattr(module, "experts")]:
            stacks = zip(block.experts.gate_up_proj, block.experts.down_proj, strict=True)
            block.experts = _Apart(_Expert(*gate_up.chunk(2), down) for gate_up, down in stacks)
        model.config.model_type = "llama"  # or PEFT would convert the adapter to stacks
        return model


def reverse(experts, version):
    """Rewrites stacked pairs as PEFT up to 0.19.0 saved the same update."""

    def exchanged(tensors):
        for key in [key for key in tensors if ".experts." in key and ".lora_A." in key]:
            other = key.replace("lora_A", "lora_B")
            a, b = tensors[key].unflatten(0, (experts, -1)), tensors[other].unflatten(1, (-1, experts))
            tensors[key], tensors[other] = b.permute(2, 1, 0).flatten(0, 1), a.permute(2, 1, 0).flatten(1)
        return tensors

    def rewrite(folder):
        edit_tensors(folder, exchanged)
        edit_config(folder, peft_version=version)

    return rewrite


def repeat_outer_factors(folder, experts, hidden):
    """As Tinker exports: every expert has the first one's factor on the side of the hidden state."""

    def repeated(tensors):
        for key, tensor in tensors.items():
            on_a = ".lora_A." in key
            if ".experts." not in key or tensor.shape[on_a] != hidden:
                continue
            if re.search(r"\.experts\.\d", key):
                tensors[key] = tensors[re.sub(r"\.experts\.\d+", ".experts.0", key)].clone()
            elif on_a:
                tensors[key] = tensor[: len(tensor) // experts].repeat(experts, 1)
            else:
                tensors[key] = tensor[:, ::experts].repeat_interleave(experts, 1)
        return tensors

    edit_tensors(folder, repeated)
    return folder


def stacked(*parameters, **config):
    return {"target_modules": ["o_proj"], "target_parameters": list(parameters)} | config


EVERYTHING = Kind(stacked(*STACKS, *ROUTERS, target_modules=ATTENTION))
EVERYTHING_APART = Apart(stacked(*ROUTERS, target_modules=[*ATTENTION, *PROJECTIONS], r=4))


@dataclass(frozen=True)
class Eager(Kind):
    def base(self, model_folder, dtype, device):
        model = super().base(model_folder, dtype, device)
        model.set_experts_implementation("eager")
        return model
