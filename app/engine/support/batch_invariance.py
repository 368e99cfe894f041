"""Refuses `--deterministic` where a row's result would still depend on its batch."""

from loramux.app.common.messages import EngineSettings
from loramux.base_model.config import ModelConfig, ModelRejected
from loramux.base_model.models import gemma4
from loramux.base_model.specs.layers import AttentionSpec, MlpSpec, MoESpec
from loramux.base_model.specs.vision import DeepstackSpec

# A kind of part is listed once every sum in its block has one order.
BATCH_INVARIANT_LAYERS = {
    AttentionSpec, MlpSpec, MoESpec, gemma4.MlpAndMoESpec, gemma4.PerLayerEmbeddingSpec, gemma4.PerLayerInputSpec,
    gemma4.ResidualScaleSpec, DeepstackSpec,
}  # fmt: skip


def check_batch_invariant(settings: EngineSettings, config: ModelConfig) -> None:
    if not settings.deterministic:
        return
    if settings.tensor_parallel > 1:
        cause = "--tensor-parallel, whose sums between ranks follow a step's size"
    elif settings.device == "cuda" and settings.lora_backend not in ("auto", "triton"):
        cause = f"--lora-backend {settings.lora_backend}, whose library chooses a GEMM by its shape"
    elif others := sorted(
        {
            type(part).__name__.removesuffix("Spec")
            for part in config.layer_specs
            if type(part) not in BATCH_INVARIANT_LAYERS
        }
    ):
        cause = f"this model, whose {' and '.join(others)} layers sum in an order that follows the step"
    else:
        return
    raise ModelRejected(f"--deterministic cannot repeat the results of {cause}. Serve it without --deterministic.")
