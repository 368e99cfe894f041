"""Which FP8 GEMM is fastest for a shape: from the table that `benchmarks/tune.py` writes, or else by rule."""

from msgspec import Struct

from loramux.kernels.platform import Platform
from loramux.kernels.tuning.tables import load_table

DECODE_TOKENS = 64  # the most for which our own GEMM wins without tuning
MANY_TOKENS = 128  # above it, sgl-kernel is as fast as torch at multiples of 256 tokens, and much slower between them


class Fp8Launch(Struct, frozen=True):
    """The launch settings of our FP8 GEMM for decoding."""

    block_outputs: int
    block_inputs: int
    splits: int
    ahead: int  # inputs of each row to prefetch
    warps: int
    stages: int


class Fp8Choice(Struct, frozen=True):
    """The fastest FP8 GEMM for a shape, up to so many tokens: ours, or a library's."""

    outputs: int
    inputs: int
    tokens: int
    best: Fp8Launch | str


def fp8_choices(platform: Platform) -> list[Fp8Choice]:
    return load_table(platform.architecture, "fp8_gemm", Fp8Choice)


class Fp8Chooser:
    """Names the GEMM for a step and a shape on one card. The rules were measured on a Hopper, and serve no other."""

    def __init__(self, platform: Platform) -> None:
        self._by_rule = platform.is_hopper
        self._choices: dict[tuple[int, ...], list[Fp8Choice]] = {}
        for choice in fp8_choices(platform):
            self._choices.setdefault((choice.outputs, choice.inputs), []).append(choice)

    def __call__(self, tokens: int, shape: tuple[int, ...]) -> Fp8Launch | str:
        if tuned := next((choice.best for choice in self._choices.get(shape, ()) if tokens <= choice.tokens), None):
            return tuned
        if not self._by_rule:
            return "sgl-kernel"
        return default_launch(shape[0], shape[1], tokens) or ("torch" if tokens > MANY_TOKENS else "sgl-kernel")


def default_launch(outputs: int, inputs: int, tokens: int) -> Fp8Launch | None:
    """For a shape that is not in the table, what wins for those that are: the fewest splits that fill the card."""
    if tokens > DECODE_TOKENS or outputs % 64 or inputs % 128:
        return None
    possible = [splits for splits in (1, 2, 4) if inputs % (128 * splits) == 0]
    splits = next((splits for splits in possible if outputs // 64 * splits >= 80), possible[-1])
    deep = 256 if inputs % (256 * splits) == 0 else 128
    return Fp8Launch(block_outputs=64, block_inputs=deep, splits=splits, ahead=512, warps=4, stages=4)
