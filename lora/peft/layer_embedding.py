"""Gemma 4's small models have a second embedding, with a row for each token and layer. Adapters leave it alone."""

from loramux.base_model.config import ModelConfig
from loramux.base_model.models.gemma4 import LAYER_EMBEDDING, PerLayerEmbeddingSpec
from loramux.lora.adapter import AdapterRejected, quote
from loramux.lora.peft.keys import SavedModule

MERGE = "merge the adapter with merge_and_unload() and serve the result as a base model."


def refuse_changed(modules: dict[str, SavedModule], base: ModelConfig) -> None:
    if LAYER_EMBEDDING in modules and base.layer_specs_of(PerLayerEmbeddingSpec):
        raise AdapterRejected(
            f"The adapter changes {quote(modules[LAYER_EMBEDDING].path)}, and the per-layer embedding is served only "
            f"as the base has it. Train without it, or {MERGE}"
        )


def refuse_added(vocab_size: int, base: ModelConfig) -> None:
    if vocab_size > base.vocab_size and base.layer_specs_of(PerLayerEmbeddingSpec):
        raise AdapterRejected(
            f"The adapter adds {vocab_size - base.vocab_size} tokens, for which the base's per-layer embedding has no "
            f"rows. Train some of the tokenizer's unused tokens instead, or {MERGE}"
        )
