"""Divides the memory that the weights leave between adapters and the KV cache."""

import math

import torch

from loramux.app.common.free_memory import free_memory, total_memory
from loramux.app.common.messages import EngineSettings
from loramux.app.engine.kv_cache.budget import Budget, Costs, divide
from loramux.app.engine.span import PAGE_SIZE, window_reach
from loramux.base_model.config import ModelRejected
from loramux.base_model.decoder import Decoder
from loramux.base_model.layers.attention_backend import workspace_bytes
from loramux.base_model.layers.kv_cache import PagedState, RecurrentState
from loramux.kernels.attention.reference import working_bytes
from loramux.kernels.lora.table import MAX_SLICES

MIB = 1 << 20
FIXED_RESERVE = 1664 * MIB  # on a GPU: the libraries' workspaces, graphs, and kernels that load later
CONTEXT = 768 * MIB  # an allowance for what CUDA itself takes in each process
ADAPTER_SHARE = 0.3
CPU_SHARE = 0.15  # of the available memory, for each of the two: the machine is not ours alone


def plan_memory(settings: EngineSettings, decoder: Decoder, for_images: int = 0) -> Budget:
    """`for_images` is the vision tower's working memory."""
    config, device = decoder.config, decoder.embedding.device
    context = settings.max_context or config.max_positions
    costs = layer_costs(decoder, context)
    useful = costs.useful(settings.max_running, context)
    if device.type == "cuda":
        adapter_bytes, kv_bytes = _divide_gpu(settings, decoder, useful, for_images)
    else:
        adapter_bytes, kv_bytes = _divide_cpu(settings, decoder, useful, context, costs)
    return divide(settings, costs, context, adapter_bytes, kv_bytes)


def layer_costs(decoder: Decoder, context: int) -> Costs:
    """Windows get pages of their own only where a sequence can outgrow them."""
    paged = [each for each in decoder.states.values() if isinstance(each, PagedState)]
    window = max((each.window or 0 for each in paged), default=0)
    if window_reach(window) * PAGE_SIZE >= context:
        window = 0
    in_window = sum(each.page_bytes(PAGE_SIZE) for each in paged if window and each.window)
    state = sum(each.slot_bytes for each in decoder.states.values() if isinstance(each, RecurrentState))
    return Costs(sum(each.page_bytes(PAGE_SIZE) for each in paged) - in_window, window, in_window, state)


def _divide_cpu(
    settings: EngineSettings, decoder: Decoder, useful_kv: int, context: int, costs: Costs
) -> tuple[int, int]:
    ranks = settings.tensor_parallel
    share = int(free_memory() * CPU_SHARE / ranks / settings.sharers) // MIB * MIB
    adapters, kv = settings.adapter_memory or share, settings.kv_memory or min(share, useful_kv)
    longest = min(context, kv // (costs.page or costs.window_page) * PAGE_SIZE)
    widest = max(math.prod(each.token) for each in decoder.states.values() if isinstance(each, PagedState))
    attention = working_bytes(longest, widest)
    if ranks * (adapters + kv + attention) > (total := total_memory()):
        raise ModelRejected(
            f"The server may use {total // MIB} MiB of memory, of which attention needs {ranks * attention // MIB} to "
            "work in. Lower --adapter-memory or --kv-memory."
        )
    return adapters, kv


def _divide_gpu(settings: EngineSettings, decoder: Decoder, useful_kv: int, for_images: int) -> tuple[int, int]:
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    if settings.sharers > 1:  # they start together, so what is free now may be another's
        free = min(free, total // settings.sharers - torch.cuda.memory_reserved() - CONTEXT)
    free -= _working_memory(settings, decoder) + for_images
    adapters = settings.adapter_memory or int(min(free * ADAPTER_SHARE, free - (settings.kv_memory or 0))) // MIB * MIB
    kv = settings.kv_memory or min(free - adapters, useful_kv)
    if min(adapters, kv) <= 0 or adapters + kv > free:
        raise ModelRejected(
            f"The weights leave {max(free, 0) // MIB} MiB of the GPU for adapters and the KV cache, too little. "
            "Lower --adapter-memory, --kv-memory or --max-step-tokens, or use --quantize fp8."
        )
    return adapters, kv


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
