"""The first reading of the model's config in a child process, which decides whether transformers gets torch."""

from contextlib import nullcontext
from pathlib import Path

from loramux.app.common.messages import EngineSettings
from loramux.app.common.startup import keep_hub_kernels_out, torch_kept_out
from loramux.base_model.config import ModelConfig
from loramux.base_model.loader.hf_config import choose_impl, read_config


def read_first_config(settings: EngineSettings) -> ModelConfig:
    """Call it before anything imports transformers, which needs torch only where it runs the model."""
    keep_hub_kernels_out()
    folder = Path(settings.model_folder)
    with torch_kept_out() if choose_impl(folder, settings.model_impl) == "native" else nullcontext():
        return read_config(folder, settings.model_impl)
