"""Reads LoRA on MoE experts, as pairs whose tensors have a leading dimension for the expert.

They are saved in one of two ways. On transformers 4, each expert's projections are modules with ordinary pairs. With
`target_parameters`, one pair holds all experts: A is [experts·rank, inputs] with an expert's rows together, and B is
[outputs, rank·experts] with an expert's columns every so many apart.

Tinker trains one A for all experts' gate, one for their up, and one B for their down, and its export repeats those for
each expert. Such a factor is found by its values, and kept once.
"""

import re
from collections.abc import Sequence

import torch
from torch import Tensor

from loramux.base_model.specs.linear import LinearSpec, of_expert
from loramux.lora.adapter import AdapterRejected, Pair, quote
from loramux.lora.peft.config import MERGE, AdapterConfig, wrong_base
from loramux.lora.peft.files import CONFIG
from loramux.lora.peft.keys import INNER, WHOLE_EXPERTS, Role, SavedModule

LAST_REVERSED = (0, 19, 0)  # up to this PEFT, A took a stacked parameter's outputs, and B its inputs. Not so gpt-oss's


def stack_names(spec: LinearSpec) -> tuple[str, str, str]:
    """Those that a pair on the linear layer's stack may have. The last two do not tell gate-up from down."""
    assert spec.fused_module
    parent = spec.fused_module.rpartition(".")[0]
    return spec.fused_module, parent, f"{parent}.{INNER}"


def unstack(modules: dict[str, SavedModule], specs: list[LinearSpec], config: AdapterConfig) -> dict[str, SavedModule]:
    """Name each pair on a stack by its parameter, and view it as [experts, rank, inputs], [experts, outputs, rank]."""
    named = [(name, spec) for spec in specs if spec.experts for name in stack_names(spec) if name in modules]
    fits = [(name, (spec, ways)) for name, spec in named if (ways := _directions(modules[name], spec, config))]
    if len(fitting := dict(fits)) < len(fits):
        raise AdapterRejected(
            f"This model's experts are square, so the keys do not say which of their two stacks a pair is on. {MERGE}"
        )
    for name, spec in named:
        if name not in fitting:
            a, b = (list(modules[name].tensors[role].shape) for role in (Role.A, Role.B))
            raise wrong_base(
                config,
                f"the pair on {quote(modules[name].path)} is {a} and {b}, which does not fit this model's "
                f"{spec.experts} experts",
            )
    shown = {ways[0] for _, ways in fitting.values() if len(ways) == 1}
    renamed = {name: module for name, module in modules.items() if name not in fitting}
    for name, (spec, ways) in fitting.items():
        module, parameter = modules[name], stack_names(spec)[0]
        if renamed.setdefault(parameter, module) is not module:
            raise AdapterRejected(
                f"The file holds two updates of {parameter}. Save each adapter by itself, with "
                "PeftModel.save_pretrained."
            )
        if name != parameter:  # patterns match the parameter, which the keys leave out
            module.path += f".{parameter.rpartition('.')[2]}"
        if len(ways) > 1:
            ways = list(shown) if len(shown) == 1 else [not spec.interleaved and _written_reversed(config, module)]
        a_stack = module.tensors[Role.A].unflatten(0, (spec.experts, -1))
        b_stack = module.tensors[Role.B].unflatten(1, (-1, spec.experts)).permute(2, 0, 1)
        module.tensors[Role.A], module.tensors[Role.B] = (b_stack.mT, a_stack.mT) if ways[0] else (a_stack, b_stack)
    return renamed


def _directions(module: SavedModule, spec: LinearSpec, config: AdapterConfig) -> list[bool]:
    """Whether the pair is reversed, for each way in which it fits the spec.

    With no gate, the up stack has the shape of the down stack reversed, so only PEFT's version tells them apart.
    """
    a, b = module.tensors[Role.A], module.tensors[Role.B]
    ways = {False: (spec.inputs, spec.outputs), True: (spec.outputs, spec.inputs)}
    if spec.ungated:
        del ways[not _written_reversed(config, module)]
    return [way for way, sizes in ways.items() if (a.shape[1], len(b)) == sizes and len(a) % spec.experts == 0]


def _written_reversed(config: AdapterConfig, module: SavedModule) -> bool:
    """PEFT has written its version since 0.18."""
    if not config.peft_version:
        return True
    if match := re.match(r"(\d{1,9})\.(\d{1,9})\.(\d{1,9})(\.dev)?", config.peft_version):
        version = tuple(int(part) for part in match.groups()[:3])
        if not (match[4] and version == (0, 19, 1)):  # somewhere between the two releases
            return version <= LAST_REVERSED
    raise AdapterRejected(
        f"{quote(module.path)} is square or has a mirror image, and PEFT exchanged the roles of A and B on experts "
        f"after 0.19.0. The peft_version {quote(config.peft_version)} does not say which this is. Set it to 0.19.0 or "
        f"0.19.1 in {CONFIG}."
    )


def refuse_unserved(modules: dict[str, SavedModule]) -> None:
    """Experts take plain pairs only."""
    for name, module in modules.items():
        if ".experts." not in f"{name}." or not (roles := module.tensors.keys() - {Role.A, Role.B}):
            continue
        key = quote(module.keys[min(roles, key=lambda role: role.value)])
        if roles <= {Role.MAGNITUDE, Role.B_BIAS}:
            raise AdapterRejected(
                f"{key} puts DoRA or lora_bias on an expert. PEFT cannot load that on transformers 5, and it is not "
                f"served. {MERGE}"
            )
        raise AdapterRejected(f"{key} {WHOLE_EXPERTS}")


def expert_pairs(pairs: dict[str, Pair], spec: LinearSpec, outline: bool) -> tuple[Pair | None, ...]:
    """One for each slice. Those cut from one stacked parameter share its A."""
    apart = [[pairs.get(of_expert(module, n)) for n in range(spec.experts)] for module, _ in spec.slices]
    if not (whole := pairs.get(spec.fused_module or "")):
        return tuple(_stacked(own, outline) for own in apart)
    if any(map(any, apart)):
        raise AdapterRejected(
            f"The adapter changes both {spec.fused_module} and single experts of it, and no model has both. "
            "Save each adapter by itself, with PeftModel.save_pretrained."
        )
    if spec.interleaved:
        cut = whole.b.unflatten(1, (-1, len(spec.slices))).unbind(2)
    else:
        cut = whole.b.split_with_sizes(spec.widths, 1)
    a = _once(whole.a)
    return tuple(Pair(a, _once(b), whole.scale) for b in cut)


def _repeats(factors: Sequence[Tensor] | Tensor) -> bool:
    """Factors that differ cost one comparison. It is of bytes, as torch's own takes one value at a time."""

    def content(n: int) -> tuple[torch.dtype, bytes]:
        return factors[n].dtype, factors[n].flatten().contiguous().view(torch.uint8).numpy().tobytes()

    first = content(0)
    return all(content(n) == first for n in range(1, len(factors)))


def _once(stack: Tensor) -> Tensor:
    return stack[:1].expand_as(stack) if _repeats(stack) else stack


def _stacked(pairs: list[Pair | None], outline: bool) -> Pair | None:
    """Every expert gets the largest rank, filled up with zeros, and the largest scale, with the rest folded into A."""
    if not (present := {expert: pair for expert, pair in enumerate(pairs) if pair}):
        return None
    first, rank = next(iter(present.values())), max(pair.rank for pair in present.values())
    top = max((pair.scale for pair in present.values()), key=abs)
    uniform = all((pair.scale, pair.a.dtype, pair.b.dtype) == (top, *[first.a.dtype] * 2) for pair in present.values())
    like = torch.empty(0, dtype=first.a.dtype if uniform else torch.float32, device="meta" if outline else "cpu")
    alike = all(pair and pair.scale == top for pair in pairs)
    copies_a = 1 if alike and _repeats([pair.a for pair in present.values()]) else len(pairs)
    copies_b = 1 if alike and _repeats([pair.b for pair in present.values()]) else len(pairs)
    a, b = like.new_zeros(copies_a, rank, first.a.shape[1]), like.new_zeros(copies_b, len(first.b), rank)
    for expert, pair in () if outline else present.items():
        if expert < copies_a:
            a[expert, : pair.rank] = pair.a if pair.scale == top else pair.a.float() * (pair.scale / top)
        if expert < copies_b:
            b[expert, :, : pair.rank] = pair.b
    return Pair(a.expand(len(pairs), -1, -1), b.expand(len(pairs), -1, -1), top)
