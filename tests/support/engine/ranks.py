"""A group of gloo ranks that this process leads. It serves one engine after another: Harness(..., ranks=group)."""

import os
from contextlib import contextmanager

import pytest
from torch import distributed

from loramux.app.common.host_arena import create_arena
from loramux.app.common.messages import EngineSettings
from loramux.app.engine.core import EngineCore
from loramux.app.engine.distributed.data_parallel import make_runner
from loramux.app.engine.distributed.tensor_parallel import join_ranks
from loramux.app.engine.distributed.workers import Workers
from loramux.app.engine.runner.host_memory import open_host


class Group:
    def __init__(self, size, arena, workers):
        self.size = size
        self.host = open_host(arena)
        self.workers = workers

    def engine(self, settings, overlap):
        return EngineCore(settings, self.host, overlap, make_runner(settings, self.host, self.workers))

    @property
    def collectives(self):
        """So far, as gloo counts them."""
        return distributed.group.WORLD._get_sequence_number_for_group()


@contextmanager
def group_of(size, model_folder):
    settings, arena = EngineSettings(model_folder=str(model_folder), tensor_parallel=size), create_arena(64 << 20)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")
        workers = Workers(settings, arena, print)
    try:
        join_ranks(settings, 0, workers.folder)
        yield Group(size, arena, workers)
        distributed.destroy_process_group()
    finally:
        for child in workers.children:
            child.process.kill()
            child.process.wait()
        workers.await_loss()
        os.close(arena)
