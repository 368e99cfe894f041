"""Refuses settings that a model or its device cannot run with. It needs only the config, so no weights load first."""

from loramux.app.common.messages import EngineSettings
from loramux.app.engine.span import PAGE_SIZE
from loramux.app.engine.support.batch_invariance import check_batch_invariant
from loramux.app.engine.support.gpu import check_card, check_shapes
from loramux.app.engine.support.transformers_backend import check_transformers_backend
from loramux.base_model.config import ModelConfig, ModelRejected
from loramux.base_model.models.deepseek import MLASpec
from loramux.base_model.specs.layers import AttentionSpec


def check_support(settings: EngineSettings, config: ModelConfig) -> None:
    _check_context(settings, config)
    if config.impl == "native":
        check_batch_invariant(settings, config)
        _check_state(settings, config)
    else:
        check_transformers_backend(settings, config)
    if settings.draft:
        _check_draft(settings, config)
    if settings.speculate >= settings.max_decoding:
        raise ModelRejected(
            f"--speculate {settings.speculate} needs {settings.speculate + 1} rows of a step for one sequence. "
            "Raise --max-running and --max-step-tokens to that, or more."
        )
    if settings.enable_return_routed_experts and not (config.experts and config.experts.layers):
        raise ModelRejected(
            "--enable-return-routed-experts is for a mixture of experts, and this model is dense. Serve it without."
        )
    if settings.device == "cuda":
        check_shapes(settings, config)
        check_card(settings)
    elif settings.lora_backend not in ("auto", "torch"):
        raise ModelRejected(f"--lora-backend {settings.lora_backend} needs a GPU. On a CPU, use torch or auto.")


def _check_context(settings: EngineSettings, config: ModelConfig) -> None:
    context = settings.max_context or config.max_positions
    if context > config.max_positions:
        raise ModelRejected(
            f"--max-context is {context}, but the model has {config.max_positions} positions. Lower it."
        )
    if config.short_context and config.short_context < context and config.short_context % PAGE_SIZE:
        raise ModelRejected(
            f"LongRoPE's original_max_position_embeddings is {config.short_context}, and longer sequences need it "
            f"to be a multiple of {PAGE_SIZE}. Use --max-context {config.short_context}."
        )


def _check_draft(settings: EngineSettings, config: ModelConfig) -> None:
    obstacles = {
        "--deterministic": settings.deterministic,
        "--data-parallel-attention": settings.data_parallel_attention,
        "--tensor-parallel where every layer has a window": settings.tensor_parallel > 1 and all(config.windows),
        "--speculate 0, or a step of one row": not settings.speculate,
        "a model that runs through transformers": config.impl != "native",
        "LongRoPE": config.short_context is not None,
    }
    for name, holds in obstacles.items():
        if holds:
            raise ModelRejected(f"A draft head does not work with {name}. Serve the model without --draft.")


def _check_state(settings: EngineSettings, config: ModelConfig) -> None:
    if not config.layer_specs_of(AttentionSpec) and not config.layer_specs_of(MLASpec):
        raise ModelRejected("The model has no attention layer. Recurrent layers are served only beside at least one.")
    if settings.kv_dtype == "fp8" and config.layer_specs_of(MLASpec):
        raise ModelRejected("Latent attention keeps its cache in the model's dtype. Serve it without --kv-dtype fp8.")
