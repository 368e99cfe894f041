"""The sandbox's own process, and its messages. It calls one function at a time, under that call's limits.

A function's arguments and its result travel as msgpack, and are checked against its annotations.
"""

import pkgutil
import resource
import signal
from collections.abc import Callable
from functools import cache
from typing import Any, NoReturn, get_type_hints

import msgspec
import psutil
from msgspec import Struct
from tokenizers import Tokenizer

from loramux.app.common.channel import decode_extra, encode_extra
from loramux.app.common.child_process import Parent
from loramux.app.common.errors import Problem
from loramux.app.common.messages import Failure
from loramux.app.common.startup import keep_torch_out

OVERRUN = signal.SIGPROF  # with no handler it ends the process, even within one long operation of C's


class SandboxCall(Struct):
    function: str  # as module:name
    arguments: bytes
    seconds: float  # of CPU time
    memory: int


class SandboxReply(Struct):
    result: bytes = b""
    failure: Failure | None = None  # the function's Problem
    invalid: str | None = None  # the message of its ValueError


def encode(value: object) -> bytes:
    return msgspec.msgpack.encode(
        value, enc_hook=lambda each: each.to_str() if isinstance(each, Tokenizer) else encode_extra(each)
    )


def decode(encoded: bytes, kind: Any) -> Any:
    def hook(kind: type, value: Any) -> object:
        return Tokenizer.from_str(value) if kind is Tokenizer else decode_extra(kind, value)

    return msgspec.msgpack.decode(encoded, type=kind, dec_hook=hook)


@cache
def types_of(function: Callable[..., object]) -> tuple[Any, Any]:
    """The type of all its arguments together, and that of its result."""
    *arguments, result = get_type_hints(function).values()
    return tuple[*arguments], result  # type: ignore[valid-type]


def serve(parent: Parent[SandboxCall, SandboxReply]) -> NoReturn:
    keep_torch_out()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _, hard = resource.getrlimit(resource.RLIMIT_AS)
    while True:
        call = parent.receive()
        function = pkgutil.resolve_name(call.function)  # imports its module, before the limits hold
        arguments = decode(call.arguments, types_of(function)[0])
        most = psutil.Process().memory_info().vms + call.memory
        resource.setrlimit(resource.RLIMIT_AS, (most if hard == resource.RLIM_INFINITY else min(most, hard), hard))
        signal.setitimer(signal.ITIMER_PROF, call.seconds)
        try:
            reply = SandboxReply(encode(function(*arguments)))
        except MemoryError:
            signal.raise_signal(OVERRUN)
        except Problem as problem:
            reply = SandboxReply(failure=Failure(problem.kind, problem.detail))
        except (ValueError, OverflowError) as error:  # the second is of a number that msgpack cannot hold
            reply = SandboxReply(invalid=str(error).encode(errors="replace").decode())
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, (hard, hard))
        parent.send(reply)


if __name__ == "__main__":
    serve(Parent(None, SandboxCall))
