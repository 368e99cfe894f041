"""Which ways of dividing a model are served, and the refusals of the others. Needs no torch."""

from dataclasses import replace

from loramux.base_model.config import ModelConfig, ModelRejected
from loramux.base_model.distributed.shard import Shard, shard_model
from loramux.base_model.specs.split import Indivisible, Split


class ParallelConfig(Split):
    """A split as the flags give it."""

    def check(self, config: ModelConfig) -> None:
        if config.impl == "transformers" and (self.ranks > 1 or self.whole_experts or self.whole_attention):
            raise ModelRejected(
                f"A {config.model_type} model cannot be split when transformers runs it. Serve it without "
                "--tensor-parallel, --expert-parallel and --data-parallel-attention."
            )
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
        return shard_model(whole, self, rank)

    def _check_flag(self, flag: str, config: ModelConfig) -> None:
        if not config.experts:
            raise ModelRejected(f"{flag} is for a mixture of experts, and this model is dense. Serve it without.")
        if self.ranks == 1:
            raise ModelRejected(f"{flag} says how a model uses several ranks. Set --tensor-parallel too.")

    def _fault(self, config: ModelConfig) -> str | None:
        try:
            for spec in config.layer_specs:
                spec.shard(self)
        except Indivisible as size:
            return str(size)
        return None
