"""The cos-sin cache of the rotary position embedding (RoPE), with linear, Llama 3, YaRN and LongRoPE scaling."""

import math
from typing import Any

import torch
from torch import Tensor


def cos_sin_cache(rope: dict[str, Any], dim: int, positions: int) -> Tensor:
    """[positions, dim] float32: each position's cosines, then its sines.

    LongRoPE's table has the rows of a short sequence first, and then all the rows of a long one.
    """
    plain: Tensor = 1 / rope["rope_theta"] ** (torch.arange(0, dim, 2).float() / dim)
    if rope["rope_type"] == "longrope":
        short, long = (plain / torch.tensor(rope[name]) for name in ("short_factor", "long_factor"))
        angles = torch.cat([_angles(short, rope["original_max_position_embeddings"]), _angles(long, positions)])
    else:
        angles = _angles(_frequencies(rope, plain), positions)
    return torch.cat([angles.cos(), angles.sin()], dim=1).mul_(_amplitude(rope))


def _angles(frequencies: Tensor, positions: int) -> Tensor:
    return torch.arange(positions, dtype=torch.float32)[:, None] * frequencies


def _frequencies(rope: dict[str, Any], plain: Tensor) -> Tensor:
    """Llama 3 and YaRN keep the waves that turn often within the original context, and stretch the slow ones."""
    match rope["rope_type"]:
        case "none":
            return torch.zeros_like(plain)
        case "linear":
            return plain / float(rope["factor"])
        case "proportional":
            turning = torch.arange(len(plain)) < int(rope.get("partial_rotary_factor", 1.0) * len(plain))
            return plain * turning / float(rope.get("factor", 1.0))
        case "llama3":
            turns = rope["original_max_position_embeddings"] * plain / (2 * math.pi)
            kept = (turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])
        case "yarn":
            kept = _yarn_ramp(rope, len(plain))
        case _:
            return plain
    return torch.lerp(plain / rope["factor"], plain, kept.clamp(0, 1))


def _yarn_ramp(rope: dict[str, Any], pairs: int) -> Tensor:
    """One at the pair that turns beta_fast times in the original context, and zero at beta_slow's."""
    fast, slow = (
        pairs * math.log(rope["original_max_position_embeddings"] / (2 * math.pi * turns), rope["rope_theta"])
        for turns in (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1)
    )
    if rope.get("truncate", True):
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, 2 * pairs - 1)
    return 1 - (torch.arange(pairs) - fast) / (slow - fast or 1e-3)


def _amplitude(rope: dict[str, Any]) -> float:
    """YaRN and LongRoPE sharpen attention by lengthening the rotated part of queries and keys."""
    if rope["rope_type"] not in ("yarn", "longrope"):
        return 1.0
    if rope.get("attention_factor") is not None:
        return float(rope["attention_factor"])
    stretch = math.log(max(rope["factor"], 1))
    if rope["rope_type"] == "longrope":
        return math.sqrt(1 + stretch / math.log(rope["original_max_position_embeddings"]))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return float((1 + 0.1 * stretch * rope["mscale"]) / (1 + 0.1 * stretch * rope["mscale_all_dim"]))
    return 1 + 0.1 * stretch
