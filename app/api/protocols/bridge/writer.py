"""What the replies of Responses and Messages share: named events that open, extend and close one block at a time."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

from loramux.app.api.http.errors import Shape
from loramux.app.api.http.writer import ReplyWriter, encode
from loramux.app.api.protocols.bridge.blocks import Block, BlockReader
from loramux.app.api.serving.choice import Choice
from loramux.app.api.serving.generation import Generation

Events = Iterator[bytes]


class BlockWriter(ReplyWriter):
    """The writer of a generation that has one choice."""

    frame = b"event: %b\n\n"
    parses_each_token = True

    def __init__(self, generation: Generation, error_body: Shape, keeps_reasoning: bool = True) -> None:
        super().__init__(generation, error_body)
        (self._choice,) = generation.choices
        self._reader = BlockReader(self._choice, keeps_reasoning)
        self._started = False
        self._opened = self._closed = 0  # numbers of blocks
        self._sent = 0  # pieces of the open block

    @abstractmethod
    def _start(self) -> Events: ...

    @abstractmethod
    def _open(self, block: Block) -> Events: ...

    @abstractmethod
    def _extend(self, block: Block, text: str) -> Events: ...

    @abstractmethod
    def _close(self, block: Block) -> Events: ...

    @abstractmethod
    def _reply(self) -> object:
        """Once all tokens have been read."""

    def events(self, choice: Choice) -> list[bytes]:
        events = [] if self._started else [*self._start()]
        self._started = True
        self._reader.read()
        blocks = self._reader.blocks
        for block in blocks[self._closed :]:
            if block.index == self._opened:
                events += self._open(block)
                self._opened, self._sent = self._opened + 1, 0
            if text := "".join(block.pieces[self._sent :]):
                events += self._extend(block, text)
            self._sent = len(block.pieces)
            if choice.finish or block is not blocks[-1]:
                events += self._close(block)
                self._closed += 1
        return events

    def whole(self) -> bytes:
        self._reader.read()
        return encode(self._reply())

    def _event(self, type: str, **fields: Any) -> bytes:
        return b"%b\ndata: %b" % (type.encode(), encode({"type": type, **fields}))
