"""Opens and loads a model in the implementation that `--model-impl` chooses.

The transformers backend is imported only for its own models. For the others, transformers runs without torch.
"""

from pathlib import Path

import torch

from loramux.base_model.config import ModelImpl
from loramux.base_model.decoder import Decoder
from loramux.base_model.loader.checkpoint import Checkpoint
from loramux.base_model.loader.hf_config import choose_impl


def open_checkpoint(folder: Path, quantize: str | None = None, impl: ModelImpl = "auto") -> Checkpoint:
    if choose_impl(folder, impl) == "native":
        return Checkpoint(folder, quantize)
    from loramux.base_model.transformers_backend.checkpoint import TransformersCheckpoint

    return TransformersCheckpoint(folder, quantize)


def load_transformers_decoder(
    checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device, fp8_cache: bool, context: int, page_size: int
) -> Decoder:
    """Raises ModelRejected unless it reproduces the model's own forward pass, for sequences up to `context`."""
    from loramux.base_model.transformers_backend.check import check_decoder
    from loramux.base_model.transformers_backend.decoder import TransformersDecoder

    decoder = TransformersDecoder(checkpoint, dtype, device, fp8_cache, context)
    check_decoder(decoder, page_size)
    return decoder
