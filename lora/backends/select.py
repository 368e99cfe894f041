"""Chooses a LoRA backend by the name that `--lora-backend` gives."""

from torch import Tensor

from loramux.base_model.decoder import Decoder
from loramux.lora.backends.backend import Capacity, LoraBackend
from loramux.lora.backends.torch_backend import TorchBackend
from loramux.lora.backends.torch_embedding_head import TorchEmbeddingHead


def select_backend(name: str, decoder: Decoder, arena: Tensor, capacity: Capacity) -> LoraBackend:
    if name == "torch" or (name == "auto" and arena.is_cpu):
        return TorchBackend(decoder.ops.kernels)
    if name == "flashinfer":  # this and the next need the `cuda` extra
        from loramux.lora.backends.flashinfer_backend import FlashInferBackend

        return FlashInferBackend(decoder, arena)
    from loramux.lora.backends.triton_backend import TritonBackend

    return TritonBackend(arena, capacity, decoder.batch_invariant)


def select_embedding_head(table: Tensor, arena: Tensor) -> TorchEmbeddingHead:
    """By the device alone. `table` is the base's embedding."""
    if arena.is_cpu:
        return TorchEmbeddingHead(table)
    from loramux.lora.backends.triton_embedding_head import TritonEmbeddingHead

    return TritonEmbeddingHead(table, arena)
