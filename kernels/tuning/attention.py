"""Settings of the Triton attention kernel: its tiles, and how its work is spread over the card."""

from typing import NamedTuple

from loramux.kernels.attention.metadata import AttentionShape
from loramux.kernels.attention.work_list import Balance
from loramux.kernels.platform import Platform

SHORTEST_PIECE = 48
TILE_COST = 128
# Prompts beside FlashAttention-3. A time is in the keys that one of its thread blocks takes meanwhile.
PROMPT_SPEED = 0.65  # of our kernel, as a share of its speed
HIDDEN = 0.3  # the share of the decoding rows' time in which our kernel also computes prompts
BLOCK_TIME = 150  # for one of its thread blocks to start and end
LAUNCH_TIME = 300  # of one more kernel
FEWEST_SMS = 4  # which is what Triton's interpreter gets


class AttentionLaunch(NamedTuple):
    """The kernel's tile sizes. The last bits depend on them, so with `--deterministic` they never follow the step."""

    rows: int
    keys: int
    values: int  # columns of a head's result. The thread blocks that share a head each repeat its scores
    stages: int
    registers: int = 255  # for each thread: 168 let three thread blocks share an SM
    resident: int = 2  # thread blocks that an SM then holds
    warps: int = 4
    few_keys: int = 0
    ahead: int = 0
    branch: bool = False


# By the architecture, a head's width and the bytes of a cached value: for steps that only decode, and for those with
# prompts too. `benchmarks/attention.py` times the candidates.
LAUNCHES = {
    ("sm_90", 64, 2): (
        AttentionLaunch(rows=64, keys=64, values=64, stages=5, registers=168, resident=3),
        AttentionLaunch(rows=64, keys=64, values=64, stages=5, registers=168, resident=3),
    ),
    ("sm_90", 128, 2): (
        AttentionLaunch(rows=64, keys=32, values=128, stages=7),
        AttentionLaunch(rows=64, keys=32, values=128, stages=5, registers=168, resident=3),
    ),
    ("sm_90", 128, 1): (
        AttentionLaunch(rows=64, keys=32, values=128, stages=5, registers=168, resident=3),
        AttentionLaunch(rows=64, keys=32, values=128, stages=5, registers=168, resident=3),
    ),
    ("sm_90", 256, 2): (
        AttentionLaunch(rows=64, keys=32, values=256, stages=3),
        AttentionLaunch(rows=64, keys=32, values=256, stages=3),
    ),
}


def safe_launch(platform: Platform, width: int) -> AttentionLaunch:
    """One that fits any card. Page numbers are read before keys, so five stages keep two steps on their way."""
    if width <= 128:
        return AttentionLaunch(rows=64, keys=64 if width == 64 else 32, values=width, stages=5, registers=168)
    if platform.is_hopper:
        return AttentionLaunch(rows=64, keys=32, values=256, stages=5 if width == 256 else 3, resident=1)
    return AttentionLaunch(rows=64 if width == 256 else 32, keys=32, values=128, stages=3, resident=1)


def launches_for(platform: Platform, shape: AttentionShape) -> tuple[AttentionLaunch, AttentionLaunch]:
    safe = safe_launch(platform, shape.width)
    return LAUNCHES.get((platform.architecture, shape.width, shape.cache_dtype.itemsize), (safe, safe))


def balance_for(platform: Platform, launch: AttentionLaunch, shape: AttentionShape, tokens: int, slots: int) -> Balance:
    """For tiles of so many tokens, with room for so many tokens' partial results."""
    blocks = max(platform.sm_count, FEWEST_SMS) * launch.resident
    pieces = min(blocks * launch.values // (shape.kv_heads * shape.width), slots // (4 * tokens))
    return Balance(max(pieces, 1), SHORTEST_PIECE, TILE_COST, 3 * shape.heads // shape.kv_heads, slots)
