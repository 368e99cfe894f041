"""The interface between a running generation and a protocol's reply."""

from abc import ABC, abstractmethod

import msgspec

from loramux.app.api.http.errors import Shape
from loramux.app.api.http.shared_json import SharedJson
from loramux.app.api.serving.choice import Choice
from loramux.app.api.serving.generation import Generation
from loramux.app.common.errors import Problem

encode = msgspec.json.Encoder().encode


class ReplyWriter(ABC):
    """Writes a generation as one protocol's JSON, whole or as the events of a stream. `reply` sends what it writes."""

    frame = b"data: %b\n\n"  # of each event in a stream
    parses_each_token = False  # so a long reply takes long to write whole
    has_abort_reason = False  # the protocol has a word for a choice that was aborted. If not, that is an error

    def __init__(self, generation: Generation, error_body: Shape) -> None:
        """`error_body` gives the event that ends a stream which has failed."""
        self.generation = generation
        generation.has_abort_reason = self.has_abort_reason
        self.error_body = error_body
        self.shared = SharedJson()

    @abstractmethod
    def events(self, choice: Choice) -> list[bytes]:
        """What is new in the choice since the last call."""

    def failure(self, problem: Problem) -> bytes:
        """The event that tells of it in mid-stream. `ending` follows."""
        return encode(self.error_body(problem))

    def ending(self) -> list[bytes]:
        """The events after all others."""
        return [b"[DONE]"]

    @abstractmethod
    def whole(self) -> bytes:
        """The finished generation."""
