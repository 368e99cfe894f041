"""Refuses a model that the device's kernels cannot run, before its weights load."""

import torch

from loramux.app.engine.latent_support import check_latent
from loramux.app.messages import EngineSettings
from loramux.base_model.cache import GPU_HEAD_WIDTHS
from loramux.base_model.config import ModelConfig, ModelRejected
from loramux.base_model.families.qwen3_5 import DeltaNet
from loramux.base_model.parts import Attention

WIDEST_FP8_HEAD = 256  # that FlashInfer attends to before Blackwell
DELTA_WIDTHS = (16, 32, 64, 128)


def check_support(settings: EngineSettings, config: ModelConfig) -> None:
    if settings.speculate >= min(settings.max_running, settings.max_step_tokens):
        raise ModelRejected(
            f"--speculate {settings.speculate} needs {settings.speculate + 1} rows of a step for one sequence. "
            "Raise --max-running and --max-step-tokens to that, or more."
        )
    check_latent(settings, config)
    if settings.device == "cpu":
        if settings.lora_backend not in ("auto", "torch"):
            raise ModelRejected(f"--lora-backend {settings.lora_backend} needs a GPU. On a CPU, use torch or auto.")
        return
    card, capability = torch.cuda.get_device_name(), torch.cuda.get_device_capability()
    if capability < (8, 0):
        raise ModelRejected(f"The {card} is too old: the kernels need Ampere or later. Use --device cpu.")
    if settings.dtype == "float32":
        raise ModelRejected("Attention on a GPU runs in 16 bits. Use --dtype bfloat16 or float16, or --device cpu.")
    if settings.lora_backend == "flashinfer" and capability[0] != 9:
        raise ModelRejected(f"--lora-backend flashinfer needs a Hopper GPU, and this is a {card}. Use triton.")
    if settings.lora_backend == "flashinfer" and config.experts:
        raise ModelRejected("--lora-backend flashinfer serves dense models, and this one has experts. Use triton.")
    if delta := next((part for part in config.parts if isinstance(part, DeltaNet)), None):
        _check_delta_net(settings, delta)
    if config.experts and config.experts.width % 16:
        raise ModelRejected(
            f"On a GPU, widths must be multiples of 16. The experts are {config.experts.width} wide. Use --device cpu."
        )
    if settings.kv_dtype == "fp8" and capability < (8, 9):
        raise ModelRejected(f"The {card} has no FP8 units. Serve the model without --kv-dtype fp8.")
    heads = {part.head_dim for part in config.parts if isinstance(part, Attention)} or {config.head_dim}
    if settings.kv_dtype == "fp8" and max(heads) > WIDEST_FP8_HEAD:
        raise ModelRejected(
            f"On a GPU, an FP8 cache takes heads up to {WIDEST_FP8_HEAD} wide, and this model has some of "
            f"{max(heads)}. Serve it without --kv-dtype fp8."
        )
    if max(heads) > GPU_HEAD_WIDTHS[-1] or any(width % 16 for width in (*heads, config.hidden, config.intermediate)):
        raise ModelRejected(
            f"On a GPU, widths must be multiples of 16, and a head's at most {GPU_HEAD_WIDTHS[-1]}. The heads are "
            f"{sorted(heads)} wide, and the layers {config.hidden} and {config.intermediate}. Use --device cpu."
        )


def _check_delta_net(settings: EngineSettings, part: DeltaNet) -> None:
    """On a GPU."""
    if settings.lora_backend == "flashinfer":
        raise ModelRejected("--lora-backend flashinfer does not serve DeltaNet layers. Use triton.")
    if part.key_width != part.width or part.width not in DELTA_WIDTHS:
        raise ModelRejected(
            f"On a GPU, DeltaNet's keys and values must have the same width, one of {DELTA_WIDTHS}. These are "
            f"{part.key_width} and {part.width} wide. Use --device cpu."
        )
