"""A prompt that is ready for the engine, and one choice of its reply: its tokens, text and scores."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from loramux.app.api.serving.request import Chat, GenerationRequest
from loramux.app.api.serving.scoring import Scores, shape_scores
from loramux.app.api.serving.timeline import Timeline
from loramux.app.api.tool_parsers.turn import Turn
from loramux.app.common.heads import Head
from loramux.app.common.messages import Grammar, HostAdapter, Logprob, Output, PlacedImage, RoutedShape
from loramux.app.common.sampling_params import SamplingParams
from loramux.app.tokenizer.detokenizer import Detokenizer, StopStrings
from loramux.app.tokenizer.model_tokenizer import ModelTokenizer

Finish = Literal["stop", "length", "abort"]


class RoutedRows(NamedTuple):
    """The routed experts that a request asks for."""

    start: int  # the first position
    shape: RoutedShape


@dataclass(frozen=True, eq=False)
class Prompt:
    """A request that is ready for the engine: tokenized and checked, with its adapters' versions fixed."""

    request: GenerationRequest
    input_ids: list[int]
    sampling: SamplingParams
    tokenizer: ModelTokenizer
    vocab_size: int
    versions: list[tuple[str, int]]  # one for each of the request's adapters
    adapter: HostAdapter | None
    adapter_start: int
    cache_salt: str
    grammar: Grammar | None = None
    images: list[PlacedImage] = field(default_factory=list)
    turn: Turn | None = None
    routed: RoutedRows | None = None
    prediction: list[int] = field(default_factory=list)
    memory: int | None = None  # of its adapter's replies, by the engine's number for it
    timeline: Timeline | None = None  # of its HTTP request, if that is traced
    scores: list[Logprob] = field(default_factory=list)  # of its tokens, filled in before any choice's first output

    @property
    def scored(self) -> bool:
        """Whether it has its tokens' logprobs, if those were asked for."""
        return not self.sampling.prompt_logprobs or len(self.scores) == len(self.input_ids) - 1

    @property
    def head(self) -> Head:
        """Of a prompt that is scored."""
        assert self.request.pooling and self.request.pooling.head
        return self.request.pooling.head

    @property
    def stops(self) -> list[str]:
        """The model's stop strings are like its EOS ids: they yield to `ignore_eos`, and cut no grammar short."""
        options = self.request.options
        return [*options.stops, *(() if options.ignore_eos or self.grammar else self.tokenizer.defaults.stop_strings)]

    @property
    def skipped_ids(self) -> set[int]:
        """The tokens that the reply's text leaves out."""
        ids = set() if self.request.options.skip_special_tokens is False else self.tokenizer.special_ids
        return ids - set(map(self.tokenizer.backend.token_to_id, self.turn.marks)) if self.turn else ids


class Choice:
    """One sequence of a reply. The engine's outputs are added by `take`, and the reply's writer gets them by `read`."""

    def __init__(self, index: int, prompt: Prompt) -> None:
        self.index = index
        self.prompt = prompt
        self.ids: list[int] = []
        self.pieces: list[str] = []  # of the text: one for each token, and more once it has finished
        self.scores: list[Logprob] = []
        self.routed = bytearray()  # the routed experts so far, as the engine sends them
        self.pooled: NDArray[np.float32] = np.empty(0, np.float32)  # as the engine gave it
        self.embedding = self.pooled  # once the Generation has shaped that
        self.cached_tokens = 0
        self.accepted_tokens = 0  # accepted draft tokens
        self.prediction_tokens = self.accepted_prediction_tokens = 0  # draft tokens that its prediction had
        self.finish: Finish | None = None
        self.matched: str | int | None = None  # the string or token that stopped it
        self._ids_read = self._pieces_read = 0
        self._stops = StopStrings(stops) if (stops := prompt.stops) else None

    @cached_property
    def _detokenizer(self) -> Detokenizer:
        """Made for the first token, so that thousands of waiting choices cost little."""
        prompt = self.prompt
        # A chat's reply is a text of its own, but a regex has counted the space that such a text may lose.
        chat, regex = prompt.request.input, prompt.grammar and prompt.grammar.kind == "regex"
        alone = isinstance(chat, Chat) and not (chat.continue_final_message or regex)
        return Detokenizer(prompt.tokenizer.backend, prompt.skipped_ids, () if alone else prompt.input_ids)

    def take(self, output: Output) -> None:
        if output.cached_tokens:
            self.cached_tokens = output.cached_tokens
        if output.routed_experts:
            self.routed += output.routed_experts
        if output.pooled:
            self.pooled = np.frombuffer(output.pooled, np.float32)
        stop_token, before = output.finish == "stop", len(self.ids)
        for token in output.tokens[:-1] if stop_token else output.tokens:
            self.ids.append(token)
            if self._stops and token in self._detokenizer.skipped:
                self._add_skipped(token, self._stops)
            else:
                self._add_text(self._detokenizer.push(token))
            if self.finish:
                break
        else:
            if stop_token:
                self.matched = output.tokens[-1]
                self.ids.append(self.matched)
            if output.finish:
                self._end("stop" if stop_token else "abort" if output.finish == "cancelled" else "length")
        if len(output.tokens) > 1:
            self.accepted_tokens += len(self.ids) - before - 1
        if output.predicted:
            self.prediction_tokens += output.predicted.bit_count()
            self.accepted_prediction_tokens += (output.predicted % (1 << len(self.ids) - before - 1)).bit_count()
        if output.scores:
            self.scores += output.scores[: len(self.ids) - len(self.scores)]

    def head_scores(self) -> Scores:
        """[positions, labels], of a prompt that is scored."""
        assert self.prompt.request.pooling
        return shape_scores(self.pooled, self.prompt.request.pooling)

    def read(self) -> tuple[int, str]:
        """What is new since the last call: the position of its first token, and its text."""
        start, text = self._ids_read, "".join(self.pieces[self._pieces_read :])
        self._ids_read, self._pieces_read = len(self.ids), len(self.pieces)
        return start, text

    @property
    def routed_experts(self) -> NDArray[Any] | None:
        """[positions, layers, top] once it has finished, up to its last token but one: the last has not been run."""
        prompt = self.prompt
        if not (prompt.routed and self.finish) or (self.finish == "abort" and not self.ids):
            return None
        start, shape = prompt.routed
        rows = np.frombuffer(self.routed, shape.dtype).reshape(-1, shape.layers, shape.top)
        return rows[: max(len(prompt.input_ids) + len(self.ids) - 1 - start, 0)]  # the engine ran on past a stop string

    @property
    def matched_text(self) -> str:
        """The stop string that ended it, less the special tokens that the text skips."""
        return self._stops.matched_text if self._stops else ""

    def _add_text(self, piece: str, hidden: bool = False) -> None:
        if self._stops:
            # The model's own minimum holds back only the stop tokens, as in transformers.
            armed = len(self.ids) >= (self.prompt.request.options.min_new_tokens or 0)
            piece = self._stops.push(piece, armed, hidden)
            if self._stops.matched:
                self.finish, self.matched = "stop", self._stops.matched
        self.pieces.append(piece)

    def _add_skipped(self, token: int, stops: StopStrings) -> None:
        """Stop strings see a special token that the text leaves out."""
        unfinished = self._detokenizer.flush()  # bytes that come before it, and make no character so far
        before = stops.push(unfinished, armed=False, hidden=True) if unfinished else ""
        self._add_text(self.prompt.tokenizer.token_text(token), hidden=True)
        after = self._detokenizer.drain() if unfinished and (stops.matched or stops.held) else ""
        self.pieces[-1] = before + self.pieces[-1] + after

    def _end(self, finish: Finish) -> None:
        self._add_text(self._detokenizer.flush())
        if self._stops:
            self.pieces.append(self._stops.flush())
        self.finish = self.finish or finish
