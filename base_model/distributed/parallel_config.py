"""How a model is divided, and which numbers of ranks divide it. Needs no torch."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from loramux.base_model.config import ModelConfig, ModelRejected
from loramux.base_model.specs.linear import LinearSpec


class Cut(NamedTuple):
    """A rank's part of a linear layer."""

    rows: tuple[slice, ...]  # of each slice
    columns: slice
    experts: slice
    summed: bool  # it has only some of the inputs, so the ranks' outputs add up (row-parallel)


class Shard(NamedTuple):
    """A rank's part of a model.

    A norm that follows a row-parallel linear layer can only run after the sum. It moves to a *tail*: a `LinearSpec` of
    its own, which has no weight and is numbered after all others.
    """

    rank: int
    config: ModelConfig
    linear_specs: list[LinearSpec]
    cuts: list[Cut]  # one for each of `linear_specs`
    tails: dict[int, LinearSpec]  # by the index of the linear layer that each follows
    whole_specs: list[LinearSpec]


@dataclass(frozen=True)
class ParallelConfig:
    """The tensor-parallel size, and whether experts (EP) and attention (DP) are divided in another way."""

    ranks: int
    unit: int = 1  # of a rank's part of an MLP's width
    whole_experts: bool = False  # a rank holds some of the experts, rather than some of each one's width
    whole_attention: bool = False  # a rank has all heads, for some of the sequences

    def check(self, config: ModelConfig) -> None:
        if config.impl == "transformers" and (self.ranks > 1 or self.whole_experts or self.whole_attention):
            raise ModelRejected(
                f"A {config.model_type} model cannot be split when transformers runs it. Serve it without "
                "--tensor-parallel, --expert-parallel and --data-parallel-attention."
            )
        if self.ranks > 1 and config.family.layer:
            raise ModelRejected(f"A {config.model_type} model cannot be split. Serve it without --tensor-parallel.")
        if self.whole_experts:
            self._check_flag("--expert-parallel", config)
        if self.whole_attention:
            self._check_flag("--data-parallel-attention", config)
        if self.ranks > 1 and (fault := self._fault(config)):
            most = max(config.heads, config.experts.number if config.experts else 0)
            sizes = [1, *(n for n in range(2, most + 1) if not replace(self, ranks=n)._fault(config))]
            raise ModelRejected(
                f"--tensor-parallel {self.ranks} does not divide this model's {fault}. "
                f"Sizes that divide it: {', '.join(map(str, sizes))}."
            )

    def shard(self, whole: ModelConfig, rank: int) -> Shard:
        self.check(whole)
        config = self._narrow(whole)
        whole_specs, specs = whole.linear_specs, config.linear_specs
        if self.whole_experts:  # the config keeps their number, for the router
            specs = [replace(spec, experts=spec.experts // self.ranks) for spec in specs]
        cuts = [self._cut(*pair, rank) for pair in zip(whole_specs, specs, strict=True)]
        tails: dict[int, LinearSpec] = {}
        for spec, cut in zip(specs, cuts, strict=True):
            if cut.summed and spec.output_norms:
                tails[spec.index] = replace(spec, index=len(specs) + len(tails), inputs=spec.outputs, has_bias=False)
        specs = [replace(spec, output_norms=()) if spec.index in tails else spec for spec in specs]
        return Shard(rank, config, specs, cuts, tails, whole_specs)

    def _check_flag(self, flag: str, config: ModelConfig) -> None:
        if not config.experts:
            raise ModelRejected(f"{flag} is for a mixture of experts, and this model is dense. Serve it without.")
        if self.ranks == 1:
            raise ModelRejected(f"{flag} says how a model uses several ranks. Set --tensor-parallel too.")

    def _fault(self, config: ModelConfig) -> str | None:
        ranks, experts = self.ranks, config.experts
        if not self.whole_attention and config.heads % ranks:
            return f"{config.heads} attention heads"
        if not self.whole_attention and config.kv_heads % ranks and ranks % config.kv_heads:
            return f"{config.kv_heads} KV heads"
        widths = {"MLP": config.intermediate} if _has_dense_layers(config) else {}
        if experts:
            if self.whole_experts and experts.number % ranks:
                return f"{experts.number} experts"
            widths |= {"shared experts'": experts.shared_width, "experts'": 0 if self.whole_experts else experts.width}
        for name, width in widths.items():
            if width % (ranks * self.unit):
                return f"{name} width of {width}" + f" into multiples of {self.unit}" * (self.unit > 1)
        return None

    def _narrow(self, config: ModelConfig) -> ModelConfig:
        ranks = self.ranks
        if not self.whole_attention:
            config = replace(config, heads=config.heads // ranks, kv_heads=max(config.kv_heads // ranks, 1))
        if _has_dense_layers(config):
            config = replace(config, intermediate=config.intermediate // ranks)
        if experts := config.experts:
            width = experts.width if self.whole_experts else experts.width // ranks
            config = replace(config, experts=experts._replace(width=width, shared_width=experts.shared_width // ranks))
        return config

    def _cut(self, whole: LinearSpec, own: LinearSpec, rank: int) -> Cut:
        def part(total: int, length: int) -> slice:
            """Where there are fewer parts than ranks, as of KV heads, neighbours hold the same one."""
            start = rank * (total // length) // self.ranks * length
            return slice(start, start + length)

        rows = tuple(map(part, whole.widths, own.widths))
        experts = part(whole.experts, own.experts) if whole.experts else slice(None)
        return Cut(rows, part(whole.inputs, own.inputs), experts, own.inputs < whole.inputs)


def _has_dense_layers(config: ModelConfig) -> bool:
    return not config.experts or len(config.experts.layers) < config.layers
