"""What the GPU's kernels can run."""

import torch

from loramux.app.common.messages import EngineSettings
from loramux.base_model.config import ModelConfig, ModelRejected
from loramux.base_model.layers.kv_cache import GPU_HEAD_WIDTHS
from loramux.base_model.layers.mla import padded_heads
from loramux.base_model.models.deepseek import MLASpec
from loramux.base_model.models.mamba import MambaSpec
from loramux.base_model.models.qwen3_5 import GDNSpec
from loramux.base_model.specs.layers import AttentionSpec
from loramux.kernels.platform import Platform

WIDEST_FP8_HEAD = 256  # that FlashInfer attends to before Blackwell
WIDTHS = (16, 32, 64, 128)  # of GDN's heads
MORE_WIDTHS = (*WIDTHS, 256)  # of Mamba's state, and of latent attention's values
CACHED = 512, 64  # the widths of the latent and of the rotated key that FlashInfer's kernel is written for
TILE = 128  # of latent attention's heads times tokens
MOST_TILES = 16384 - 256  # that FlashInfer's plan has room for, which it does not check, less the splits of long ones
MOST_VALUES = (1 << 31) - 1  # in one of a step's activations, which the kernels index in 32 bits


def check_card(settings: EngineSettings) -> None:
    platform = Platform.of(torch.device("cuda", 0))
    card = platform.name
    if platform.capability < (8, 0):
        raise ModelRejected(f"The {card} is too old: the kernels need Ampere or later. Use --device cpu.")
    if settings.dtype == "float32":
        raise ModelRejected("Attention on a GPU runs in 16 bits. Use --dtype bfloat16 or float16, or --device cpu.")
    if settings.lora_backend == "flashinfer" and not platform.is_hopper:
        raise ModelRejected(f"--lora-backend flashinfer needs a Hopper GPU, and this is a {card}. Use triton.")
    if settings.kv_dtype == "fp8" and not platform.has_fp8:
        raise ModelRejected(f"The {card} has no FP8 units. Serve the model without --kv-dtype fp8.")


def check_shapes(settings: EngineSettings, config: ModelConfig) -> None:
    if config.impl == "native":
        _check_layers(settings, config)
    _check_step(settings, config)


def _check_layers(settings: EngineSettings, config: ModelConfig) -> None:
    if settings.lora_backend == "flashinfer" and config.experts:
        raise ModelRejected("--lora-backend flashinfer serves dense models, and this one has experts. Use triton.")
    for delta in config.layer_specs_of(GDNSpec):
        _check_delta_net(settings, delta)
    for mamba in config.layer_specs_of(MambaSpec):
        _check_mamba(settings, mamba)
    for latent in config.layer_specs_of(MLASpec):
        _check_latent(settings, latent)
    if config.experts and config.experts.width % 16:
        raise ModelRejected(
            f"On a GPU, widths must be multiples of 16. The experts are {config.experts.width} wide. Use --device cpu."
        )
    heads = {part.head_dim for part in config.layer_specs_of(AttentionSpec)} or {config.head_dim}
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


def _check_step(settings: EngineSettings, config: ModelConfig) -> None:
    visited = config.experts.top * config.experts.width if config.experts else 0
    widest = max(visited, *(max(spec.inputs, spec.outputs) for spec in config.linear_specs))
    if settings.max_step_tokens * widest > MOST_VALUES:
        raise ModelRejected(
            f"On a GPU, a step of this model holds at most {MOST_VALUES // widest} tokens, as its widest activation "
            f"has {widest} values for each. Lower --max-step-tokens."
        )


def _check_delta_net(settings: EngineSettings, part: GDNSpec) -> None:
    if settings.lora_backend == "flashinfer":
        raise ModelRejected("--lora-backend flashinfer does not serve DeltaNet layers. Use triton.")
    if part.key_width != part.width or part.width not in WIDTHS:
        raise ModelRejected(
            f"On a GPU, DeltaNet's keys and values must have the same width, one of {WIDTHS}. These are "
            f"{part.key_width} and {part.width} wide. Use --device cpu."
        )


def _check_mamba(settings: EngineSettings, part: MambaSpec) -> None:
    if settings.lora_backend == "flashinfer":
        raise ModelRejected("--lora-backend flashinfer does not serve Mamba layers. Use triton.")
    if part.state not in MORE_WIDTHS or part.width % 16:
        raise ModelRejected(
            f"On a GPU, Mamba's state must have one of the widths {MORE_WIDTHS}, and a head a multiple of 16. They "
            f"are {part.state} and {part.width} wide. Use --device cpu."
        )


def _check_latent(settings: EngineSettings, part: MLASpec) -> None:
    heads = padded_heads(part.heads)
    if (part.rank, part.rope.dim) != CACHED or heads > TILE:
        raise ModelRejected(
            f"On a GPU, latent attention needs a kv_lora_rank of {CACHED[0]}, a qk_rope_head_dim of {CACHED[1]} and "
            f"at most {TILE} heads. They are {part.rank}, {part.rope.dim} and {part.heads}. "
            "Use --device cpu."
        )
    if part.key_width % 16 or part.value_width not in MORE_WIDTHS or (part.query_rank or 0) % 16:
        raise ModelRejected(
            f"On a GPU, v_head_dim must be among {MORE_WIDTHS}, and qk_nope_head_dim and q_lora_rank multiples of "
            f"16. They are {part.value_width}, {part.key_width} and {part.query_rank}. Use --device cpu."
        )
    if settings.max_step_tokens * heads // TILE + 2 * settings.max_running > MOST_TILES:
        raise ModelRejected(
            f"With {part.heads} heads of latent attention, --max-step-tokens times {heads / TILE:g} and twice "
            f"--max-running may add up to {MOST_TILES}. Lower one of them."
        )
