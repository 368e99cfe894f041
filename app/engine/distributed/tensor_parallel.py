"""A rank's runner. Every rank makes the same calls on its own, in the same order."""

import os
import sys
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import torch
from torch import Tensor, distributed

from loramux.app.common.messages import EngineSettings
from loramux.app.engine.distributed.orders import split_of
from loramux.app.engine.kv_cache.budget import Budget
from loramux.app.engine.runner.model_runner import ModelRunner
from loramux.app.engine.span import Span
from loramux.base_model.distributed.checkpoint import ShardedCheckpoint
from loramux.base_model.distributed.decoder import TensorParallelDecoder
from loramux.base_model.distributed.parallel_config import Shard
from loramux.base_model.loader.checkpoint import Checkpoint
from loramux.lora.memory.shard_pool import ShardPool

LOOPBACK = "lo" if sys.platform == "linux" else "lo0"
PATIENCE = timedelta(days=1)  # a rank that ends is seen at once, and one that sticks by --engine-timeout

MakePool = Callable[[int, Tensor, Shard, torch.dtype, torch.device], ShardPool]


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


class TensorParallelRunner(ModelRunner):
    decoder: TensorParallelDecoder
    pool: ShardPool

    def __init__(self, settings: EngineSettings, host: Tensor, make_pool: MakePool = ShardPool) -> None:
        self._make_pool = make_pool
        super().__init__(settings, host)

    def _open(self, settings: EngineSettings) -> Checkpoint:
        folder, rank = Path(settings.model_folder), distributed.get_rank()
        self._checkpoint = ShardedCheckpoint(folder, settings.quantize, split_of(settings), rank)
        return self._checkpoint

    def _load(self, checkpoint: Checkpoint, fp8_cache: bool) -> TensorParallelDecoder:
        return TensorParallelDecoder(self._checkpoint, self.dtype, self.device, fp8_cache)

    def _budget(self, settings: EngineSettings) -> Budget:
        """The least of any rank's, once all have loaded their weights and NCCL has taken its buffers."""
        distributed.all_reduce(torch.zeros(1, device=self.device))
        torch.get_device_module(self.device).synchronize()
        least = torch.tensor(super()._budget(settings), device=self.device)
        distributed.all_reduce(least, distributed.ReduceOp.MIN)
        return Budget(*least.tolist())

    def _pool(self, size: int, host: Tensor, checkpoint: Checkpoint) -> ShardPool:
        return self._make_pool(size, host, self._checkpoint.shard, self.dtype, self.device)

    def run(self, spans: list[Span]) -> Tensor:
        self._share_tokens(spans)
        return super().run(spans)

    def _share_tokens(self, spans: list[Span]) -> None:
        """From device to device, as the driver's host has not seen the tokens that it drew last."""
        if any(span.tokens is None for span in spans):
            distributed.broadcast(self.last_tokens, 0)
