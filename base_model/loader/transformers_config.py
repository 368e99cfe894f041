"""The `ModelConfig` of a model that transformers' own code runs, as far as config.json tells it. Needs no torch.

It has no layer specs. Those come from the model itself, in `transformers_backend.checkpoint`.
"""

from typing import Any

from loramux.base_model.config import Family, ModelConfig, ModelRejected

PAGED_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}  # the last only within one chunk
RECURRENT_LAYERS = {"linear_attention", "mamba", "conv", "recurrent", "hybrid", "hybrid_sliding"}


def refusal(model_type: str, cause: str) -> ModelRejected:
    return ModelRejected(f"A {model_type} model cannot be served exactly through transformers: {cause}.")


def checked_fields(model_type: object, stored: dict[str, Any]) -> dict[str, Any]:
    """Those of config.json, with the infinities that transformers spells as objects. Refuses an unknown type."""
    from transformers import PreTrainedConfig, __version__
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    if not isinstance(model_type, str) or model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        remote = " It needs the remote code that its auto_map names, which is never run." * ("auto_map" in stored)
        raise ModelRejected(
            f"The model type {model_type!r} is not supported: it is neither a native family nor a causal language "
            f"model of transformers {__version__}.{remote}"
        )
    return dict(PreTrainedConfig._decode_special_floats(stored))


def outline(model_type: str, config: Any, quantization: dict[str, Any] | None) -> ModelConfig:
    """`config` is transformers'."""
    if cause := _fault(config):
        raise refusal(model_type, cause)

    def size(name: str) -> int:
        value = getattr(config.per_layer_config[0] if config.is_heterogeneous else config, name, 0)
        return value if isinstance(value, int) else 0

    return ModelConfig(
        model_type=model_type,
        vocab_size=size("vocab_size"),
        hidden=size("hidden_size"),
        intermediate=size("intermediate_size") if hasattr(type(config), "intermediate_size") else 0,
        layers=size("num_hidden_layers"),
        heads=size("num_attention_heads"),
        max_positions=size("max_position_embeddings"),
        tied=bool(getattr(config, "tie_word_embeddings", False)),
        dtype=str(config.dtype or "float32").removeprefix("torch."),
        quantization=quantization,
        draft_layers=size("num_mtp_layers") or size("num_nextn_predict_layers"),
        impl="transformers",
        stated=config,
        # The rest describes our own layers.
        family=Family(),
        describe_layer=lambda config, layer: (),
        kv_heads=0,
        head_dim=0,
        norm_eps=0.0,
        rope={"rope_type": "default"},
        attention_bias=False,
        mlp_bias=False,
    )


def _fault(config: Any) -> str | None:
    if config.is_encoder_decoder or getattr(config, "add_cross_attention", False):
        return "it has cross attention, to an encoder's output"
    if config.get_text_config() is not config:
        return "it wraps its language model together with others, such as a vision tower"
    kinds = set(getattr(config, "layer_types", None) or ())
    if kinds & RECURRENT_LAYERS:
        return "it has layers with a recurrent state or a convolution, and only attention's keys and values are kept"
    if others := kinds - PAGED_LAYERS:
        return f"it has layers of the type {min(others)!r}, and only full and sliding attention are reproduced"
    return None
