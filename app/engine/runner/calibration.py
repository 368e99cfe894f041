"""Times decoding steps of a few sizes at the start, so that the first drafts already know what a row costs."""

import time

import torch

from loramux.app.engine.runner.model_runner import ModelRunner
from loramux.app.engine.runner.segments import HiddenStates
from loramux.app.engine.runner.timed_event import timed_event
from loramux.app.engine.scheduler.step_costs import KNOTS, StepCosts, Work
from loramux.app.engine.span import dummy_span


@torch.inference_mode()
def time_steps(runner: ModelRunner, costs: StepCosts, most_rows: int) -> float:
    """Returns the seconds that the host takes to launch a step, as a mean over those sizes."""
    span, launches = dummy_span(2, wanted=1)._replace(tokens=None, start=1, length=1), []
    runner.run([span._replace(slack=int(runner.rewinds))])  # loads the kernels that rewind
    for rows in sorted({min(max(knot, 1), most_rows) for knot in KNOTS}):
        started, done, seconds = timed_event(runner.device), timed_event(runner.device), []
        for _ in range(3):  # the last is launched while the device is busy, as steps are
            started.record()
            began = time.perf_counter()
            runner.logits(HiddenStates(runner.run([span] * rows)))
            seconds.append(time.perf_counter() - began)
            done.record()
        done.synchronize()
        costs.record(Work(rows), started.elapsed_time(done) / 1e3)
        launches.append(min(seconds))
    if runner.recorder:
        runner.recorder.take()
    return sum(launches) / len(launches)
