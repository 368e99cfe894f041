"""Requests while they run. The engine's outputs are folded in as they come, whatever the pace of the client."""

import asyncio
import time
import uuid
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from copy import copy
from itertools import islice

import structlog

from loramux.app.api.serving.choice import Choice, Prompt
from loramux.app.api.serving.pooling import shape_embedding
from loramux.app.common.errors import Problem
from loramux.app.common.messages import EngineRequest, Output
from loramux.app.common.sampling_params import MAX_SAMPLING_MASK
from loramux.app.engine.client import EngineClient, as_problem

log = structlog.get_logger()

MAX_NAMED_LOGPROBS = 2**22  # of output tokens. Each takes hundreds of bytes while the reply is written
TOO_MANY_NAMED = (
    f"The reply has more than {MAX_NAMED_LOGPROBS:,} logprobs of chosen tokens. Name fewer ids, or ask for fewer "
    "choices or tokens at a time."
)
ABORTED = Problem("aborted", "The request was aborted, by its id or by a pause of the server. Send it again.")


class Generation:
    """The choices of one HTTP request. It takes over `held`, and closes that once the engine has ended them all."""

    def __init__(
        self,
        prompts: list[Prompt],
        tenant: str,
        priority: int,
        engine: EngineClient,
        held: ExitStack,
        on_end: Callable[[], None],
        hold: Callable[[int], None],
    ) -> None:
        """`on_end` is called for each choice that the engine ends, and `hold` with the bytes of an output's arrays."""
        self.id = uuid.uuid4().hex
        self.prompts = prompts
        each = (prompt for prompt in prompts for _ in range(prompt.request.sequences))
        self.choices = [Choice(index, prompt) for index, prompt in enumerate(each)]
        self.unfinished = len(self.choices)
        self.problem: Problem | None = None
        self.has_abort_reason = False  # its reply can say that a choice was aborted. If not, it fails
        self.first_output = 0.0  # when it came, by time.monotonic
        self.array_bytes = self._named_logprobs = 0
        self._engine, self._on_end, self._hold = engine, on_end, hold
        self._changed: dict[Choice, None] = {}  # an ordered set
        self._waiter: asyncio.Future[None] | None = None
        self._awaits_end = False  # so no token before the last need wake it
        self._loop = asyncio.get_running_loop()
        self._in_engine = set(islice(engine.ids, len(self.choices)))
        self._first_id = id = min(self._in_engine)
        self._held = held.pop_all()
        for prompt in prompts:
            engine.submit(_engine_request(prompt, id, self._first_id, tenant, priority), self._receive)
            id += prompt.request.sequences

    async def changes(self) -> dict[Choice, None]:
        """Wait for the choices that have moved since the last call. Raises the Problem that ended the request."""
        if not self._changed and not self.problem:
            self._waiter = self._loop.create_future()
            await self._waiter
        if self.problem and not self._changed:
            raise copy(self.problem)  # a shared one would keep the frames of every request that raised it
        changed, self._changed = self._changed, {}
        return changed

    async def finished(self) -> list[Choice]:
        """Wait until all choices have ended."""
        self._awaits_end = True
        while self.unfinished:
            await self.changes()
        if (pooling := self.prompts[0].request.pooling) and not pooling.head:
            await asyncio.to_thread(self._shape_embeddings)  # an adapter's Dense modules can be large
        return self.choices

    def fail(self, problem: Problem) -> None:
        """Cancel whatever still runs. Without effect on a request that has ended."""
        if self.unfinished and not self.problem:
            self.problem = problem
            for id in sorted(self._in_engine, reverse=True):  # those that wait first, or they would take the slots
                self._engine.cancel(id)
            self._wake()

    def abort(self, choices: Iterable[int]) -> None:
        """End these choices, by their indexes, with the tokens that they have so far."""
        for index in sorted(choices, reverse=True):
            self._engine.cancel(self._first_id + index)

    def _receive(self, output: Output) -> None:
        choice = self.choices[output.id - self._first_id]
        if output.milestone and choice.prompt.timeline:
            choice.prompt.timeline.mark(*output.milestone)
            return
        if output.prompt_scores is not None:
            choice.prompt.scores.extend(output.prompt_scores)
            return
        if output.finish:
            self._in_engine.remove(output.id)
            self._on_end()
            if not self._in_engine:
                self._held.close()
        if choice.finish or self.problem:
            return  # the engine ran on until it saw the Cancel
        if output.failure:
            self.fail(as_problem(output.failure))
            return
        if output.finish == "cancelled" and not (self.has_abort_reason and choice.prompt.scored):
            self.fail(ABORTED)
            return
        if not self.first_output:
            self.first_output = time.monotonic()
        try:
            if size := _array_bytes(output, choice.prompt):
                self._named_logprobs += len(output.tokens) * len(choice.prompt.sampling.logprob_token_ids)
                if self._named_logprobs > MAX_NAMED_LOGPROBS:
                    raise Problem("reply_too_large", TOO_MANY_NAMED)
                self._hold(size)
                self.array_bytes += size
            choice.take(output)
        except Problem as problem:
            self.fail(problem.with_traceback(None))
            return
        except BaseException:  # an adapter's tokenizer can panic, and the rest of this step's outputs must go out
            log.exception("Decoding failed", adapters=choice.prompt.versions)
            self.fail(Problem("internal_error", "The tokenizer failed on the output. The log has the cause."))
            return
        if choice.finish:
            self.unfinished -= 1
            self._engine.cancel(output.id)
        self._changed[choice] = None
        if not (self._awaits_end and self.unfinished):
            self._wake()

    def _shape_embeddings(self) -> None:
        for choice in self.choices:
            if pooling := choice.prompt.request.pooling:
                choice.embedding = shape_embedding(choice.pooled, pooling, len(choice.prompt.input_ids))

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


def _array_bytes(output: Output, prompt: Prompt) -> int:
    """Beyond the prompt's routed experts, which are held already. Raises a Problem if a sampling mask is left out."""
    routed = len(output.tokens) * prompt.routed.shape.row_bytes if prompt.routed else 0
    if not output.scores:
        return routed
    if prompt.sampling.sampling_mask and not all(score.sampling_mask for score in output.scores):
        detail = f"A token was drawn from more than {MAX_SAMPLING_MASK:,} ids, which is the limit of a sampling mask."
        raise Problem("reply_too_large", f"{detail} Set `top_k`.")
    return routed + sum(len(score.named) + len(score.sampling_mask) for score in output.scores)


def _engine_request(prompt: Prompt, id: int, group: int, tenant: str, priority: int) -> EngineRequest:
    pooling = prompt.request.pooling
    return EngineRequest(
        id=id,
        n=prompt.request.sequences,
        group=group,
        tenant=tenant,
        priority=priority,
        input_ids=prompt.input_ids,
        sampling=prompt.sampling,
        vocab_size=prompt.vocab_size,
        adapter=prompt.adapter,
        adapter_start=prompt.adapter_start,
        cache_salt=prompt.cache_salt,
        grammar=prompt.grammar,
        images=prompt.images,
        routed_from=prompt.routed.start if prompt.routed else None,
        memory=prompt.memory,
        prediction=prompt.prediction,
        traced=prompt.timeline is not None,
        pooling=pooling.for_engine(prompt.input_ids) if pooling else None,
    )
