"""The oracle for a quantized base: transformers on the same weights dequantized, rounding activations where we do."""

import torch
from transformers import AutoModelForCausalLM

FP8 = torch.float8_e4m3fn


def round_rows(x):
    scale = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-12) * (1 / torch.finfo(FP8).max)
    return ((x.float() / scale).to(FP8).float() * scale).to(x.dtype)


def round_blocks(x):
    return round_rows(x.unflatten(-1, (-1, 128))).flatten(-2)


def round_rows_int8(x):
    scale = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-12) * (1 / 127)
    return ((x.float() / scale).round() * scale).to(x.dtype)


def base_projections(model):
    return [
        module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and ".layers." in name and ".lora_" not in name
    ]


def write_dequantized(model_folder, folder, device="cpu", rounding=round_rows):
    model = AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.float32, device_map=device)
    for module in base_projections(model):
        module.weight.data = rounding(module.weight.data)
    model.save_pretrained(folder)
    return folder


def round_activations(oracle, rounding=lambda module: round_rows):
    """Only for the base's products: adapters keep their input as it is."""
    projections = base_projections(oracle)
    for name, module in oracle.named_modules():
        if module in projections and (rounded := rounding(name.removesuffix(".base_layer"))):
            if rounded is round_blocks and any(size % 128 for size in module.weight.shape):
                continue  # it stays weight-only
            module.register_forward_pre_hook(lambda _, inputs, rounded=rounded: rounded(inputs[0]))
    return oracle
