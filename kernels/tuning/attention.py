"""Launch settings of the Triton attention kernel: where it is faster than FlashInfer, and for `--deterministic`."""

from typing import NamedTuple

from loramux.kernels.platform import Platform


class AttentionLaunch(NamedTuple):
    """The kernel's tile sizes. The last bits depend on them, so they follow the model and card, never the step."""

    rows: int
    keys: int
    values: int  # columns of a head's result. The thread blocks that share a head each repeat its scores
    stages: int
    registers: int = 255  # for each thread: 168 let three thread blocks share an SM


# By the architecture, a head's width and the bytes of a cached value: for steps that only decode, and for those with
# prompts too. `benchmarks/attention.py` times the candidates. Any other case is left to FlashInfer.
LAUNCHES = {
    ("sm_90", 64, 2): (
        AttentionLaunch(rows=16, keys=64, values=64, stages=5, registers=168),
        AttentionLaunch(rows=64, keys=32, values=64, stages=7),
    ),
    ("sm_90", 128, 2): (
        AttentionLaunch(rows=64, keys=32, values=128, stages=7),
        AttentionLaunch(rows=64, keys=32, values=128, stages=5, registers=168),
    ),
    ("sm_90", 128, 1): (
        AttentionLaunch(rows=16, keys=64, values=128, stages=5, registers=168),
        AttentionLaunch(rows=64, keys=32, values=128, stages=5, registers=168),
    ),
    ("sm_90", 256, 2): (
        AttentionLaunch(rows=16, keys=32, values=256, stages=5),
        AttentionLaunch(rows=64, keys=32, values=256, stages=3),
    ),
}


def invariant_launch(platform: Platform, width: int) -> AttentionLaunch:
    """Page numbers are read before keys, so five stages keep two tiles on their way."""
    if width <= 128:
        return AttentionLaunch(rows=64, keys=64 if width == 64 else 32, values=width, stages=5, registers=168)
    if platform.is_hopper:
        return AttentionLaunch(rows=64, keys=32, values=256, stages=5 if width == 256 else 3)
    return AttentionLaunch(rows=64 if width == 256 else 32, keys=32, values=128, stages=3)
