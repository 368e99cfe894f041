"""What a verification found, as `--json` prints it and as people read it."""

from typing import Literal

from msgspec import Struct

from loramux.app.cli.terminal import plain

Cause = Literal["template", "tokenizer", "quantization", "base", "scale", "decoding", "adapter"]
Measure = Literal["largest", "rms"]


class Gap(Struct):
    """How far the server is from the reference on one kind of number."""

    of: str
    count: int
    measure: Measure
    gap: float
    bound: float
    control: float | None = None  # the gap from the nearer of the references whose scales are 10% too high and too low

    @property
    def holds(self) -> bool:
        return self.gap <= self.bound

    @property
    def is_sensitive(self) -> bool:
        """Whether a scale that is 10% off would be over the bound."""
        return self.control is not None and self.control > self.bound


class Suspect(Struct):
    cause: Cause
    detail: str


class Verdict(Struct, kw_only=True):
    passed: bool
    id: str
    version: int
    digest: str
    server: str
    reference: str
    prompts: int
    same_tokens: int  # those of the prompts that both sides tokenize alike. Only they are run
    gaps: list[Gap]
    suspects: list[Suspect]
    doubts: list[str]  # why it does not pass, though nothing is suspected
    warnings: list[str]


def describe(verdict: Verdict) -> str:
    rows = [
        ("Server", verdict.server),
        ("Reference", verdict.reference),
        ("Tokens", f"the same for {verdict.same_tokens} of {verdict.prompts} prompts"),
        *((gap.of.capitalize(), describe_gap(gap)) for gap in verdict.gaps),
        *(("Suspect", f"{each.cause}: {each.detail}") for each in verdict.suspects),
        *(("Doubt", doubt) for doubt in verdict.doubts),
        *(("Warning", warning) for warning in verdict.warnings),
    ]
    outcome = "matches" if verdict.passed else "does NOT match" if verdict.suspects else "is NOT SHOWN to match"
    heading = f"{verdict.id}@{verdict.version} {outcome} transformers with PEFT."
    return "\n".join([plain(heading), *(f"  {label:<10} {plain(value)}" for label, value in rows)])


def describe_gap(gap: Gap) -> str:
    measure = "RMS gap" if gap.measure == "rms" else "largest gap"
    line = f"{measure} {gap.gap:.2g} in {gap.count:,}, {'within' if gap.holds else 'OVER'} the bound of {gap.bound:.2g}"
    return f"{line}. A scale 10% off gives {gap.control:.2g}" if gap.holds and gap.control is not None else line
