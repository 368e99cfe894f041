"""Requests while they run. The engine's outputs are folded in as they come, whatever the pace of the client."""

import asyncio
import time
import uuid
from contextlib import ExitStack
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

import numpy as np
import structlog
from msgspec.structs import replace
from numpy.typing import NDArray

from loramux.app.api.request import Chat, GenerationRequest, Pooling
from loramux.app.engine_client import EngineClient, as_problem
from loramux.app.errors import Problem
from loramux.app.messages import Grammar, HostAdapter, Output, PlacedImage, Sampling, Score, Submit
from loramux.app.text.codec import Codec
from loramux.app.text.detokenizer import Detokenizer, StopStrings

log = structlog.get_logger()


@dataclass(frozen=True)
class Prompt:
    """A request that is ready for the engine: tokenized and checked, with its adapters' versions fixed."""

    request: GenerationRequest
    input_ids: list[int]
    sampling: Sampling
    codec: Codec
    vocab_size: int
    versions: list[tuple[str, int]]  # one for each of the request's adapters
    adapter: HostAdapter | None
    adapter_start: int
    cache_salt: str
    grammar: Grammar | None = None
    images: list[PlacedImage] = field(default_factory=list)


class Choice:
    """One sequence. Its lists only grow, so a reader needs only to remember how far it has read."""

    def __init__(self, index: int, prompt: Prompt) -> None:
        self.index = index
        self.prompt = prompt
        self.ids: list[int] = []
        self.pieces: list[str] = []  # of the text
        self.scores: list[Score] = []
        self.prompt_scores: list[Score] = []
        self.embedding: NDArray[np.float32] | None = None
        self.cached_tokens = 0
        self.accepted_tokens = 0  # right guesses, each of which added a token to its step
        self.finish: Literal["stop", "length"] | None = None
        self.matched: str | int | None = None  # the string or token that stopped it

        options, codec = prompt.request.options, prompt.codec
        skipped = set() if options.skip_special_tokens is False else codec.special_ids
        if prompt.request.kept_tokens:
            skipped = skipped - set(map(codec.tokenizer.token_to_id, prompt.request.kept_tokens()))
        # A chat's reply is a text of its own, but a regex has counted the space that such a text may lose.
        chat, regex = prompt.request.input, prompt.grammar and prompt.grammar.kind == "regex"
        alone = isinstance(chat, Chat) and not (chat.continue_final_message or regex)
        self._detokenizer = Detokenizer(codec.tokenizer, skipped, () if alone else prompt.input_ids)
        self._stops = StopStrings(options.stops) if options.stops else None

    def take(self, output: Output) -> None:
        if output.cached_tokens:
            self.cached_tokens = output.cached_tokens
        if output.prompt_scores:
            self.prompt_scores = output.prompt_scores
        if output.embedding and (pooling := self.prompt.request.pooling):
            self.embedding = shape_embedding(output.embedding, pooling)
        stop_token, before = output.finish == "stop", len(self.ids)
        for token in output.tokens[:-1] if stop_token else output.tokens:
            self.ids.append(token)
            self._add_text(self._detokenizer.push(token))
            if self.finish:
                break
        else:
            if stop_token:
                self.matched = output.tokens[-1]
                self.ids.append(self.matched)
            if output.finish:
                self._end("stop" if stop_token else "length")
        if len(output.tokens) > 1:
            self.accepted_tokens += len(self.ids) - before - 1
        if output.scores:
            self.scores += output.scores[: len(self.ids) - len(self.scores)]

    def _add_text(self, piece: str) -> None:
        if self._stops:
            piece = self._stops.push(piece, armed=len(self.ids) >= self.prompt.sampling.min_new_tokens)
            if self._stops.matched:
                self.finish, self.matched = "stop", self._stops.matched
        self.pieces.append(piece)

    def _end(self, finish: Literal["stop", "length"]) -> None:
        self._add_text(self._detokenizer.flush())
        if self._stops:
            self.pieces.append(self._stops.held)
        self.finish = self.finish or finish


def shape_embedding(raw: bytes, pooling: Pooling) -> NDArray[np.float32]:
    vector = np.frombuffer(raw, np.float32)[: pooling.dimensions]
    length = np.linalg.norm(vector.astype(np.float64)) if pooling.normalize else 0
    return (vector / length).astype(np.float32) if length else vector


class Generation:
    """The choices of one HTTP request. It takes over `held`, and closes that once the engine has ended them all."""

    def __init__(self, prompts: list[Prompt], engine: EngineClient, held: ExitStack) -> None:
        self.id = uuid.uuid4().hex
        self.prompts = prompts
        self.choices: list[Choice] = []
        self.problem: Problem | None = None
        self.first_output = 0.0  # when it came, by time.monotonic
        self._engine = engine
        self._changed: dict[Choice, None] = {}  # an ordered set
        self._waiter: asyncio.Future[None] | None = None
        self._loop = asyncio.get_running_loop()

        commands = []
        for prompt in prompts:
            for n in range(prompt.request.sequences):
                self.choices.append(Choice(len(self.choices), prompt))
                commands.append(
                    Submit(
                        id=next(engine.ids),
                        input_ids=prompt.input_ids,
                        sampling=replace(prompt.sampling, seed=(prompt.sampling.seed + n) % 2**63),
                        vocab_size=prompt.vocab_size,
                        adapter=prompt.adapter,
                        adapter_start=prompt.adapter_start,
                        cache_salt=prompt.cache_salt,
                        grammar=prompt.grammar,
                        images=prompt.images,
                        pooling=prompt.request.pooling.method if prompt.request.pooling else None,
                    )
                )
        self._held = held.pop_all()  # not before: a choice's tokenizer can fail on the prompt
        self.unfinished = len(commands)
        self._in_engine = {command.id for command in commands}
        for command, choice in zip(commands, self.choices, strict=True):
            engine.submit(command, partial(self._receive, choice))

    async def changes(self) -> dict[Choice, None]:
        """Wait for the choices that have moved since the last call. Raises the Problem that ended the request."""
        if not self._changed and not self.problem:
            self._waiter = self._loop.create_future()
            await self._waiter
        if self.problem and not self._changed:
            raise copy(self.problem)  # a shared one would keep the frames of every request that raised it
        changed, self._changed = self._changed, {}
        return changed

    def fail(self, problem: Problem) -> None:
        """Cancel whatever still runs. Without effect on a request that has ended."""
        if self.unfinished and not self.problem:
            self.problem = problem
            for id in list(self._in_engine):
                self._engine.cancel(id)
            self._wake()

    def _receive(self, choice: Choice, output: Output) -> None:
        if output.finish:
            self._in_engine.remove(output.id)
            if not self._in_engine:
                self._held.close()
        if choice.finish or self.problem:
            return  # the engine ran on until it saw the Cancel
        if output.failure:
            self.fail(as_problem(output.failure))
            return
        if not self.first_output:
            self.first_output = time.monotonic()
        try:
            choice.take(output)
        except BaseException:  # an adapter's tokenizer can panic, and the rest of this step's outputs must go out
            log.exception("Decoding failed", adapters=choice.prompt.versions)
            self.fail(Problem(500, "internal_error", "The tokenizer failed on the output. The log has the cause."))
            return
        if choice.finish:
            self.unfinished -= 1
            self._engine.cancel(output.id)
        self._changed[choice] = None
        self._wake()

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
