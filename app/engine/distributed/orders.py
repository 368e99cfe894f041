"""What the driver tells every worker, in one order for all. Needs no torch."""

from typing import NamedTuple

from loramux.app.common.messages import EngineSettings
from loramux.app.engine.span import Span
from loramux.base_model.distributed.parallel_config import ParallelConfig

GPU_UNIT = 16  # the kernels take widths that are multiples of this


class LoadModel(NamedTuple):
    settings: EngineSettings


class Hold(NamedTuple):
    """Answered with None, once the worker no longer reads the adapter in the host arena."""

    key: str
    offset: int
    size: int


class Release(NamedTuple):
    key: str


class Evict(NamedTuple):
    key: str


class Execute(NamedTuple):
    spans: list[Span]


Order = LoadModel | Hold | Release | Evict | Execute


def split_of(settings: EngineSettings) -> ParallelConfig:
    unit = GPU_UNIT if settings.device == "cuda" else 1
    return ParallelConfig(settings.tensor_parallel, unit, settings.expert_parallel, settings.data_parallel_attention)
