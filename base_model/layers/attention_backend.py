"""The interface of attention backends, MLA's and GDN's too. Each is planned once a step, and run by many layers."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import torch
from torch import Tensor

from loramux.kernels.attention.metadata import AttentionMetadata, AttentionShape
from loramux.kernels.platform import Platform

WORKSPACE = 96 << 20  # for every 64 sequences' partial results. Our kernel splits its work only as far as there is room


def fa2_workspace_bytes(shape: AttentionShape, sm_count: int) -> int:
    """FlashAttention-2 splits a prompt's keys over two thread blocks an SM, and fails if it has no room for that."""
    rows = 128 if shape.width < 256 else 64  # of its largest tile
    return shape.heads // shape.kv_heads * 2 * sm_count * rows * (shape.width + 2) * 4


@dataclass
class AttentionResources:
    """The buffers and limits that the engine gives to all attention backends."""

    pages: Tensor  # the fixed buffer that every step's `AttentionMetadata.pages` starts
    page_size: int
    tokens: int  # of the largest step
    max_sequences: int  # the most sequences in one
    batch_invariant: bool = False  # as for the `Decoder`
    _shared: list[Tensor] = field(default_factory=list)

    def workspace(self, shape: AttentionShape | None = None) -> Tensor:
        """Backends run one after another, so they share it. Ordinary attention gives its shape."""
        size, platform = WORKSPACE * -(-self.max_sequences // 64), Platform.of(self.pages.device)
        if shape and not platform.is_hopper:
            size = max(size, fa2_workspace_bytes(shape, platform.sm_count))
        if not self._shared or len(self._shared[-1]) < size:
            self._shared.append(self.pages.new_zeros(size, dtype=torch.uint8))
        return self._shared[-1]


class AttentionBackend(Protocol):
    """Runs one kind of attention over the KV cache or the recurrent state. `kernels` has the implementations."""

    def plan(self, metadata: AttentionMetadata, fixed: bool) -> None:
        """With `fixed`, all rows decode, and a CUDA graph of so many rows can replay the calls that follow."""

    @property
    def run(self) -> Callable[..., None]:
        """Writes its result into an argument. Rows past the planned ones are left alone."""


class AttentionBackendSpec(Protocol):
    """Says which backend a layer needs. Layers whose specs are equal share one."""

    def build(self, resources: AttentionResources) -> AttentionBackend: ...


class AttentionBackends:
    """All of a model's backends, by their specs. This is the `Attend` that the engine gives to a forward pass."""

    def __init__(
        self,
        specs: Iterable[tuple[AttentionBackendSpec, int | None]],
        resources: AttentionResources,
        window_pages: Tensor,
    ) -> None:
        """Each spec comes with its layer's window. One that has a window reads `window_pages` instead."""
        windows, in_window = dict(specs), replace(resources, pages=window_pages)
        self._backends = {spec: spec.build(in_window if window else resources) for spec, window in windows.items()}
        self._windows = list(windows.values())
        # Whether all take a decoding sequence with its draft tokens, and a length that the device corrects.
        self.verify = all(getattr(backend, "verifies", False) for backend in self._backends.values())

    def plan(self, metadata: AttentionMetadata, in_window: AttentionMetadata, fixed: bool = False) -> None:
        for backend, window in zip(self._backends.values(), self._windows, strict=True):
            backend.plan(in_window if window else metadata, fixed)

    def __call__(self, spec: AttentionBackendSpec, *arguments: Any) -> None:
        self._backends[spec].run(*arguments)
