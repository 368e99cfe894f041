"""Weighted mixes: several adapters' updates, each times its weight, as one adapter of their summed ranks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from loramux.base_model.loader.checkpoint import Checkpoint
from loramux.base_model.specs.linear import EMBEDDING, HEAD
from loramux.base_model.specs.vision import TOWER
from loramux.lora import embedding_head as e
from loramux.lora.adapter import Adapter, AdapterRejected, LinearUpdate, Pair, distinct
from loramux.lora.peft.config import MAX_SCALE
from loramux.lora.peft.reader import build_adapter, replacements
from loramux.lora.peft.saved import SavedAdapter
from loramux.lora.peft.tower import tower_pair
from loramux.lora.peft.vocabulary import pair_tensors


def mix_adapters(parts: Sequence[tuple[SavedAdapter, float]], checkpoint: Checkpoint, max_rank: int) -> Adapter:
    weights = [weight for _, weight in parts]
    adapters = [_summable(saved, checkpoint, place) for place, (saved, _) in enumerate(parts, 1)]
    mixed = {}
    for spec in checkpoint.linear_specs:
        nothing = LinearUpdate((None,) * len(spec.slices))
        updates = [adapter.updates.get(spec.index, nothing) for adapter in adapters]
        pairs = tuple(
            _join(name, [update.pairs[n] for update in updates], weights, max_rank)
            for n, (name, _) in enumerate(spec.slices)
        )
        if any(pairs):
            mixed[spec.index] = LinearUpdate(pairs, bias=_sum([update.bias for update in updates], weights))
    extras: dict[str, Tensor] = {}
    tower = {name for saved, _ in parts for name in saved.pairs if name.startswith(TOWER)}
    for name in (EMBEDDING, HEAD, *sorted(tower)):
        if pair := _join(name, [saved.pairs.get(name) for saved, _ in parts], weights, max_rank):
            extras |= (tower_pair if name in tower else pair_tensors)(name, pair)
    for name in (e.HEAD_BIAS, *(f"{module}:bias" for module in tower)):
        if (bias := _sum([adapter.extras.get(name) for adapter in adapters], weights)) is not None:
            extras[name] = bias
    return Adapter(mixed, extras)


def _summable(saved: SavedAdapter, checkpoint: Checkpoint, place: int) -> Adapter:
    adapter = build_adapter(saved, checkpoint, outline=saved.config.use_dora)  # spare the gains of one to be refused
    if kinds := replacements(saved, adapter) + ["aLoRA"] * bool(saved.config.alora_invocation_tokens):
        raise AdapterRejected(
            f"Adapter {place} of the mix uses {' and '.join(kinds)}, which cannot be weighted or summed. "
            "Request it by itself, with no weight."
        )
    return adapter


def _join(name: str, pairs: list[Pair | None], weights: list[float], max_rank: int) -> Pair | None:
    """The largest scale becomes the joined pair's, so folding the others into A can never overflow it."""
    scaled = [(pair, pair.scale * weight) for pair, weight in zip(pairs, weights, strict=True) if pair]
    if not scaled:
        return None
    if (rank := sum(pair.rank for pair, _ in scaled)) > max_rank:
        raise AdapterRejected(
            f"The ranks of the mix add up to {rank} on {name}, above this server's limit of {max_rank}. "
            "Mix fewer adapters, or raise --max-rank."
        )
    if not all(abs(scale) <= MAX_SCALE for _, scale in scaled):
        raise AdapterRejected(f"A weight of the mix makes a scale larger than {MAX_SCALE:g}. Use a smaller weight.")
    top = max((scale for _, scale in scaled), key=abs)
    lead = scaled[0][0].a.shape[:-2]
    a = _concatenate([distinct(pair.a).float() * (scale / top if top else 0.0) for pair, scale in scaled], -2, lead)
    return Pair(a, _concatenate([distinct(pair.b) for pair, _ in scaled], -1, lead), top)


def _concatenate(factors: list[Tensor], dim: int, lead: torch.Size) -> Tensor:
    """`lead` is the experts' dimension, if any. The result is common to all experts if each factor is."""
    most = max(factor.shape[:-2] for factor in factors)
    return torch.cat([factor.expand(*most, -1, -1) for factor in factors], dim).expand(*lead, -1, -1)


def _sum(vectors: list[Tensor | None], weights: list[float]) -> Tensor | None:
    scaled = [vector * weight for vector, weight in zip(vectors, weights, strict=True) if vector is not None]
    return torch.stack(scaled).sum(0) if scaled else None
