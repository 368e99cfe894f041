"""Refuses `--deterministic` where a row's result would still depend on its batch."""

from loramux.app.common.messages import EngineSettings
from loramux.base_model import parts
from loramux.base_model.config import ModelConfig, ModelRejected
from loramux.base_model.families import gemma4

# A kind of part is listed once every sum in its block has one order.
BATCH_INVARIANT_LAYERS = {
    parts.Attention, parts.Mlp, parts.Sparse, gemma4.Beside, gemma4.LayerInputs, gemma4.LayerInput, gemma4.LayerScalar,
}  # fmt: skip


def check_batch_invariant(settings: EngineSettings, config: ModelConfig) -> None:
    if not settings.deterministic:
        return
    if settings.tensor_parallel > 1:
        cause = "--tensor-parallel, whose sums between ranks follow a step's size"
    elif settings.device == "cuda" and settings.lora_backend not in ("auto", "triton"):
        cause = f"--lora-backend {settings.lora_backend}, whose library chooses a product by its shape"
    elif others := sorted({type(part).__name__ for part in config.parts if type(part) not in BATCH_INVARIANT_LAYERS}):
        cause = f"this model, whose {' and '.join(others)} layers sum in an order that follows the step"
    else:
        return
    raise ModelRejected(f"--deterministic cannot repeat the results of {cause}. Serve it without --deterministic.")
