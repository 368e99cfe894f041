"""What lies between the products of latent attention. `kernels.latent_reference` has the shapes."""

from types import ModuleType
from typing import Protocol

import torch
from torch import Tensor

from loramux.base_model.projection import Projection
from loramux.kernels import latent_reference
from loramux.kernels.latent_reference import Latent
from loramux.kernels.operands import Placement


class LatentJoints(Protocol):
    def compress(self, done: Projection, y: Tensor, latent: Latent, to: Placement) -> Tensor: ...

    def absorb(self, done: Projection | None, queries: Tensor, latent: Latent, to: Placement) -> None:
        """`done` gave the queries, unless `compress` did."""

    def emit(self, attended: Tensor, latent: Latent) -> Tensor: ...


class BaseLatentJoints:
    def __init__(self, device: torch.device) -> None:
        self._kernels: ModuleType = latent_reference
        if device.type != "cpu":
            from loramux.kernels import latent  # needs the `cuda` extra

            self._kernels = latent

    def compress(self, done: Projection, y: Tensor, latent: Latent, to: Placement) -> Tensor:
        queries: Tensor = self._kernels.compress(y, latent, to)
        return queries

    def absorb(self, done: Projection | None, queries: Tensor, latent: Latent, to: Placement) -> None:
        self._kernels.absorb(queries, latent, to)

    def emit(self, attended: Tensor, latent: Latent) -> Tensor:
        values: Tensor = self._kernels.emit(attended, latent)
        return values
