"""The tensors that an adapter may hold for each module of a base, and the checks of a file against that."""

import torch

from loramux.base_model.config import ModelConfig
from loramux.base_model.loader.checkpoint import Checkpoint
from loramux.base_model.specs.linear import EMBEDDING, HEAD, LinearSpec, of_expert
from loramux.base_model.specs.vision import TABLES
from loramux.lora.adapter import AdapterRejected, quote
from loramux.lora.peft.config import AdapterConfig, wrong_base
from loramux.lora.peft.experts import stack_names
from loramux.lora.peft.files import CONFIG
from loramux.lora.peft.keys import WHOLE, Role, SavedModule, Shapes

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
SAME_RUN = f"{CONFIG} and the weights must come from the same save_pretrained call."


class _Misfit(Exception):
    """A tensor has no place in the base, or another shape there."""


def factors(name: str) -> tuple[Role, Role]:
    return (Role.EMBEDDING_A, Role.EMBEDDING_B) if name in (EMBEDDING, *TABLES) else (Role.A, Role.B)


def expected_shapes(checkpoint: Checkpoint) -> dict[str, Shapes]:
    hidden = checkpoint.config.hidden
    tokens: Shapes = {Role.TOKENS: ("tokens", hidden)}
    linears = {HEAD: linear_shapes("vocabulary", hidden, checkpoint.config.head_bias) | tokens}
    norms = {checkpoint.config.family.final_norm: hidden} if checkpoint.config.impl == "native" else {}
    experts: dict[str, Shapes] = {}
    for spec in checkpoint.linear_specs:
        if spec.experts:
            experts |= _expert_shapes(spec)
            continue
        linears |= {part.module: linear_shapes(part.width, spec.inputs, spec.has_bias) for part in spec.slices}
        if spec.fused_module:
            linears[spec.fused_module] = linear_shapes(spec.outputs, spec.inputs, spec.has_bias)
        if spec.norm:
            norms[spec.norm] = spec.inputs
        norms |= dict(spec.output_norms + spec.other_norms)
    vectors: dict[str, Shapes] = {name: dict.fromkeys(WHOLE, (size,)) for name, size in norms.items()}
    embedding = embedding_shapes("vocabulary", hidden) | tokens | {Role.MAGNITUDE: (hidden,)}
    return vectors | linears | {EMBEDDING: embedding} | experts


def linear_shapes(outputs: int | str, inputs: int, has_bias: bool) -> Shapes:
    pair: Shapes = {Role.A: ("rank", inputs), Role.B: (outputs, "rank")}
    vectors = [Role.B_BIAS, Role.MAGNITUDE] + [Role.BIAS] * has_bias
    return pair | dict.fromkeys(WHOLE, (outputs, inputs)) | dict.fromkeys(vectors, (outputs,))


def embedding_shapes(rows: int | str, hidden: int) -> Shapes:
    pair: Shapes = {Role.EMBEDDING_A: ("rank", rows), Role.EMBEDDING_B: (hidden, "rank")}
    return pair | dict.fromkeys(WHOLE, (rows, hidden))


def _expert_shapes(spec: LinearSpec) -> dict[str, Shapes]:
    stacked: Shapes = {Role.A: ("rank", "inputs"), Role.B: ("outputs", "rank")}  # `unstack` checks these sizes
    shapes = dict.fromkeys(stack_names(spec), stacked)
    for module, width in spec.slices:
        single: Shapes = {Role.A: ("rank", spec.inputs), Role.B: (width, "rank")}
        shapes |= {of_expert(module, expert): single for expert in range(spec.experts)}
    return shapes


def check_fit(
    modules: dict[str, SavedModule], expected: dict[str, Shapes], config: AdapterConfig, base: ModelConfig
) -> dict[str, dict[str, int]]:
    """Returns the sizes that the adapter chose for each module.

    Another base shows in the whole file: nothing fits, several modules have other shapes, or the layers go on.
    """
    sizes, absent, misshapen = {}, {}, []
    for name, module in modules.items():
        if name not in expected:
            absent[name] = f"it changes {quote(module.path)}, which this model does not have"
            continue
        if Role.A in module.tensors and name.rpartition(".")[2] in base.family.unadapted:
            raise AdapterRejected(
                f"The adapter has a pair on {quote(module.path)}, and PEFT refuses to load LoRA there on a "
                f"{base.model_type} model: Mamba's training kernel reads that weight without calling its module. "
                "Train the adapter with that module in exclude_modules."
            )
        try:
            sizes[name] = _check_shapes(module, expected[name])
        except _Misfit as misfit:
            misshapen.append(str(misfit))
    if not (misfits := [*misshapen, *absent.values()]):
        return sizes
    next_layer = f"model.layers.{base.layers + base.draft_layers}."
    deeper = [evidence for name, evidence in absent.items() if name.startswith(next_layer)]
    if not sizes or len(misshapen) > 1 or deeper:
        raise wrong_base(config, (misshapen or deeper or misfits)[0])
    raise AdapterRejected(
        f"{len(sizes)} of the adapter's {len(modules)} modules fit this model, but {misfits[0]}. Remove the tensors "
        "that do not fit if they play no part in generating text, or save the adapter again with "
        "PeftModel.save_pretrained."
    )


def _check_shapes(module: SavedModule, expected: Shapes) -> dict[str, int]:
    chosen: dict[str, int] = {}
    for role, tensor in module.tensors.items():
        key = module.keys[role]
        if role is Role.BIAS and role not in expected:
            raise _Misfit(f"it replaces {quote(key)}, and this model has no such bias")
        if role not in expected:
            raise AdapterRejected(
                f"{quote(key)} is not a tensor that can be served on {quote(module.path)}. Train the adapter "
                "with projections, embed_tokens and lm_head in target_modules, and norms in modules_to_save."
            )
        if tensor.numel() == 0:
            raise AdapterRejected(
                f"{quote(key)} is empty, as happens when DeepSpeed ZeRO-3 or FSDP saves without gathering the "
                "parameters. Gather them (stage3_gather_16bit_weights_on_model_save), and save the adapter again."
            )
        if tensor.dtype not in FLOATS:
            raise AdapterRejected(
                f"{quote(key)} is stored as {tensor.dtype}. Save the adapter in float32, bfloat16 or float16."
            )
        shape = expected[role]
        sizes = list(zip(shape, tensor.shape, strict=False))
        if tensor.ndim != len(shape) or any(isinstance(size, int) and size != n for size, n in sizes):
            needed = ", ".join(map(str, shape))
            raise _Misfit(f"{quote(key)} is {quote(list(tensor.shape))}, and this model needs [{needed}]")
        for size, n in sizes:
            if isinstance(size, str) and chosen.setdefault(size, n) != n:
                raise AdapterRejected(
                    f"The tensors of {quote(module.path)} disagree on its {size}: {chosen[size]} and {n}. "
                    "Save the adapter again with PeftModel.save_pretrained."
                )
    return chosen


def check_complete(modules: dict[str, SavedModule], config: AdapterConfig, expected: dict[str, Shapes]) -> None:
    """PEFT would fill a missing tensor with its initial values, and skip one that the config does not call for."""
    for name, module in modules.items():
        held = module.tensors.keys()
        if held.isdisjoint((*factors(name), Role.MAGNITUDE, Role.B_BIAS)):
            continue
        for role in factors(name):
            if role not in held:
                raise AdapterRejected(
                    f"{quote(module.path)} lacks its {role.value}. Save the adapter again with "
                    "PeftModel.save_pretrained."
                )
        for role, flag in ((Role.MAGNITUDE, "use_dora"), (Role.B_BIAS, "lora_bias")):
            if (role in held) != getattr(config, flag):
                state, has = ("false", "a") if role in held else ("true", "no")
                raise AdapterRejected(f"{flag} is {state}, but {quote(module.path)} has {has} {role.value}. {SAME_RUN}")
    if copied := tuple(f".{target}" for target in config.modules_to_save):
        for name, shapes in expected.items():
            whole = name in (EMBEDDING, HEAD) or Role.A not in shapes
            missing = name not in modules or Role.WEIGHT not in modules[name].tensors
            if whole and missing and f".{name}".endswith(copied):
                raise AdapterRejected(
                    f"modules_to_save names {name}, but the weights hold no copy of it. {SAME_RUN} "
                    "If the copy was removed on purpose, remove it from modules_to_save too."
                )
