"""The Mamba-2 layer, which keeps a recurrent state of fixed size in place of a KV cache."""

from typing import NamedTuple

import torch
from torch import Tensor

from loramux.base_model.layers.attention_backend import AttentionBackend, AttentionResources
from loramux.base_model.layers.base import LayerOutput, LoadContext, MixerLayer, Step
from loramux.base_model.layers.borrowed import borrowed
from loramux.base_model.layers.kv_cache import RecurrentState
from loramux.base_model.loader.norms import load_other_norms
from loramux.base_model.models.mamba import MambaSpec
from loramux.kernels.mamba.operands import MambaShape, MambaTensors
from loramux.kernels.mamba.reference import TorchMamba


class MambaBackendSpec(NamedTuple):
    shape: MambaShape

    def build(self, resources: AttentionResources) -> AttentionBackend:
        if resources.pages.is_cpu:
            return TorchMamba(self.shape)
        from loramux.kernels.mamba.triton_backend import TritonMamba  # needs the `cuda` extra

        return TritonMamba(self.shape)


class MambaLayer(MixerLayer):
    """The input GEMM, the convolution and the gated scan, a norm over each group of heads, and the output GEMM."""

    def __init__(self, spec: MambaSpec, context: LoadContext) -> None:
        checkpoint, device, (least, most) = context.checkpoint, context.device, map(float, spec.step_limits)
        self.number, (self.inputs, self.out) = context.number, context.linears
        self.shape = shape = MambaShape(spec.heads, spec.width, spec.groups, spec.state, spec.taps, (least, most))
        filters = torch.zeros(shape.taps + 1, shape.channels)
        filters[:-1] = checkpoint.shaped(f"{spec.at}.conv1d.weight", shape.channels, 1, shape.taps)[:, 0].T
        if spec.convolution_bias:
            filters[-1] = checkpoint.vector(f"{spec.at}.conv1d.bias", shape.channels)
        log_rate, bias, skip = (checkpoint.vector(f"{spec.at}.{x}", shape.heads) for x in ("A_log", "dt_bias", "D"))
        self.filters, self.dynamics = filters.to(device), torch.stack([-log_rate.exp(), bias, skip]).to(device)
        [norm] = load_other_norms(checkpoint, self.inputs.spec, context.dtype, device)
        self.norm = norm._replace(weight=norm.weight.view(spec.groups, -1), eps=spec.eps, groups=(1,) * spec.groups)
        window, memory = (shape.taps - 1, shape.channels), (shape.heads, shape.width, shape.state)
        self.state = RecurrentState(((window, context.dtype), (memory, torch.float32)), (shape.outputs, context.dtype))
        self.backend_specs = (MambaBackendSpec(shape),)

    def mix(self, last: LayerOutput, step: Step) -> Tensor:
        (batch, ops, attend), inputs = step, self.inputs
        y = ops.finish(inputs, inputs.matmul(ops.add_norm(*last, batch.hidden, inputs)))
        tensors = MambaTensors(self.filters, self.dynamics, *batch.recurrent[self.number])
        attend(self.backend_specs[0], borrowed(y), tensors, scanned := batch.buffer("scanned", self.shape.inner))
        return ops.normalize(inputs.spec, scanned, self.norm)
