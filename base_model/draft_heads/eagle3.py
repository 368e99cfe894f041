"""EAGLE-3 heads, as their authors and SpecForge save them, and as the `speculators` package does."""

import pickle
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from loramux.base_model.config import ModelConfig, ModelRejected
from loramux.base_model.decoder import Decoder
from loramux.base_model.draft_heads.head import DraftHead, normed, renamed
from loramux.base_model.layers.base import ForwardBatch, MixerLayer, Step
from loramux.base_model.layers.eagle3 import EagleAttentionSpec
from loramux.base_model.loader.checkpoint import Checkpoint
from loramux.base_model.loader.config_json import read_config_json
from loramux.base_model.loader.download import PICKLED_HEAD
from loramux.base_model.loader.hf_config import read_config
from loramux.base_model.loader.norms import load_norm
from loramux.base_model.loader.tensor_files import TensorFiles
from loramux.base_model.models.llama import standard_attention, standard_layer, standard_mlp
from loramux.base_model.specs.layers import LayerSpec
from loramux.base_model.specs.linear import EMBEDDING, FINAL_NORM, HEAD
from loramux.kernels.gemm.dense import dense_gemm
from loramux.kernels.operands import Norm

FIRST = "model.layers.0"
LAYER_TYPES = "llama", "qwen3"
CURE = "Give --draft an EAGLE-3 head that was trained for this model."


class _SpecForge(msgspec.Struct):
    eagle_aux_hidden_state_layer_ids: list[int] | None = None  # layers whose outputs it reads


class _Options(msgspec.Struct):
    """What a head's config.json says beside its layers' sizes."""

    draft_vocab_size: int
    speculators_model_type: str = "eagle3"
    transformer_layer_config: dict[str, Any] | None = None  # those sizes, unless they are at the top
    eagle_aux_hidden_state_layer_ids: list[int] | None = None  # layers whose inputs it reads
    eagle_config: _SpecForge = msgspec.field(default_factory=_SpecForge)
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False

    def tapped(self, layers: int) -> list[int]:
        outputs = self.eagle_config.eagle_aux_hidden_state_layer_ids or ()
        return self.eagle_aux_hidden_state_layer_ids or [n + 1 for n in outputs] or [2, layers // 2, layers - 3]


class Eagle3Head(DraftHead):
    """Reads the base at a few depths. Its first attention takes the token and the features side by side."""

    def __init__(self, folder: Path, decoder: Decoder, fp8_cache: bool) -> None:
        base, place = decoder.config, (decoder.embedding.dtype, decoder.embedding.device)
        (options, config), hidden = _read(folder, base), base.hidden
        checkpoint, tapped = Checkpoint(folder, None, config, _HeadFiles(folder)), options.tapped(base.layers)
        self.config, self._options, self._read_from = config, options, [_tap(decoder, layer) for layer in tapped]
        self.taps = tuple(tap for tap in self._read_from if tap is not None)
        self.layers = decoder.load_layers(checkpoint, fp8_cache, first=len(decoder.layers))

        def norm(module: str, width: int = hidden) -> Norm:
            return load_norm(checkpoint, module, *place, width)

        self._token_norm, self._feature_norm = norm(f"{FIRST}.input_layernorm"), norm(f"{FIRST}.hidden_norm")
        self._final_norm = norm(FINAL_NORM)
        self._joint_norm = norm("input_norm", len(tapped) * hidden) if options.norm_before_fc else None
        self._tap_norms = [norm(f"fc_norm.{n}") for n in range(len(tapped))] if options.fc_norm else None
        self._projection = dense_gemm(checkpoint.lookup("fc", (hidden, len(tapped) * hidden), *place))
        self.lm_head = dense_gemm(checkpoint.lookup(HEAD, (options.draft_vocab_size, hidden), *place))
        self.embedding = decoder.embedding
        if f"{EMBEDDING}.weight" in checkpoint:  # usually a copy of the base's
            own = checkpoint.table(EMBEDDING, *place)
            self.embedding = self.embedding if own.equal(self.embedding) else own
        if "d2t" in checkpoint or options.draft_vocab_size != config.vocab_size:
            self.vocabulary = _vocabulary(checkpoint, options.draft_vocab_size, base.vocab_size).to(place[1])
        if unread := [name for name in checkpoint.unread() if name != "t2d" and not name.startswith("verifier_")]:
            raise ModelRejected(f"The head in {folder} has tensors that EAGLE-3 has no place for: {unread[0]}. {CURE}")

    def features(self, batch: ForwardBatch) -> Tensor:
        read = [batch.hidden if tap is None else batch.tapped(tap) for tap in self._read_from]
        joined = torch.cat(list(map(normed, read, self._tap_norms)) if self._tap_norms else read, 1)
        return self._projection(normed(joined, self._joint_norm) if self._joint_norm else joined)

    def forward(self, ids: Tensor, features: Tensor, step: Step) -> Tensor:
        own = normed(features, self._feature_norm)
        both = torch.cat([normed(self.embed(ids), self._token_norm), own], 1)
        stream = self.run_layers(own if self._options.norm_before_residual else features.clone(), both, step)
        return normed(stream, self._final_norm) if self._options.norm_output else stream

    def logits(self, features: Tensor) -> Tensor:
        return self.lm_head(features if self._options.norm_output else normed(features, self._final_norm))


class _Pickled(dict[str, Tensor]):
    """With the method of a safetensors file."""

    def get_tensor(self, name: str) -> Tensor:
        return self[name]


class _HeadFiles(TensorFiles):
    """The authors' heads call their layer `midlayer`, and are published as pickles, of which only tensors are read."""

    def our_names(self, stored: list[str]) -> list[str]:
        return [renamed(name, {"midlayer.": f"{FIRST}."}) for name in super().our_names(stored)]

    def _open(self, name: str) -> Any:
        if (self.folder / name).exists() or not (path := self.folder / PICKLED_HEAD).exists():
            return super()._open(name)
        try:
            return _Pickled(torch.load(path, map_location="cpu", weights_only=True))
        except (OSError, EOFError, RuntimeError, TypeError, ValueError, pickle.UnpicklingError) as error:
            raise ModelRejected(f"{path} is damaged, or holds more than tensors. Download the head again.") from error


def _read(folder: Path, base: ModelConfig) -> tuple[_Options, ModelConfig]:
    try:
        fields = read_config_json(folder)
        options = msgspec.convert(fields, _Options)
    except (OSError, ValueError) as error:
        raise ModelRejected(f"{folder / 'config.json'} is not that of an EAGLE-3 head: {error}. {CURE}") from error
    if options.speculators_model_type != "eagle3":
        raise ModelRejected(f"The head in {folder} is of the kind {options.speculators_model_type!r}. {CURE}")
    sizes = options.transformer_layer_config or fields
    if (kind := sizes.get("model_type")) not in LAYER_TYPES:
        raise ModelRejected(f"The head in {folder} has layers of {kind!r}. Supported: {', '.join(LAYER_TYPES)}.")
    config = read_config(folder, "native", sizes)
    if config.hidden != base.hidden or config.vocab_size > base.vocab_size:
        raise ModelRejected(
            f"The head in {folder} is for a model of width {config.hidden} with {config.vocab_size} tokens, and this "
            f"one has {base.hidden} and {base.vocab_size}. {CURE}"
        )
    if any(config.windows) or config.short_context:
        raise ModelRejected(
            f"The head in {folder} has a sliding window or LongRoPE. Give --draft one that has neither."
        )
    return options, replace(config, describe_layer=_layer, tied=False)


def _layer(config: ModelConfig, layer: int) -> tuple[LayerSpec, ...]:
    if layer:
        return standard_layer(config, layer)
    return EagleAttentionSpec(**vars(standard_attention(config, 0))), standard_mlp(config, 0)


def _tap(decoder: Decoder, layer: int) -> int | None:
    """The `Layer` that leaves the input of that decoder layer in the residual stream. None is for the last output."""
    config = decoder.config
    if not 0 <= layer <= config.layers:
        raise ModelRejected(f"The head reads layer {layer}, and the model has {config.layers}. {CURE}")
    number = sum(len(config.describe_layer(config, n)) for n in range(layer))
    rescaled = config.family.scales(config.stated).residual != 1 or config.model_type.startswith("gemma4")
    if rescaled or not (layer == config.layers or isinstance(decoder.layers[number], MixerLayer)):
        raise ModelRejected(f"An EAGLE-3 head cannot read the layers of {config.model_type}. Serve it without --draft.")
    return None if layer == config.layers else number


def _vocabulary(checkpoint: Checkpoint, size: int, most: int) -> Tensor:
    """`d2t` has how far each of the head's tokens is from its own place."""
    tokens = checkpoint.fitting("d2t", (size,)).long() + torch.arange(size)
    if tokens.min() < 0 or tokens.max() >= most:
        raise ModelRejected(f"The head in {checkpoint.folder} guesses tokens that the model does not have. {CURE}")
    return tokens
