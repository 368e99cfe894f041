"""What the leader tells every follower, in one order for all. Needs no torch."""

from typing import NamedTuple

from loramux.app.engine.step import Span
from loramux.app.messages import EngineSettings
from loramux.base_model.ranks.split import Split

GPU_UNIT = 16  # the kernels take widths that are multiples of this


class Load(NamedTuple):
    settings: EngineSettings


class Hold(NamedTuple):
    """Answered with None, once the follower no longer reads the adapter in the host arena."""

    key: str
    offset: int
    size: int


class Release(NamedTuple):
    key: str


class Evict(NamedTuple):
    key: str


class Run(NamedTuple):
    spans: list[Span]


Order = Load | Hold | Release | Evict | Run


def split_of(settings: EngineSettings) -> Split:
    unit = GPU_UNIT if settings.device == "cuda" else 1
    return Split(settings.tensor_parallel, unit, settings.expert_parallel, settings.data_parallel_attention)
