"""Settings of the Triton attention kernel: its tiles, and how its work is spread over the card."""

from typing import NamedTuple

from loramux.kernels.platform import Platform

# Costs, in the keys that a thread block reads meanwhile.
SHORTEST_PIECE = 48
ITEM_COST = 96  # for a thread block to start and end
TILE_COST = 128  # of one more tile for a shared prefix
HEAD_COST = 6  # of one head's partial result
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
    few_keys: int = 0  # in place of `keys`, for items that fit a tile of 16 rows. With 0 they have no such tile


class Balance(NamedTuple):
    """How work is spread over the card. Costs are in keys read."""

    pieces: int  # so many items of equal length fill the card
    shortest: int  # of a piece
    item_cost: int
    tile_cost: int  # of one more tile for a shared prefix
    token_cost: int  # of one token's partial result
    partials: int  # how many tokens' partial results there is room for


# By the architecture, a head's width and the bytes of a cached value. `benchmarks/attention.py` times the candidates.
LAUNCHES = {
    ("sm_90", 64, 2): AttentionLaunch(rows=64, keys=64, values=64, stages=3, registers=168, resident=3, few_keys=64),
    ("sm_90", 128, 2): AttentionLaunch(rows=64, keys=64, values=128, stages=3, few_keys=64),
    ("sm_90", 128, 1): AttentionLaunch(rows=64, keys=64, values=128, stages=3, few_keys=128),
    ("sm_90", 256, 2): AttentionLaunch(rows=64, keys=32, values=256, stages=2, few_keys=32),
}


def invariant_launch(platform: Platform, width: int) -> AttentionLaunch:
    """One that fits the card, and has one tile for all items."""
    if width <= 128:
        return AttentionLaunch(rows=64, keys=64 if width == 64 else 32, values=width, stages=3, registers=168)
    if platform.is_hopper:
        return AttentionLaunch(rows=64, keys=32, values=256, stages=3 if width == 256 else 2, resident=1)
    return AttentionLaunch(rows=64 if width == 256 else 32, keys=32, values=128, stages=2, resident=1)


def balanced_launch(platform: Platform, width: int, cached_bytes: int) -> AttentionLaunch:
    safe = invariant_launch(platform, width)
    untuned = safe._replace(few_keys=safe.keys if width <= 256 else 0)
    return LAUNCHES.get((platform.architecture, width, cached_bytes), untuned)


def balance_for(platform: Platform, launch: AttentionLaunch, blocks: int, group: int, slots: int) -> Balance:
    """For items of so many thread blocks, so many heads to a KV head, and room for so many tokens' partial results."""
    pieces = min(max(platform.sm_count, FEWEST_SMS) * launch.resident // blocks, slots // (4 * (launch.rows // group)))
    return Balance(max(pieces, 1), SHORTEST_PIECE, ITEM_COST, TILE_COST, HEAD_COST * group, slots)
