"""The driver's engine: the ordinary one, whose steps and changes to the pool are also ordered of the workers."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial

import torch
from msgspec.structs import replace
from torch import Tensor

from loramux.app.common.messages import Command, EngineOutputs, EngineRequest, EngineSettings, HostAdapter, Pin, Ready
from loramux.app.common.recent import Recent
from loramux.app.engine.core import EngineCore, InFlightBatch
from loramux.app.engine.distributed.data_parallel import make_runner
from loramux.app.engine.distributed.orders import Evict, Execute, Hold, LoadModel, Release
from loramux.app.engine.distributed.tensor_parallel import TensorParallelRunner
from loramux.app.engine.distributed.workers import Workers
from loramux.app.engine.scheduler.scheduler import SchedulerOutput
from loramux.base_model.distributed.parallel_config import Shard
from loramux.lora.memory.shard_pool import ShardPool

REMEMBERED_SIZES = 1 << 16


class DriverPool(ShardPool):
    def __init__(
        self, workers: Workers, size: int, host: Tensor, shard: Shard, dtype: torch.dtype, device: torch.device
    ) -> None:
        super().__init__(size, host, shard, dtype, device)
        self._workers = workers
        self._unanswered: OrderedDict[str, int] = OrderedDict()  # the number of each one's last hold, ascending

    def hold(self, key: str, offset: int, size: int) -> None:
        self._workers.send(Hold(key, offset, size))
        self._unanswered[key] = self._workers.holds
        self._unanswered.move_to_end(key)
        super().hold(key, offset, size)

    def release(self, key: str) -> None:
        self._workers.send(Release(key))
        super().release(key)

    def evict(self, key: str) -> None:
        self._workers.send(Evict(key))
        super().evict(key)

    def reading(self, key: str) -> bool:
        return key in self._unanswered or super().reading(key)

    def advance(self) -> None:
        while self._unanswered and next(iter(self._unanswered.values())) <= self._workers.answered:
            self._unanswered.popitem(last=False)
        super().advance()


class DriverEngine(EngineCore):
    """It plans with the sizes of one rank's parts, and reports the adapter memory of all ranks together."""

    runner: TensorParallelRunner

    def __init__(self, settings: EngineSettings, host: Tensor, workers: Workers, overlap: bool | None = None) -> None:
        workers.send(LoadModel(settings))
        super().__init__(settings, host, overlap, make_runner(settings, host, partial(DriverPool, workers)))
        self._workers = workers
        self._ranks = settings.tensor_parallel
        self._sizes: Recent[str, int] = Recent(REMEMBERED_SIZES)

    def ready(self) -> Ready:
        memory = self.runner.pool.capacity * self._ranks
        return replace(super().ready(), adapter_memory=memory)

    def handle(self, command: Command) -> None:
        if isinstance(command, EngineRequest | Pin) and command.adapter:
            command = replace(command, adapter=self._part(command.adapter))
        super().handle(command)

    def step(self, meanwhile: Callable[[], None] = lambda: None) -> EngineOutputs:
        report = super().step(meanwhile)
        report.load.adapter_bytes *= self._ranks
        return report

    def _launch(self, plan: SchedulerOutput) -> InFlightBatch:
        self._workers.send(Execute(plan.spans))
        return super()._launch(plan)

    def _part(self, whole: HostAdapter) -> HostAdapter:
        size = self._sizes.keep(whole.key, self._sizes.get(whole.key) or self.runner.pool.measure(whole.offset))
        return replace(whole, size=size)
