"""A tiny model of each family and rotary type, written by transformers, and adapters that suit it."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.adapters.kinds import ENDS, FUSED, TRAINED, Kind
from tests.support.models.tiny import PROJECTIONS, TINY, make_tokenizer, shake_vectors

SHORT = 32  # LongRoPE's original context
TARGETS = sorted({*PROJECTIONS, *FUSED})
KINDS = {
    "plain": Kind({"target_modules": TARGETS}),
    "dora": Kind({"target_modules": [*TARGETS, *ENDS], "use_dora": True}),
    "norms": Kind({"target_modules": ["o_proj"], "modules_to_save": ["norm"]}),  # every name that ends so
    "some norms": Kind({"target_modules": ["down_proj"], "modules_to_save": ["k_norm", "post_attention_layernorm"]}),
    "tokens": Kind({"target_modules": TARGETS, "trainable_token_indices": TRAINED}),
}


def rope(rope_type, **parameters):
    return {"rope_parameters": {"rope_type": rope_type, "rope_theta": 1e4} | parameters}


def longrope(pairs, short=SHORT, **parameters):
    factors = {"short_factor": [1 + n / pairs for n in range(pairs)], "long_factor": [2.0 + n for n in range(pairs)]}
    return rope("longrope", **factors, **parameters) | {"original_max_position_embeddings": short}


GEMMA = {
    "sliding_window": 9,
    "layer_types": ["sliding_attention", "full_attention"],
    "query_pre_attn_scalar": 40,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "linear", "rope_theta": 1e5, "factor": 8.0},
    },
}
GRANITE = {"embedding_multiplier": 3, "attention_multiplier": 0.1, "residual_multiplier": 0.22, "logits_scaling": 2}
MODELS = {
    "mistral": {"sliding_window": 9},
    "ministral": {"sliding_window": 9, "layer_types": ["full_attention", "sliding_attention"], "head_dim": 16},
    "qwen2": {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1, "tie_word_embeddings": True},
    "qwen3": {"head_dim": 24, "attention_bias": True} | rope("yarn", factor=4.0, original_max_position_embeddings=128),
    "phi3": {"sliding_window": 11} | rope("default", partial_rotary_factor=0.75),
    "granite": GRANITE | {"rms_norm_eps": 0.01, "mlp_bias": True},
    "gemma3_text": GEMMA | {"head_dim": 24},
    "glm": {"head_dim": 16},
    "glm4": {"head_dim": 16},
}


def family_config(model_type, **overrides):
    settings = TINY | {"pad_token_id": None} | overrides
    return AutoConfig.for_model(model_type, initializer_range=settings["hidden_size"] ** -0.5, **settings)


def write_model(folder, config, dtype=torch.float32):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    shake_vectors(model)
    model.to(dtype).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def make_family(folder, model_type, dtype=torch.float32, **overrides):
    return write_model(folder, family_config(model_type, **overrides), dtype)
