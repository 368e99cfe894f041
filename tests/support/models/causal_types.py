"""A tiny model of any causal type of transformers, made by shrinking whichever known fields its config has."""

from dataclasses import fields

import torch
from transformers import CONFIG_MAPPING

from tests.support.models.tiny import BOS, EOS, VOCAB, generating_class, make_tokenizer, shake_vectors

SIZES = {
    VOCAB: "vocab_size vocab_size_per_layer_input",
    256: "max_position_embeddings max_seq_len",
    96: "intermediate_size ffn_dim n_inner dff ffn_hidden_size decoder_ffn_dim encoder_ffn_dim dense_intermediate_size"
    " intermediate_size_mlp mlp_intermediate_size prefix_dense_intermediate_size",
    64: "hidden_size embedding_size word_embed_proj_dim d_model",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size"
    " kv_lora_rank q_lora_rank global_head_dim",
    16: "head_dim swa_head_dim v_head_dim qk_nope_head_dim kv_channels hidden_size_per_layer_input linear_key_head_dim"
    " linear_value_head_dim index_head_dim",
    8: "num_experts num_local_experts n_routed_experts moe_num_experts qk_rope_head_dim rotary_dim",
    4: "num_hidden_layers num_layers decoder_layers num_attention_heads decoder_attention_heads linear_num_value_heads",
    2: "num_key_value_heads num_experts_per_tok moe_k moe_topk top_k_experts n_group linear_num_key_heads"
    " encoder_layers depth",
    1: "topk_group first_k_dense_replace",
}
TINY = {name: size for size, names in SIZES.items() for name in names.split()}
TINY |= {"bos_token_id": BOS, "eos_token_id": EOS, "is_decoder": True, "num_kv_shared_layers": 0}
WHERE_SET = {
    "sliding_window": 9,
    "attention_chunk_size": 16,
    "pad_token_id": EOS,
}  # only where the type has one by default
CAPPED = {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0, "query_pre_attn_scalar": 16}  # so both show
ROPE = {"rope_type": "default", "rope_theta": 1e4}
PARTICULAR = {  # where a type's defaults do not make a model, or its fields depend on each other
    "cohere_compass_text": {"rope_parameters": {"full_attention": ROPE | {"mrope_section": [3, 3, 2]}}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dots1": {"n_shared_experts": 1},
    "gemma4_assistant": {"text_config": {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2, "mamba_n_heads": 8},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8},
    "nemotron_h": {"mamba_num_heads": 8, "mamba_head_dim": 16, "moe_shared_expert_intermediate_size": 32},
}


def tiny_config(model_type, **overrides):
    kind = CONFIG_MAPPING[model_type]
    overrides = {kind.attribute_map.get(name, name): value for name, value in overrides.items()}
    own = _tiny_fields(kind)
    if model_type in ("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"):
        own["text_config"]["rope_parameters"] = ROPE | {"mrope_section": [4, 2, 2]}
        own["vision_config"] |= {"num_heads": 2, "out_hidden_size": 64, "deepstack_visual_indexes": [0]}
    return kind(**own | PARTICULAR.get(model_type, {}) | overrides)


def _tiny_fields(kind):
    default, declared = kind(), {field.name for field in fields(kind)}
    wanted = {kind.attribute_map.get(name, name): size for name, size in (TINY | WHERE_SET).items()}
    own = {name: size for name, size in wanted.items() if name in declared}
    own = {name: size for name, size in own.items() if name not in WHERE_SET or getattr(default, name) is not None}
    if "kv_lora_rank" in own:  # latent attention derives these
        own["num_key_value_heads"] = TINY["num_attention_heads"]
        own.pop("head_dim", None)
    parts = {name: getattr(default, name) for name in kind.sub_configs}
    return own | {name: _tiny_fields(type(part)) for name, part in parts.items() if part is not None}


@torch.no_grad()
def write_tiny(folder, config, dtype=torch.float32):
    """Every weight is large enough to show in the logprobs, whatever the type starts it at."""
    torch.manual_seed(0)
    model = generating_class(config).from_config(config)
    for weight in model.parameters():
        if weight.ndim > 1:
            weight.normal_(std=weight.shape[-1] ** -0.5)
    shake_vectors(model)
    model.to(dtype).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def make_type(folder, model_type, dtype=torch.float32, **overrides):
    return write_tiny(folder, tiny_config(model_type, **overrides), dtype)
