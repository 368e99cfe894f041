"""Settings of the Triton attention kernel: its tiles, and how its work is spread over the card."""

from typing import NamedTuple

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
    carry: bool = False


class Balance(NamedTuple):
    """How work is spread over the card. Costs are in keys read."""

    pieces: int  # so many items of equal length fill the card
    shortest: int  # of a piece
    tile_cost: int  # of one more tile for a shared prefix
    token_cost: int  # of one token's partial result
    partials: int  # how many tokens' partial results there is room for
    even: bool = True
    tolerance: float = 0.25
    overhead: int = 0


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


def launches_for(platform: Platform, width: int, cached_bytes: int) -> tuple[AttentionLaunch, AttentionLaunch]:
    safe = safe_launch(platform, width)
    return LAUNCHES.get((platform.architecture, width, cached_bytes), (safe, safe))


def balance_for(platform: Platform, launch: AttentionLaunch, blocks: int, group: int, slots: int) -> Balance:
    """For items of so many thread blocks, so many heads to a KV head, and room for so many tokens' partial results."""
    pieces = min(max(platform.sm_count, FEWEST_SMS) * launch.resident // blocks, slots // (4 * (launch.rows // group)))
    return Balance(max(pieces, 1), SHORTEST_PIECE, TILE_COST, 3 * group, slots)
