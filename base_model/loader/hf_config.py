"""Reads a Hugging Face config.json into a `ModelConfig`, and refuses what cannot be served. Needs no torch."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from huggingface_hub.errors import StrictDataclassError

from loramux.base_model.config import FULL, SLIDING, Family, ModelConfig, ModelImpl, ModelRejected, MoEConfig
from loramux.base_model.loader import transformers_config
from loramux.base_model.loader.config_json import read_config_json
from loramux.base_model.loader.names import stored_names
from loramux.base_model.models.llama import standard_layer
from loramux.base_model.models.registry import FAMILIES, MISTRAL3_TEXTS, WITH_VISION
from loramux.base_model.models.towers import TOWER_TYPES, describe_vision
from loramux.base_model.specs.linear import HEAD

NATIVE = (*FAMILIES, *WITH_VISION)
ROTARY_TYPES = ("default", "linear", "llama3", "yarn", "longrope", "proportional")
NO_ROPE: dict[str, Any] = {"rope_type": "none", "rope_theta": 1.0}
UNSERVED = ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention")


def choose_impl(folder: Path, impl: ModelImpl) -> Literal["native", "transformers"]:
    """Does not import transformers."""
    if impl != "auto":
        return impl
    return "native" if _read_json(folder).get("model_type") in NATIVE else "transformers"


def needs_torch(folder: Path, impl: ModelImpl, images: bool = True) -> bool:
    """Whether transformers builds the model, or for `images` its vision tower. Does not import transformers."""
    tower = TOWER_TYPES.get(str(_read_json(folder).get("model_type")))
    return choose_impl(folder, impl) == "transformers" or bool(images and tower and not tower.native)


def read_config(folder: Path, impl: ModelImpl = "auto", fields: dict[str, Any] | None = None) -> ModelConfig:
    """`fields` stands in for the folder's config.json."""
    from transformers import AutoConfig  # slow to import, and not every user of ModelConfig needs it

    stored, native = dict(fields or _read_json(folder)), choose_impl(folder, impl) == "native"
    model_type, describe = stored.pop("model_type", None), _describe if native else transformers_config.outline
    if not native:
        stored = transformers_config.checked_fields(model_type, stored)
    elif model_type not in NATIVE:
        raise ModelRejected(
            f"The model type {model_type!r} has no native family. Those are {', '.join(NATIVE)}. "
            "Serve it with --model-impl auto."
        )
    try:
        config = describe(model_type, AutoConfig.for_model(model_type, **stored), stored.get("quantization_config"))
    except (StrictDataclassError, ValueError, TypeError, KeyError, ZeroDivisionError) as error:
        raise ModelRejected(f"transformers cannot read {folder / 'config.json'}: {error}") from error
    if model_type == "mistral3" and any(name.endswith(f"{HEAD}.weight") for name in stored_names(folder)):
        config = replace(config, tied=False)  # its config says tied by default, also where it has a head of its own
    headless = native and not config.tied and _saved_without_head(folder)
    return replace(config, tied=True, headless=True) if headless else config


def _read_json(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    try:
        return read_config_json(folder)
    except (OSError, ValueError) as error:
        raise ModelRejected(f"Cannot read {path}: {error}. Name a folder that holds a transformers model.") from error


def _saved_without_head(folder: Path) -> bool:
    """As `AutoModel` saves a decoder: its tensors lack `model.`, and no head is beside them."""
    names = stored_names(folder)
    return bool(names) and not any({"model", HEAD}.intersection(name.split(".")) for name in names)


def _describe(model_type: str, whole: Any, quantization: dict[str, Any] | None) -> ModelConfig:
    config = whole.get_text_config()
    family = _family(model_type, config.model_type)
    if fault := family.fault(config):
        raise ModelRejected(fault)
    if family.head_norms is None:
        family = replace(family, head_norms=config.use_qk_norm)
    renamed = hasattr(type(config), "hidden_activation")
    activation = getattr(config, "hidden_activation" if renamed else family.activation_field)
    if activation != family.activation:
        raise ModelRejected(f"The activation {activation!r} is not supported. Supported: {family.activation}.")
    scales = family.scales(config)
    for name in UNSERVED:  # attention that is bidirectional only among an image's tokens leaves text alone
        if hasattr(type(config), name) and getattr(config, name) not in (None, 0, "vision", scales.logit_cap):
            raise ModelRejected(f"The model sets {name}, which is not supported. Serve a model that leaves it unset.")
    rope, window_rope = dict(NO_ROPE), None
    if family.rotary(config):
        rope = _rope(config.rope_parameters.get(FULL, config.rope_parameters), family)
        window_rope = _rope(config.rope_parameters[SLIDING], family) if SLIDING in config.rope_parameters else None
    positions, first = config.max_position_embeddings, config.per_layer_config[0]  # later layers' heads may differ
    if rope["rope_type"] in ("yarn", "longrope"):
        original = rope["original_max_position_embeddings"]
        rope["factor"] = rope.get("factor") or positions / original
        if rope["rope_type"] == "yarn":  # Qwen's model cards add it and leave max_position_embeddings alone
            positions = max(positions, int(original * rope["factor"]))
    windows = _windows(config, family.layer_types)
    if not window_rope:
        windows = tuple(window if window and window < positions else None for window in windows)
    # Only norms read the hidden state. So we keep it divided by the residual scale, and no kernel applies that.
    described = ModelConfig(
        model_type=model_type,
        vocab_size=config.vocab_size,
        hidden=config.hidden_size,
        intermediate=config.intermediate_size if hasattr(type(config), "intermediate_size") else 0,
        layers=config.num_hidden_layers,
        heads=config.num_attention_heads,
        kv_heads=first.num_key_value_heads,
        head_dim=getattr(first, "head_dim", None) or config.hidden_size // config.num_attention_heads,
        norm_eps=getattr(config, family.eps_field) / scales.residual**2,
        max_positions=positions,
        rope=rope,
        tied=bool(whole.tie_word_embeddings),
        attention_bias=getattr(config, "attention_bias", False),
        mlp_bias=hasattr(type(config), "mlp_bias") and config.mlp_bias,
        dtype=str(whole.dtype or config.dtype or "float32").removeprefix("torch."),
        quantization=quantization,
        family=family,
        describe_layer=family.layer or standard_layer,
        windows=windows,
        window_rope=window_rope,
        embedding_scale=scales.embedding / scales.residual,
        attention_scale=scales.attention,
        logit_scale=scales.logits,
        logit_cap=scales.logit_cap,
        experts=_checked(family.experts(config)) if family.experts else None,
        draft_layers=config.num_mtp_layers if hasattr(type(config), "num_mtp_layers") else 0,
        vision=describe_vision(model_type, whole),
        placeholders=frozenset(id for name in family.placeholders if (id := getattr(whole, name, None)) is not None),
        stated=config,
    )
    pairs = described.rotary_dim // 2
    if described.short_context and not len(rope["short_factor"]) == len(rope["long_factor"]) == pairs:
        raise ModelRejected(f"short_factor and long_factor must each hold {pairs} numbers. Correct config.json.")
    if not described.layer_specs:  # listing them also finds a family's own faults, while they can still be reported
        raise ModelRejected("num_hidden_layers is 0. Correct config.json.")
    return described


def _family(model_type: str, text_type: str) -> Family:
    """Mistral 3 alone leaves the type of its text model open."""
    if model_type != "mistral3":
        return FAMILIES[WITH_VISION.get(model_type, model_type)]
    if text_type not in MISTRAL3_TEXTS:
        raise ModelRejected(f"The text model {text_type!r} is not supported. Supported: {', '.join(MISTRAL3_TEXTS)}.")
    return FAMILIES[text_type]


def _checked(experts: MoEConfig) -> MoEConfig | None:
    if not experts.layers:
        return None
    count, top, groups, top_groups = experts.number, experts.top, experts.groups, experts.top_groups
    if not 1 <= top_groups <= groups or count % groups or (top_groups < groups and count < 2 * groups):
        raise ModelRejected(
            f"{count} experts cannot form {groups} groups of two or more, of which a token uses {top_groups}. "
            "Correct config.json."
        )
    if not 1 <= top <= (choices := count // groups * top_groups):
        raise ModelRejected(
            f"num_experts_per_tok is {top}, and a token has {choices} to choose from. Correct config.json."
        )
    return experts


def _rope(parameters: dict[str, Any], family: Family) -> dict[str, Any]:
    if (rotary := parameters["rope_type"]) not in ROTARY_TYPES:
        raise ModelRejected(f"The rotary type {rotary!r} is not supported. Supported: {', '.join(ROTARY_TYPES)}.")
    if parameters.get("partial_rotary_factor", 1.0) != 1 and not family.partial_rotary and rotary != "proportional":
        raise ModelRejected("Models of this type rotate whole heads. Remove partial_rotary_factor from config.json.")
    for name in ("rope_theta", "factor", "original_max_position_embeddings"):
        if parameters.get(name) is not None and not parameters[name] > 0:
            raise ModelRejected(f"The rotary {name} is {parameters[name]}. Make it positive in config.json.")
    return dict(parameters)


def _windows(config: Any, served: tuple[str, ...]) -> tuple[int | None, ...]:
    """Fields that the family's own config class lacks are ones that transformers ignores."""
    window = config.sliding_window if hasattr(type(config), "sliding_window") else None
    kinds = getattr(config, "layer_types", None) or [SLIDING] * config.num_hidden_layers
    if unknown := set(kinds) - set(served):
        raise ModelRejected(f"The layer type {min(unknown)!r} is not supported. Supported: {', '.join(served)}.")
    if window is not None and window < 1:
        raise ModelRejected(f"sliding_window is {window}. Make it positive in config.json, or null for no window.")
    return tuple(window if kind == SLIDING else None for kind in kinds)
