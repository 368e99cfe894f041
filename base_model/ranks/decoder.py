"""A rank's decoder, and the joints at which the ranks' products are added up."""

import torch
from torch import Tensor, distributed

from loramux.base_model.checkpoint import Checkpoint
from loramux.base_model.decoder import Decoder
from loramux.base_model.experts import Mixture
from loramux.base_model.joints import Joints
from loramux.base_model.norms import load_output_norm
from loramux.base_model.projection import Projection
from loramux.base_model.ranks.checkpoint import RankCheckpoint
from loramux.base_model.variants import Variant, VariantJoints, select_variant_kernels
from loramux.kernels.operands import Input


class RankDecoder(Decoder):
    def __init__(self, checkpoint: RankCheckpoint, dtype: torch.dtype, device: torch.device, fp8_cache: bool) -> None:
        tails = checkpoint.shard.tails
        self.tails = {index: Projection(site, torch.clone, None, None, dtype) for index, site in tails.items()}
        super().__init__(checkpoint, dtype, device, fp8_cache)

    def _variant(self, checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device) -> Variant:
        """Every model has one here: only its joints can finish a product without adding it to the hidden state."""
        variant = super()._variant(checkpoint, dtype, device) or Variant(select_variant_kernels(device), {}, {}, False)
        for tail in self.tails.values():
            variant.norms[tail.site.index] = load_output_norm(checkpoint, tail.site, dtype, device)
        return variant


class SummingJoints(VariantJoints):
    """Two sums a layer, with or without adapters.

    gain·(y + scale·B·A·x) is linear in the inputs, so each rank finishes its own part before the base's sum.
    """

    def __init__(self, decoder: RankDecoder, joints: Joints) -> None:
        assert isinstance(joints, VariantJoints)
        super().__init__(joints._variant, joints._inner)
        self._decoder = decoder
        self._routed: Tensor | None = None

    def _sum(self, y: Tensor) -> Tensor:
        distributed.all_reduce(y)
        return y

    def _complete(self, done: Projection, y: Tensor) -> Tensor:
        self.settle(done, y)
        if self._routed is not None:
            y, self._routed = y.add_(self._routed), None
        y = self._sum(y)
        if tail := self._decoder.tails.get(done.site.index):
            self._inner.feed(y, tail)
            self.settle(tail, y)
        return y

    def add_norm(self, done: Projection | None, y: Tensor, hidden: Tensor, following: Projection) -> Input:
        return self._inner.add_norm(None, self._complete(done, y) if done else y, hidden, following)

    def add(self, done: Projection, y: Tensor, hidden: Tensor) -> None:
        hidden.add_(self._complete(done, y))

    def mix(self, mixture: Mixture, x: Tensor, seen: Tensor | None = None) -> Tensor:
        routed, experts = super().mix(mixture, x, seen), self._decoder.config.experts
        if not (experts and experts.shared_width):
            return self._sum(routed)
        self._routed = routed  # to share the sum of the shared experts, which come next
        return routed.new_zeros(())
