"""The one decoder, for every family, quantization and device."""

from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import torch
from torch import Tensor

from loramux.base_model.blocks import LOADERS
from loramux.base_model.blocks.block import Batch, Block, Buffers, Loading, Output, Read, Step
from loramux.base_model.checkpoint import Checkpoint
from loramux.base_model.experts import Mixture, load_mixture
from loramux.base_model.joints import BaseJoints, Joints
from loramux.base_model.norms import load_output_norm
from loramux.base_model.progress import with_progress
from loramux.base_model.projection import Projection, load_norm, load_projection
from loramux.base_model.rotary import rotary_table
from loramux.base_model.sites import EMBEDDING, FINAL_NORM, HEAD, Site
from loramux.base_model.state import State
from loramux.base_model.variants import SettlingBaseJoints, Variant, VariantJoints, select_variant_kernels
from loramux.kernels.select import select_kernels

READERS = 6


class Decoder:
    def __init__(
        self, checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device,
        fp8_cache: bool = False, ordered: bool = False,
    ) -> None:  # fmt: skip
        """With `ordered`, a GPU's kernels give a row the same result in any batch."""
        self.config, self.sites, self.ordered = checkpoint.config, checkpoint.sites, ordered
        self.kernels = select_kernels(device, ordered)
        self.norm = load_norm(checkpoint, FINAL_NORM, dtype, device)
        sites = [site for site in checkpoint.sites if not site.experts]  # those are loaded with their router

        def load(site: Site) -> Projection | Mixture:
            if site.kind == "router":
                return load_mixture(checkpoint, site, dtype, device)
            return load_projection(checkpoint, site, dtype, device, ordered)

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
        self.variant = self._variant(checkpoint, dtype, device)
        checkpoint.check_all_read()

    def _variant(self, checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device) -> Variant | None:
        """None if Llama's joints can run every block."""
        family = self.config.family
        norms = {s.index: load_output_norm(checkpoint, s, dtype, device) for s in checkpoint.sites if s.output_norms}
        heads = {site: own for block in self.blocks for site, own in block.heads.items()}
        gelu = family.activation != "silu"
        differs = norms or heads or gelu or self.config.experts or family.layer
        return Variant(select_variant_kernels(device), norms, heads, gelu) if differs else None

    def base_joints(self) -> Joints:
        if self.variant:
            return VariantJoints(self.variant, SettlingBaseJoints(self.kernels, self.variant))
        return BaseJoints(self.kernels)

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

    def forward(self, batch: Batch, joints: Joints, read: Read) -> None:
        step, hidden, last = Step(batch, joints, self.kernels, read), batch.hidden.zero_(), Output(None, batch.embedded)
        for block in self.blocks:
            last = block.run(last, step)
        if last.done:
            joints.add(last.done, last.y, hidden)
        else:
            hidden.add_(last.y)
