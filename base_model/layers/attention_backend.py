"""The interface of attention backends, MLA's and GDN's too. Each is planned once a step, and run by many layers."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import torch
from torch import Tensor

from loramux.kernels.attention.metadata import AttentionMetadata


def workspace_bytes(max_sequences: int) -> int:
    """FlashInfer keeps partial results for every row of a graph. The widest heads that we serve need this much."""
    return (384 << 20) * -(-max_sequences // 256)


@dataclass
class AttentionResources:
    """The buffers and limits that the engine gives to all attention backends."""

    pages: Tensor  # the fixed buffer that every step's `AttentionMetadata.pages` starts
    page_size: int
    tokens: int  # of the largest step
    max_sequences: int  # the most sequences in one
    batch_invariant: bool = False  # as for the `Decoder`
    _shared: list[Tensor] = field(default_factory=list)

    @property
    def workspace(self) -> Tensor:
        """Backends run one after another, so they share it."""
        if not self._shared:
            self._shared.append(self.pages.new_zeros(workspace_bytes(self.max_sequences), dtype=torch.uint8))
        return self._shared[0]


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
