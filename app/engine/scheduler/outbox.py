"""Outputs on their way to the API process."""

from loramux.app.common.messages import Output
from loramux.lora.memory.pool import AdapterPool


class Outbox:
    def __init__(self, pool: AdapterPool) -> None:
        self.outputs: list[Output] = []
        self._last: list[tuple[Output, str | None]] = []
        self._pool = pool

    def __bool__(self) -> bool:
        return bool(self.outputs or self._last)

    def add_last(self, output: Output, adapter: str | None) -> None:
        """A last Output lets the API reuse the adapter's host memory, so it is kept while a copy reads that."""
        self._last.append((output, adapter))

    def take(self) -> list[Output]:
        outputs, self.outputs = self.outputs, []
        last, self._last = self._last, []
        for output, adapter in last:
            if adapter is not None and self._pool.reading(adapter):
                self._last.append((output, adapter))
            else:
                outputs.append(output)
        return outputs
