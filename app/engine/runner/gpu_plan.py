"""A GPU's memory plan."""

import torch

from loramux.app.common.messages import EngineSettings
from loramux.app.engine.runner.gpu_memory import GpuMemory
from loramux.app.engine.runner.memory import ADAPTER_SHARE, MIB, Least, MemoryPlan
from loramux.base_model.config import ModelRejected
from loramux.base_model.decoder import Decoder
from loramux.base_model.layers.attention_backend import workspace_bytes
from loramux.kernels.lora.table import MAX_SLICES

FIXED_RESERVE = 1664 * MIB  # the libraries' workspaces, graphs, and kernels that load later
CONTEXT = 768 * MIB  # an allowance for what CUDA itself takes in each process


class GpuPlan(MemoryPlan):
    """Takes what an upper estimate of the working memory leaves."""

    def __init__(
        self, settings: EngineSettings, decoder: Decoder, least: Least, memory: GpuMemory, for_images: int
    ) -> None:
        super().__init__(settings, decoder, least)
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        if settings.sharers > 1:  # they start together, so what is free now may be another's
            free = min(free, total // settings.sharers - torch.cuda.memory_reserved() - CONTEXT)
        free -= _working_memory(settings, decoder) + for_images
        share = int(min(free * ADAPTER_SHARE, free - (settings.kv_memory or 0))) // MIB * MIB
        adapters = settings.adapter_memory or share
        kv = settings.kv_memory or min(free - adapters, self._useful)
        if min(adapters, kv) <= 0 or adapters + kv > free:
            raise ModelRejected(
                f"The weights leave {max(free, 0) // MIB} MiB of the GPU for adapters and the KV cache, too little. "
                "Lower --adapter-memory, --kv-memory or --max-step-tokens, or use --quantize fp8."
            )
        self.most = self._divide(adapters, kv, block_pages=0)


def _working_memory(settings: EngineSettings, decoder: Decoder) -> int:
    """An upper estimate: activations twice, for the graphs and for larger steps; the adapters' scratch; sampling."""
    config = decoder.config
    widest = max(2 * config.intermediate, *(spec.outputs for spec in decoder.linear_specs))
    activations = 2 * (4 * widest + 24 * config.hidden)
    rope_width = sum(each.dim for each in {layer.rope for layer in decoder.layers} if each)
    if experts := config.experts:  # each visit's two products with their deltas, and each token's logits and places
        activations += 2 * (experts.top * (12 * experts.width + 6 * config.hidden) + 16 * experts.number)
        activations += 16 * experts.shared_width
        activations += 2 * config.layers * experts.top * settings.enable_return_routed_experts  # on their way out
    return (
        FIXED_RESERVE
        + workspace_bytes(settings.max_running)
        + (settings.max_context or config.max_positions) * rope_width * 4
        + settings.max_step_tokens * (activations + 8 * MAX_SLICES * settings.max_rank)
        + settings.max_running * config.vocab_size * 32
    )
