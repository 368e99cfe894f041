"""Adds a step's result to its sequences, and makes their outputs: tokens, logprobs, embeddings and stop reasons."""

import math
from collections.abc import Iterator

import numpy as np

from loramux.app.common.messages import Failure, Output
from loramux.app.engine.scheduler.interface import NO_TOKEN, UNMASKED, DraftTokens, StepResult
from loramux.app.engine.sequence import Sequence

OVERFLOW = "If the adapter overflows float16, serve it with --dtype bfloat16."
NO_CHOICE = Failure(
    "no_valid_token",
    "No token can be chosen: the logits are not numbers, or min_new_tokens, allowed_token_ids, bad_words, the grammar "
    f"and generation_config.json together rule out all of them. {OVERFLOW}",
)
NO_LOGPROBS = Failure("no_valid_token", f"The prompt cannot be scored: the logits are not numbers. {OVERFLOW}")
NO_EMBEDDING = Failure("no_valid_embedding", f"The hidden states are not numbers. {OVERFLOW}")
NO_SCORE = Failure("no_valid_score", f"The scores are not numbers. {OVERFLOW}")


def process_result(
    result: StepResult, outputs: list[Output], accepted: dict[int, list[int]]
) -> Iterator[tuple[Sequence, Output]]:
    """Yields the sequences that end, each with its last output. All other outputs are added to `outputs`.

    `accepted` gets the tokens that drafts have gained, by request slot.
    """
    step, logprobs, drafts = result.output, result.logprobs, result.output.drafts
    for part, scores in zip(step.scored, result.prompt_logprobs, strict=True):
        assert part.sequence.prompt.logprobs is not None
        part.sequence.prompt.logprobs += scores
    for part, pooled in zip(step.pooled, result.pooled, strict=True):
        assert part.sequence.pooling
        part.sequence.pooling.add(pooled)
    for sequence in step.complete:
        if not sequence.ended:
            last = _send_prompt_logprobs(sequence, outputs) or _complete(sequence)
            last.routed_experts = _routed_experts(sequence, result)
            yield sequence, last
    for row, draft in drafts.items():
        step.sampled[row].slack -= draft.rows
    for row, (sequence, token) in enumerate(zip(step.sampled, result.tokens, strict=not drafts)):
        if sequence.ended or token == UNMASKED:
            continue
        if token < 0:
            yield sequence, Output(sequence.id, finish="error", failure=NO_CHOICE)
            continue
        output, tokens = Output(sequence.id, [token]), sequence.tokens
        if row in logprobs:
            output.scores = [logprobs[row]]
        if len(tokens) == sequence.prompt_length:
            if failed := _send_prompt_logprobs(sequence, outputs):
                yield sequence, failed
                continue
            output.cached_tokens = sequence.cached_tokens
        tokens.append(token)
        if row in drafts and (gained := _verify(drafts[row], sequence, output, result)):
            token = gained[-1]
            if sequence.decoding and token != NO_TOKEN:  # it may have been preempted meanwhile
                accepted[sequence.request_slot] = gained
                sequence.move_past(len(gained))
        if result.routed:
            output.routed_experts = _routed_experts(sequence, result)
        if token == NO_TOKEN:
            outputs.append(output)
            yield sequence, Output(sequence.id, finish="error", failure=NO_CHOICE)
        elif token in sequence.stops or len(tokens) == sequence.limit:
            output.finish = "stop" if token in sequence.stops else "length"
            yield sequence, output
        else:
            outputs.append(output)


def _verify(draft: DraftTokens, sequence: Sequence, output: Output, result: StepResult) -> list[int]:
    """Add what the right draft tokens have sampled to the sequence and to its output, and return it.

    The sampler's noise depends only on the seed and the position. So while each draft token equals the sample before
    it, these are the very tokens that one step after another would have given. The KV of a wrong one stays past
    `computed`, where nothing reads or publishes it. A row that could draw nothing is the last, and gives NO_TOKEN.
    """
    gained = [output.tokens[0]]
    for row, token in enumerate(draft.tokens, draft.row):
        if token != gained[-1] or result.tokens[row] == UNMASKED:
            break
        gained.append(drawn := result.tokens[row])
        if drawn != NO_TOKEN:
            output.tokens.append(drawn)
            sequence.tokens.append(drawn)
            sequence.length += 1
            if output.scores:
                output.scores.append(result.logprobs[row])
    return gained[1:]


def _routed_experts(sequence: Sequence, result: StepResult) -> bytes | None:
    """Those that it has not been sent yet. A position goes out once, even if a preemption has it computed again."""
    if (start := sequence.routed_from) is None:
        return None
    sequence.routed_from = end = max(start, len(sequence.tokens) - 1)
    return result.routed[sequence.id].read(start, end)


def _send_prompt_logprobs(sequence: Sequence, outputs: list[Output]) -> Output | None:
    """Before a sequence's first output, unless another choice has sent them. Returns its last if they are NaN."""
    if (logprobs := sequence.prompt.logprobs) is not None:
        if any(math.isnan(each.logprob) for each in logprobs):
            return Output(sequence.id, finish="error", failure=NO_LOGPROBS)
        outputs.append(Output(sequence.id, prompt_scores=logprobs))
        sequence.prompt.logprobs = None
    return None


def _complete(sequence: Sequence) -> Output:
    if sequence.pooling is None:
        return Output(sequence.id, finish="length")
    if np.isfinite(pooled := sequence.pooling.result()).all():
        return Output(sequence.id, finish="length", pooled=pooled.tobytes())
    return Output(sequence.id, finish="error", failure=NO_SCORE if sequence.pooling.asked.scores else NO_EMBEDDING)
