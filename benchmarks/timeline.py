"""Where the GPU's time goes, from a torch profile."""

from collections import defaultdict

import torch
from torch.profiler import ProfilerActivity, profile


def print_timeline(run, steps, most=16):
    """Kernels overlap, so each is charged the time from the end of the one before it to its own end."""
    with profile(activities=[ProfilerActivity.CUDA]) as recorded:
        for _ in range(steps):
            run()
        torch.cuda.synchronize()
    kernels = [event for event in recorded.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    kernels.sort(key=lambda event: event.time_range.end)
    times, clock, previous = defaultdict(list), kernels[0].time_range.start, ""
    for event in kernels:
        name = event.name.removeprefix("void ").split("<")[0][-44:]
        times[f"{name} after {previous[-24:]}"].append(event.time_range.end - clock)
        clock, previous = event.time_range.end, name
    for name, each in sorted(times.items(), key=lambda entry: -sum(entry[1]))[:most]:
        print(f"  {sum(each) / steps:8.0f} us a step = {len(each) / steps:5.1f} x {sum(each) / len(each):6.1f}  {name}")
