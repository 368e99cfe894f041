"""The Triton backend. SGMV's shrink and expand run on a second stream, behind the base GEMM, and write a delta.

The kernel that reads the GEMM's output adds that delta, so adapters add no kernel to the main stream.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from loramux.base_model.linear import FusedMoE, Linear
from loramux.base_model.ops import LayerOps
from loramux.base_model.specs.linear import LinearSpec
from loramux.kernels.elementwise.activation import activate_into
from loramux.kernels.elementwise.norm import add_norm, finish
from loramux.kernels.elementwise.quantization import new_input
from loramux.kernels.elementwise.rope import rope
from loramux.kernels.lora import table, tiles
from loramux.kernels.lora.epilogue import Epilogue
from loramux.kernels.lora.prefill_activation import activate_prefill
from loramux.kernels.lora.sgmv import SgmvPlan, expand, shrink
from loramux.kernels.mla import fused
from loramux.kernels.mla.reference import MLAWeights
from loramux.kernels.moe.fused import fused_moe, run_experts
from loramux.kernels.moe.operands import ExpertWeights, Routes
from loramux.kernels.operands import Activation, HeadLayout, Input, OutputNorm, Product, QkvTarget, values_of
from loramux.kernels.ops import triton_kernels
from loramux.kernels.platform import Platform
from loramux.kernels.streams import Side, fork, rejoin
from loramux.kernels.tuning.lora import LoraTiling, tiling_for
from loramux.lora.backends.backend import Capacity, Segment

FEWEST_SLOTS, FEWEST_ROWS = 32, 16  # of any tiling


class Streams(NamedTuple):
    """The side streams. Routed experts have their own, as shared ones may run beside them."""

    dense: Side = None
    experts: Side = None


class _Pending(NamedTuple):
    """Held until the delta is read, so that no tensor of the main stream takes their memory."""

    x: Tensor
    delta: Tensor


class TritonLoraOps(LayerOps):
    """One step's operations, each fused with the LoRA epilogue of the GEMM before it."""

    def __init__(self, plan: SgmvPlan, tiling: LoraTiling, streams: Streams, late_rows: Tensor | None) -> None:
        """`late_rows` marks those whose gate-up is expanded by the activation, and not beside the GEMM."""
        super().__init__(triton_kernels())
        self.plan = plan
        self._tiling = tiling
        self._streams = streams
        self._late_rows = late_rows
        self._pending: _Pending | None = None

    def _start(self, next: Linear, x: Tensor) -> None:
        """Launch the shrink and the expand of x."""
        spec, tiling = next.spec, self._tiling
        if spec.kind == "router":  # whose own kernel has them
            return
        self._pending = _Pending(x, delta := x.new_empty(len(x), spec.outputs))
        counted = tiles.EXPANDED if spec.kind == "gate_up" and self._late_rows is not None else tiles.TILES
        with fork(self._streams.dense):
            shrink(self.plan, spec.index, len(spec.slices), x, tiling, tiling.launches[f"shrink_{spec.kind}"])
            expand(self.plan, spec.index, spec.widths, delta, tiling, tiling.launches[f"expand_{spec.kind}"], counted)

    def _epilogue(self, prev: Linear | None, y: Product, next: Linear | None = None) -> Epilogue:
        """Wait for `prev`'s delta."""
        delta = values_of(y)  # stands in where there is none
        if prev and self._pending:
            delta = self._pending.delta
            rejoin(self._streams.dense)
        header, _, arena, shrunk = self.plan
        return Epilogue(header, arena, shrunk, delta, *(each.spec.index if each else -1 for each in (prev, next)))

    def _owners(self, linear: int) -> Epilogue:
        """For a kernel that reads the adapters' tensors at a linear layer, and no delta."""
        return Epilogue(self.plan.header, self.plan.arena, None, None, linear, -1)

    def input_for(self, x: Tensor, next: Linear) -> Input:
        self._start(next, x)
        return super().input_for(x, next)

    def finish(self, prev: Linear | None, y: Product) -> Tensor:
        if prev:
            finish(y, prev.output_norm, self._epilogue(prev, y))
            self._pending = None
        return values_of(y)

    def add_norm(self, prev: Linear | None, y: Product, hidden: Tensor, next: Linear) -> Input:
        assert next.norm
        unquantized, epilogue = torch.empty_like(hidden) if next.fp8_input else None, self._epilogue(prev, y, next)
        out = add_norm(y, prev.output_norm if prev else None, hidden, next.norm, next.fp8_input, epilogue, unquantized)
        self._start(next, out.values if unquantized is None else unquantized)
        return out

    def rope(self, prev: Linear, y: Product, heads: HeadLayout, to: QkvTarget) -> None:
        rope(y, prev.output_norm, heads, to, self._epilogue(prev, y))

    def activate(self, prev: Linear, y: Product, activation: Activation, next: Linear) -> Input:
        out, epilogue = new_input(values_of(y), next.spec.inputs, next.fp8_input), self._epilogue(prev, y)
        x = torch.empty_like(out.values, dtype=values_of(y).dtype) if next.fp8_input else out.values
        if self._late_rows is not None:
            y = self.kernels.scaled(y)
            activate_prefill(self.plan, prev.spec.index, y, activation, x, self._tiling)
        activate_into(y, activation, out, epilogue, x if next.fp8_input else None, self._late_rows)
        self._start(next, x)
        return out

    def normalize(self, spec: LinearSpec, x: Tensor, norm: OutputNorm) -> Tensor:
        finish(x, norm, self._owners(spec.index))
        return x

    def moe(self, moe: FusedMoE, x: Tensor, router_input: Tensor) -> Tensor:
        lora, invariant = self._owners(moe.router.spec.index), self._tiling.batch_invariant
        return fused_moe(x, router_input, moe.experts, lora, self._streams.experts, batch_invariant=invariant)

    def experts(self, gate_up: LinearSpec, x: Tensor, routes: Routes, weights: ExpertWeights) -> Tensor:
        return run_experts(x, routes, weights, self._owners(gate_up.index - 1), self._streams.experts)

    def mla_compress(self, prev: Linear, y: Product, mla: MLAWeights, to: QkvTarget) -> Tensor:
        return fused.compress(self.kernels.scaled(y), mla, to, self._epilogue(prev, y))

    def mla_absorb(self, prev: Linear | None, queries: Product, mla: MLAWeights, to: QkvTarget) -> None:
        fused.absorb(self.finish(prev, queries), mla, to, self._owners(mla.linear))

    def mla_emit(self, attended: Tensor, mla: MLAWeights) -> Tensor:
        return fused.emit(attended, mla, self._owners(mla.linear))


class TritonBackend:
    """`--lora-backend triton`. It plans a step's tiles on the host, and copies them to where CUDA graphs read."""

    capturable = True

    def __init__(self, arena: Tensor, capacity: Capacity, batch_invariant: bool = False) -> None:
        self._arena = arena
        self._platform = Platform.of(arena.device)
        self._batch_invariant = batch_invariant
        rank = capacity.rank + table.RANK_STEP
        listed = (capacity.tokens // FEWEST_ROWS + capacity.segments) * -(-rank // FEWEST_SLOTS)
        size = tiles.HEADER + 2 * (capacity.tokens + 3) + listed * tiles.tile_fields(2 * FEWEST_SLOTS)
        self._staged = torch.zeros(size, dtype=torch.int32, pin_memory=arena.is_cuda)
        self._plan = torch.zeros_like(self._staged, device=arena.device)
        self._shrunk = arena.new_zeros(capacity.tokens * table.MAX_SLICES * rank, dtype=torch.int64)
        priorities = (0, -1) if arena.is_cuda else ()
        self._streams = {n: Streams(torch.cuda.Stream(priority=n), torch.cuda.Stream(priority=n)) for n in priorities}

    def prepare(self, segments: list[Segment], tokens: int, tiling: LoraTiling | None = None) -> TritonLoraOps:
        tiling = tiling or tiling_for(self._platform, tokens, self._batch_invariant)
        rows = -(-tokens // 4) * 4  # Triton specializes on 16-byte alignment
        length = tiles.plan_tiles(segments, rows, tiling, self._staged.numpy())
        header = self._plan[:length].copy_(self._staged[:length], non_blocking=True)
        plan = SgmvPlan(header, self._plan[tiles.HEADER + 2 * rows :], self._arena, self._shrunk)
        late_rows = self._plan[tiles.HEADER + rows :] if tiling.prefill_rows else None
        return TritonLoraOps(plan, tiling, self._streams.get(tiling.priority, Streams()), late_rows)
