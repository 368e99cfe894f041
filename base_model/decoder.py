"""The one decoder, for every family, quantization and device."""

from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import torch
from torch import Tensor

from loramux.base_model.blocks import LOADERS
from loramux.base_model.blocks.block import Batch, Block, Buffers, Loading, Output, Read, Step
from loramux.base_model.checkpoint import Checkpoint
from loramux.base_model.experts import Mixture, load_mixture
from loramux.base_model.norms import load_norm
from loramux.base_model.ops import LayerOps
from loramux.base_model.progress import with_progress
from loramux.base_model.projection import Projection, load_projection
from loramux.base_model.rotary import rotary_table
from loramux.base_model.sites import EMBEDDING, FINAL_NORM, HEAD, Site
from loramux.base_model.state import State
from loramux.kernels.ops import select_gemms, select_kernels

READERS = 6


class Decoder:
    def __init__(
        self, checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device,
        fp8_cache: bool = False, batch_invariant: bool = False,
    ) -> None:  # fmt: skip
        """With `batch_invariant`, a GPU's kernels give a row the same result in any batch."""
        self.config, self.sites, self.batch_invariant = checkpoint.config, checkpoint.sites, batch_invariant
        self.ops = LayerOps(select_kernels(device))  # of a step with no adapters
        gemms = select_gemms(device, batch_invariant)
        self.norm = load_norm(checkpoint, FINAL_NORM, dtype, device)
        sites = [site for site in checkpoint.sites if not site.experts]  # those are loaded with their router

        def load(site: Site) -> Projection | Mixture:
            if site.kind == "router":
                return load_mixture(checkpoint, site, dtype, device)
            return load_projection(checkpoint, site, dtype, device, gemms)

        with ThreadPoolExecutor(READERS) as readers:
            modules = [EMBEDDING] if self.config.tied else [EMBEDDING, HEAD]
            tables = readers.map(lambda module: checkpoint.table(module, dtype, device), modules)
            loaded = iter(list(with_progress(readers.map(load, sites), len(sites))))
        self.embedding = next(tables)
        self.head = next(tables, self.embedding)
        self.blocks: list[Block] = []
        for number, part in enumerate(self.config.parts):
            own = list(islice(loaded, sum(not site.experts for site in part.sites())))
            projections = [each for each in own if isinstance(each, Projection)]
            mixture = next((each for each in own if isinstance(each, Mixture)), None)
            loading = Loading(checkpoint, dtype, device, fp8_cache, number, projections, mixture)
            self.blocks.append(LOADERS[type(part)](part, loading))
        checkpoint.check_all_read()

    @property
    def states(self) -> dict[int, State]:
        """By the number of the block that declares it."""
        return {number: block.state for number, block in enumerate(self.blocks) if block.state}

    def new_batch(self, positions: Tensor, slots: Tensor, states: dict[int, Tensor], context: int) -> Batch:
        """For steps of as many tokens as `positions` has, in sequences of up to `context`."""
        embedded, hidden = (self.embedding.new_zeros(len(positions), self.config.hidden) for _ in range(2))
        rotaries = {block.rotary for block in self.blocks if block.rotary}
        angles = {each: rotary_table(each.parameters, each.dim, context).to(hidden.device) for each in rotaries}
        ids = torch.zeros_like(positions, dtype=torch.int64)
        return Batch(embedded, hidden, positions, slots, slots, ids, angles, states, Buffers(hidden))

    def forward(self, batch: Batch, ops: LayerOps, read: Read) -> None:
        """From `batch.embedded` to `batch.hidden`."""
        step, hidden, last = Step(batch, ops, read), batch.hidden.zero_(), Output(None, batch.embedded)
        for block in self.blocks:
            last = block.run(last, step)
        hidden.add_(ops.finish(*last))
