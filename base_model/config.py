"""A model's shape, read from its config.json."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from huggingface_hub.errors import StrictDataclassError

ARCHITECTURES = ("llama",)
ROTARY_TYPES = ("default", "linear", "llama3")


class ModelRejected(Exception):
    """The base model cannot be served. The message names the cause and the remedy."""


@dataclass(frozen=True)
class ModelConfig:
    model_type: str
    vocab_size: int
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    max_positions: int
    rope: dict[str, Any]  # transformers 5's `rope_parameters`
    tied: bool
    attention_bias: bool
    mlp_bias: bool
    dtype: str  # of the tensors that are not quantized
    quantization: dict[str, Any] | None


def read_config(folder: Path) -> ModelConfig:
    from transformers import AutoConfig  # slow to import, and not every user of ModelConfig needs it

    path = folder / "config.json"
    try:
        stored = msgspec.json.decode(path.read_text("utf-8-sig"), type=dict[str, Any])
    except (OSError, ValueError) as error:
        raise ModelRejected(f"Cannot read {path}: {error}. Name a folder that holds a transformers model.") from error
    model_type = stored.pop("model_type", None)
    if model_type not in ARCHITECTURES:
        raise ModelRejected(f"The model type {model_type!r} is not supported. Supported: {', '.join(ARCHITECTURES)}.")
    try:
        config: Any = AutoConfig.for_model(model_type, **stored)
    except (StrictDataclassError, ValueError, TypeError, KeyError) as error:
        raise ModelRejected(f"transformers cannot read {path}: {error}") from error
    if (rotary := config.rope_parameters["rope_type"]) not in ROTARY_TYPES:
        raise ModelRejected(f"The rotary type {rotary!r} is not supported. Supported: {', '.join(ROTARY_TYPES)}.")
    if config.hidden_act != "silu":
        raise ModelRejected(f"The activation {config.hidden_act!r} is not supported. Supported: silu.")
    return ModelConfig(
        model_type=model_type,
        vocab_size=config.vocab_size,
        hidden=config.hidden_size,
        intermediate=config.intermediate_size,
        layers=config.num_hidden_layers,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=config.head_dim,
        norm_eps=config.rms_norm_eps,
        max_positions=config.max_position_embeddings,
        rope=dict(config.rope_parameters),
        tied=config.tie_word_embeddings,
        attention_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
        dtype=str(config.dtype or "float32").removeprefix("torch."),
        quantization=stored.get("quantization_config"),
    )
