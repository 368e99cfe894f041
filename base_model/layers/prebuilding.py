"""Starts building the modules of FlashInfer that a model's layers will ask for, before their weights are read."""

import torch

from loramux.base_model.layers.attention import attention_shape
from loramux.base_model.layers.base import LoadContext
from loramux.base_model.loader.checkpoint import Checkpoint
from loramux.base_model.models.deepseek import MLASpec
from loramux.base_model.specs.layers import AttentionSpec
from loramux.kernels.platform import Platform


def start_builds(checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device, fp8_cache: bool) -> None:
    """For a GPU. A module that is not foreseen here is started by the backend that needs it."""
    from loramux.kernels.attention.auto_backend import uses_flashinfer  # these need the `cuda` extra
    from loramux.kernels.attention.flashinfer_backend import module_for
    from loramux.kernels.compiling.flashinfer_modules import mla_module

    context, platform = LoadContext(checkpoint, dtype, device, fp8_cache, 0, []), Platform.of(device)
    for spec in checkpoint.config.layer_specs:
        if isinstance(spec, MLASpec):
            mla_module(dtype, spec.rank, spec.rope.dim, platform)
        elif isinstance(spec, AttentionSpec) and uses_flashinfer(shape := attention_shape(spec, context), platform):
            module_for(shape, platform)
