"""The model's own forward pass on one sequence, with its own attention, masks and positions, and a record of it.

Only the GEMMs and plain MLPs are ours, so there is no second copy of the weights.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import DynamicCache
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, eager_mask
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from loramux.base_model.layers.base import Step
from loramux.base_model.layers.kv_cache import GPU_HEAD_WIDTHS, cached_width
from loramux.base_model.specs.linear import LinearSpec
from loramux.base_model.transformers_backend.attention import as_cached
from loramux.base_model.transformers_backend.forward_pass import ForwardPass, attention_forward
from loramux.base_model.transformers_backend.masks import MaskRule
from loramux.base_model.transformers_backend.refusals import NOT_CAUSAL, Unreproducible
from loramux.kernels.attention.metadata import AttentionShape, CacheView

SINKS = "s_aux"  # their name in the attention interface
PRODUCTS = (nn.functional.linear, torch.matmul, Tensor.matmul, torch.einsum)
HEAD_CALL = "the head"


class Call(NamedTuple):
    """One of a linear layer, of experts or of the head. Each tensor has a row for each token."""

    path: str
    inputs: tuple[Tensor, ...]
    output: Tensor


class AttentionCall(NamedTuple):
    """One of the attention interface."""

    path: str
    module: nn.Module
    options: dict[str, Any]
    rule: MaskRule
    widths: tuple[int, int]  # of a key and of a value
    shape: AttentionShape  # with no window yet
    view: CacheView

    def own(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        """The model's eager attention in float32, on keys and values that are rounded as our cache rounds them."""
        k, v = (
            as_cached(x, self.shape.cache_dtype, scale).float() * (scale or 1.0)
            for x, scale in zip((k, v), self.view[:2], strict=True)
        )
        files = (sys.modules[kind.__module__] for kind in type(self.module).__mro__)
        eager = next(filter(None, (getattr(file, "eager_attention_forward", None) for file in files)))
        attended: Tensor = eager(self.module, q.float(), k, v, mask.float(), **self.options)[0]
        return attended.to(q.dtype).contiguous()


class _LateCache(DynamicCache):
    """An empty cache that claims to hold so many tokens, so the model takes the positions that follow those."""

    def __init__(self, config: Any, start: int) -> None:
        super().__init__(config=config)
        self._start = start

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._start

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return 0


class _WeightWatch(TorchFunctionMode):
    """Names the failure of a model that multiplies by a weight that we took over, which is empty."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in PRODUCTS and any(isinstance(each, Tensor) and not each.numel() for each in args):
            raise Unreproducible(
                "it multiplies by a layer's weight without calling the layer, so adapters cannot apply"
            )
        return func(*args, **(kwargs or {}))


class ReferencePass(ForwardPass):
    """Records what goes into each of our modules and what comes out, and how the model calls its attention."""

    own_norms = True

    def __init__(self, step: Step, start: int, cache_dtype: torch.dtype, view: Callable[[str], CacheView]) -> None:
        """The sequence begins at the position `start`. `view` has the cache's scales for an attention's path."""
        super().__init__(step)
        self.start, self._cache_dtype, self._view = start, cache_dtype, view
        self.calls: list[Call] = []
        self.attentions: list[AttentionCall] = []
        self._masks: list[tuple[Tensor, Tensor, MaskRule]] = []  # each as it was given out, and as it was then

    def run(self, model: Any) -> None:
        self._paths = {module: path for path, module in model.named_modules()}
        with self._watching_eager(), _WeightWatch():
            if self.start:
                self.call(model, cache=_LateCache(model.config, self.start), use_cache=True)
            else:
                self.call(model, use_cache=False)

    @contextmanager
    def _watching_eager(self) -> Iterator[None]:
        """The model must take its branches for "eager", so for this pass that name leads here."""
        ALL_ATTENTION_FUNCTIONS["eager"], ALL_MASK_ATTENTION_FUNCTIONS["eager"] = attention_forward, self._mask
        try:
            yield
        finally:
            del ALL_ATTENTION_FUNCTIONS["eager"], ALL_MASK_ATTENTION_FUNCTIONS["eager"]

    def _mask(self, **arguments: Any) -> Tensor:
        arguments["allow_is_bidirectional_skip"] = False
        mask: Tensor = eager_mask(**arguments)
        self._masks.append((mask, mask.clone(), MaskRule({"use_vmap": False} | arguments)))
        return mask

    def embed(self, ids: Tensor) -> Tensor:
        if not ids.equal(self.step.batch.ids[None]):
            raise Unreproducible("it looks up other tokens in its embedding than it is given")
        return super().embed(ids).clone()

    def compute(self, path: str, inputs: tuple[Tensor, ...], outputs: int, function: Callable[[], Tensor]) -> Tensor:
        self.calls.append(Call(path, tuple(x.clone() for x in inputs), function()))
        return self.calls[-1].output.clone()

    def slice_of(self, spec: LinearSpec, place: int, x: Tensor, product: Callable[[], Tensor]) -> Tensor:
        if x is self._shared_input and not x.allclose(self._as_it_was, 0, 0, equal_nan=True):
            raise Unreproducible(f"it changes the input of {spec.slices[place].module} in place while others share it")
        self._as_it_was: Tensor = x.clone()
        return super().slice_of(spec, place, x, product)

    def head(self, hidden: Tensor) -> Tensor:
        self.calls.append(Call(HEAD_CALL, (hidden[0].clone(),), hidden[0, :, :0]))
        return hidden[..., :0]

    def attend(self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]) -> Tensor:
        path, like = self._paths[module], self.step.batch.hidden
        if any((len(x), x.shape[2]) != (1, len(like)) for x in (q, k, v)) or k.shape[1] != v.shape[1]:
            raise Unreproducible(f"{path} has other keys than one for each token, such as compressed or learned ones")
        if not (getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]):
            raise Unreproducible(f"{path} {NOT_CAUSAL}")
        for name, value in options.items():
            if isinstance(value, Tensor) and name not in (SINKS, "position_ids"):
                raise Unreproducible(f"{path} gives its attention a tensor `{name}`, which ours does not take")
        rule = next((rule for given, made, rule in self._masks if given is mask and made.equal(mask)), None)
        if rule is None:
            raise Unreproducible(f"{path} makes a mask of its own, as ALiBi, learned biases and sparse attention do")
        widths, view = (k.shape[3], v.shape[3]), self._view(path)
        if like.is_cuda and max(widths) > GPU_HEAD_WIDTHS[-1]:
            raise Unreproducible(f"{path} has heads wider than {GPU_HEAD_WIDTHS[-1]}, the most that a GPU takes")
        if (sinks := options.get(SINKS)) is not None:
            view = view._replace(sinks=sinks.detach().float().flatten().clone())
        scale, width = float(options.get("scaling") or widths[0] ** -0.5), cached_width(max(widths), like.device)
        shape = AttentionShape(
            q.shape[1], k.shape[1], width, None, scale, like.dtype, self._cache_dtype, options.get("softcap")
        )
        self.attentions.append(AttentionCall(path, module, options, rule, widths, shape, view))
        return self.attentions[-1].own(q, k, v, mask)
