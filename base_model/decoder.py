"""The one decoder, for every quantization and device."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from loramux.base_model.checkpoint import Checkpoint
from loramux.base_model.joints import Joints
from loramux.base_model.projection import Projection, load_norm, load_projection
from loramux.base_model.sites import EMBEDDING, FINAL_NORM, HEAD
from loramux.base_model.weights import Dense
from loramux.kernels.operands import Placement
from loramux.kernels.select import select_kernels

READERS = 6


class Layer(NamedTuple):
    qkv: Projection
    out: Projection
    gate_up: Projection
    down: Projection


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

    def first(self, tokens: int) -> "Batch":
        embedded, hidden, positions, slots, queries, attended = (buffer[:tokens] for buffer in self[:6])
        return Batch(embedded, hidden, positions, slots, queries, attended, self.angles, self.caches)


Attend = Callable[[Tensor, Tensor, Tensor], None]  # (queries, cache, out)


class Decoder:
    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device) -> None:
        self.config = checkpoint.config
        self.kernels = select_kernels(device)
        self.norm = load_norm(checkpoint, FINAL_NORM, dtype, device)
        with ThreadPoolExecutor(READERS) as readers:
            modules = [EMBEDDING] if self.config.tied else [EMBEDDING, HEAD]
            tables = readers.map(lambda module: _load_table(checkpoint, module, dtype, device), modules)
            projections = list(
                readers.map(lambda site: load_projection(checkpoint, site, dtype, device), checkpoint.sites)
            )
        self.embedding = next(tables)
        self.head = next(tables, self.embedding)
        self.layers = [Layer(*projections[n : n + 4]) for n in range(0, len(projections), 4)]
        checkpoint.check_all_read()

    def cache_shape(self, pages: int, page_size: int) -> tuple[int, ...]:
        """The state that each layer keeps."""
        return 2, pages, page_size, self.config.kv_heads, self.config.head_dim

    def forward(self, batch: Batch, joints: Joints, attend: Attend) -> None:
        kernels, hidden = self.kernels, batch.hidden.zero_()
        done, y = None, batch.embedded
        for (qkv, out, gate_up, down), cache in zip(self.layers, batch.caches, strict=True):
            y = qkv.multiply(joints.add_norm(done, y, hidden, qkv), kernels)
            joints.rotate(qkv, y, Placement(batch.angles, batch.positions, batch.slots, batch.queries, cache))
            attend(batch.queries, cache, batch.attended)
            y = out.multiply(joints.feed(batch.attended.flatten(1), out), kernels)
            y = gate_up.multiply(joints.add_norm(out, y, hidden, gate_up), kernels)
            done, y = down, down.multiply(joints.activate(gate_up, y, down), kernels)
        joints.add(down, y, hidden)


def _load_table(checkpoint: Checkpoint, module: str, dtype: torch.dtype, device: torch.device) -> Tensor:
    weight = checkpoint.load(module, device)
    values = weight.values if isinstance(weight, Dense) else weight.dequantized()
    return values.to(dtype, copy=device.type == "cpu")  # on a CPU it would still be a view of the file
