"""Which function builds the `Layer` for each kind of `LayerSpec`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from loramux.base_model.layers.attention import load_attention
from loramux.base_model.layers.base import Layer, LoadContext
from loramux.base_model.layers.deepstack import DeepstackLayer
from loramux.base_model.layers.eagle3 import EagleAttentionLayer, EagleAttentionSpec
from loramux.base_model.layers.gemma4 import GEMMA4_LOADERS
from loramux.base_model.layers.latent_moe import load_latent_moe
from loramux.base_model.layers.mamba import MambaLayer
from loramux.base_model.layers.mla import MLALayer
from loramux.base_model.layers.mlp import load_mlp
from loramux.base_model.layers.moe import load_moe
from loramux.base_model.layers.qwen3_5 import QWEN3_5_LOADERS
from loramux.base_model.models.deepseek import MLASpec
from loramux.base_model.models.mamba import MambaSpec
from loramux.base_model.models.nemotron_h import LatentMoESpec
from loramux.base_model.specs.layers import AttentionSpec, LayerSpec, MlpSpec, MoESpec
from loramux.base_model.specs.vision import DeepstackSpec

LOADERS: dict[type[LayerSpec], Callable[[Any, LoadContext], Layer]] = {
    AttentionSpec: load_attention,
    DeepstackSpec: DeepstackLayer,
    EagleAttentionSpec: partial(load_attention, kind=EagleAttentionLayer),
    LatentMoESpec: load_latent_moe,
    MambaSpec: MambaLayer,
    MLASpec: MLALayer,
    MlpSpec: load_mlp,
    MoESpec: load_moe,
    **GEMMA4_LOADERS,
    **QWEN3_5_LOADERS,
}
