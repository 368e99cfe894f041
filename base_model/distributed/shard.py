"""A rank's part of a model, worked out by comparing each layer's spec with its shard. Needs no torch."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, islice
from typing import NamedTuple

from loramux.base_model.config import ModelConfig
from loramux.base_model.specs.layers import LayerSpec
from loramux.base_model.specs.linear import LinearSpec
from loramux.base_model.specs.split import Split

Runs = tuple[slice, ...]  # of a tensor's first dimension. A rank holds them one after another


class Cut(NamedTuple):
    """A rank's part of a linear layer."""

    rows: tuple[Runs, ...]  # of each slice
    columns: slice
    experts: slice
    norms: Runs  # of an adapter's norm vector
    summed: bool  # it has only some of the inputs, so the ranks' outputs add up (row-parallel)


class Shard(NamedTuple):
    """A rank's part of a model.

    A norm that follows a row-parallel linear layer can only run after the sum. It moves to a *tail*: a `LinearSpec` of
    its own, which has no weight and is numbered after all others.
    """

    rank: int
    config: ModelConfig  # its layer specs are the rank's, and its other sizes still the whole model's
    linear_specs: list[LinearSpec]
    cuts: list[Cut]  # one for each of `linear_specs`
    tails: dict[int, LinearSpec]  # by the index of the linear layer that each follows
    whole_specs: list[LinearSpec]
    divided: list[bool]  # for each layer: whether its output is only this rank's term of a sum
    tensors: dict[str, Runs]  # by name: those that are cut and are no linear layer's weight or bias


def shard_model(whole: ModelConfig, split: Split, rank: int) -> Shard:
    """Raises Indivisible."""

    def describe_layer(_: ModelConfig, layer: int) -> tuple[LayerSpec, ...]:
        return tuple(spec.shard(split) for spec in whole.describe_layer(whole, layer))

    config, cutter = replace(whole, describe_layer=describe_layer), _Cutter(rank, split.ranks)
    specs = config.linear_specs
    if split.whole_experts:  # their layer's spec keeps their number, for the router
        specs = [replace(spec, experts=spec.experts // split.ranks) for spec in specs]
    pairs = list(zip(whole.linear_specs, specs, strict=True))
    cuts = [cutter.cut(*pair) for pair in pairs]
    tails: dict[int, LinearSpec] = {}
    for spec, cut in zip(specs, cuts, strict=True):
        if cut.summed and spec.output_norms:
            tails[spec.index] = replace(spec, index=len(specs) + len(tails), inputs=spec.outputs, has_bias=False)
    specs = [replace(spec, output_norms=()) if spec.index in tails else spec for spec in specs]
    divided = [spec.shard(split) is not spec for spec in whole.layer_specs]
    terms = (own.inputs < spec.inputs or own.experts < spec.experts for spec, own in pairs)
    for layer, is_divided in zip(whole.layer_specs, divided, strict=True):
        has_term = sum(islice(terms, len(layer.linear_specs()))) > 0
        assert split.ranks == 1 or has_term == is_divided, f"{type(layer).__name__}.shard must return self if whole"
    tensors = dict(each for pair in pairs for each in cutter.tensors(*pair))
    return Shard(rank, config, specs, cuts, tails, whole.linear_specs, divided, tensors)


class _Cutter(NamedTuple):
    rank: int
    ranks: int

    def part(self, total: int, length: int, start: int = 0) -> slice:
        """Where there are fewer parts than ranks, as of KV heads, neighbours hold the same one."""
        start += self.rank * (total // length) // self.ranks * length
        return slice(start, start + length)

    def runs(self, totals: Sequence[int], lengths: Sequence[int]) -> Runs:
        return tuple(map(self.part, totals, lengths, accumulate(totals, initial=0)))

    def cut(self, whole: LinearSpec, own: LinearSpec) -> Cut:
        rows = tuple(map(self.runs, _sections(whole), _sections(own)))
        experts = self.part(whole.experts, own.experts) if whole.experts else slice(None)
        norms = self.runs(*([width for _, width in spec.norms] for spec in (whole, own)))
        return Cut(rows, self.part(whole.inputs, own.inputs), experts, norms, own.inputs < whole.inputs)

    def tensors(self, whole: LinearSpec, own: LinearSpec) -> Iterator[tuple[str, Runs]]:
        for (name, totals), (_, lengths) in zip(whole.head_tensors, own.head_tensors, strict=True):
            yield name, self.runs(totals, lengths)
        for (module, total), (_, length) in zip(whole.norms, own.norms, strict=True):
            if module and length < total:
                yield f"{module}.weight", (self.part(total, length),)


def _sections(spec: LinearSpec) -> Iterator[list[int]]:
    """Those of each slice."""
    sections = iter(spec.sections or spec.widths)
    for width in spec.widths:
        own = [next(sections)]
        while sum(own) < width:
            own.append(next(sections))
        yield own
