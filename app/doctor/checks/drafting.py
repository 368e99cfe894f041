"""The kernel that makes draft tokens, against the proposer that a CPU runs."""

import random
from array import array
from functools import partial

import torch

from loramux.app.common.messages import EngineRequest
from loramux.app.common.sampling_params import SamplingParams
from loramux.app.doctor.checks.numerics import DEVICE, ON_GPU, Checks, expect
from loramux.app.engine.prompt import Group, SharedPrompt, Tenant
from loramux.app.engine.sequence import Sequence
from loramux.app.engine.spec_decode.guesser import Given, Guesses, HostGuesser, Sampled
from loramux.app.engine.spec_decode.triton_guesser import TritonGuesser
from loramux.app.engine.spec_decode.verifier import pinned_memory
from loramux.kernels.drafting.sources import TEXT

DEPTH, LEAST = 4, 0.02
WORDS = range(100_000, 100_012)


def check_drafts(steps: int, longest: int) -> None:
    """Each sequence has other sources. The last takes the first one's request slot half way."""
    rng, memory = random.Random(steps), pinned_memory()

    def text(length: int) -> list[int]:
        tokens = [rng.choice(WORDS)]
        while len(tokens) < length:
            tokens.append(WORDS[tokens[-1] * 5 % len(WORDS)] if rng.random() < 0.7 else rng.choice(WORDS))
        return tokens

    def begin(id: int, prompt: list[int], memory: int | None = None, prediction: int = 0) -> Sequence:
        sampling, expected = SamplingParams(max_new_tokens=1), text(prediction)[:prediction]
        request = EngineRequest(
            id=id, input_ids=prompt, sampling=sampling, vocab_size=0, memory=memory, prediction=expected
        )
        return Sequence(SharedPrompt(request, Group(id, Tenant("", 0)), 0), id)

    memory.learn(array("i", text(400)), 1, 400)
    sequences, slots = [begin(0, [7] * longest + text(40)), begin(1, [3], 0), begin(2, text(9), 0, 50)], [2, 0, 1]
    kernel, reference, same, made = TritonGuesser({0: memory}, 3, DEVICE), HostGuesser({0: memory}), 0, 0
    for step in range(steps):
        if step == steps // 2:
            sequences[0] = begin(3, text(5), prediction=20)
        drawn, gained = [text(4) for _ in slots], [rng.randrange(4) for _ in slots]
        runs, odds = torch.tensor([[-1] * DEPTH, text(DEPTH), [5, 6, -1, -1]]), torch.tensor([[0.6], [0.7], [0.999]])
        given = Given(runs, odds.repeat(1, DEPTH)) if step % 3 == 2 else None
        tensors = torch.tensor(drawn), torch.tensor(gained)
        moved = tensors[0].to(DEVICE), tensors[1].to(DEVICE), given and Given(*(x.to(DEVICE) for x in given))
        found = kernel.guess(Sampled(sequences, slots, *moved), DEPTH, LEAST)
        expected = reference.guess(Sampled(sequences, slots, *tensors, given), DEPTH, LEAST)
        same, made = same + _count_equal(found, expected), made + int(expected.odds.count_nonzero())
        for sequence, tokens, count in zip(sequences, drawn, gained, strict=True):
            sequence.tokens.extend(tokens[: 1 + count])
    drafts = steps * len(slots)
    expect(made > drafts, "The reference made too few drafts to compare.")
    expect(same >= 0.9 * drafts, f"Only {same} of {drafts} drafts are the reference's.")  # ties may fall either way


def _count_equal(found: Guesses, expected: Guesses) -> int:
    equal = (found.tokens.cpu() == expected.tokens) & found.odds.cpu().isclose(expected.odds, rtol=1e-3)
    return int((equal.all(1) & (found.predicted.cpu() == expected.predicted)).sum())


CHECKS: Checks = {"drafting: every source": partial(check_drafts, *((60, TEXT.value) if ON_GPU else (3, 1100)))}
