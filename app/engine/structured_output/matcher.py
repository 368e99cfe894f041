"""A compiled grammar, and one sequence's place in it."""

import re
from contextlib import suppress
from copy import copy
from itertools import takewhile

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark
from numpy.typing import NDArray

from loramux.app.common.errors import Problem
from loramux.app.common.messages import Grammar
from loramux.app.engine.structured_output.protocol import Answer, Start

LIMITS = LLParserLimits(verbose_errors=False)  # or an error would quote the whole grammar and the text so far
NO_FORCING = '%llguidance {"no_forcing": true}'


def load_vocabulary(tokenizer_file: str, eos_ids: tuple[int, ...]) -> LLTokenizer:
    try:
        return LLTokenizer(tokenizer_file, eos_token=list(eos_ids))
    except ValueError as error:
        detail = f"Grammars do not work with this model's tokenizer: {_brief(str(error))}. Send none."
        raise Problem("not_supported", detail) from None


def lark_regex(pattern: str) -> str:
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:  # llguidance would drop it
        raise Problem("invalid_grammar", "The regex ends in a lone backslash. Double it, or remove it.")
    return f"/{regex_to_lark(pattern)}/" if pattern else '""'


def _source(grammar: Grammar) -> str:
    if grammar.kind == "json_schema" and grammar.forces_tokens:
        return LLMatcher.grammar_from_json_schema(grammar.text)
    lark = grammar.text
    if grammar.kind != "lark":
        lark = f"start: {lark_regex(lark)}" if grammar.kind == "regex" else f"start: %json {lark}"
    return LLMatcher.grammar_from_lark(lark if grammar.forces_tokens else f"{lark}\n{NO_FORCING}")


def _brief(error: str) -> str:
    if error.startswith("NoExtensionBias"):
        return "nothing that the model can write matches it"
    # A place in a grammar that we wrote around the caller's would mean nothing to them.
    error = re.sub(r"^at \d+\(\d+\): |\n +\d+ \| .*|<non-verbose/>", "", error, flags=re.DOTALL)
    words = " ".join(error.split())
    return (words if len(words) <= 500 else f"{words[:300]} … {words[-200:]}").rstrip(".")


class CompiledGrammar:
    """A grammar as llguidance compiled it, which the sequences of one request share. Raises Problem.

    Copies of llguidance's matcher share its tables and its lexer, so one thread at a time may use any of them.
    """

    def __init__(self, vocabulary: LLTokenizer, grammar: Grammar) -> None:
        self.vocabulary, self.grammar = vocabulary, grammar
        self.matcher = self.compile()
        self.matcher.compute_bitmask()
        if self.matcher.is_error():
            raise _unusable(grammar, _brief(self.matcher.get_error()))

    def compile(self) -> LLMatcher:
        return LLMatcher(self.vocabulary, _source(self.grammar), log_level=0, limits=LIMITS)


def _unusable(grammar: Grammar, cause: str) -> Problem:
    return Problem("invalid_grammar", f"The {grammar.name} cannot be used: {cause}. Correct or simplify it.")


class Matcher:
    """One sequence's state in its grammar, which gives its token masks. Raises Problem."""

    def __init__(self, compiled: CompiledGrammar, start: Start) -> None:
        self._compiled = compiled
        self._start = start
        self._count = 0
        self._matcher = compiled.matcher.deep_copy()
        self._history: list[int] | None = []  # its tokens, for as long as it shares the lexer
        ends = start.stop_ids, compiled.grammar.eos_ids
        stops, eos = ({id for id in ids if id < start.vocab_size} for ids in ends)
        self._eos, self._stops, self._ends = (self._bits(ids) for ids in (eos, stops, stops | eos))
        self._known = np.packbits(np.arange(start.vocab_size) < compiled.vocabulary.vocab_size, bitorder="little")

    def advance(self, tokens: list[int]) -> None:
        self._count += len(tokens)
        if self._history is not None:
            self._history += tokens
        for token in tokens:
            self._matcher.consume_token(token)

    def answer(self, drafts: list[int]) -> Answer:
        """The next mask, and the one after each draft token, up to a draft token that is not allowed."""
        answer = Answer(self._start.id)
        self._add_mask(answer)
        if drafts:
            ahead = copy(self)
            ahead._matcher, ahead._history = self._matcher.deep_copy(), None  # not every grammar can be rolled back
            with suppress(Problem):  # the sequence meets it itself, if the draft token is right
                for token in drafts:
                    if not answer.masks[-1][token // 8] >> token % 8 & 1:
                        break
                    ahead.advance([token])
                    ahead._add_mask(answer)
        return answer

    def _add_mask(self, answer: Answer) -> None:
        answer.masks.append(self.mask())
        if self._start.lookahead and self._compiled.grammar.forces_tokens:
            forced = self._matcher.compute_ff_tokens()[: 1 + self._start.lookahead]
            answer.forced.append(list(takewhile(lambda token: token < self._start.vocab_size, forced)))

    def mask(self) -> bytes:
        """The tokens that may come next. `min_tokens` and an ignored EOS hold only while the grammar can go on."""
        matcher = self._matcher
        bits = matcher.compute_bitmask()
        if matcher.is_error() and self._history is not None:
            # The lexer's limit on states counts those of all who share it. Alone, this sequence may be within it.
            self._matcher, history, self._history = self._compiled.compile(), self._history, None
            self._matcher.consume_tokens(history)
            return self.mask()
        if matcher.is_error():
            raise self._problem(_brief(matcher.get_error()))
        size = len(self._known)
        allowed = np.frombuffer(bits[:size].ljust(size, b"\0"), np.uint8) & self._known
        early, complete = self._count < self._start.min_tokens, matcher.is_accepting()
        going_on = allowed & ~(self._ends if early else self._eos)
        if going_on.any():
            return (going_on | self._stops if complete and not early else going_on).tobytes()
        last_resort = self._ends if complete else allowed & ~self._eos
        if not last_resort.any():
            raise self._problem("the model has no token that continues it")
        return last_resort.tobytes()

    def _bits(self, ids: set[int]) -> NDArray[np.uint8]:
        chosen = np.zeros(self._start.vocab_size, np.bool_)
        chosen[list(ids)] = True
        return np.packbits(chosen, bitorder="little")

    def _problem(self, cause: str) -> Problem:
        if not self._count:
            return _unusable(self._compiled.grammar, cause)
        name = self._compiled.grammar.name
        return Problem("grammar_failed", f"The {name} failed after {self._count} tokens: {cause}. Simplify it.")
