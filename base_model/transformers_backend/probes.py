"""Passes with no GEMMs and no attention, which show what a model does around its head and RoPE, and if it captures."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from loramux.base_model.layers.base import Step
from loramux.base_model.transformers_backend import rotation
from loramux.base_model.transformers_backend.forward_pass import ForwardPass
from loramux.base_model.transformers_backend.refusals import LAYERS_IN_HEAD, Unreproducible

SMALL, HUGE = 1e-4, 1e12  # logits far below any cap, and far above
aten = torch.ops.aten


class _HollowPass(ForwardPass):
    """Gives the model fixed values for all that is ours, and these logits."""

    def __init__(self, step: Step, logits: Tensor | None = None, rope_file: ModuleType | None = None) -> None:
        super().__init__(step, (), rope_file)
        self._logits = logits

    def embed(self, ids: Tensor) -> Tensor:
        return super().embed(ids).clone()  # a model may scale it in place

    def compute(self, path: str, inputs: tuple[Tensor, ...], outputs: int, function: Callable[[], Tensor]) -> Tensor:
        rows = inputs[0]
        return torch.linspace(-0.5, 1, outputs, dtype=rows.dtype, device=rows.device).repeat(len(rows), 1)

    def attend(self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]) -> Tensor:
        return q.new_zeros(1, q.shape[2], q.shape[1], v.shape[3])

    def head(self, hidden: Tensor) -> Tensor:
        nothing = super().head(hidden)
        return nothing if self._logits is None else self._logits.repeat(1, hidden.shape[1], 1)


def head_input_scale(model: Any, step: Step) -> float:
    """What the decoder's output, which embeddings and scores are made of, is multiplied by before the head."""
    _HollowPass(step).run(model)
    given, output = step.batch.hidden.double(), _HollowPass(step).run(model.base_model)[0][0].double()
    if given.equal(output):
        return 1.0
    if given.shape == output.shape:
        scale = float((given * output).sum() / output.square().sum())
        if (given - scale * output).norm() <= 2 * torch.finfo(step.batch.hidden.dtype).eps * given.norm():
            return scale
    raise Unreproducible(LAYERS_IN_HEAD)


def logit_scale_and_cap(model: Any, step: Step, vocab_size: int) -> tuple[float, float | None]:
    """Those with which the model turns the head's result into scale·cap·tanh(result / cap)."""
    given = torch.linspace(-200, 200, vocab_size, dtype=torch.float64, device=step.batch.hidden.device)
    given[0], given[1] = SMALL, HUGE
    found = _HollowPass(step, given).run(model).logits[0, 0].double()
    if found.shape == given.shape and (scale := float(found[0]) / SMALL) > 0:
        scale, top = 1.0 if abs(scale - 1) < 1e-6 else scale, float(found[1]) / scale
        cap = top if top < HUGE / 2 else None
        if found.allclose(scale * (cap * (given / cap).tanh() if cap else given), rtol=1e-5):
            return scale, cap
    raise Unreproducible("it does more to its logits than scale and cap them")


class _RopeWatch(_HollowPass):
    """Gives NaN for rotated queries and keys, which shows if anything but the next call of attention reads them."""

    can_wait = True
    _rotated: tuple[Tensor, ...] = ()

    def rotate(self, own: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        if named or self._rotated or not rotation.is_plain(own, arguments):
            self.can_wait = False
        if not self.can_wait:
            return own(*arguments, **named)
        self._rotated = tuple(torch.full_like(x, torch.nan) for x in arguments[:2])
        return self._rotated

    def _watch(self, *tensors: Tensor) -> None:
        self.can_wait &= not any(x.isnan().any() for x in tensors)

    def compute(self, path: str, inputs: tuple[Tensor, ...], outputs: int, function: Callable[[], Tensor]) -> Tensor:
        self._watch(*inputs)
        return super().compute(path, inputs, outputs, function)

    def attend(self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]) -> Tensor:
        if self._rotated:
            self.can_wait &= q is self._rotated[0] and k is self._rotated[1]
        self._watch(*((v,) if self._rotated else (q, k, v)))
        self._rotated = ()
        return super().attend(module, q, k, v, mask, options)


def rope_can_wait(model: Any, step: Step, file: ModuleType) -> bool:
    """Whether the file's RoPE function is our kernel's, and its results go straight to attention."""
    watch = _RopeWatch(step, rope_file=file)
    watch.run(model)
    return watch.can_wait


class _HostWatch(TorchDispatchMode):
    """Notes the first operation that passes values between the host and the device, or would on a GPU."""

    found: str | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        elif func.overloadpacket in (aten._to_copy, aten.copy_):
            waits = result.device != args[func.overloadpacket is aten.copy_].device
        elif func.overloadpacket is aten.lift_fresh:  # torch.tensor(...)
            waits = True
        else:
            waits = torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags
        self.found = self.found or (str(func) if waits else None)
        return result


def host_operation(model: Any, step: Step) -> str | None:
    """One in the model's own code that a CUDA graph cannot capture."""
    watch = _HostWatch()  # type: ignore[no-untyped-call]
    with watch:
        _HollowPass(step).run(model)
    return watch.found
