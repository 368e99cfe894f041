"""The real worker process, through its client."""

import asyncio
import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest
import torch

from loramux.app.api.http.errors import status_of
from loramux.app.common.errors import Problem
from loramux.app.common.host_arena import create_arena
from loramux.app.common.messages import EngineSettings
from loramux.app.registry.packer.client import Packer
from loramux.base_model.loader.checkpoint import Checkpoint
from loramux.lora.memory.packed import pack, packed_size
from tests.support.adapters.kinds import KINDS, edit_tensors
from tests.support.adapters.reading import read_adapter

EXTENT = 1 << 20


@pytest.fixture(scope="module")
def folders(model_folder, tmp_path_factory):
    root = tmp_path_factory.mktemp("packer")
    return {name: KINDS[name].write(model_folder, root / name) for name in ("plain", "dora", "added_saved")}


@pytest.fixture(scope="module")
def rig(model_folder):
    arena = create_arena(8 * EXTENT)
    packer = Packer(EngineSettings(model_folder=str(model_folder), dtype="float16"), "base", arena)
    with asyncio.Runner() as runner:
        runner.run(packer.start())
        yield runner.run, packer, arena
        runner.run(packer.close())
    os.close(arena)


def worker_of(packer):
    return psutil.Process(packer._worker.process.pid)


def test_jobs_side_by_side_write_what_the_reader_gives(model_folder, folders, rig):
    run, packer, arena = rig
    checkpoint = Checkpoint(model_folder)

    async def load(place, folder):
        size = await packer.measure([(folder, 1)])
        assert size == (await packer.inspect(folder)).bytes
        await packer.pack([(folder, 1)], place * EXTENT, size)
        return os.pread(arena, size, place * EXTENT)

    async def load_all():
        return await asyncio.gather(*(load(place, folder) for place, folder in enumerate(folders.values())))

    for folder, written in zip(folders.values(), run(load_all()), strict=True):
        adapter = read_adapter(folder, checkpoint)
        expected = torch.zeros(packed_size(adapter, checkpoint.linear_specs, torch.float16), dtype=torch.uint8)
        pack(adapter, checkpoint.linear_specs, torch.float16, expected)
        assert written == expected.numpy().tobytes()


def test_refusals_are_problems_and_leave_no_file_open(folders, rig, tmp_path):
    run, packer, _ = rig
    huge = shutil.copytree(folders["plain"], tmp_path / "huge")
    edit_tensors(huge, lambda tensors: {key: tensor * 1e7 for key, tensor in tensors.items()})
    for job, cause in [
        (packer.inspect(huge), "too large for float16"),
        (packer.pack([(huge, 1)], 0, EXTENT), "too large for float16"),
        (packer.measure([(folders["dora"], 0.5)]), "DoRA"),
        (packer.inspect(tmp_path / os.fsdecode(b"\xff")), "Cannot read"),
    ]:
        with pytest.raises(Problem, match=cause) as raised:
            run(job)
        code = "adapters_do_not_mix" if cause == "DoRA" else "adapter_refused"
        assert (status_of(raised.value), raised.value.code) == (422, code)
    if sys.platform == "linux":
        held = [each.path for each in worker_of(packer).memory_maps() + worker_of(packer).open_files()]
        assert not [path for path in held if "adapter_model" in path]


@pytest.mark.skipif(sys.platform != "linux", reason="relies on how Linux opens a FIFO")
def test_a_job_that_is_stuck_holds_up_no_other(folders, rig, tmp_path):
    run, packer, _ = rig
    stuck = shutil.copytree(folders["plain"], tmp_path / "stuck")
    config = stuck / "adapter_config.json"
    text = config.read_text()
    config.unlink()
    os.mkfifo(config)

    async def scenario():
        slow = asyncio.create_task(packer.pack([(stuck, 1)], 0, EXTENT))
        await asyncio.sleep(0)
        assert (await packer.inspect(folders["plain"])).rank == 8
        slow.cancel()
        await packer.inspect(folders["plain"])
        assert not slow.done()  # the worker may still write to its extent
        config.write_text(text)
        with pytest.raises(asyncio.CancelledError):
            await slow

    run(scenario())


def test_a_worker_that_dies_fails_its_jobs_and_is_replaced(folders, rig):
    run, packer, _ = rig

    async def scenario():
        worker = worker_of(packer)
        worker.send_signal(signal.SIGSTOP)
        job = asyncio.create_task(packer.inspect(folders["plain"]))
        await asyncio.sleep(0)
        worker.kill()
        with pytest.raises(Problem) as raised:
            await job
        assert status_of(raised.value) == 503
        assert (await packer.inspect(folders["plain"])).rank == 8

    run(scenario())


def test_the_client_does_not_import_torch():
    code = "import sys, loramux.app.registry.packer.client, loramux.lora.peft.files; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
