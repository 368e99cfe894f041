"""Builds transformers' model with no weights, and finds the modules whose work is ours."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from loramux.base_model.specs.layers import MlpSpec
from loramux.base_model.specs.linear import UNNUMBERED, LinearSpec, Slice
from loramux.base_model.transformers_backend.refusals import LAYERS_IN_HEAD, NO_INTERFACE, Unreproducible
from loramux.base_model.transformers_backend.spec import GATE_UP, QKV, WIDTH_STEP, ModuleNames, TransformersSpec

Part = Literal["embedding", "head", "linear", "experts", "router", "fixed"]


def build_skeleton(config: Any, dtype: torch.dtype) -> Any:
    """On the meta device. The implementations are named here, as config.json could name ones to download."""
    model_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    if not model_class._can_set_attn_implementation():
        raise Unreproducible(NO_INTERFACE)
    own = {"attn_implementation": "eager", "experts_implementation": "eager", "trust_remote_code": False}
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(deepcopy(config), dtype=dtype, **own)
    if any(isinstance(module, nn.Conv1d) for module in model.modules()):
        raise Unreproducible("it has convolutions along its input, whose state is not kept")
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if not (isinstance(embedding, nn.Embedding) and isinstance(head, nn.Linear)):
        raise Unreproducible("it does not have one table of embeddings and one linear layer as its head")
    if embedding.weight.shape != head.weight.shape:
        raise Unreproducible(f"its embedding is {list(embedding.weight.shape)} and its head {list(head.weight.shape)}")
    if any(path.endswith(".bias") for path in model.all_tied_weights_keys):
        raise Unreproducible(LAYERS_IN_HEAD)
    return model.eval().requires_grad_(False)


def parts(model: Any) -> Iterator[tuple[str, Any, Part]]:
    """Each module that has weights of its own, with its path and what it is to us."""
    modules = dict(model.named_modules())
    ends: dict[nn.Module, Part] = {model.get_input_embeddings(): "embedding", model.get_output_embeddings(): "head"}
    for path, module in modules.items():
        if not (own := dict(module.named_parameters(recurse=False))):
            continue
        if module in ends:
            yield path, module, ends[module]
        elif isinstance(module, nn.Linear | Conv1D):
            yield path, module, "linear"
        elif path.endswith(".experts") or any(weight.ndim == 3 and min(weight.shape) > 1 for weight in own.values()):
            yield path, module, "experts"
        elif "weight" in own and own["weight"].ndim == 2 and _beside_experts(model, path):
            yield path, module, "router"
        else:
            yield path, module, "fixed"


def _beside_experts(model: Any, path: str) -> bool:
    return hasattr(model.get_submodule(path.rpartition(".")[0]), "experts")


def describe_model(model: Any) -> TransformersSpec:
    found = list(parts(model))
    paths = {part: path for path, _, part in found}
    names = ModuleNames(model.base_model_prefix, paths["embedding"], paths["head"])
    linears: list[LinearSpec] = []
    for path, module, part in found:
        if part == "experts":
            linears += _expert_specs(path, names.of(path), module)
        elif part in ("linear", "router"):
            linears.append(_linear_spec(path, names.of(path), module, _beside_experts(model, path)))
    transposed = frozenset(names.of(path) for path, module, _ in found if isinstance(module, Conv1D))
    fixed = frozenset(names.of(path) for path, _, part in found if part == "fixed")
    tables = tuple(path for path, module, part in found if part == "fixed" and _is_token_table(module, model.config))
    return TransformersSpec(names, _merged(linears), transposed, fixed, tables)


def _merged(linears: list[LinearSpec]) -> tuple[LinearSpec, ...]:
    """With one in place of the siblings whose names say that they take the same input."""
    by_name = {each.slices[0].module: each for each in linears}
    for first, *others in (QKV, GATE_UP):
        for parent in [name.removesuffix(first) for name in by_name if name.endswith(f".{first}")]:
            group = [by_name[name] for each in (first, *others) if (name := parent + each) in by_name]
            alike = len({(each.inputs, each.has_bias) for each in group}) == 1
            if alike and len(group) > len(others) and not any(each.unquantized or each.experts for each in group):
                slices = tuple(each.slices[0] for each in group)
                by_name[parent + first] = replace(group[0], kind="qkv", slices=slices)
                for each in others:
                    del by_name[parent + each]
    return tuple(by_name.values())


def _is_token_table(module: nn.Module, config: Any) -> bool:
    """Any embedding counts, but for one that has a row for each position, perhaps after two spare ones as OPT's has."""
    positions = getattr(config, "max_position_embeddings", 0)
    by_position = {positions, positions + 2} - {config.vocab_size}
    return isinstance(module, nn.Embedding) and module.num_embeddings not in by_position


def _linear_spec(path: str, name: str, module: Any, routes: bool) -> LinearSpec:
    if module.weight.ndim != 2:
        raise Unreproducible(f"{path} is a {type(module).__name__}, which is not a plain linear layer")
    outputs, inputs = module.weight.T.shape if isinstance(module, Conv1D) else module.weight.shape
    slices, has_bias = (Slice(name, outputs),), getattr(module, "bias", None) is not None
    spared = routes or outputs % WIDTH_STEP or inputs % WIDTH_STEP
    kind = "down" if inputs > outputs else "out"  # which only chooses the LoRA kernels' tuning
    return LinearSpec(UNNUMBERED, kind, inputs, slices, has_bias, unquantized=slices if spared else ())


def _expert_specs(path: str, name: str, module: nn.Module) -> list[LinearSpec]:
    match {key: tuple(weight.shape) for key, weight in module.named_parameters()}:
        case {"gate_up_proj": (count, both, hidden), "down_proj": down, **others} if (
            not others and down == (count, hidden, both // 2) and name.endswith(".experts")
        ):
            return MlpSpec(name, hidden, both // 2).linear_specs(count)
    raise Unreproducible(f"{path} stacks its weights otherwise than as gated experts with no bias")
