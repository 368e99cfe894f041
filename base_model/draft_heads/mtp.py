"""The multi-token prediction (MTP) layer that DeepSeek V3, GLM and Qwen3.5 store beside their own."""

from copy import copy
from dataclasses import replace

import torch
from torch import Tensor

from loramux.base_model.config import ModelConfig, ModelRejected
from loramux.base_model.decoder import Decoder
from loramux.base_model.draft_heads.head import DraftHead, normed, renamed
from loramux.base_model.layers.base import ForwardBatch, Step
from loramux.base_model.loader.checkpoint import Checkpoint
from loramux.base_model.loader.norms import load_norm
from loramux.base_model.loader.tensor_files import TensorFiles
from loramux.kernels.gemm.dense import DenseGemm, dense_gemm

MTP_TYPES = "deepseek_v3", "glm4_moe", "qwen3_5", "qwen3_next"  # how their names begin
QWEN_NAMES = {  # its parts, as DeepSeek and GLM name them within their layer
    "mtp.layers.0.": "",
    "mtp.pre_fc_norm_embedding.": "enorm.",
    "mtp.pre_fc_norm_hidden.": "hnorm.",
    "mtp.fc.": "eh_proj.",
    "mtp.norm.": "shared_head.norm.",
}


class MtpHead(DraftHead):
    """One more decoder layer, on a projection of both inputs. It shares the base's embedding and LM head."""

    def __init__(self, base: Checkpoint, decoder: Decoder, lm_head: DenseGemm, fp8_cache: bool) -> None:
        hidden, at = base.config.hidden, f"model.layers.{base.config.layers}"
        files, place = _MtpFiles(base, at), (decoder.embedding.dtype, decoder.embedding.device)
        if not (base.config.model_type.startswith(MTP_TYPES) and f"{at}.enorm.weight" in files and decoder.norm):
            raise ModelRejected(
                f"The checkpoint in {base.folder} has no MTP layer of DeepSeek V3's, GLM's or Qwen's. Some quantized "
                "copies leave it out. Give --draft an EAGLE-3 head, or serve without it."
            )
        self.config = _one_layer_more(base.config)
        checkpoint = Checkpoint(base.folder, base.quantize, self.config, files)
        self.layers = decoder.load_layers(checkpoint, fp8_cache, first=len(decoder.layers))
        self.embedding, self.lm_head, self._base_norm = decoder.embedding, lm_head, decoder.norm
        self._projection = dense_gemm(checkpoint.lookup(f"{at}.eh_proj", (hidden, 2 * hidden), *place))
        self._token_norm, self._feature_norm, self._final_norm = (
            load_norm(checkpoint, f"{at}.{name}", *place) for name in ("enorm", "hnorm", "shared_head.norm")
        )

    def features(self, batch: ForwardBatch) -> Tensor:
        return normed(batch.hidden, self._base_norm)

    def forward(self, ids: Tensor, features: Tensor, step: Step) -> Tensor:
        both = torch.cat([normed(self.embed(ids), self._token_norm), normed(features, self._feature_norm)], 1)
        return normed(self.run_layers(torch.zeros_like(features), self._projection(both), step), self._final_norm)


class _MtpFiles(TensorFiles):
    """A base's tensors, with Qwen's head under the names of a layer that follows the others."""

    def __init__(self, base: Checkpoint, at: str) -> None:
        super().__init__(base.folder)
        self._names = {stored: f"{at}.{name}" for stored, name in QWEN_NAMES.items()}

    def our_names(self, stored: list[str]) -> list[str]:
        return [renamed(name, self._names) for name in super().our_names(stored)]


def _one_layer_more(config: ModelConfig) -> ModelConfig:
    """The config of only that layer. It attends to all tokens, and has experts if any layer does."""
    number, stated, experts = config.layers, copy(config.stated), config.experts
    vars(stated)["layer_types"] = ["full_attention"] * (number + 1)
    longer = replace(
        config, windows=(*config.windows, None), experts=experts and experts._replace(layers=(number,)), stated=stated
    )
    return replace(longer, layers=1, describe_layer=lambda *_: config.describe_layer(longer, number))
