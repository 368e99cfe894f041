"""What the engine and the grammar process send each other. Each Start and Advance gets one Answer."""

from msgspec import Struct

from loramux.app.messages import Failure, Grammar


class Start(Struct, tag=True, array_like=True):
    id: int
    grammar: Grammar
    vocab_size: int
    stop_ids: list[int]  # the request's
    min_tokens: int


class Advance(Struct, tag=True, array_like=True, gc=False):
    id: int
    tokens: list[int]
    guesses: list[int]  # of what follows those


class End(Struct, tag=True, array_like=True, gc=False):
    id: int


Orders = list[Start | Advance | End]


class Answer(Struct, array_like=True, gc=False):
    """A mask for the next token, and one for the token after each guess, as far as the grammar allows the guesses."""

    id: int
    masks: list[bytes] = []  # bit n % 8 of byte n // 8 allows token n
    failure: Failure | None = None
