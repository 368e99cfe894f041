"""The oracle for an FP8 base: transformers on the same weights dequantized, with activations rounded where ours are."""

import torch
from transformers import AutoModelForCausalLM

FP8 = torch.float8_e4m3fn


def round_rows(x):
    scale = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-12) * (1 / torch.finfo(FP8).max)
    return ((x.float() / scale).to(FP8).float() * scale).to(x.dtype)


def base_projections(model):
    return [
        module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and ".layers." in name and ".lora_" not in name
    ]


def write_dequantized(model_folder, folder, device="cpu"):
    model = AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.float32, device_map=device)
    for module in base_projections(model):
        module.weight.data = round_rows(module.weight.data)
    model.save_pretrained(folder)
    return folder


def round_activations(oracle):
    """Only for the base's products: adapters keep their input as it is."""
    for module in base_projections(oracle):
        module.register_forward_pre_hook(lambda _, inputs: round_rows(inputs[0]))
    return oracle
