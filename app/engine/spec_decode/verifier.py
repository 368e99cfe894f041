"""The verifier: finds on the device which draft tokens were right, and puts the next ones where the next step reads."""

from collections.abc import Callable, Container, Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from loramux.app.common.messages import MEMORY_BYTES, EngineRequest
from loramux.app.common.sampling_params import SamplingParams
from loramux.app.engine.carried import Carried
from loramux.app.engine.prompt import Group, SharedPrompt, Tenant
from loramux.app.engine.scheduler.interface import DraftTokens, SchedulerOutput
from loramux.app.engine.sequence import Sequence
from loramux.app.engine.spec_decode.drafter import Guessing
from loramux.app.engine.spec_decode.guesser import Given, Guesser, Guesses, HostGuesser, Sampled
from loramux.app.engine.spec_decode.reply_memory import ReplyMemory
from loramux.app.engine.spec_decode.source import Draft
from loramux.app.engine.transfer import download, upload
from loramux.kernels.drafting.constants import FORCED_ODDS, SUREST

NEVER = -1  # equals no token
HeadGuess = Callable[[SchedulerOutput, Tensor, Tensor, int], Given]  # as `HeadRunner.guess`


class Verifier:
    """Runs after the sampler. It comes to the same count of right tokens as the scheduler does, a step later."""

    def __init__(
        self, carried: Carried, memories: Mapping[int, ReplyMemory], forced: Mapping[int, list[list[int]]],
        head: HeadGuess | None = None,
    ) -> None:  # fmt: skip
        """`forced` has, by the ids of sequences, what their grammars force from each of their rows on."""
        self._carried, self._forced, self._device = carried, forced, carried.tokens.device
        self._head = head
        self._guesser: Guesser = HostGuesser(memories)
        if self._device.type == "cuda":
            from loramux.app.engine.spec_decode.triton_guesser import TritonGuesser  # needs the `cuda` extra

            self._guesser = TritonGuesser(memories, carried.tokens.shape[1], self._device)

    def run(
        self, step: SchedulerOutput, slots: list[int], tokens: Tensor, unmasked: Container[int], asked: Guessing
    ) -> Guesses:
        """tokens [rows] is what the sampler drew. Returns host tensors, to be read once the step has finished."""
        count, carried = len(step.sampled), self._carried
        width = max((draft.rows for draft in step.drafts.values()), default=0)
        table = upload(_table(step, slots, unmasked, width), self._device)
        own, rows = table[:, 0], table[:, 1]
        if width:
            drawn = tokens[table[:, 2 : 3 + width]]
            gained = (drawn[:, :-1] == table[:, 3 + width :]).cumprod(1).sum(1)
            last = drawn.gather(1, gained[:, None])[:, 0]
            carried.tokens[0].index_copy_(0, own, last)
            carried.wrong.index_copy_(0, own, rows - gained)
        else:
            drawn, gained, last = tokens[:, None], rows.contiguous(), tokens
        given = None
        if self._head:
            given = self._head(step, table[:, 2 : 3 + width].gather(1, gained[:, None])[:, 0], gained, asked.depth)
            given.odds.clamp_(max=SUREST)
        if self._forced:
            given = _preferring(self._forced_next(step, gained, last, width, asked.depth), given)
        sampled = Sampled(step.sampled, slots[:count], drawn, gained, given)
        guesses = self._guesser.guess(sampled, asked.depth, asked.least)
        carried.tokens[1 : 1 + asked.depth].index_copy_(1, own, guesses.tokens.T)
        return Guesses(download(guesses.tokens), download(guesses.odds), download(guesses.predicted), guesses.held)

    def warm(self) -> None:
        """Compile and load its kernels, with a sequence whose id no request has."""
        request = EngineRequest(id=-2, input_ids=[0], sampling=SamplingParams(max_new_tokens=3), vocab_size=1)
        sequence = Sequence(SharedPrompt(request, Group(request.id, Tenant("", 0)), 4), request.id)
        step = SchedulerOutput(sampled=[sequence], drafts={0: DraftTokens([0], 1, 1)})
        tokens = self._carried.tokens.new_zeros(2)
        self.run(step, [0], tokens, (), Guessing(1, 0.0, {}))
        forced = self._forced_next(step, tokens[:1], tokens[:1], 1, 1)
        _preferring(forced, _preferring(forced, None))

    def _forced_next(self, step: SchedulerOutput, gained: Tensor, last: Tensor, width: int, depth: int) -> Tensor:
        """If a sequence's last token was forced, so are those that came with its mask."""
        runs = np.full((len(step.sampled), 1 + width, 1 + depth), NEVER)
        for place, sequence in enumerate(step.sampled):
            for row, run in enumerate(self._forced.get(sequence.id, [])[: 1 + width]):
                if run:
                    runs[place, row, : len(run)] = run[: 1 + depth]
        forced = upload(runs, self._device).take_along_dim(gained[:, None, None], 1)[:, 0]
        return forced[:, 1:].where(forced[:, :1] == last[:, None], NEVER)


def _preferring(forced: Tensor, guessed: Given | None) -> Given:
    """A head's run, but for the sequences whose grammars force one."""
    odds = torch.full_like(forced, FORCED_ODDS, dtype=torch.float32)
    if guessed is None:
        return Given(forced, odds)
    free = forced[:, :1] == NEVER
    return Given(guessed.tokens.where(free, forced), guessed.odds.where(free, odds))


def _table(step: SchedulerOutput, slots: list[int], unmasked: Container[int], width: int) -> NDArray[np.int64]:
    """For each sequence: its request slot, its number of draft rows, all its rows, and the tokens that those assume."""
    count = len(step.sampled)
    table = np.full((count, 3 + 2 * width), NEVER)
    table[:, 0], table[:, 1], table[:, 2 : 3 + width] = slots[:count], 0, np.arange(count)[:, None]
    for place, (tokens, row, rows) in step.drafts.items():
        usable = [NEVER if at in unmasked else token for at, token in enumerate(tokens, row)] if unmasked else tokens
        padding = [place] * (width - rows)
        table[place, 1 : 3 + width + len(usable)] = rows, place, *range(row, row + rows), *padding, *usable
    return table


def read_drafts(guesses: Guesses) -> list[Draft]:
    counts = np.count_nonzero(guesses.odds.numpy(), axis=1).tolist()
    rows = zip(counts, guesses.tokens.tolist(), guesses.odds.tolist(), guesses.predicted.tolist(), strict=True)
    return [Draft(tokens[:count], odds[:count], predicted) for count, tokens, odds, predicted in rows]


def pinned_memory() -> ReplyMemory:
    table = torch.empty(MEMORY_BYTES, dtype=torch.uint8, pin_memory=torch.cuda.is_available())
    table.numpy().fill(0)  # torch would wake its threads for it
    return ReplyMemory(table.numpy().data, table.data_ptr())
