"""Runs one change again and again, each time in a new store and a new process, and breaks it one step later.

    python -m tests.app.registry.interrupted kill|full|trace STORES MODEL SUMMARY OLD [NEW] < SAMPLES

Store STORES/N gets OLD as version 1 of "a", and then a pinned PUT of NEW that is broken at step N: by SIGKILL,
or by a disk that is full from then on. A step is a system call that writes, or either end of a call to a bucket.
Without NEW, the change is the store's first tag. Prints how each run ended. The processes are forked, so they cost
milliseconds, and hold no torch: they are given the packer's summary and samples, and there is no engine.
"""

import asyncio
import errno
import itertools
import os
import signal
import sys
import traceback
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock, patch

import msgspec

from loramux.app.common.errors import Problem
from loramux.app.common.host_arena import create_arena
from loramux.app.common.messages import EngineSettings
from loramux.app.common.settings import Settings
from loramux.app.common.startup import keep_torch_out
from loramux.app.registry.metadata import Edits
from loramux.app.registry.packer.protocol import Summary
from loramux.app.registry.registry import Registry
from loramux.app.registry.store.base_samples import Samples
from loramux.app.registry.store.bucket import Bucket
from loramux.base_model.loader.hf_config import read_config

ACKNOWLEDGED, UNBROKEN, REFUSED = 10, 11, 12


def arm(mode, step, in_bucket):
    """Returns a function that says whether the step was reached."""
    count, reached = itertools.count(1), []

    def tick(takes_room=False):
        if next(count) >= step:
            reached.append(True)
            if mode == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            if takes_room:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def before(call):
        return lambda *args: tick(True) or call(*args)

    def around(call):
        async def counted(*args):
            tick()
            result = await call(*args)
            tick()
            return result

        return counted

    def audit(event, args):
        if event in ("os.mkdir", "os.link") or (event == "open" and args[2] & os.O_CREAT):
            tick(True)
        elif event in ("os.remove", "os.rmdir", "os.rename"):
            tick()

    if in_bucket:
        for name in "note", "publish", "create", "remove":
            setattr(Bucket, name, around(getattr(Bucket, name)))
    else:
        os.pwrite, os.fsync = before(os.pwrite), before(os.fsync)
        sys.addaudithook(audit)
    return lambda: bool(reached)


async def run(mode, step, samples, stores, model, summary, old, new=None):
    settings = Settings(
        engine=EngineSettings(model_folder=model),
        model="tiny",
        served_model_name="tiny",
        store=f"{stores}/{step}",
        adapter_roots=(old, new or old),
        keep_versions=1,
    )
    packer = AsyncMock(forget=Mock(), **{"inspect.return_value": msgspec.json.decode(summary, type=Summary)})
    packer.sample_base.return_value, packer.pack.return_value = samples, False
    engine = Mock(pin=AsyncMock(), ready=AsyncMock(return_value=SimpleNamespace(adapter_memory=1 << 30)))
    with patch("loramux.app.registry.registry.Packer", return_value=packer):
        registry = Registry(settings, create_arena(1 << 20), engine)
    await registry.start()
    await registry.put("a", old)
    if mode == "trace":
        os.access("answered", os.F_OK)  # a landmark for strace
        return UNBROKEN
    reached = arm(mode, step, "://" in stores)
    try:
        await (registry.put("a", new, pinned=True) if new else registry.amend("a", edits=Edits({"prod": 1})))
    except Problem as problem:
        assert problem.code == "store_full", problem
        return REFUSED
    return ACKNOWLEDGED if reached() else UNBROKEN


def main(mode, *arguments):
    keep_torch_out()
    read_config(Path(arguments[1]))  # imports transformers once, for all the forks
    samples = msgspec.json.decode(sys.stdin.read(), type=Samples)
    for step in itertools.count(1):
        if not (child := os.fork()):
            try:
                os.dup2(2, 1)  # the log
                os._exit(asyncio.new_event_loop().run_until_complete(run(mode, step, samples, *arguments)))
            finally:
                traceback.print_exc()
                os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        print({-signal.SIGKILL: "killed", REFUSED: "refused", ACKNOWLEDGED: "ok", UNBROKEN: "ok"}[status], flush=True)
        if status == UNBROKEN:
            return


if __name__ == "__main__":
    main(*sys.argv[1:])
