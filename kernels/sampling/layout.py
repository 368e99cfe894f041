"""How the sampling kernels find a row's logits and settings, and what they leave for each other.

A row is cut into blocks, each a thread block's share, and those into groups. The cuts follow only the column, and
probabilities are added as integers, so a row's result depends neither on the other rows nor on the logits' width.

A token's *depth* is how far its logit lies below the row's peak, over the temperature. Top-k, top-p and min-p each keep
the tokens down to some depth, so together they come to one *limit*, and they keep all ties.
"""

import triton
import triton.language as tl

from loramux.kernels.sampling import operands

BLOCK = tl.constexpr(4096)
GROUP = tl.constexpr(32)
MOST_BLOCKS = tl.constexpr(256)
ALIGNMENT = tl.constexpr(operands.ALIGNMENT)
INF = tl.constexpr(float("inf"))
LARGEST = tl.constexpr(3.4028234663852886e38)
PEAK_MASS = tl.constexpr(operands.PEAK_MASS)

ROW_WORDS = tl.constexpr(operands.ROW.itemsize // 8)
_PLACES = {name: tl.constexpr(field[1] // 4) for name, field in (operands.ROW.fields or {}).items()}
IS_DRAFT, IS_BIASED, IS_PENALIZED = _PLACES["is_draft"], _PLACES["is_biased"], _PLACES["is_penalized"]
REPETITION, PRESENCE = _PLACES["repetition_penalty"], _PLACES["presence_penalty"]
FREQUENCY, MASK, TEMPERATURE = _PLACES["frequency_penalty"], _PLACES["mask"], _PLACES["temperature"]
TOP_K, TOP_P, LOG_MIN_P = _PLACES["top_k"], _PLACES["top_p"], _PLACES["log_min_p"]
WANTS_LOGPROB, WANTS_SCORES = _PLACES["wants_logprob"], _PLACES["wants_scores"]

# A row's summary, in float32, which holds any token's id. The first two are `Drawn.outcomes`, and the next two are
# `normalizers`, of the model's own logits.
TOKEN, LOGPROB, RAW_PEAK, LOG_TOTAL, PEAK, LIMIT, SUMMARY_SIZE = map(tl.constexpr, range(7))
# And a block's. The last two are of its best token with the noise.
BLOCK_PEAK, BLOCK_TOKEN, BLOCK_RAW_PEAK, BLOCK_MASS, BLOCK_BEST, BLOCK_DRAWN, PARTIAL_SIZE = map(tl.constexpr, range(7))


@triton.jit
def settings_of(rows: tl.tensor, row: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The row's key, its request slot, and a pointer to which the places above are added."""
    own = rows + row * ROW_WORDS
    return tl.load(own), tl.load(own + 1), own.to(tl.pointer_type(tl.float32))


@triton.jit
def needs_limit(settings: tl.tensor) -> tl.tensor:
    """Whether `limits_kernel` takes the row. Otherwise its limit is min-p's, and `pick_kernel` sees to top-p."""
    top_p, wants_scores = tl.load(settings + TOP_P), tl.load(settings + WANTS_SCORES)
    return (tl.load(settings + TOP_K) != 0) | ((top_p < 1) & (wants_scores != 0))


@triton.jit
def readable(columns: tl.tensor, width: tl.tensor) -> tl.tensor:
    """A mask that allows wide loads."""
    return columns < tl.cdiv(width, ALIGNMENT) * ALIGNMENT


@triton.jit
def load_logits(x: tl.tensor, columns: tl.tensor, width: tl.tensor) -> tl.tensor:
    """In float32, with -inf past the width."""
    return tl.where(columns < width, tl.load(x + columns, readable(columns, width), 0.0).to(tl.float32), -INF)


@triton.jit
def scale_of(settings: tl.tensor, summary: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """What `depth_of` needs to know of a row."""
    return tl.load(summary + PEAK), tl.div_rn(1.0, tl.load(settings + TEMPERATURE))


@triton.jit
def depth_of(logits: tl.tensor, scale: tl.tuple) -> tl.tensor:
    """Never -0, so that depths are in the order of their bits."""
    peak, inverse_temperature = scale
    return tl.abs(peak - tl.minimum(logits, LARGEST)) * inverse_temperature


@triton.jit
def mass_of(depths: tl.tensor) -> tl.tensor:
    return (tl.exp(-depths) * PEAK_MASS).to(tl.int64)


@triton.jit
def nucleus_mass(total: tl.tensor, top_p: tl.tensor) -> tl.tensor:
    """Top-p keeps a token if those of less depth have less mass than this."""
    return tl.maximum((total.to(tl.float64) * top_p.to(tl.float64)).to(tl.int64), 1)


@triton.jit
def first_largest(values: tl.tensor, ids: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The largest value, which is no NaN, and the lowest id that has it."""
    largest = tl.max(values)
    return largest, tl.min(tl.where(values == largest, ids, MOST_BLOCKS * BLOCK))


@triton.jit
def store_token(
    token: tl.tensor, logits: tl.tensor, normalizers: tl.tuple, settings: tl.tensor,
    summary: tl.tensor, drawn: tl.tensor, last_token: tl.tensor,
) -> None:  # fmt: skip
    """All the pointers are the row's own."""
    raw_peak, log_total = normalizers
    tl.store(drawn, token.to(tl.int64))
    tl.store(last_token, token.to(tl.int64), tl.load(settings + IS_DRAFT) == 0)
    tl.store(summary + LOGPROB, tl.load(logits + token).to(tl.float32) - raw_peak - log_total)
