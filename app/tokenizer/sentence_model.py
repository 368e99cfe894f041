"""How sentence-transformers' `encode()` makes a vector of a text, read from the files that it saves."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from loramux.app.common.files import decode_file
from loramux.app.tokenizer.sentence_layers import Layer, OnVector, dense, layer_norm, normalize

MODULES, MODEL_CONFIG = "modules.json", "config_sentence_transformers.json"
MOST_MODULES = 16
POOLING_MODES = ("lasttoken", "mean", "mean_sqrt_len_tokens")
OLDER_MODES = {"cls_token": "cls", "max_tokens": "max", "mean_tokens": "mean", "weightedmean_tokens": "weightedmean"}

Positive = Annotated[int, Meta(ge=1)]


@dataclass(frozen=True)
class SentenceModel:
    prompts: dict[str, str]
    default_prompt: str
    message_format: Literal["flat", "structured"] | None  # if a text goes through the chat template
    add_generation_prompt: bool
    max_length: int | None  # None leaves it to the tokenizer's settings
    pooling_mode: str
    include_prompt: bool
    layers: tuple[Layer, ...]
    normalizes: bool  # after the layers
    width: int
    truncate_dim: int | None


class _Module(Struct):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        """A class of the library, in whichever of its packages. Any other is custom code, and keeps its whole name."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type


class _ModelConfig(Struct):
    model_type: str = "SentenceTransformer"
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: Positive | None = None


class _Output(Struct):
    method: Literal["forward"]
    method_output_name: Literal["last_hidden_state"]


class _Messages(_Output):
    format: Literal["flat", "structured"]


class _Modalities(Struct):
    text: _Output | None = None
    message: _Messages | None = None


class _TemplateOptions(Struct, forbid_unknown_fields=True):
    add_generation_prompt: bool = False


class _Processing(Struct, forbid_unknown_fields=True):
    chat_template: _TemplateOptions | None = None


class _TransformerConfig(Struct, forbid_unknown_fields=True):
    """A setting that is not here may change the vector."""

    transformer_task: Literal["feature-extraction"] = "feature-extraction"
    modality_config: _Modalities | None = None
    module_output_name: Literal["token_embeddings"] = "token_embeddings"
    processing_kwargs: _Processing | None = None
    max_seq_length: Positive | None = None
    do_lower_case: bool = False
    unpad_inputs: Any = None  # it changes only the speed
    query_length: Any = None  # this and the next are for `encode_query` and `encode_document`
    document_length: Any = None


def read_sentence_model(files: Mapping[str, bytes], hidden_size: int) -> SentenceModel | None:
    """None if sentence-transformers did not save these files. Raises ValueError, which names what is not run."""
    if MODULES not in files:
        return None
    config = decode_file(MODEL_CONFIG, files.get(MODEL_CONFIG, b"{}"), _ModelConfig)
    if config.model_type != "SentenceTransformer":
        raise ValueError(f"{MODEL_CONFIG} describes a {config.model_type!r:.60}, and only SentenceTransformer is run")
    prompts = {"query": "", "document": ""} | {name: text or "" for name, text in config.prompts.items()}
    if config.default_prompt_name is not None and config.default_prompt_name not in prompts:
        raise ValueError(f"{MODEL_CONFIG} lacks its default prompt, {config.default_prompt_name!r:.60}")
    modules = decode_file(MODULES, files[MODULES], list[_Module])
    if [module.kind for module in modules[:2]] != ["Transformer", "Pooling"] or len(modules) > MOST_MODULES:
        listed = ", ".join(module.kind for module in modules)
        raise ValueError(
            f"{MODULES} lists {listed!r:.200}. It must start Transformer, Pooling, and hold {MOST_MODULES} at most"
        )
    if len({module.path for module in modules}) < len(modules) or modules[0].path:
        raise ValueError(f"{MODULES} must give the Transformer the path '', and each other module a folder of its own")
    name = "sentence_bert_config.json"
    transformer = decode_file(name, files.get(name, b"{}"), _TransformerConfig)
    if transformer.do_lower_case:
        raise ValueError(f"{name} sets do_lower_case, which is not run")
    messages = transformer.modality_config and transformer.modality_config.message
    template = transformer.processing_kwargs and transformer.processing_kwargs.chat_template
    layers, width = _layers(modules[2:], files, hidden_size)
    normalizes = layers[-1:] == [normalize]
    mode, include_prompt = _pooling(modules[1], files)
    return SentenceModel(
        prompts=prompts,
        default_prompt="" if config.default_prompt_name is None else prompts[config.default_prompt_name],
        message_format=messages.format if messages else None,
        add_generation_prompt=bool(template and template.add_generation_prompt),
        max_length=transformer.max_seq_length,
        pooling_mode=mode,
        include_prompt=include_prompt,
        layers=tuple(layers[:-1] if normalizes else layers),
        normalizes=normalizes,
        width=width,
        truncate_dim=config.truncate_dim,
    )


def _pooling(module: _Module, files: Mapping[str, bytes]) -> tuple[str, bool]:
    name = f"{module.path}/config.json"
    config = decode_file(name, _file(files, name), dict[str, str | int | bool | list[str]])
    older = [key.removeprefix("pooling_mode_") for key, on in config.items() if on and key.startswith("pooling_mode_")]
    given = config.get("pooling_mode", [OLDER_MODES.get(mode, mode) for mode in older] or "mean")
    mode = " with ".join(given) if isinstance(given, list) else str(given)
    if mode not in POOLING_MODES:
        raise ValueError(f"{name} asks for the pooling {mode!r:.100}, and only {', '.join(POOLING_MODES)} are run")
    return mode, bool(config.get("include_prompt", True))


def _layers(modules: list[_Module], files: Mapping[str, bytes], width: int) -> tuple[list[Layer], int]:
    layers: list[Layer] = []
    for module in modules:
        config, weights = f"{module.path}/config.json", f"{module.path}/model.safetensors"
        if module.kind == "Dense":
            layer, width = dense(module.path, _file(files, config), _file(files, weights), width)
            layers.append(layer)
        elif module.kind == "LayerNorm":
            layers.append(layer_norm(module.path, _file(files, weights), width))
        elif module.kind == "Normalize":
            decode_file(config, files.get(config, b"{}"), OnVector)
            layers.append(normalize)
        elif module.kind != "Dropout":  # which acts only in training
            raise ValueError(
                f"{MODULES} lists the module {module.kind!r:.100}, and only Dense, LayerNorm, Normalize and Dropout "
                "are run after pooling"
            )
    return layers, width


def _file(files: Mapping[str, bytes], name: str) -> bytes:
    if name not in files:
        raise ValueError(f"{MODULES} needs {name!r:.100}, which is missing")
    return files[name]
