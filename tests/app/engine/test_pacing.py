"""The overlap loop against a device on a simulated clock, whose steps take 8 ms."""

from types import SimpleNamespace

import pytest

from loramux.app.common.messages import EngineSettings
from loramux.app.engine import core, pacing
from loramux.app.engine.runner import executor
from loramux.app.engine.runner.executor import InFlightBatch
from tests.support.engine.harness import Harness

STEP = 0.008


class Device:
    def __init__(self, launch_time):
        self.now = self.free_at = self.idle = 0.0
        self._launch_time = launch_time

    def launch(self, output, *events):
        """Stands in for InFlightBatch, of which one is made for each launch."""
        self.now += self._launch_time
        self.idle += max(self.now - self.free_at, 0)
        self.free_at = done = max(self.now, self.free_at) + STEP
        event = SimpleNamespace(record=lambda: None, query=lambda: self.now >= done, elapsed_time=lambda _: 1e3 * STEP)
        return InFlightBatch(output, *(event for _ in events))

    def tick(self):
        self.now += 0.0001


@pytest.mark.parametrize(("launch_time", "steps_to_first_token"), [(0.001, 2), (0.007, 3)])
def test_a_request_joins_the_very_next_step_if_that_cannot_idle_the_device(
    model_folder, monkeypatch, launch_time, steps_to_first_token
):
    harness, device = Harness(EngineSettings(model_folder=str(model_folder)), overlap=True), Device(launch_time)
    clock = SimpleNamespace(perf_counter=lambda: device.now, monotonic=lambda: device.now)
    monkeypatch.setattr(core, "time", clock)
    monkeypatch.setattr(pacing, "time", clock)
    monkeypatch.setattr(executor, "InFlightBatch", device.launch)
    harness.submit(harness.request([2, 3], max_new_tokens=40))
    for _ in range(15):
        harness.engine.step(device.tick)
    late, due, steps = [harness.request([4, 5])], device.now + 0.003, 1

    def receive():
        device.tick()
        if late and device.now > due:
            harness.submit(late.pop())

    while len(harness.engine.step(receive).outputs) < 2 and harness.engine.busy:
        steps += 1
    assert steps == steps_to_first_token
    assert device.idle == pytest.approx(launch_time)  # before the first step
