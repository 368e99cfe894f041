"""The rotary embedding's angles."""

import math

import torch
from torch import Tensor

from loramux.base_model.config import ModelConfig


def rotary_table(config: ModelConfig, positions: int) -> Tensor:
    """[positions, head_dim] float32: each position's cosines, then its sines."""
    angles = torch.arange(positions, dtype=torch.float32)[:, None] * _frequencies(config)
    return torch.cat([angles.cos(), angles.sin()], dim=1)


def _frequencies(config: ModelConfig) -> Tensor:
    rope = config.rope
    plain: Tensor = 1 / rope["rope_theta"] ** (torch.arange(0, config.head_dim, 2).float() / config.head_dim)
    if rope["rope_type"] == "linear":
        return plain / float(rope["factor"])
    if rope["rope_type"] == "llama3":
        # Waves that turn often within the original context are kept, slow ones are stretched.
        turns = rope["original_max_position_embeddings"] * plain / (2 * math.pi)
        kept = (turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])
        return torch.lerp(plain / rope["factor"], plain, kept.clamp(0, 1))
    return plain
