"""The packer's messages: the jobs that the API process sends, and the one result of each."""

from pathlib import Path

from msgspec import Struct

from loramux.app.common.heads import Head
from loramux.app.common.messages import Failure
from loramux.app.registry.store.base_samples import Samples

WeightedFolder = tuple[Path, float]  # an adapter's folder, and its weight in the mix


class Summary(Struct, kw_only=True, tag=True):
    """What inspecting an adapter finds out."""

    rank: int  # the largest
    modules: list[str]  # the last part of their paths, such as q_proj
    bytes: int  # packed, as on the host and on the device
    trained_on: str | None
    warnings: list[str]
    vocab_size: int
    invocation_tokens: list[int] | None  # aLoRA's
    text_files: list[str]  # tokenizer, template and generation files that differ in meaning from the base's
    has_template: bool = False  # it was saved with the base's chat template, which is not among `text_files`
    kinds: list[str]  # such as LoRA, DoRA or replaced norms
    head: Head | None = None
    head_files: tuple[str, ...] = ()  # those that `head` was read from, which no request needs


class Inspect(Struct, tag=True):
    id: int
    folder: Path
    keep: bool = False  # hold it open and checked, for a Pack, until Discard


class Discard(Struct, tag=True):
    id: int
    folder: Path


class Measure(Struct, tag=True):
    id: int
    parts: list[WeightedFolder]


class Pack(Struct, tag=True):
    """Its result says whether it has left DoRA's gains for the engine to finish."""

    id: int
    parts: list[WeightedFolder]
    offset: int
    size: int
    resident_norms: bool = False  # allows that


class SampleBase(Struct, tag=True):
    id: int
    folder: Path


Job = Inspect | Discard | Measure | Pack | SampleBase
Result = Summary | Samples | int | bool | None


class JobResult(Struct):
    id: int
    result: Result = None
    failure: Failure | None = None
