"""Tiny Qwen3.5 models, written by transformers, and adapters that suit them."""

from dataclasses import dataclass

import torch

from tests.support.adapters.kinds import ENDS, INVOCATION, Kind
from tests.support.models.experts import ROUTERS, STACKS, edit_weights
from tests.support.models.families import family_config, rope, write_model
from tests.support.models.quantized import round_activations, round_rows
from tests.support.models.tiny import PROJECTIONS

LINEAR, FULL = "linear_attention", "full_attention"
DELTA = ["in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj"]
TARGETS = [*PROJECTIONS, *DELTA]
SHARED = r".*\.(shared_expert\.\w+_proj|shared_expert_gate|[qkvo]_proj|in_proj_\w+|out_proj)"
HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": [LINEAR, FULL, LINEAR],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
} | rope("default", partial_rotary_factor=0.25, mrope_section=[2, 1, 1], mrope_interleaved=True)
EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 48,
}
KINDS = {
    "plain": Kind({"target_modules": TARGETS, "rank_pattern": {"in_proj_a": 3, "in_proj_z": 11}}),
    "dora": Kind({"target_modules": [*TARGETS, *ENDS], "use_dora": True}),
    "norms": Kind({"target_modules": ["in_proj_a", "out_proj"], "lora_bias": True, "modules_to_save": ["norm"]}),
    "some norms": Kind({"target_modules": ["in_proj_b"], "modules_to_save": ["input_layernorm"]}),
    "alora": Kind({"target_modules": TARGETS, "alora_invocation_tokens": INVOCATION}),
}
SPARSE_KINDS = {
    "plain": Kind({"target_modules": SHARED, "target_parameters": [*STACKS, ROUTERS[0]]}),
    "dora": Kind({"target_modules": SHARED, "use_dora": True}),
    "norms": Kind({"target_modules": SHARED, "lora_bias": True, "modules_to_save": ["norm"]}),
}


@dataclass(frozen=True)
class Rounded(Kind):
    """On the dense model as `--quantize fp8` serves it."""

    def base(self, model_folder, dtype, device):
        model, wide = super().base(model_folder, dtype, device), ("_proj", "_qkv", "_z")
        for name, module in model.named_modules():
            if name.endswith(wide):
                module.weight.data = round_rows(module.weight.data)
        return round_activations(model, lambda name: name.endswith(wide) and round_rows)


def hybrid_config(sparse=False, **overrides):
    return family_config(f"qwen3_5{'_moe' * sparse}_text", **HYBRID | (EXPERTS if sparse else {}) | overrides)


def remember(tensors):
    """As transformers starts them, heads forget within a token, which would hide faults of the state."""
    for key, tensor in tensors.items():
        if key.endswith(".A_log"):
            tensor.copy_(torch.linspace(-6, 0, len(tensor)))
        elif key.endswith(".conv1d.weight"):
            tensor.normal_(0, 0.5)
    return tensors


def make_hybrid(folder, sparse=False, dtype=torch.float32, **overrides):
    return edit_weights(write_model(folder, hybrid_config(sparse, **overrides), dtype), remember)
