"""Turns an opened PEFT folder into the one form that the backends apply. Every tensor is used, or it is refused."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch import Tensor

from loramux.base_model.loader.checkpoint import Checkpoint
from loramux.base_model.specs.linear import EMBEDDING, HEAD, LinearSpec
from loramux.base_model.specs.vision import TOWER
from loramux.kernels.host import processors
from loramux.lora import embedding_head as e
from loramux.lora.adapter import Adapter, AdapterRejected, LinearUpdate, Pair, quote
from loramux.lora.peft.base_rows import base_rows
from loramux.lora.peft.bias import added_bias
from loramux.lora.peft.dora import dora_gain
from loramux.lora.peft.experts import expert_pairs
from loramux.lora.peft.keys import WHOLE, Role
from loramux.lora.peft.saved import SavedAdapter
from loramux.lora.peft.tower import read_tower
from loramux.lora.peft.vocabulary import read_embedding_and_head
from loramux.lora.threads import Map, in_turn

# DoRA reads the whole base. All adapters share these threads, which leave most cores to the API and the engine.
_DORA_THREADS = ThreadPoolExecutor(min(8, max(1, processors() // 4)), "dora", torch.init_num_threads)


def build_adapter(
    saved: SavedAdapter,
    checkpoint: Checkpoint,
    outline: bool = False,
    resident_norms: bool = False,
    each: Map = in_turn,
) -> Adapter:
    """With `outline`, gains and biases have only the right shapes, which takes none of the base's projections.

    With `resident_norms`, DoRA is left unfinished on linear layers that have a GEMM of their own. A gain is then still
    the magnitude, and a bias lacks its term of minus the gain times the base's bias.
    """
    read = partial(_linear_update, saved, checkpoint, outline=outline, resident_norms=resident_norms)
    slow = saved.config.use_dora and not (outline or resident_norms)
    updates = _DORA_THREADS.map(read, checkpoint.linear_specs) if slow else each(read, checkpoint.linear_specs)
    changed = {index: update for index, update in enumerate(updates) if update}
    tower = read_tower(saved.modules, saved.pairs, checkpoint, outline)
    adapter = Adapter(changed, read_embedding_and_head(saved, checkpoint, outline) | tower)
    if saved.config.alora_invocation_tokens:
        _check_alora(saved, adapter, checkpoint.linear_specs)
    return adapter


def replacements(saved: SavedAdapter, adapter: Adapter) -> list[str]:
    """The kinds of change that take the place of the base's own values, rather than add to them."""
    present = {
        "DoRA": any(Role.MAGNITUDE in module.tensors for module in saved.modules.values()),
        "trained or added tokens": not adapter.extras.keys().isdisjoint((e.VOCABULARY, e.EMBED_IDS, e.HEAD_IDS)),
        "replaced norms": e.NORM in adapter.extras
        or any(update.norm is not None for update in adapter.updates.values()),
        "replaced weights of the vision tower": any(name.endswith(":weight") for name in adapter.extras),
        "a classifier's head": not saved.has_lm_head,
        "trained biases": any(Role.BIAS in module.tensors for module in saved.modules.values()),
    }
    return [kind for kind, found in present.items() if found]


def compared_modules(saved: SavedAdapter, checkpoint: Checkpoint) -> set[str]:
    """The modules of the base whose weights an outline reads."""
    weights = {name: saved.tensor(name, *WHOLE) for name in saved.modules if not name.startswith(TOWER)}
    names = {name for name, weight in weights.items() if weight is not None and weight.ndim == 2}
    if saved.tensor(HEAD, Role.BIAS) is not None:
        names.add(HEAD)
    if checkpoint.config.tied and HEAD in names:
        names.add(EMBEDDING)
    return names.union(
        part.module for spec in checkpoint.linear_specs if spec.fused_module in names for part in spec.slices
    )


def _check_alora(saved: SavedAdapter, adapter: Adapter, specs: list[LinearSpec]) -> None:
    if any(name.startswith(TOWER) for name in saved.modules):
        raise AdapterRejected(
            "An aLoRA adapter acts from its invocation tokens on, and the vision tower, which this one changes, has "
            "no tokens to find them in. Train it on the language model only."
        )
    if kinds := replacements(saved, adapter) + ["LoRA on the embedding"] * (EMBEDDING in saved.pairs):
        raise AdapterRejected(
            f"An aLoRA adapter leaves the prompt before its invocation tokens to the base, but this one also has "
            f"{' and '.join(kinds)}, which would act there too. Train it with LoRA on projections and lm_head only."
        )
    if absorbed := [specs[index].slices[0].module for index in adapter.updates if specs[index].kind == "absorbed"]:
        raise AdapterRejected(
            f"An aLoRA adapter leaves earlier tokens the base's keys and values, but this one changes {absorbed[0]}, "
            "which latent attention applies to all of a sequence's tokens at once. Train it without that module."
        )
    if (token := max(saved.config.alora_invocation_tokens)) >= saved.vocab_size:
        raise AdapterRejected(
            f"alora_invocation_tokens holds {token}, and the vocabulary has only {saved.vocab_size} tokens, so the "
            "adapter would never act. Serve it on the base that it was trained on."
        )


def _slices(saved: SavedAdapter, spec: LinearSpec) -> list[tuple[dict[Role, Tensor], Pair | None]]:
    """Each slice's tensors and pair. A fused module's are cut by rows, and share its A."""
    if spec.fused_module not in saved.modules:
        return [
            (saved.modules[name].tensors if name in saved.modules else {}, saved.pairs.get(name))
            for name, _ in spec.slices
        ]
    assert spec.fused_module
    if split := [name for name, _ in spec.slices if name in saved.modules]:
        raise AdapterRejected(
            f"The adapter changes both {spec.fused_module} and {split[0]}, and no model has both. "
            "Save each adapter by itself, with PeftModel.save_pretrained."
        )
    fused, pair = saved.modules[spec.fused_module].tensors, saved.pairs.get(spec.fused_module)
    cut = {role: tensor.split_with_sizes(spec.widths) for role, tensor in fused.items() if role is not Role.A}
    return [
        ({role: parts[n] for role, parts in cut.items()}, pair and Pair(pair.a, cut[Role.B][n], pair.scale))
        for n in range(len(spec.slices))
    ]


def _linear_update(
    saved: SavedAdapter, checkpoint: Checkpoint, spec: LinearSpec, outline: bool, resident_norms: bool
) -> LinearUpdate | None:
    if spec.experts:
        stacked = expert_pairs(saved.pairs, spec, outline)
        return LinearUpdate(stacked) if any(stacked) else None
    slices = _slices(saved, spec)
    pairs = tuple(pair for _, pair in slices)
    roles = {role for tensors, _ in slices for role in tensors}
    for (name, _), (tensors, _) in zip(spec.slices, slices, strict=True):
        if (weight := tensors.get(Role.WEIGHT, tensors.get(Role.UNDERLYING))) is not None:
            _check_unchanged(checkpoint, name, weight)
    gain = bias = None
    if Role.MAGNITUDE in roles:
        gain = torch.ones(spec.outputs)
    if roles & {Role.BIAS, Role.B_BIAS} or (gain is not None and spec.has_bias):
        bias = torch.zeros(spec.outputs)
    if not outline and (gain is not None or bias is not None):
        _fill(checkpoint, spec, slices, gain, bias, resident_norms and spec.has_own_gemm)
    norm = _norm_vector(saved, checkpoint, spec, outline)
    return LinearUpdate(pairs, gain, bias, norm) if any(pairs) or bias is not None or norm is not None else None


def _norm_vector(saved: SavedAdapter, checkpoint: Checkpoint, spec: LinearSpec, outline: bool) -> Tensor | None:
    """All of the linear layer's norms, if the adapter replaces any."""
    own = [saved.tensor(name, *WHOLE) if name else None for name, _ in spec.norms]
    if all(weight is None for weight in own):
        return None
    parts = []
    for (name, width), weight in zip(spec.norms, own, strict=True):
        if weight is None:
            weight = checkpoint.tensor(f"{name}.weight") if name and not outline else torch.zeros(width)
        parts.append(weight.float() + checkpoint.config.family.offset_of(name or ""))
    return torch.cat(parts)


def _fill(
    checkpoint: Checkpoint,
    spec: LinearSpec,
    slices: list[tuple[dict[Role, Tensor], Pair | None]],
    gain: Tensor | None,
    bias: Tensor | None,
    unfinished: bool,
) -> None:
    start = 0
    for (name, width), (tensors, pair) in zip(spec.slices, slices, strict=True):
        rows = slice(start, start := start + width)
        on_base_bias = None
        if gain is not None and pair:
            if unfinished:
                gain[rows], on_base_bias = tensors[Role.MAGNITUDE], torch.zeros(width)
            else:
                gain[rows] = on_base_bias = dora_gain(name, tensors[Role.MAGNITUDE], pair, base_rows(checkpoint, name))
        if bias is not None:
            base = checkpoint.tensor(f"{name}.bias").float() if spec.has_bias else torch.zeros(width)
            bias[rows] = added_bias(tensors, pair, base, on_base_bias)


def _check_unchanged(checkpoint: Checkpoint, name: str, weight: Tensor) -> None:
    # A quantized base cannot be compared.
    if checkpoint.is_quantized(name) or not checkpoint.tensor(f"{name}.weight").to(weight.dtype).equal(weight):
        raise AdapterRejected(
            f"The adapter replaces the whole weight of {quote(name)}, and a projection can only take a low-rank "
            "update. Move that module from modules_to_save to target_modules and train again, or merge the adapter "
            "into its base with merge_and_unload() and serve the result as a base model."
        )
