"""The driver's end of the workers' processes. Needs no torch, so they start before the driver imports that."""

import os
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import ForkingPickler

from loramux.app.common.hardware import count_gpus
from loramux.app.common.messages import EngineSettings
from loramux.app.engine.client import describe_exit
from loramux.app.engine.distributed.orders import Order, split_of
from loramux.base_model.config import ModelConfig, ModelRejected
from loramux.lora.memory.adapter_cache import LoadAdapter

COMMAND = (sys.executable, "-P", "-m", "loramux.app.engine.distributed")
GRACE = 1.0  # seconds that a failing rank waits, in case another's end is the cause and should be told instead


def check_ranks(settings: EngineSettings, config: ModelConfig) -> None:
    split_of(settings).check(config)
    if (ranks := settings.tensor_parallel) == 1:
        return
    if settings.lora_backend == "flashinfer":
        raise ModelRejected("--lora-backend flashinfer serves one rank. With --tensor-parallel, use triton.")
    if settings.device == "cuda" and (count := count_gpus()) < ranks:
        raise ModelRejected(
            f"--tensor-parallel {ranks} needs as many GPUs, and this process sees {count}. "
            "Lower it, or check CUDA_VISIBLE_DEVICES."
        )


class Workers:
    """The processes of all ranks but 0. A worker exits when its connection closes, however the driver ends."""

    def __init__(self, settings: EngineSettings, arena_fd: int, on_loss: Callable[[str], None]) -> None:
        """`on_loss` is told why a worker ended. It is called on another thread, as the driver's may wait forever."""
        self.folder = tempfile.mkdtemp(prefix="loramux-")  # where the ranks find each other
        self.loads = 0  # of adapters, ordered so far
        self.processes: list[subprocess.Popen[bytes]] = []
        self._connections: list[Connection] = []
        self._answered = [0] * (settings.tensor_parallel - 1)
        self._on_loss = on_loss
        for rank in range(1, settings.tensor_parallel):
            ours, theirs = Pipe()
            with theirs:
                process = subprocess.Popen(
                    [*COMMAND, str(rank), self.folder, str(theirs.fileno()), str(arena_fd)],
                    stdin=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno(), arena_fd],
                    env=_own_gpu_first(rank, settings.tensor_parallel) if settings.device == "cuda" else None,
                    process_group=0,  # so that the system hangs up on one that is stopped when the driver ends
                )
            self.processes.append(process)
            self._connections.append(ours)
            ours.send(settings)
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    @property
    def answered(self) -> int:
        """How many of the loads every worker has answered."""
        return min(self._answered)

    def send(self, order: Order) -> None:
        self.loads += isinstance(order, LoadAdapter)
        encoded = ForkingPickler.dumps(order)
        for connection in self._connections:
            connection.send_bytes(encoded)

    def await_loss(self) -> None:
        """After an error in the driver, which may only be the echo of a worker's end."""
        self._watcher.join(GRACE)

    def _watch(self) -> None:
        while True:
            ready = wait(self._connections)
            for index, connection in enumerate(self._connections):
                if connection not in ready:
                    continue
                with suppress(EOFError, OSError):
                    if (words := connection.recv()) is None:
                        self._answered[index] += 1
                        continue
                    return self._lose(f"Rank {index + 1}: {words}")
                return self._lose(describe_exit(f"Rank {index + 1}", self.processes[index].wait()))

    def _lose(self, cause: str) -> None:
        for process in self.processes:
            process.kill()
        shutil.rmtree(self.folder, ignore_errors=True)
        self._on_loss(cause)


def _own_gpu_first(rank: int, ranks: int) -> dict[str, str]:
    """Each rank runs on its device 0. The others stay visible, for NCCL to reach them directly."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(ranks)))).split(",")[:ranks]
    return os.environ | {"CUDA_VISIBLE_DEVICES": ",".join(visible[rank:] + visible[:rank])}
