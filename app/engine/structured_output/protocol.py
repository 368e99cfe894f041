"""What the engine and the grammar process send each other. Each Start and Advance gets one Answer."""

from msgspec import Struct

from loramux.app.common.messages import Failure, Grammar


class Compile(Struct, tag=True, array_like=True):
    """Keep a grammar for any number of Starts, until ForgetGrammar."""

    number: int
    grammar: Grammar
    tenant: str


class ForgetGrammar(Struct, tag=True, array_like=True, gc=False):
    number: int


class Start(Struct, tag=True, array_like=True):
    id: int
    grammar: int  # the number of its Compile
    vocab_size: int
    stop_ids: list[int]  # the request's
    min_tokens: int
    lookahead: int = 0  # the most forced tokens that it wants to be told of, after that of each mask


class Advance(Struct, tag=True, array_like=True, gc=False):
    id: int
    tokens: list[int]
    drafts: list[int]  # of what follows those


class End(Struct, tag=True, array_like=True, gc=False):
    id: int


Orders = list[Compile | ForgetGrammar | Start | Advance | End]


class Answer(Struct, array_like=True, gc=False):
    """A mask for the next token, and one after each draft token, as far as the grammar allows the drafts."""

    id: int
    masks: list[bytes] = []  # bit n % 8 of byte n // 8 allows token n
    failure: Failure | None = None
    forced: list[list[int]] = []  # with a lookahead, for each mask: the tokens that must come from there on
