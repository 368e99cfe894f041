"""A turn as a list of blocks: runs of reasoning, runs of text, and calls, in the order in which they were written."""

from dataclasses import dataclass, field
from typing import Literal

from loramux.app.api.protocols.openai.chat_writer import new_call_id
from loramux.app.api.serving.choice import Choice
from loramux.app.api.tool_parsers.parser import Parts

Kind = Literal["reasoning", "text", "call"]


@dataclass(eq=False)
class Block:
    """A run of reasoning or of text, or one call with its arguments as the text."""

    index: int
    kind: Kind
    name: str = ""  # of a call, as is the id
    call_id: str = ""
    pieces: list[str] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)  # of a text's tokens among the choice's

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockReader:
    """Gives chat's parser one token at a time, so the blocks are the same however the tokens arrive."""

    def __init__(self, choice: Choice, keeps_reasoning: bool) -> None:
        assert choice.prompt.turn
        self.blocks: list[Block] = []
        self.reasoning_tokens = 0
        self.position = 0  # of the next token to read
        self._choice, self._keeps_reasoning = choice, keeps_reasoning
        self._parser = choice.prompt.turn.parser(separate_reasoning=True)
        self._silent_from = 0  # the tokens from here on have given nothing yet

    @property
    def cut_short(self) -> bool:
        """Whether the last call's arguments did not end."""
        return bool(self._parser and self._parser.cut_short)

    def read(self) -> None:
        """Take in the choice's new tokens."""
        choice = self._choice
        while self.position < len(choice.ids):
            at = self.position
            last = bool(choice.finish) and at == len(choice.ids) - 1
            piece = "".join(choice.pieces[at:]) if last else choice.pieces[at]
            self._take(self._parser.push(piece, last) if self._parser else Parts(content=[piece]), at)
            self.position += 1

    def _take(self, parts: Parts, at: int) -> None:
        reasoning, text = "".join(parts.reasoning), "".join(parts.content)
        for call in parts.calls:
            if call.name is None:
                self.blocks[-1].pieces += call.arguments
        if reasoning:
            self.reasoning_tokens += at + 1 - self._silent_from
            if self._keeps_reasoning:
                self._current("reasoning").pieces.append(reasoning)
        if text:
            block = self._current("text")
            block.pieces.append(text)
            block.positions += self._tokens_of(text, at)
        for call in parts.calls:
            if call.name is not None:
                self.blocks.append(Block(len(self.blocks), "call", call.name, new_call_id(), call.arguments))
        if reasoning or text or parts.calls:
            self._silent_from = at + 1

    def _current(self, kind: Kind) -> Block:
        if not self.blocks or self.blocks[-1].kind != kind:
            self.blocks.append(Block(len(self.blocks), kind))
        return self.blocks[-1]

    def _tokens_of(self, text: str, at: int) -> range:
        """This token unless it stops the turn, and the silent ones before it whose text was only held back."""
        choice = self._choice
        stops = isinstance(choice.matched, int) and at == len(choice.ids) - 1
        start, left = at, len(text) - len(choice.pieces[at])
        while start > self._silent_from and (left := left - len(choice.pieces[start - 1])) >= 0:
            start -= 1
        return range(start, at if stops else at + 1)
