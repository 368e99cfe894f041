"""What the driver tells every worker, in one order for all. Needs no torch."""

from typing import NamedTuple

from msgspec import Struct

from loramux.app.common.messages import EngineSettings, ForgetPixels, Pixels, Sleep, Wake
from loramux.app.engine.kv_cache.copies import PageCopies
from loramux.app.engine.scheduler.encoder_cache import ImageWork
from loramux.app.engine.span import Span
from loramux.base_model.distributed.parallel_config import ParallelConfig
from loramux.lora.memory.adapter_cache import AdapterOp

GPU_UNIT = 16  # the kernels take widths that are multiples of this


class WorkerArguments(NamedTuple):
    settings: EngineSettings
    rank: int
    folder: str  # where the ranks find each other
    arena_fd: int


class LoadModel(Struct, tag=True):
    settings: EngineSettings


class Execute(Struct, tag=True):
    spans: list[Span]


class Encode(Struct, tag=True):
    """Every rank has the whole vision tower and runs it, as each would otherwise wait for the one that did."""

    work: ImageWork


class MeasureRows(Struct, tag=True):
    """Take part in `RowNorms.measure`."""

    offset: int
    indices: list[int]


class CopyPages(Struct, tag=True):
    copies: list[PageCopies]


class AwaitCopies(Struct, tag=True):
    """The driver's copies are done up to this one, so its next steps may use their pages."""

    ticket: int


Order = (
    LoadModel
    | AdapterOp
    | Execute
    | Pixels
    | ForgetPixels
    | Encode
    | MeasureRows
    | CopyPages
    | AwaitCopies
    | Sleep
    | Wake
)
# None answers a LoadAdapter, once the worker no longer reads it in the host arena. A text says why the worker ends.
WorkerReply = str | None


def split_of(settings: EngineSettings) -> ParallelConfig:
    unit = GPU_UNIT if settings.device == "cuda" else 1
    return ParallelConfig(settings.tensor_parallel, unit, settings.expert_parallel, settings.data_parallel_attention)
