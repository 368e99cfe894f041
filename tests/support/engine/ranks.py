"""A group of gloo ranks that this process leads. It serves one engine after another: Harness(..., ranks=group)."""

import os
import random
from contextlib import contextmanager

import pytest
import torch
from msgspec.structs import replace
from torch import distributed

from loramux.app.common.host_arena import create_arena
from loramux.app.common.messages import EngineSettings
from loramux.app.engine.core import EngineCore
from loramux.app.engine.distributed.data_parallel import make_runner
from loramux.app.engine.distributed.tensor_parallel import join_ranks
from loramux.app.engine.distributed.workers import Workers
from loramux.app.engine.runner.host_memory import open_host
from tests.support.engine.harness import Harness

TOLERANCE = 1e-4
SPLITS = {"tensor": {}, "experts": {"expert_parallel": True}, "attention": {"data_parallel_attention": True}}
SPLITS["both"] = SPLITS["experts"] | SPLITS["attention"]
SCORED = {"logprobs": True, "prompt_logprobs": True, "top_logprobs": 3}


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
def group_of(size, model_folder, device="cpu", host_bytes=64 << 20):
    settings = EngineSettings(model_folder=str(model_folder), device=device, tensor_parallel=size)
    arena = create_arena(host_bytes)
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


def spread(group, settings, adapters, split="tensor", overlap=True, **changes):
    return Harness(replace(settings, tensor_parallel=group.size, **SPLITS[split], **changes), adapters, overlap, group)


def prompt(seed, length):
    return random.Random(seed).choices(range(2, 250), k=length)


def scored(harness):
    """Each adapter and none in one batch, with prompts that span steps."""
    return harness.run(
        harness.request(prompt(n, 5 + 4 * n), name, adapter_start=7 * (name == "alora"), max_new_tokens=3, **SCORED)
        for n, name in enumerate([None, *harness.adapters])
    )


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.tokens, ours.finish) == (theirs.tokens, theirs.finish)
        assert ours.finish in ("stop", "length")
        torch.testing.assert_close(ours.logprobs, theirs.logprobs, atol=TOLERANCE, rtol=0)
        torch.testing.assert_close(ours.embedding, theirs.embedding, atol=TOLERANCE, rtol=0)
