"""Lets several ranks share one GPU, which NCCL refuses: they add up through gloo, and so capture no graphs.

As a module, this is such a rank's worker.
"""

import pytest
from torch import distributed

from loramux.app.engine.distributed import __main__ as worker
from loramux.app.engine.runner.cuda_graphs import CudaGraphs


def share_one_gpu(patch):
    join = distributed.init_process_group
    patch.setattr(distributed, "init_process_group", lambda _, device_id, **options: join("gloo", **options))
    patch.setattr(CudaGraphs, "shapes", lambda *_: [])
    # Our kernel then takes all of ordinary attention, so that no family waits for a build of its own.
    patch.setattr("loramux.kernels.attention.auto_backend.uses_flashinfer", lambda *_: False)


if __name__ == "__main__":
    share_one_gpu(pytest.MonkeyPatch())
    worker.read_first_config = lambda *_: None  # which would hide torch, and that is imported already
    worker.main()
