"""All that passes between the scheduler and the rest of the engine: `SchedulerOutput` out, and an `Update` back."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from loramux.app.common.messages import Failure, Logprob
from loramux.app.engine.kv_cache.copies import PageCopies
from loramux.app.engine.kv_cache.routed_experts import RoutedPages
from loramux.app.engine.scheduler.encoder_cache import ImageKey, ImageWork
from loramux.app.engine.sequence import Sequence
from loramux.app.engine.span import Span
from loramux.lora.memory.adapter_cache import AdapterOp, CopyProgress

NO_TOKEN = -1  # in place of a token: the logits were not numbers, or left no choice
UNMASKED = -2  # in place of a token: the row lacked its grammar's mask


class PromptRows(NamedTuple):
    """The hidden rows of some of a sequence's prompt positions."""

    sequence: Sequence
    rows: range
    positions: range


class DraftTokens(NamedTuple):
    """A sequence's draft rows in one step. Each samples what would follow its token."""

    tokens: list[int]  # filled in before the step is sampled. None stops the sequence, and rows past them are void
    row: int  # the first one's place in `sample_rows`
    rows: int


@dataclass(slots=True)
class SchedulerOutput:
    """All of one step, in the order in which it is carried out. Its sequences are only to be read."""

    adapter_ops: list[AdapterOp] = field(default_factory=list)
    copies: list[PageCopies] = field(default_factory=list)  # to and from the host tier, beside the step
    started: list[Sequence] = field(default_factory=list)  # those that have just left the queue
    images: ImageWork = field(default_factory=ImageWork)

    spans: list[Span] = field(default_factory=list)
    hidden_rows: int = 0  # that the spans want, in their order. The rest says what becomes of those
    scored: list[PromptRows] = field(default_factory=list)  # for the logprobs of the tokens that follow them
    pooled: list[PromptRows] = field(default_factory=list)
    sample_rows: list[int] = field(default_factory=list)  # one for each of `sampled`, and then for each draft row

    sampled: list[Sequence] = field(default_factory=list)  # those that get a token
    prefilled: list[Sequence] = field(default_factory=list)  # the last of those, which are new to the sampler
    drafts: dict[int, DraftTokens] = field(default_factory=dict)  # by their sequence's place in `sampled`
    complete: list[Sequence] = field(default_factory=list)  # those that asked for no tokens, and end with this step
    following: dict[int, int] = field(default_factory=dict)  # by request slot: the token after an unfinished chunk

    @property
    def only_decodes(self) -> bool:
        return not self.images and (self.spans[-1].tokens is None)

    def __bool__(self) -> bool:
        """Whether the model has anything to run."""
        return bool(self.spans or self.images)


class StepResult(NamedTuple):
    """What the device made of a step."""

    output: SchedulerOutput
    tokens: list[int]  # for each of `sample_rows`
    logprobs: dict[int, Logprob]  # by the same places, where they were asked for
    prompt_logprobs: Iterable[list[Logprob]] = ()  # for each of `scored`
    pooled: Iterable[NDArray[np.floating]] = ()  # for each of `pooled`
    routed: Mapping[int, RoutedPages] = MappingProxyType({})  # by the ids of the sequences that ask for their experts
    seconds: float | None = None  # that it took the device


class ImageEncoded(NamedTuple):
    """The step that was just launched has the last piece of a large image."""

    key: ImageKey


class PagesCopied(NamedTuple):
    """All copies to and from the host tier are done, up to this one."""

    ticket: int


class MaskProgress(NamedTuple):
    """News of the grammars, by the sequences' ids."""

    arrived: Iterable[int] = ()
    missed: Iterable[int] = ()  # by the last step, which must be the only one whose result is still to come
    failed: Iterable[tuple[int, Failure]] = ()


# Only a step's result waits for the device. The others are due before the next step is scheduled.
Update = StepResult | CopyProgress | PagesCopied | ImageEncoded | MaskProgress
