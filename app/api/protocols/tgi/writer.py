"""The replies. A stream has an event for each token, and no [DONE]."""

import math
from statistics import fmean
from typing import Literal

from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import asdict

from loramux.app.api.http.writer import ReplyWriter, encode
from loramux.app.api.protocols.shared.tokens import likeliest, token_text
from loramux.app.api.protocols.tgi.bodies import Parameters, TGIBody
from loramux.app.api.protocols.tgi.errors import error_body
from loramux.app.api.serving.choice import Choice
from loramux.app.api.serving.generation import Generation
from loramux.app.common.messages import Logprob
from loramux.app.tokenizer.detokenizer import Detokenizer

FinishReason = Literal["length", "eos_token", "stop_sequence"]


class ScoredToken(Struct, gc=False):
    id: int
    text: str
    logprob: float | None
    special: bool


class GeneratedToken(ScoredToken):
    skipped: bool = False  # LoRAX's client requires it
    alternative_tokens: list[ScoredToken] | UnsetType = UNSET


class StreamDetails(Struct, kw_only=True):
    finish_reason: FinishReason
    prompt_tokens: int
    input_length: int  # the same, by TGI's name
    generated_tokens: int
    skipped_tokens: int = 0
    seed: int | None


class SequenceDetails(StreamDetails, kw_only=True):
    prefill: list[ScoredToken]
    tokens: list[GeneratedToken]
    top_tokens: list[list[ScoredToken]] | UnsetType = UNSET
    generated_text: str | UnsetType = UNSET  # in `best_of_sequences`
    best_of_sequences: "list[SequenceDetails] | UnsetType" = UNSET


class TGIReply(Struct):
    generated_text: str
    details: SequenceDetails | UnsetType = UNSET


class TGIEvent(Struct, gc=False):
    index: int
    token: GeneratedToken
    top_tokens: list[ScoredToken] | UnsetType = UNSET
    generated_text: str | None = None
    details: StreamDetails | None = None


class ChoiceTokens:
    """A choice's tokens. The texts of those that are not special add up to `text`."""

    def __init__(self, choice: Choice, alternatives: int | None) -> None:
        self._choice, self._alternatives = choice, alternatives
        self._tokenizer = choice.prompt.tokenizer
        self._detokenizer = Detokenizer(self._tokenizer.backend, self._tokenizer.special_ids, choice.prompt.input_ids)
        self._held: list[GeneratedToken] = []  # from the last one that is not special
        self._read = self._length = 0

    @property
    def text(self) -> str:
        """It keeps the stop sequence."""
        return "".join(self._choice.pieces) + self._choice.matched_text

    def news(self) -> list[GeneratedToken]:
        choice, tokens = self._choice, self._held
        for position in range(self._read, len(choice.ids)):
            id, score = choice.ids[position], choice.scores[position]
            special = id in self._tokenizer.special_ids or (id == choice.matched and position == len(choice.ids) - 1)
            text = token_text(self._tokenizer, id) if special else self._detokenizer.push(id)
            self._length += 0 if special else len(text)
            alternatives = self.likeliest(score, self._alternatives) if self._alternatives else UNSET
            tokens.append(GeneratedToken(id, text, score.logprob, special, alternative_tokens=alternatives))
        self._read, self._held = len(choice.ids), []
        last = next((n for n in reversed(range(len(tokens))) if not tokens[n].special), None)
        if last is not None and choice.finish:  # it may run past the stop sequence, or end within a character
            tokens[last].text = self.text[self._length - len(tokens[last].text) :]
        elif last is not None and self._detokenizer.flush():  # its text depends on whether another follows
            tokens, self._held = tokens[:last], tokens[last:]
        return tokens

    def likeliest(self, score: Logprob, count: int) -> list[ScoredToken]:
        return [self.scored(id, logprob) for id, logprob in likeliest(score, count)]

    def scored(self, id: int, logprob: float | None) -> ScoredToken:
        return ScoredToken(id, token_text(self._tokenizer, id), logprob, id in self._tokenizer.special_ids)


class TGIWriter(ReplyWriter):
    def __init__(self, generation: Generation, body: TGIBody, listed: bool) -> None:
        super().__init__(generation, error_body)
        self._given = given = body.parameters or Parameters()
        self._prefix = body.inputs if given.return_full_text else ""
        self._listed = listed
        self._tokens = {choice: ChoiceTokens(choice, given.return_k_alternatives) for choice in generation.choices}
        self._sent = 0

    def events(self, choice: Choice) -> list[bytes]:
        given, tokens, events = self._given, self._tokens[choice], []
        for token in tokens.news():
            if token.special and not given.details:
                token.text = ""  # huggingface_hub then yields only the texts, so its caller cannot leave these out
            tops = tokens.likeliest(choice.scores[self._sent], given.top_n_tokens) if given.top_n_tokens else UNSET
            self._sent += 1
            events.append(TGIEvent(self._sent, token, tops))
        if choice.finish:
            events[-1].generated_text = self._prefix + tokens.text
            events[-1].details = ending_of(choice) if given.details else None
        return list(map(encode, events))

    def ending(self) -> list[bytes]:
        return []

    def whole(self) -> bytes:
        best, *others = sorted(self._tokens, key=mean_logprob, reverse=True)
        reply = TGIReply(self._prefix + self._tokens[best].text)
        if self._given.details or self._given.decoder_input_details:
            reply.details = self._details(best)
            rest = [self._details(choice, self._prefix + self._tokens[choice].text) for choice in others]
            reply.details.best_of_sequences = rest or UNSET
        return encode([reply] if self._listed else reply)

    def _details(self, choice: Choice, text: str | UnsetType = UNSET) -> SequenceDetails:
        tokens, count = self._tokens[choice], self._given.top_n_tokens

        def prefill() -> list[ScoredToken]:
            logprobs = [None, *(score.logprob for score in choice.prompt.scores)]
            return list(map(tokens.scored, choice.prompt.input_ids, logprobs))

        return SequenceDetails(
            **asdict(ending_of(choice)),
            prefill=self.shared.once(choice.prompt, "prefill", prefill) if self._given.decoder_input_details else [],
            tokens=tokens.news(),
            top_tokens=[tokens.likeliest(score, count) for score in choice.scores] if count else UNSET,
            generated_text=text,
        )


def mean_logprob(choice: Choice) -> float:
    return fmean(score.logprob for score in choice.scores) if choice.scores else -math.inf


def ending_of(choice: Choice) -> StreamDetails:
    sampling, prompt_tokens = choice.prompt.sampling, len(choice.prompt.input_ids)
    stopped: FinishReason = "stop_sequence" if isinstance(choice.matched, str) else "eos_token"
    return StreamDetails(
        finish_reason="length" if choice.finish == "length" else stopped,
        prompt_tokens=prompt_tokens,
        input_length=prompt_tokens,
        generated_tokens=len(choice.ids),
        seed=(sampling.seed + choice.index) % 2**63 if sampling.temperature else None,
    )
