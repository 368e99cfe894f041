"""The one decoder, for every quantization and device."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from loramux.base_model.cache import cache_view, cached_width
from loramux.base_model.checkpoint import Checkpoint
from loramux.base_model.experts import Mixture, load_mixture
from loramux.base_model.joints import BaseJoints, Joints
from loramux.base_model.norms import load_output_norm
from loramux.base_model.progress import with_progress
from loramux.base_model.projection import Projection, load_norm, load_projection
from loramux.base_model.sites import EMBEDDING, FINAL_NORM, HEAD, Site
from loramux.base_model.variants import SettlingBaseJoints, Variant, VariantJoints, select_variant_kernels
from loramux.kernels.attention_reference import CacheView
from loramux.kernels.operands import Placement
from loramux.kernels.select import Kernels, select_kernels
from loramux.kernels.variant_reference import Heads

READERS = 6


class Layer(NamedTuple):
    qkv: Projection
    out: Projection
    gate_up: Projection
    down: Projection
    view: CacheView = CacheView()


class SparseLayer(NamedTuple):
    qkv: Projection
    out: Projection
    mixture: Mixture
    shared: tuple[Projection, ...]  # gate-up and down, or nothing
    view: CacheView

    def mix(self, y: Tensor, hidden: Tensor, joints: Joints, kernels: Kernels) -> tuple[Projection | None, Tensor]:
        """From attention's product to the layer's last one, with its projection if it has yet to be finished."""
        assert isinstance(joints, VariantJoints)
        x = joints.add_norm(self.out, y, hidden, self.mixture.router).values
        routed = joints.mix(self.mixture, x)
        if not self.shared:
            return None, routed
        hidden.add_(routed)
        gate_up, down = self.shared
        y = gate_up.multiply(joints.feed(x, gate_up), kernels)
        return down, down.multiply(joints.activate(gate_up, y, down), kernels)


def _layer(parts: list[Projection | Mixture], view: CacheView) -> Layer | SparseLayer:
    qkv, out, *rest = (part for part in parts if isinstance(part, Projection))
    if isinstance(parts[2], Mixture):
        return SparseLayer(qkv, out, parts[2], tuple(rest), view)
    return Layer(qkv, out, rest[0], rest[1], view)


class Batch(NamedTuple):
    """One step's tokens, and the state that they read and write."""

    embedded: Tensor  # [tokens, hidden]
    hidden: Tensor  # [tokens, hidden]: the result, before the final norm
    positions: Tensor  # [tokens] int32
    slots: Tensor  # [tokens] int32
    queries: Tensor  # [tokens, heads, head_dim]
    attended: Tensor  # [tokens, heads, head_dim]
    angles: Tensor
    caches: list[Tensor]  # one for each layer, of `Decoder.cache_shape`
    window_angles: Tensor | None = None  # for layers with a window

    def first(self, tokens: int) -> "Batch":
        embedded, hidden, positions, slots, queries, attended = (buffer[:tokens] for buffer in self[:6])
        return Batch(
            embedded, hidden, positions, slots, queries, attended, self.angles, self.caches, self.window_angles
        )


Attend = Callable[[Tensor, Tensor, Tensor, CacheView], None]  # (queries, cache, out, view)


class Decoder:
    def __init__(
        self, checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device, fp8_cache: bool = False
    ) -> None:
        self.config = checkpoint.config
        self.head_width = cached_width(self.config.head_dim, device)
        self.cache_dtype = torch.float8_e4m3fn if fp8_cache else dtype
        self.kernels = select_kernels(device)
        self.norm = load_norm(checkpoint, FINAL_NORM, dtype, device)
        sites = [site for site in checkpoint.sites if not site.experts]  # those are loaded with their router

        def load(site: Site) -> Projection | Mixture:
            return (load_mixture if site.kind == "router" else load_projection)(checkpoint, site, dtype, device)

        with ThreadPoolExecutor(READERS) as readers:
            modules = [EMBEDDING] if self.config.tied else [EMBEDDING, HEAD]
            tables = readers.map(lambda module: checkpoint.table(module, dtype, device), modules)
            parts = list(with_progress(readers.map(load, sites), len(sites)))
        self.embedding = next(tables)
        self.head = next(tables, self.embedding)
        bounds = pairwise([n for n, site in enumerate(sites) if site.kind == "qkv"] + [len(sites)])
        self.layers = [_layer(parts[a:b], cache_view(checkpoint, n, fp8_cache)) for n, (a, b) in enumerate(bounds)]
        self.variant = self._variant(checkpoint, dtype, device)
        checkpoint.check_all_read()

    def _variant(self, checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device) -> Variant | None:
        """None if Llama's joints can run every layer."""
        config, family = self.config, self.config.family
        norms = {s.index: load_output_norm(checkpoint, s, dtype, device) for s in checkpoint.sites if s.output_norms}
        plain = config.rotary_dim == self.head_width and self.cache_dtype == dtype
        heads = {
            qkv.site.index: Heads(config.head_dim, family.interleaved, view.key_scale or 1.0, view.value_scale or 1.0)
            for qkv, _, _, _, view in self.layers
            if family.head_norms or family.interleaved or not plain
        }
        gelu = family.activation != "silu"
        differs = norms or heads or gelu or config.experts
        return Variant(select_variant_kernels(device), norms, heads, gelu) if differs else None

    def base_joints(self) -> Joints:
        if self.variant:
            return VariantJoints(self.variant, SettlingBaseJoints(self.kernels, self.variant))
        return BaseJoints(self.kernels)

    def cache_shape(self, pages: int, page_size: int) -> tuple[int, ...]:
        """The state that each layer keeps."""
        return 2, pages, page_size, self.config.kv_heads, self.head_width

    def forward(self, batch: Batch, joints: Joints, attend: Attend) -> None:
        kernels, hidden = self.kernels, batch.hidden.zero_()
        done: Projection | None = None
        y = batch.embedded
        for layer, cache in zip(self.layers, batch.caches, strict=True):
            qkv, out, view = layer.qkv, layer.out, layer.view
            angles = batch.window_angles if view.window and batch.window_angles is not None else batch.angles
            y = qkv.multiply(joints.add_norm(done, y, hidden, qkv), kernels)
            joints.rotate(qkv, y, Placement(angles, batch.positions, batch.slots, batch.queries, cache))
            attend(batch.queries, cache, batch.attended, view)
            y = out.multiply(joints.feed(batch.attended.flatten(1), out), kernels)
            if isinstance(layer, SparseLayer):
                done, y = layer.mix(y, hidden, joints, kernels)
            else:
                gate_up, done = layer.gate_up, layer.down
                y = gate_up.multiply(joints.add_norm(out, y, hidden, gate_up), kernels)
                y = done.multiply(joints.activate(gate_up, y, done), kernels)
        if done:
            joints.add(done, y, hidden)
        else:
            hidden.add_(y)
