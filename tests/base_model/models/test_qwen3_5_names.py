"""The configs and tensor names of published Qwen3.5 and 3.6 checkpoints. Of the tower and the layer that drafts, a few
tensors stand for all."""

import pytest
import torch

from tests.support.models.published import check_maps, each

TEXT = {
    "attention_bias": False, "attention_dropout": 0.0, "attn_output_gate": True, "dtype": "bfloat16",
    "eos_token_id": 248044, "full_attention_interval": 4, "head_dim": 256, "hidden_act": "silu",
    "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_num_key_heads": 16, "linear_value_head_dim": 128,
    "mamba_ssm_dtype": "float32", "max_position_embeddings": 262144, "mlp_only_layers": [], "mtp_num_hidden_layers": 1,
    "mtp_use_dedicated_embeddings": False, "rms_norm_eps": 1e-6, "vocab_size": 248320,
    "rope_parameters": {"mrope_interleaved": True, "mrope_section": [11, 11, 10], "rope_type": "default",
                        "rope_theta": 10000000, "partial_rotary_factor": 0.25},
}  # fmt: skip
SIZES = "hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "linear_num_value_heads"
EXPERTS = {"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512}
EXPERTS |= {"shared_expert_intermediate_size": 512}
MODELS = {
    "0.8B": ((1024, 24, 8, 2, 16), {"intermediate_size": 3584, "tie_word_embeddings": True}),
    "4B": ((2560, 32, 16, 4, 32), {"intermediate_size": 9216, "tie_word_embeddings": True}),
    "27B": ((5120, 64, 24, 4, 48), {"intermediate_size": 17408, "output_gate_type": "swish"}),
    "35B-A3B": ((2048, 40, 16, 2, 32), EXPERTS),
}
LEFT_OUT = {"lm_head": {}, "model.language_model.embed_tokens": {}}
LEFT_OUT |= {f"-:.*{name}.*": {} for name in ("attn", "shared_expert", "mtp", "visual")}
QUANTIZATIONS = {
    "FP8": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_per_tensor": False,
            "act_per_tensor": False, "weight_block_size": [128, 128]},
    "GPTQ-Int4": {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False,
                  "dynamic": LEFT_OUT, "modules_to_not_convert": []},
}  # fmt: skip


def linear(form, name, outputs, inputs):
    if form == "FP8":
        stored = {"weight": (torch.float8_e4m3fn, [outputs, inputs])}
        stored |= {"weight_scale_inv": [outputs // 128, inputs // 128]}
    elif form == "GPTQ-Int4" and "attn" not in name and "shared_expert" not in name:
        stored = {"qweight": (torch.int32, [inputs // 8, outputs]), "scales": (torch.float16, [inputs // 128, outputs])}
        stored |= {"qzeros": (torch.int32, [inputs // 128, outputs // 8])}
    else:
        stored = {"weight": [outputs, inputs]}
    return each("{}.", [name], stored)


def mlp(form, at, hidden, width):
    gate, up = (linear(form, f"{at}.{name}_proj", width, hidden) for name in ("gate", "up"))
    return gate | up | linear(form, f"{at}.down_proj", hidden, width)


def mixture(form, hidden):
    stacks = {"mlp.experts.gate_up_proj": [256, 1024, hidden], "mlp.experts.down_proj": [256, hidden, 512]}
    gates = {"mlp.gate.weight": [256, hidden], "mlp.shared_expert_gate.weight": [1, hidden]}
    experts = mlp(form, "mlp.experts.0", hidden, 512) if form else stacks
    return experts | gates | mlp(form, "mlp.shared_expert", hidden, 512)


def attention(form, hidden, heads, kv_heads):
    tensors = linear(form, "self_attn.o_proj", hidden, heads * 256) | each(
        "self_attn.{}_norm.", "qk", {"weight": [256]}
    )
    for name, count in {"q": 2 * heads, "k": kv_heads, "v": kv_heads}.items():
        tensors |= linear(form, f"self_attn.{name}_proj", count * 256, hidden)
    return tensors


def delta_net(form, hidden, heads):
    values = heads * 128
    plain = {"conv1d.weight": [4096 + values, 1, 4], "dt_bias": [heads], "A_log": (torch.float32, [heads])}
    plain |= {"norm.weight": (torch.float32, [128])} | each("in_proj_{}.", "ab", {"weight": [heads, hidden]})
    return (
        each("{}.", ["linear_attn"], plain)
        | linear(form, "linear_attn.in_proj_qkv", 4096 + values, hidden)
        | linear(form, "linear_attn.in_proj_z", values, hidden)
        | linear(form, "linear_attn.out_proj", hidden, values)
    )


@pytest.mark.parametrize("name", [*MODELS, "35B-A3B FP8", "35B-A3B GPTQ-Int4"])
def test_a_published_checkpoint(tmp_path, name):
    model, _, form = name.partition(" ")
    (sizes, own), kind = MODELS[model], "qwen3_5_moe" if "-A" in model else "qwen3_5"
    hidden, layers, heads, kv_heads, linear_heads = sizes
    text = TEXT | dict(zip(SIZES, sizes, strict=True)) | own | {"model_type": f"{kind}_text"}
    text["layer_types"] = (["linear_attention"] * 3 + ["full_attention"]) * (layers // 4)
    tied, at = own.get("tie_word_embeddings", False), "model.language_model."
    config = {"model_type": kind, "text_config": text, "tie_word_embeddings": tied, "image_token_id": 248056}
    config |= {"vision_config": {"model_type": kind, "deepstack_visual_indexes": [], "out_hidden_size": hidden}}
    config |= {"quantization_config": QUANTIZATIONS[form]} if form else {}
    rest = mixture(form, hidden) if own is EXPERTS else mlp(form, "mlp", hidden, own["intermediate_size"])
    rest |= each("{}_layernorm.", ["input", "post_attention"], {"weight": [hidden]})
    full = attention(form, hidden, heads, kv_heads) | rest
    tensors = (
        each(at + "layers.{}.", [n for n in range(layers) if n % 4 < 3], delta_net(form, hidden, linear_heads) | rest)
        | each(at + "layers.{}.", range(3, layers, 4), full)
        | {f"{at}embed_tokens.weight": [248320, hidden], f"{at}norm.weight": [hidden]}
        | ({} if tied else {"lm_head.weight": [248320, hidden]})
    )
    assert model != "0.8B" or len(tensors) == 320  # as its files have
    tensors |= each("mtp.layers.{}.", [0], full) | {"mtp.fc.weight": [hidden, 2 * hidden], "mtp.norm.weight": [hidden]}
    decoder = check_maps(tmp_path, config, tensors | {"model.visual.merger.linear_fc2.bias": [hidden]})
    assert (decoder.config.dtype, decoder.config.rotary_dim, len(decoder.layers)) == ("bfloat16", 64, 2 * layers)
