"""One verification: first the tokens, then the numbers, and if those differ, the search for why."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import httpx

from loramux.app.cli.terminal import console
from loramux.app.cli.verify.examples import Example
from loramux.app.cli.verify.gaps import CONTROL, Measurement, end_to_end
from loramux.app.cli.verify.reference.files import EvaluatedFiles
from loramux.app.cli.verify.reference.model import ReferenceModel
from loramux.app.cli.verify.report import Gap, Suspect, Verdict
from loramux.app.cli.verify.served import ServedModel
from loramux.app.cli.verify.trials import EXACT, Trial
from loramux.app.common.errors import Problem, invalid

SHOWN = 40  # characters on each side of the first that differs
SHOWN_IDS = 8


class Verification:
    """Compares one version of an adapter on a server with the user's files."""

    def __init__(self, served: ServedModel, record: dict[str, Any], files: EvaluatedFiles, device: str) -> None:
        self._served, self._record, self._files, self._device = served, record, files, device
        self._adapter = f"{record['id']}@{record['version']}"  # whatever is pushed or tagged meanwhile
        self._head = (record.get("head") or {}).get("kind")
        self._same_quantization = served.quantization == files.quantization
        # The rounding of activations comes with a quantization. If that is not the user's, it is no excuse for a gap.
        self._arithmetic = served.arithmetic if self._same_quantization else replace(served.arithmetic, inputs=None)

    def run(self, examples: list[Example]) -> Verdict:
        served, files, gaps = self._served, self._files, []
        prompts, suspects = self._compare_tokens(examples)
        if files.head != (self._head if self._head in ("sequence", "token") else None):
            theirs, ours = (f"a {kind} classifier" if kind else "no classifier" for kind in (self._head, files.head))
            suspects.append(Suspect("adapter", f"The server's is {theirs}, and the reference's is {ours}."))
        elif prompts:
            if files.head:
                trials = served.classify(prompts, self._adapter, files.head == "token", files.pad)
            else:
                trials = served.generate(prompts, self._adapter)
            measured = self._measure(trials, with_adapter=True)
            gaps = measured.gaps(trials, are_scores=bool(files.head))
            if not all(gap.holds for gap in gaps):
                suspects += self._find_cause(prompts, measured, gaps)
        doubts = [] if suspects else list(self._doubts(gaps))
        return Verdict(
            passed=not (suspects or doubts),
            id=self._record["id"],
            version=self._record["version"],
            digest=self._record["digest"],
            server=", ".join(filter(None, (served.name, served.quantization, str(served.arithmetic)))),
            reference=", ".join(filter(None, (files.base, files.quantization))),
            prompts=len(examples),
            same_tokens=len(prompts),
            gaps=gaps,
            suspects=suspects,
            doubts=doubts,
            warnings=[] if suspects else list(self._warnings(examples)),
        )

    def _compare_tokens(self, examples: list[Example]) -> tuple[list[list[int]], list[Suspect]]:
        """The prompts that both sides tokenize alike, and the first difference of each kind."""
        prompts, suspects, room = [], dict[str, Suspect](), self._served.max_context - (not self._files.head)
        for example in examples:
            opens_reply = not (self._files.head or example.is_answered)
            with doing(f"tokenize {example.place}"):
                expected = self._files.tokenize(example, opens_reply)
                found = self._served.tokenize(example, self._adapter, opens_reply)
            if found != expected:
                suspect = self._describe_tokens(example, found, expected)
                suspects.setdefault(suspect.cause, suspect)
            elif not 0 < len(found) <= room:
                raise invalid(f"There are {len(found):,} tokens in {example.place}, and the server takes 1 to {room}.")
            else:
                prompts.append(found)
        return prompts, list(suspects.values())

    def _describe_tokens(self, example: Example, found: list[int], expected: list[int]) -> Suspect:
        texts = [self._served.detokenize(found, self._adapter), self._files.tokenizer.decode(expected)]
        if example.chat and texts[0] != texts[1]:
            at = first_difference(*texts)
            theirs, ours = (text[max(0, at - SHOWN) : at + SHOWN] for text in texts)
            detail = f"For {example.place}, the server writes {theirs!r} where the reference writes {ours!r}."
            cure = "Save the template in the adapter's folder, and register that. Check the server's --chat-template."
            return Suspect("template", f"{detail} {cure}")
        at = first_difference(found, expected)
        detail = (
            f"From token {at} of {example.place}, the server has {found[at : at + SHOWN_IDS]} and the reference "
            f"{expected[at : at + SHOWN_IDS]}. Check the base, and that the adapter was registered with its tokenizer."
        )
        return Suspect("tokenizer", detail)

    def _measure(self, trials: list[Trial], with_adapter: bool) -> Measurement:
        """Even a float16 server is held to bfloat16's error, which is the one that the tests have."""
        arithmetic, what = self._arithmetic, "the adapter" if with_adapter else "the base alone"
        # A checkpoint is dequantized to 16 bits, and bitsandbytes' kernels each round a few values their own way.
        is_exact = arithmetic == EXACT and not self._files.method and "nf4" not in (self._files.quantize or "")
        with doing(f"run {what} in transformers"), console(stderr=True).status(f"Running {what} in transformers"):
            model = ReferenceModel(self._files, with_adapter, self._device)
            in_bfloat16 = replace(arithmetic, dtype="bfloat16")
            return Measurement(
                end_to_end([trial.values for trial in trials]),
                end_to_end(model.values(trials)),
                None if is_exact else end_to_end(model.values(trials, in_bfloat16)),
                end_to_end(model.values(trials, scale=CONTROL)) if with_adapter else None,
            )

    def _find_cause(self, prompts: list[list[int]], measured: Measurement, gaps: list[Gap]) -> Iterator[Suspect]:
        if [gap.of for gap in gaps if not gap.holds] == ["decoding"] and gaps[0].gap < gaps[1].gap / 4:
            yield Suspect("decoding", "Prompts match, and new tokens do not. Run `loramux doctor` on the server.")
        elif (base := self._gap_of_base(prompts)) and not base.holds:
            yield self._describe_base(base)
        elif (scale := measured.likely_scale()) is not None:
            detail = f"The server acts as if the adapter's update were about {scale:.2f} times the reference's."
            yield Suspect("scale", f"{detail} Compare lora_alpha, r and use_rslora.")
        else:
            known = "The base alone matches, so" if base else "The base cannot be compared alone. If it is right,"
            yield Suspect("adapter", f"{known} {self._adapter} has other weights or settings than the reference.")

    def _gap_of_base(self, prompts: list[list[int]]) -> Gap | None:
        """The worst. None for a base that was saved without a head."""
        known = min(self._served.vocab_size, self._files.config.get_text_config().vocab_size)
        prompts = [[id if id < known else 0 for id in ids[: self._served.max_context - 1]] for ids in prompts]
        try:
            trials = self._served.generate(prompts, None)
        except Problem as problem:
            if problem.code != "not_supported":
                raise
            return None
        gaps = self._measure(trials, with_adapter=False).gaps(trials, are_scores=False)
        return min(gaps, key=lambda gap: gap.holds)

    def _describe_base(self, gap: Gap) -> Suspect:
        differs = f"With no adapter, the gap is {gap.gap:.2g} against a bound of {gap.bound:.2g}."
        if self._same_quantization:
            cause = f"The server's {self._served.name} has other weights or settings than {self._files.base}"
            return Suspect("base", f"{differs} {cause}, as a fine-tune or another revision would.")
        theirs = self._served.quantization or ""
        same = f"add {theirs}" if theirs.startswith("--") else "give --base the server's checkpoint"
        return Suspect("quantization", f"{differs} {self._quantizations} To accept that and check the rest, {same}.")

    @property
    def _quantizations(self) -> str:
        theirs, ours = (each.quantization or "no quantization" for each in (self._served, self._files))
        return f"The server's base has {theirs}, and the reference's has {ours}."

    def _doubts(self, gaps: list[Gap]) -> Iterator[str]:
        if not any(gap.is_sensitive for gap in gaps):
            yield "A scale 10% off would be within the bound too. Give --prompts on which the adapter does more."
        if self._head == "value":
            yield "The value head was not compared, as it is no part of PEFT."

    def _warnings(self, examples: list[Example]) -> Iterator[str]:
        if not self._same_quantization:
            yield self._quantizations
        if self._files.tokenizer.chat_template and not any(example.chat for example in examples):
            yield "No prompt was a chat, so the template was not compared. --chat makes a chat of each text."


def first_difference(one: Sequence[object], other: Sequence[object]) -> int:
    shared = min(len(one), len(other))
    return next((n for n in range(shared) if one[n] != other[n]), shared)


@contextmanager
def doing(what: str) -> Iterator[None]:
    """transformers, PEFT and Jinja raise errors of every class."""
    try:
        yield
    except httpx.TransportError:
        raise
    except Problem as problem:
        raise Problem(problem.code, f"Cannot {what}: {problem.detail}") from problem
    except Exception as error:
        cause = " ".join(str(error).split())[:600]
        raise Problem("reference_failed", f"Cannot {what}: {type(error).__name__}: {cause}") from error
