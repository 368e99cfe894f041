"""A real packer and a real engine make a DoRA adapter together, as they do on a GPU."""

import asyncio
import os

import pytest
import torch

from loramux.app.common.host_arena import create_arena
from loramux.app.common.messages import EngineSettings, Failure
from loramux.app.engine.client import EngineClient
from loramux.app.engine.runner.host_memory import open_host
from loramux.app.registry.packer.client import Packer
from loramux.app.registry.packer.with_engine import PackerWithEngine, takes_resident_norms
from loramux.base_model.loader.checkpoint import Checkpoint
from tests.support.adapters.kinds import KINDS
from tests.support.engine.resident_norms import assert_same_vectors

EXTENT = 1 << 20


def test_a_gpu_takes_the_norms_unless_results_must_repeat():
    def takes(**settings):
        return takes_resident_norms(EngineSettings(model_folder="model", **settings))

    assert takes(device="cuda") and not takes(device="cuda", deterministic=True) and not takes(device="cpu")


@pytest.mark.soak
@pytest.mark.anyio
async def test_the_engines_norms_are_the_packers(model_folder, tmp_path):
    sizes = {"adapter_memory": EXTENT, "kv_memory": EXTENT}
    settings, arena = (
        EngineSettings(model_folder=str(model_folder), dtype="bfloat16", **sizes),
        create_arena(2 * EXTENT),
    )
    engine, packer = EngineClient(settings, arena), Packer(settings, "tiny", arena)
    running = asyncio.create_task(engine.run(timeout=3600))
    parts, (alone, together) = [(KINDS["dora_ends"].write(model_folder, tmp_path), 1.0)], open_host(arena).chunk(2)
    specs = Checkpoint(model_folder).linear_specs
    try:
        size = await packer.measure(parts)
        assert not await packer.pack(parts, 0, size)
        assert await packer.pack(parts, EXTENT, size, resident_norms=True) and not together.equal(alone)
        await PackerWithEngine(packer, engine, resident_norms=True).pack(parts, EXTENT, size)
        assert_same_vectors(together, alone, specs, torch.bfloat16)
    finally:
        engine.stop(Failure("stopped", "The test is over."))
        await running
        await packer.close()
        engine.close()
        os.close(arena)
