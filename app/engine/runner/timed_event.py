"""Events that tell the time between them, on a GPU and on a CPU."""

import time
from typing import Any

import torch


class HostEvent(torch.cpu.Event):
    """On a CPU, work is done once it has been launched."""

    at = 0.0

    def record(self, stream: object = None) -> None:
        self.at = time.perf_counter()

    def elapsed_time(self, later: "HostEvent") -> float:
        """In milliseconds, as CUDA's."""
        return 1e3 * (later.at - self.at)


def timed_event(device: torch.device) -> Any:
    return torch.cuda.Event(enable_timing=True) if device.type == "cuda" else HostEvent()
