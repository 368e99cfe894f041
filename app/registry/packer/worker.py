"""The packer's loop. Each job has a thread and shares a few helpers, so a long job does not hold up the others."""

import mmap
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NoReturn

import torch

from loramux.app.common.child_process import Parent
from loramux.app.common.errors import Problem
from loramux.app.common.host_arena import map_arena
from loramux.app.common.messages import EngineSettings, Failure
from loramux.app.registry.packer.base_sampler import sample_base
from loramux.app.registry.packer.inspector import Inspector, map_for
from loramux.app.registry.packer.protocol import (
    Discard,
    Inspect,
    Job,
    JobResult,
    Measure,
    Result,
    SampleBase,
)
from loramux.base_model.config import ModelRejected
from loramux.base_model.implementations import open_checkpoint
from loramux.lora.adapter import Adapter, AdapterRejected
from loramux.lora.memory.packed import pack, packed_size
from loramux.lora.mix import mix_adapters
from loramux.lora.peft.reader import build_adapter
from loramux.lora.peft.saved import SavedAdapter, open_adapter
from loramux.lora.threads import side_by_side

THREADS = 32
TOUCH_BYTES = 8 << 20


class JobRunner:
    """Runs the packer's jobs against the base model's checkpoint."""

    def __init__(self, settings: EngineSettings, base_name: str, arena_fd: int) -> None:
        self._checkpoint = open_checkpoint(Path(settings.model_folder), settings.quantize, settings.model_impl)
        self._dtype: torch.dtype = getattr(torch, settings.dtype)
        self._max_rank = settings.max_rank
        self._inspector = Inspector(self._checkpoint, base_name, self._dtype, settings.max_rank)
        self._arena = torch.frombuffer(map_arena(arena_fd), dtype=torch.uint8)
        self._kept: dict[Path, SavedAdapter] = {}

    def serve(self, api: Parent[Job, JobResult]) -> NoReturn:
        sys.setswitchinterval(0.0005)  # a job takes the GIL back after each of thousands of short torch calls
        threads = ThreadPoolExecutor(THREADS)
        while True:
            threads.submit(lambda job: api.send(self._answer(job)), api.receive())

    def _answer(self, job: Job) -> JobResult:
        try:
            return JobResult(job.id, self._do(job))
        except Problem as problem:
            failure = Failure(problem.code, problem.detail)
        except AdapterRejected as error:
            failure = Failure("adapter_refused", str(error))
        except ModelRejected as error:
            failure = Failure("base_unreadable", f"This adapter needs the base model's files. {error}")
        except Exception as error:
            traceback.print_exc()
            failure = Failure("internal_error", f"Reading the adapter failed with {error!r}. See the log.")
        failure.detail = failure.detail.encode(errors="backslashreplace").decode()  # a path need not be UTF-8
        return JobResult(job.id, failure=failure)

    def _do(self, job: Job) -> Result:
        if isinstance(job, SampleBase):
            return sample_base(job.folder, self._checkpoint.config.impl)
        if isinstance(job, Inspect):
            saved = self._open(job.folder)
            summary = self._inspector.summarize(job.folder, saved)
            if job.keep:
                self._kept[job.folder] = saved
            return summary
        if isinstance(job, Discard):
            self._kept.pop(job.folder, None)
            return None
        specs = self._checkpoint.linear_specs
        if isinstance(job, Measure):
            opened = [(self._kept.get(folder) or self._open(folder), weight) for folder, weight in job.parts]
            return packed_size(self._build(opened, outline=True), specs, self._dtype)
        opened = [(self._checked(folder), weight) for folder, weight in job.parts]
        adapter = self._build(opened, resident_norms=job.resident_norms)
        extent = self._arena[job.offset : job.offset + job.size]
        # A write faults for each page that this process has not yet mapped, and a read maps its neighbours too.
        side_by_side(lambda part: part[:: mmap.PAGESIZE].max(), extent.split(TOUCH_BYTES))
        pack(adapter, specs, self._dtype, extent, side_by_side)
        return job.resident_norms and any(update.gain is not None for update in adapter.updates.values())

    def _open(self, folder: Path) -> SavedAdapter:
        return open_adapter(folder, self._checkpoint, self._max_rank)

    def _checked(self, folder: Path) -> SavedAdapter:
        if (saved := self._kept.get(folder)) is None:
            saved = self._open(folder)
            saved.check_values(self._dtype, map_for(saved))  # the replica that registered it may serve another dtype
        return saved

    def _build(
        self, opened: list[tuple[SavedAdapter, float]], outline: bool = False, resident_norms: bool = False
    ) -> Adapter:
        if len(opened) == 1 and opened[0][1] == 1:
            return build_adapter(opened[0][0], self._checkpoint, outline, resident_norms, map_for(opened[0][0]))
        try:
            return mix_adapters(opened, self._checkpoint, self._max_rank)
        except AdapterRejected as error:  # each of them is served by itself
            raise Problem("adapters_do_not_mix", str(error)) from error
