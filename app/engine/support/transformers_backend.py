"""Refuses the settings that a model cannot honour when transformers runs it."""

from typing import Any

from loramux.app.common.messages import EngineSettings
from loramux.base_model.config import ModelConfig, ModelRejected
from loramux.base_model.transformers_backend.spec import WIDTH_STEP


def check_transformers_backend(settings: EngineSettings, config: ModelConfig) -> None:
    def refuse(flag: str, cause: str, cure: str = "Serve it without the flag.") -> None:
        raise ModelRejected(f"{flag} is not for a {config.model_type} model through transformers: {cause}. {cure}")

    on_gpu, context = settings.device == "cuda", settings.max_context or config.max_positions
    if settings.enable_return_routed_experts:
        refuse("--enable-return-routed-experts", "only our own routers record their choices")
    if settings.deterministic and on_gpu:
        refuse("--deterministic", "on a GPU, its norms sum in an order that follows the step")
    if settings.lora_backend == "flashinfer":
        refuse("--lora-backend flashinfer", "that backend serves only the native families", "Use triton.")
    if (short := _longrope_threshold(getattr(config.stated, "rope_parameters", None))) and short < context:
        cause = f"its LongRoPE picks the frequencies for a whole step, and changes them past {short} tokens"
        refuse(f"A context of {context} tokens", cause, f"Use --max-context {short}.")
    for spec in config.linear_specs if on_gpu else ():
        if any(width % WIDTH_STEP for width in (spec.inputs, *spec.widths)):
            cause = f"{spec.slices[0].module} is {spec.widths[0]} by {spec.inputs}, not multiples of {WIDTH_STEP}"
            if spec.experts:
                refuse("--device cuda", cause, "Use --device cpu.")
            if settings.lora_backend != "torch":
                refuse("--lora-backend triton", cause, "Use --lora-backend torch.")


def _longrope_threshold(rope: Any) -> int | None:
    """`rope` is transformers' `rope_parameters`, which may have an entry for each type of layer."""
    if not isinstance(rope, dict):
        return None
    if rope.get("rope_type") == "longrope":
        return int(rope["original_max_position_embeddings"])
    return min(filter(None, map(_longrope_threshold, rope.values())), default=None)
