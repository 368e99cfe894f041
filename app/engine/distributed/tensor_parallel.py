"""The model runner of one tensor-parallel rank."""

import os
import sys
from collections import deque
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from cachetools import LRUCache
from msgspec.structs import replace
from torch import Tensor, distributed

from loramux.app.common.messages import EngineSettings, ForgetPixels, HostAdapter, Pixels, Sleep, Wake
from loramux.app.engine.distributed.orders import AwaitCopies, CopyPages, Encode, Execute, LoadModel, split_of
from loramux.app.engine.distributed.shard_norms import ShardRowNorms
from loramux.app.engine.distributed.workers import Workers
from loramux.app.engine.kv_cache.copies import PageCopies
from loramux.app.engine.runner.device_memory import MemoryUnavailable
from loramux.app.engine.runner.kv_copier import KVCopier
from loramux.app.engine.runner.kv_memory import KVMemory
from loramux.app.engine.runner.model_runner import ModelRunner
from loramux.app.engine.scheduler.encoder_cache import ImageKey, ImageWork
from loramux.app.engine.span import Span
from loramux.base_model.distributed.checkpoint import ShardedCheckpoint
from loramux.base_model.distributed.decoder import TensorParallelDecoder
from loramux.base_model.distributed.shard import Shard
from loramux.base_model.loader.checkpoint import Checkpoint
from loramux.lora.memory.adapter_cache import AdapterOp, CopyProgress, LoadAdapter
from loramux.lora.memory.pool import Arena
from loramux.lora.memory.shard_pool import ShardPool

REMEMBERED_SIZES = 1 << 16
LOOPBACK = "lo" if sys.platform == "linux" else "lo0"
PATIENCE = timedelta(days=1)  # a rank that ends is seen at once, and one that sticks by --engine-timeout


def join_ranks(settings: EngineSettings, rank: int, folder: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = LOOPBACK
    ranks, on_gpu = settings.tensor_parallel, settings.device == "cuda"
    torch.set_num_threads(max(torch.get_num_threads() // ranks, 1))
    distributed.init_process_group(
        "nccl" if on_gpu else "gloo",
        store=distributed.FileStore(f"{folder}/ranks", ranks),  # type: ignore[attr-defined]
        rank=rank,
        world_size=ranks,
        timeout=PATIENCE,
        device_id=torch.device("cuda", 0) if on_gpu else None,
    )


class DriverPool(ShardPool):
    """The adapter pool of rank 0, which orders the workers to do the same."""

    def __init__(self, workers: Workers, arena: Arena, host: Tensor, shard: Shard, dtype: torch.dtype) -> None:
        super().__init__(arena, host, shard, dtype)
        self._workers = workers
        self._unanswered: deque[tuple[int, str]] = deque()  # each load's number and key

    def apply(self, ops: list[AdapterOp]) -> None:
        for op in ops:
            self._workers.send(op)
            if isinstance(op, LoadAdapter):
                self._unanswered.append((self._workers.loads, op.key))
        super().apply(ops)

    def progress(self) -> CopyProgress:
        while self._unanswered and self._unanswered[0][0] <= self._workers.answered:
            self._unanswered.popleft()
        progress = super().progress()
        progress.reading.update(key for _, key in self._unanswered)
        return progress


class DriverCopier(KVCopier):
    """The copier of rank 0, which orders the workers to do the same. A worker that lags makes its own device wait."""

    def __init__(self, workers: Workers, kv: KVMemory, device: torch.device) -> None:
        super().__init__(kv, device, dp_rank=0)
        self._workers, self._told = workers, 0

    def submit(self, orders: list[PageCopies]) -> None:
        self._workers.send(CopyPages(orders))
        super().submit(orders)

    def progress(self) -> int:
        if (done := super().progress()) > self._told:
            self._told = done
            self._workers.send(AwaitCopies(done))
        return done


class TensorParallelRunner(ModelRunner):
    """Runs one rank's shard of the model. Every rank makes the same calls on its own, in the same order."""

    decoder: TensorParallelDecoder
    pool: ShardPool

    def __init__(self, settings: EngineSettings, host: Tensor, workers: Workers | None) -> None:
        """Only the driver has `workers`."""
        self._workers, self._rank = workers, distributed.get_rank()
        self._part_sizes: LRUCache[str, int] = LRUCache(REMEMBERED_SIZES)
        if workers:
            # All ranks route alike, and have the same hidden states. So the driver alone records, and has a draft head.
            workers.send(LoadModel(replace(settings, enable_return_routed_experts=False, draft=None)))
        super().__init__(settings, host)

    def _open(self, settings: EngineSettings) -> Checkpoint:
        folder, rank = Path(settings.model_folder), distributed.get_rank()
        self._checkpoint = ShardedCheckpoint(folder, settings.quantize, split_of(settings), rank)
        return self._checkpoint

    def _load(self, checkpoint: Checkpoint, fp8_cache: bool) -> TensorParallelDecoder:
        return TensorParallelDecoder(self._checkpoint, self.dtype, self.device, fp8_cache)

    def _least(self, numbers: Sequence[int]) -> list[int]:
        least = torch.tensor(numbers, dtype=torch.int64, device=self.device)
        distributed.all_reduce(least, distributed.ReduceOp.MIN)
        return least.tolist()

    def move_memory(self, command: Sleep | Wake) -> None:
        if self._workers:
            self._workers.send(command)
        super().move_memory(command)

    def _on_all_ranks(self, action: Callable[[], None]) -> None:
        own, refusals = None, [None] * distributed.get_world_size()
        try:
            action()
        except MemoryUnavailable as error:
            own = f"Rank {self._rank}: {error}"
        distributed.all_gather_object(refusals, own, self._hosts)
        if refusal := next(filter(None, refusals), None):
            raise MemoryUnavailable(refusal)

    @cached_property
    def _hosts(self) -> Any:
        """A group that needs no memory of the GPUs."""
        return distributed.new_group(backend="gloo", timeout=PATIENCE)

    def _pool(self, host: Tensor, checkpoint: Checkpoint) -> ShardPool:
        given = self.kv.arena, host, self._checkpoint.shard, self.dtype
        return DriverPool(self._workers, *given) if self._workers else ShardPool(*given)

    def _copier(self) -> KVCopier:
        dp_rank = self._rank if self.settings.data_parallel_attention else 0
        return (
            DriverCopier(self._workers, self.kv, self.device)
            if self._workers
            else KVCopier(self.kv, self.device, dp_rank)
        )

    def row_norms(self, host: Tensor) -> ShardRowNorms:
        return ShardRowNorms(self.decoder, host, self._checkpoint.shard, self._workers)

    def handle_pixels(self, command: Pixels | ForgetPixels) -> None:
        if self._workers:
            self._workers.send(command)
        super().handle_pixels(command)

    def encode(self, work: ImageWork) -> ImageKey | None:
        if self._workers and work:
            self._workers.send(Encode(work))
        return super().encode(work)

    def own_part(self, adapter: HostAdapter) -> HostAdapter:
        if adapter.key not in self._part_sizes:
            self._part_sizes[adapter.key] = self.pool.measure(adapter.offset)
        return HostAdapter(adapter.key, adapter.offset, self._part_sizes[adapter.key])

    def run(self, spans: list[Span]) -> Tensor:
        self._share_step(spans)
        return super().run(spans)

    def _share_step(self, spans: list[Span]) -> None:
        """The last tokens and drafts go from device to device, as the driver's host has not seen them."""
        if self._workers:
            self._workers.send(Execute(spans))
        if any(span.tokens is None for span in spans):
            distributed.broadcast(self.carried.whole, 0)
