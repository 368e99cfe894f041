"""The parts of a reply that each of a prompt's choices repeats, such as its scores. They are encoded and held once."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import msgspec

from loramux.app.api.serving.choice import Prompt

T = TypeVar("T")
Joinable = TypeVar("Joinable", bound=str | list[Any])

MARK = b"\0"  # around a part's number. JSON never holds this byte
SMALL = 4096  # bytes. A smaller part is copied, which costs less than a write of its own


class SharedJson:
    """A writer encodes a stand-in in place of the value, and `expand` swaps it back as the reply is sent."""

    def __init__(self) -> None:
        self._stand_ins: dict[tuple[Prompt, str], bytes] = {}
        self._parts: list[bytes] = []

    def once(self, prompt: Prompt, name: str, make: Callable[[], T]) -> T:
        """A stand-in for `make()`, which is called for only the first choice. It is good only for encoding."""
        return cast(T, msgspec.Raw(self._stand_in(prompt, name, lambda: msgspec.json.encode(make()))))

    def before(self, prompt: Prompt, name: str, make: Callable[[], Joinable], own: Joinable) -> Joinable:
        """Likewise for `make() + own`. A list that `make` returns must not be empty."""
        start = self._stand_in(prompt, name, lambda: msgspec.json.encode(make())[:-1])
        comma = b"," if own and isinstance(own, list) else b""
        return cast(Joinable, msgspec.Raw(start + comma + msgspec.json.encode(own)[1:]))

    def expand(self, encoded: bytes) -> list[bytes]:
        """The pieces to send for JSON that may hold stand-ins."""
        if not self._parts:
            return [encoded]
        return [self._parts[int(piece)] if n % 2 else piece for n, piece in enumerate(encoded.split(MARK))]

    def _stand_in(self, prompt: Prompt, name: str, encode: Callable[[], bytes]) -> bytes:
        if (key := (prompt, name)) not in self._stand_ins:
            self._stand_ins[key] = part = encode()
            if len(part) >= SMALL:
                self._stand_ins[key] = b"%b%d%b" % (MARK, len(self._parts), MARK)
                self._parts.append(part)
        return self._stand_ins[key]
