"""Tiny models of Mistral 3's text, GLM-4.7-Flash, Qwen3-Next, Nemotron-H and Granite 4, and adapters that suit them."""

import torch

from tests.support.adapters.kinds import Kind
from tests.support.models import hybrids, latent
from tests.support.models.experts import ATTENTION, ROUTERS, STACKS, edit_weights
from tests.support.models.families import GRANITE, make_family, rope

MAMBA, FULL = "linear_attention", "full_attention"
NEMOTRON = {"head_dim": 16, "mamba_num_heads": 8, "mamba_head_dim": 16, "n_groups": 4, "ssm_state_size": 16}
NEMOTRON |= {"layers_block_type": [MAMBA, "moe", FULL, "mlp"], "num_hidden_layers": 4, "layer_norm_epsilon": 0.01}
NEMOTRON |= {"n_routed_experts": 6, "moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 48}
NEMOTRON |= {"routed_scaling_factor": 2.5, "rescale_prenorm_residual": False}
GRANITE4 = GRANITE | {"layer_types": [MAMBA, FULL], "mamba_n_heads": 8, "mamba_d_state": 16, "rms_norm_eps": 0.01}
GRANITE4 |= {"shared_intermediate_size": 48, "intermediate_size": 32, "position_embedding_type": "nope"}
GROWING = rope("yarn", factor=16.0, original_max_position_embeddings=32, llama_4_scaling_beta=0.3)
MODELS = {
    "ministral3": ("ministral3", GROWING | {"head_dim": 24}),
    "glm flash": ("glm4_moe_lite", latent.TINY | {"q_lora_rank": 40}),
    "qwen3 next": (
        "qwen3_next",
        hybrids.HYBRID | hybrids.EXPERTS | rope("default", partial_rotary_factor=0.25)
        | {"linear_value_head_dim": 24, "mlp_only_layers": [1], "norm_topk_prob": False},
    ),
    "nemotron": ("nemotron_h", NEMOTRON),
    "nemotron latent": (
        "nemotron_h",
        NEMOTRON | {"moe_latent_size": 48, "mlp_bias": True, "use_bias": True}
        | {"use_conv_bias": False, "conv_kernel": 3},
    ),
    "granite sparse": ("granitemoehybrid", GRANITE4 | {"num_local_experts": 6, "tie_word_embeddings": True}),
    "granite dense": (
        "granitemoehybrid",
        GRANITE4 | {"num_local_experts": 0, "position_embedding_type": "rope", "mamba_n_groups": 2}
        | {"time_step_limit": [0.02, 0.5]},
    ),
}  # fmt: skip
NEMOTRON_STACKS = ["experts.up_proj", "experts.down_proj"]
TARGETS = {  # the linear modules, and the stacked parameters
    "ministral3": ([*ATTENTION, "gate_proj", "up_proj", "down_proj"], []),
    "glm4_moe_lite": (latent.ATTENTION, [*STACKS, ROUTERS[0]]),
    "qwen3_next": ([*ATTENTION, "in_proj_qkvz", "in_proj_ba", "out_proj", "shared_expert_gate"], [*STACKS, ROUTERS[0]]),
    "nemotron_h": ([*ATTENTION, "in_proj", "up_proj", "down_proj"], [*NEMOTRON_STACKS, ROUTERS[0]]),
    "granitemoehybrid": ([*ATTENTION, "in_proj", "out_proj", "input_linear", "output_linear"], [*STACKS, ROUTERS[1]]),
}


def kinds_of(name):
    modules, parameters = TARGETS[MODELS[name][0]]
    modules = modules + ["fc1_latent_proj", "fc2_latent_proj"] * ("latent" in name)
    sparse = parameters and "dense" not in name
    return {
        "plain": Kind({"target_modules": modules, "target_parameters": parameters if sparse else None}),
        "dora": Kind({"target_modules": modules, "use_dora": True}),
        "norms": Kind({"target_modules": modules, "lora_bias": True, "modules_to_save": ["norm"]}),
    }


def _show_faults(tensors):
    """As transformers starts them, heads forget within a token, and routers and convolutions have no bias."""
    for key, tensor in hybrids.remember(tensors).items():
        if key.endswith((".mixer.dt_bias", ".mamba.dt_bias")):
            tensor.copy_(torch.linspace(-1, -5, len(tensor)))
        elif ".gate." in key:
            tensor.normal_(0, 0.1 if tensor.ndim == 1 else tensor.shape[1] ** -0.5)
    return tensors


def make_listed(folder, name, dtype=torch.float32, **overrides):
    model_type, own = MODELS[name]
    return edit_weights(make_family(folder, model_type, dtype, **own | overrides), _show_faults)
