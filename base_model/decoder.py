"""The one decoder, for every family, quantization and device."""

from collections.abc import Container, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from loramux.base_model.layers.base import (
    ActivationBuffers,
    Attend,
    ForwardBatch,
    Layer,
    LayerOutput,
    LoadContext,
    MixerLayer,
    Step,
)
from loramux.base_model.layers.gemma4 import MlpAndMoELayer
from loramux.base_model.layers.kv_cache import LayerState, RecurrentState
from loramux.base_model.layers.moe import MoELayer
from loramux.base_model.layers.registry import LOADERS
from loramux.base_model.layers.rope import cos_sin_cache
from loramux.base_model.linear import FusedMoE, Linear
from loramux.base_model.loader.checkpoint import Checkpoint
from loramux.base_model.loader.linear import load_linear
from loramux.base_model.loader.moe import load_fused_moe
from loramux.base_model.loader.norms import load_norm
from loramux.base_model.loader.progress import with_progress
from loramux.base_model.ops import LayerOps
from loramux.base_model.specs.linear import EMBEDDING, HEAD, LinearSpec
from loramux.kernels.operands import Norm
from loramux.kernels.ops import select_gemms, select_kernels

LOADER_THREADS = 6


class WantedRows(NamedTuple):
    """The rows of a step whose hidden states are read."""

    rows: Tensor
    ops: LayerOps  # planned for those alone, in that order


class Decoder:
    """A loaded model: its embedding, layers, final norm and LM head. `forward` runs only the layers."""

    norm: Norm | None  # None where `forward` has applied it
    head_input_scale = 1.0  # what `forward` has then multiplied its result by
    head_bias: Tensor | None = None
    capturable = True  # whether a CUDA graph can hold `forward`
    draft_layers: Sequence[Layer] = ()  # those of a draft head
    taps: Container[int] = ()  # the numbers of the layers after which `forward` keeps the residual stream for it

    def __init__(
        self, checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device,
        fp8_cache: bool = False, batch_invariant: bool = False,
    ) -> None:  # fmt: skip
        """With `batch_invariant`, a GPU's kernels give a row the same result in any batch."""
        self.config, self.linear_specs = checkpoint.config, checkpoint.linear_specs
        self.batch_invariant = batch_invariant
        self.ops = LayerOps(select_kernels(device))  # of a step with no adapters
        self._place = dtype, device
        self.norm = load_norm(checkpoint, self.config.family.final_norm, dtype, device)
        self.linears: dict[int, Linear] = {}  # by their indices: those that have a GEMM of their own
        with ThreadPoolExecutor() as threads:
            modules = [EMBEDDING] if self.config.tied else [EMBEDDING, HEAD]
            tables = threads.map(lambda module: checkpoint.table(module, dtype, device), modules)
            self.layers = self.load_layers(checkpoint, fp8_cache)
        self.embedding = next(tables)
        self.head = next(tables, self.embedding)
        checkpoint.check_all_read()

    def load_layers(self, checkpoint: Checkpoint, fp8_cache: bool, first: int = 0) -> list[Layer]:
        """Its own, or a draft head's, which are numbered from `first`."""
        (dtype, device), layers = self._place, list[Layer]()
        gemms = select_gemms(device, self.batch_invariant)
        specs = [spec for spec in checkpoint.linear_specs if not spec.experts]  # those are loaded with their router

        def load(spec: LinearSpec) -> Linear | FusedMoE:
            if spec.kind == "router":
                return load_fused_moe(checkpoint, spec, dtype, device)
            return load_linear(checkpoint, spec, dtype, device, gemms)

        with ThreadPoolExecutor(LOADER_THREADS) as threads:
            loaded = iter(list(with_progress(threads.map(load, specs), len(specs))))
        for number, layer_spec in enumerate(checkpoint.config.layer_specs, first):
            own = list(islice(loaded, sum(not spec.experts for spec in layer_spec.linear_specs())))
            linears = [each for each in own if isinstance(each, Linear)]
            if not first:
                self.linears |= {each.spec.index: each for each in linears if each.spec.has_own_gemm}
            moe = next((each for each in own if isinstance(each, FusedMoE)), None)
            context = LoadContext(checkpoint, dtype, device, fp8_cache, number, linears, moe)
            layers.append(LOADERS[type(layer_spec)](layer_spec, context))
        return layers

    @property
    def all_layers(self) -> list[Layer]:
        """Those whose states, RoPE and attention backends a batch provides for."""
        return [*self.layers, *self.draft_layers]

    @property
    def states(self) -> dict[int, LayerState]:
        """By the number of the layer that declares it."""
        return {number: layer.state for number, layer in enumerate(self.all_layers) if layer.state}

    def record_routes(self, records: list[Tensor]) -> None:
        """From now on each router, in the order of the layers, writes its choices to one of these. See `Routing`."""
        routed = [(n, layer) for n, layer in enumerate(self.layers) if isinstance(layer, MoELayer | MlpAndMoELayer)]
        for (number, layer), record in zip(routed, records, strict=True):
            experts = layer.moe.experts._replace(routing=layer.moe.experts.routing._replace(record=record))
            self.layers[number] = replace(layer, moe=replace(layer.moe, experts=experts))

    def allow_drafts(self, most: int) -> None:
        """Make room in the recurrent states for so many draft tokens."""
        for layer in self.layers:
            if isinstance(layer.state, RecurrentState):
                layer.state = layer.state.with_drafts(most)

    def new_batch(self, positions: Tensor, slots: Tensor, states: dict[int, Tensor], context: int) -> ForwardBatch:
        """For steps of as many tokens as `positions` has, in sequences of up to `context`."""
        embedded, hidden = (self.embedding.new_zeros(len(positions), self.config.hidden) for _ in range(2))
        ropes = {layer.rope for layer in self.all_layers if layer.rope}
        cos_sin_caches = {each: cos_sin_cache(each.parameters, each.dim, context).to(hidden.device) for each in ropes}
        ids = torch.zeros_like(positions, dtype=torch.int64)
        return ForwardBatch(
            embedded, hidden, positions, slots, slots, ids, cos_sin_caches, states, ActivationBuffers(hidden)
        )

    def forward(self, batch: ForwardBatch, ops: LayerOps, attend: Attend) -> None:
        """From `batch.embedded` to `batch.hidden`."""
        step, hidden, last = Step(batch, ops, attend), batch.hidden.zero_(), LayerOutput(None, batch.embedded)
        for number, layer in enumerate(self.layers):
            last = layer.forward(last, step)
            if number in self.taps:
                batch.tapped(number).copy_(hidden)
        hidden.add_(ops.finish(*last))

    @cached_property
    def last_mixer(self) -> int | None:
        """The number of the last layer that needs all rows, if `forward_wanted` can leave rows out from there on."""
        number = max((n for n, layer in enumerate(self.layers) if not layer.rowwise), default=None)
        if number is None or self.draft_layers:  # a draft head reads all rows
            return None
        return number if isinstance(self.layers[number], MixerLayer) else None

    def forward_wanted(self, batch: ForwardBatch, ops: LayerOps, wanted: WantedRows, attend: Attend) -> None:
        """As `forward`, but only the wanted rows go on past the last attention, and get their hidden states."""
        step, last = Step(batch, ops, attend), LayerOutput(None, batch.embedded)
        batch.hidden.zero_()
        assert self.last_mixer is not None
        for layer in self.layers[: self.last_mixer]:
            last = layer.forward(last, step)
        mixer, *rest = self.layers[self.last_mixer :]
        assert isinstance(mixer, MixerLayer)
        mixed = mixer.mix(last, step)
        if len(wanted.rows):
            step = Step(batch._replace(hidden=batch.hidden.index_select(0, wanted.rows)), wanted.ops, attend)
            last = step.linear(mixed.index_select(0, wanted.rows), mixer.out)
            for layer in rest:
                last = layer.forward(last, step)
            batch.hidden[wanted.rows] = step.batch.hidden.add_(wanted.ops.finish(*last))
