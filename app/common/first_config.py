"""The first reading of the model's config in a child process, which decides whether transformers gets torch."""

from contextlib import nullcontext
from pathlib import Path

from loramux.app.common.messages import EngineSettings
from loramux.app.common.startup import keep_hub_kernels_out, torch_kept_out
from loramux.base_model.config import ModelConfig
from loramux.base_model.loader.hf_config import needs_torch, read_config


def read_first_config(settings: EngineSettings, images: bool) -> ModelConfig:
    """Call it before anything imports transformers, which needs torch only where it builds the model.

    `images` says whether this process needs the vision tower.
    """
    keep_hub_kernels_out()
    folder = Path(settings.model_folder)
    with nullcontext() if needs_torch(folder, settings.model_impl, images) else torch_kept_out():
        return read_config(folder, settings.model_impl)
