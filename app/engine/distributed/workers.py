"""The driver's end of the workers' processes. Needs no torch, so they start before the driver imports that."""

import os
import shutil
import tempfile
import threading
from collections.abc import Callable

import msgspec

from loramux.app.common.channel import encode_extra
from loramux.app.common.child_process import Child, python_module
from loramux.app.common.hardware import count_gpus
from loramux.app.common.messages import EngineSettings
from loramux.app.engine.client import describe_exit
from loramux.app.engine.distributed.orders import Order, WorkerArguments, WorkerReply, split_of
from loramux.base_model.config import ModelConfig, ModelRejected
from loramux.lora.memory.adapter_cache import LoadAdapter

COMMAND = python_module("loramux.app.engine.distributed")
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
    """The processes of all ranks but 0."""

    def __init__(self, settings: EngineSettings, arena_fd: int, on_loss: Callable[[str], None]) -> None:
        """`on_loss` is told why a worker ended. It is called on another thread, as the driver's may wait forever."""
        self.folder = tempfile.mkdtemp(prefix="loramux-")
        self.loads = 0  # of adapters, ordered so far
        self.children: list[Child[WorkerReply, msgspec.Raw]] = []
        ranks = settings.tensor_parallel
        self._answered = [0] * (ranks - 1)
        self._on_loss = on_loss
        self._first_loss, self._lost = threading.Lock(), threading.Event()
        for rank in range(1, ranks):
            arguments = WorkerArguments(settings, rank, self.folder, arena_fd)
            gpus = _own_gpu_first(rank, ranks) if settings.device == "cuda" else {}
            self.children.append(Child(COMMAND, arguments, WorkerReply, descriptors=[arena_fd], environment=gpus))
        for rank in range(1, ranks):
            threading.Thread(target=self._watch, args=[rank], daemon=True).start()

    @property
    def answered(self) -> int:
        """How many of the loads every worker has answered."""
        return min(self._answered)

    def send(self, order: Order) -> None:
        self.loads += isinstance(order, LoadAdapter)
        encoded = msgspec.Raw(msgspec.msgpack.encode(order, enc_hook=encode_extra))  # once for all
        for child in self.children:
            child.send(encoded)
        for child in self.children:
            child.flush()  # or the driver could wait for a collective, with the GIL, while the order is half sent

    def await_loss(self) -> None:
        """After an error in the driver, which may only be the echo of a worker's end."""
        self._lost.wait(GRACE)

    def _watch(self, rank: int) -> None:
        child = self.children[rank - 1]
        try:
            while (words := child.receive()) is None:
                self._answered[rank - 1] += 1
            cause = f"Rank {rank}: {words}"
        except EOFError:
            cause = describe_exit(f"Rank {rank}", child.process.wait())
        if self._first_loss.acquire(blocking=False):  # the others' ends follow from it
            for each in self.children:
                each.process.kill()
            shutil.rmtree(self.folder, ignore_errors=True)
            self._on_loss(cause)
            self._lost.set()


def _own_gpu_first(rank: int, ranks: int) -> dict[str, str]:
    """Each rank runs on its device 0. The others stay visible, for NCCL to reach them directly."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(ranks)))).split(",")[:ranks]
    return {"CUDA_VISIBLE_DEVICES": ",".join(visible[rank:] + visible[:rank])}
