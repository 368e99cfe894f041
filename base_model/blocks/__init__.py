"""The code that runs each kind of part."""

from collections.abc import Callable
from typing import Any

from loramux.base_model import parts
from loramux.base_model.blocks.attention import load_attention
from loramux.base_model.blocks.block import Block, Loading
from loramux.base_model.blocks.gemma4 import GEMMA4_LOADERS
from loramux.base_model.blocks.latent import LatentBlock
from loramux.base_model.blocks.mlp import load_mlp, load_sparse
from loramux.base_model.blocks.qwen3_5 import QWEN3_5_LOADERS
from loramux.base_model.families.deepseek import LatentAttention

LOADERS: dict[type[parts.Part], Callable[[Any, Loading], Block]] = {
    parts.Attention: load_attention,
    LatentAttention: LatentBlock,
    parts.Mlp: load_mlp,
    parts.Sparse: load_sparse,
    **GEMMA4_LOADERS,
    **QWEN3_5_LOADERS,
}
