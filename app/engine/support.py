"""Refuses a model that the device's kernels cannot run, before its weights load."""

import torch

from loramux.app.messages import EngineSettings
from loramux.base_model.config import ModelConfig, ModelRejected

HEAD_DIMS = (64, 128, 256)  # FlashInfer's


def check_support(settings: EngineSettings, config: ModelConfig) -> None:
    if settings.device == "cpu":
        if settings.lora_backend not in ("auto", "torch"):
            raise ModelRejected(f"--lora-backend {settings.lora_backend} needs a GPU. On a CPU, use torch or auto.")
        return
    card, capability = torch.cuda.get_device_name(), torch.cuda.get_device_capability()
    if capability < (8, 0):
        raise ModelRejected(f"The {card} is too old: the kernels need Ampere or later. Use --device cpu.")
    if settings.dtype == "float32":
        raise ModelRejected("Attention on a GPU runs in 16 bits. Use --dtype bfloat16 or float16, or --device cpu.")
    if (settings.quantize or config.quantization) and capability < (8, 9):
        raise ModelRejected(f"The {card} has no FP8 units. Serve the model's 16-bit weights, without --quantize.")
    if settings.lora_backend == "flashinfer" and capability[0] != 9:
        raise ModelRejected(f"--lora-backend flashinfer needs a Hopper GPU, and this is a {card}. Use triton.")
    if config.head_dim not in HEAD_DIMS or config.hidden % 16 or config.intermediate % 16:
        raise ModelRejected(
            f"On a GPU, heads must be {HEAD_DIMS} wide and layers a multiple of 16. This model's heads are "
            f"{config.head_dim} wide, and its layers {config.hidden} and {config.intermediate}. Use --device cpu."
        )
