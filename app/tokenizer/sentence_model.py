"""How sentence-transformers' `encode()` makes a vector of a text, read from the files that it saves."""

from collections.abc import Mapping
from dataclasses import dataclass

from loramux.app.common.files import decode_file
from loramux.app.tokenizer.cross_encoder import CrossEncoder, read_cross_encoder
from loramux.app.tokenizer.sentence_files import (
    MODEL_CONFIG,
    MODULES,
    InputFormat,
    SentenceModule,
    module_file,
    read_sentence_config,
    read_sentence_files,
)
from loramux.app.tokenizer.sentence_layers import Layer, OnVector, dense, layer_norm, normalize

MOST_MODULES = 16
POOLING_MODES = ("lasttoken", "mean", "mean_sqrt_len_tokens")
OLDER_MODES = {"cls_token": "cls", "max_tokens": "max", "mean_tokens": "mean", "weightedmean_tokens": "weightedmean"}


@dataclass(frozen=True)
class SentenceModel:
    input: InputFormat
    pooling_mode: str
    include_prompt: bool
    layers: tuple[Layer, ...]
    normalizes: bool  # after the layers
    width: int
    truncate_dim: int | None


def read_sentence_model(files: Mapping[str, bytes], hidden_size: int) -> SentenceModel | CrossEncoder | None:
    """None if sentence-transformers did not save these files. Raises ValueError, which names what is not run."""
    if MODULES not in files:
        return None
    config = read_sentence_config(files)
    if config.model_type == "CrossEncoder":
        return read_cross_encoder(files, config)
    if config.model_type != "SentenceTransformer":
        raise ValueError(
            f"{MODEL_CONFIG} describes a {config.model_type!r:.60}, and only SentenceTransformer and CrossEncoder "
            "are run"
        )
    modules, task, input = read_sentence_files(files, config)
    if [module.kind for module in modules[:2]] != ["Transformer", "Pooling"] or len(modules) > MOST_MODULES:
        listed = ", ".join(module.kind for module in modules)
        raise ValueError(
            f"{MODULES} lists {listed!r:.200}. It must start Transformer, Pooling, and hold {MOST_MODULES} at most"
        )
    if task != "feature-extraction":
        raise ValueError(f"the Transformer's task is {task}, and only feature-extraction is pooled")
    layers, width = _layers(modules[2:], files, hidden_size)
    normalizes = layers[-1:] == [normalize]
    mode, include_prompt = _pooling(modules[1], files)
    return SentenceModel(
        input=input,
        pooling_mode=mode,
        include_prompt=include_prompt,
        layers=tuple(layers[:-1] if normalizes else layers),
        normalizes=normalizes,
        width=width,
        truncate_dim=config.truncate_dim,
    )


def _pooling(module: SentenceModule, files: Mapping[str, bytes]) -> tuple[str, bool]:
    name = f"{module.path}/config.json"
    config = decode_file(name, module_file(files, name), dict[str, str | int | bool | list[str]])
    older = [key.removeprefix("pooling_mode_") for key, on in config.items() if on and key.startswith("pooling_mode_")]
    given = config.get("pooling_mode", [OLDER_MODES.get(mode, mode) for mode in older] or "mean")
    mode = " with ".join(given) if isinstance(given, list) else str(given)
    if mode not in POOLING_MODES:
        raise ValueError(f"{name} asks for the pooling {mode!r:.100}, and only {', '.join(POOLING_MODES)} are run")
    return mode, bool(config.get("include_prompt", True))


def _layers(modules: list[SentenceModule], files: Mapping[str, bytes], width: int) -> tuple[list[Layer], int]:
    layers: list[Layer] = []
    for module in modules:
        config, weights = f"{module.path}/config.json", f"{module.path}/model.safetensors"
        if module.kind == "Dense":
            layer, width = dense(module.path, module_file(files, config), module_file(files, weights), width)
            layers.append(layer)
        elif module.kind == "LayerNorm":
            layers.append(layer_norm(module.path, module_file(files, weights), width))
        elif module.kind == "Normalize":
            decode_file(config, files.get(config, b"{}"), OnVector)
            layers.append(normalize)
        elif module.kind != "Dropout":  # which acts only in training
            raise ValueError(
                f"{MODULES} lists the module {module.kind!r:.100}, and only Dense, LayerNorm, Normalize and Dropout "
                "are run after pooling"
            )
    return layers, width
