"""The Gated DeltaNet (GDN) layer, which keeps a recurrent state of fixed size in place of a KV cache."""

from typing import NamedTuple

import torch
from torch import Tensor

from loramux.base_model.layers.attention_backend import AttentionBackend, AttentionResources
from loramux.base_model.layers.base import LayerOutput, LoadContext, MixerLayer, Step
from loramux.base_model.layers.borrowed import borrowed
from loramux.base_model.layers.kv_cache import RecurrentState
from loramux.base_model.loader.norms import load_other_norms
from loramux.base_model.models.qwen3_5 import GDNSpec
from loramux.kernels.gdn.operands import GDNShape, GDNTensors
from loramux.kernels.gdn.reference import TorchGDN


class GDNBackendSpec(NamedTuple):
    shape: GDNShape

    def build(self, resources: AttentionResources) -> AttentionBackend:
        if resources.pages.is_cpu:
            return TorchGDN(self.shape)
        from loramux.kernels.gdn.triton_backend import TritonGDN  # needs the `cuda` extra

        return TritonGDN(self.shape)


class GDNLayer(MixerLayer):
    """The input GEMM, the convolution and the delta rule, a gated norm, and the output GEMM."""

    def __init__(self, spec: GDNSpec, context: LoadContext) -> None:
        checkpoint, device, at = context.checkpoint, context.device, spec.at
        self.number, (self.inputs, self.out) = context.number, context.linears
        self.shape = shape = GDNShape(spec.key_heads, spec.heads, spec.key_width, spec.width, spec.taps)
        filters = checkpoint.shaped(f"{at}.conv1d.weight", shape.channels, 1, shape.taps)
        self.filters = filters[:, 0].T.contiguous().to(device)
        decay = -checkpoint.vector(f"{at}.A_log", shape.heads).exp(), checkpoint.vector(f"{at}.dt_bias", shape.heads)
        self.decay = torch.stack(decay).to(device)
        [norm] = load_other_norms(checkpoint, self.inputs.spec, context.dtype, device)
        self.norm = norm._replace(groups=(shape.heads,))
        window, memory = (shape.taps - 1, shape.channels), (shape.heads, shape.width, shape.key_width)
        per_draft = self.inputs.spec.outputs, context.dtype
        self.state = RecurrentState(((window, context.dtype), (memory, torch.float32)), per_draft)
        self.backend_specs = (GDNBackendSpec(shape),)

    def mix(self, last: LayerOutput, step: Step) -> Tensor:
        (batch, ops, attend), inputs, shape = step, self.inputs, self.shape
        y = self.ordered(ops.finish(inputs, inputs.matmul(ops.add_norm(*last, batch.hidden, inputs))))
        recalled = batch.buffer("recalled", shape.heads, shape.width)
        tensors = GDNTensors(self.filters, self.decay, *batch.recurrent[self.number])
        attend(self.backend_specs[0], borrowed(y), tensors, recalled)
        ops.normalize(inputs.spec, recalled.flatten(1), self.norm)
        gates = y[:, shape.channels : shape.rates_at].view_as(recalled)
        return ops.kernels.gate(recalled, gates, True)

    def ordered(self, y: Tensor) -> Tensor:
        """The input GEMM's output, as `GDNShape` lays it out."""
        return y


class GroupedGDNLayer(GDNLayer):
    """Qwen3-Next's. Its weights and adapters keep their own order of outputs, and the GEMM's result is reordered."""

    def __init__(self, spec: GDNSpec, context: LoadContext) -> None:
        super().__init__(spec, context)
        each, columns = spec.heads // spec.key_heads, torch.arange(self.inputs.spec.outputs, device=context.device)
        qkvz, ba = (part.view(spec.key_heads, -1) for part in columns.split_with_sizes(self.inputs.spec.widths))
        runs = *qkvz.split_with_sizes([spec.key_width] * 2 + [each * spec.width] * 2, 1), *ba.chunk(2, 1)
        self._order = torch.cat([run.flatten() for run in runs])

    def ordered(self, y: Tensor) -> Tensor:
        return y.index_select(1, self._order)
