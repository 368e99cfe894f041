"""A group of gloo ranks that this process leads. It serves one engine after another: Harness(..., ranks=group)."""

import os
from contextlib import contextmanager

import pytest
from torch import distributed

from loramux.app.engine.host_memory import open_host
from loramux.app.engine.ranks.followers import Followers
from loramux.app.engine.ranks.leading import LeadingEngine
from loramux.app.engine.ranks.runner import join_ranks
from loramux.app.host_arena import create_arena
from loramux.app.messages import EngineSettings


class Group:
    def __init__(self, size, arena, followers):
        self.size = size
        self.host = open_host(arena)
        self.followers = followers

    def engine(self, settings, overlap):
        return LeadingEngine(settings, self.host, self.followers, overlap)

    @property
    def collectives(self):
        """So far, as gloo counts them."""
        return distributed.group.WORLD._get_sequence_number_for_group()


@contextmanager
def group_of(size, model_folder):
    settings, arena = EngineSettings(model_folder=str(model_folder), tensor_parallel=size), create_arena(64 << 20)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")
        followers = Followers(settings, arena, print)
    try:
        join_ranks(settings, 0, followers.folder)
        yield Group(size, arena, followers)
        distributed.destroy_process_group()
    finally:
        for process in followers.processes:
            process.kill()
            process.wait()
        followers.await_loss()
        os.close(arena)
