"""Token ids to text, one token at a time, at a cost that does not grow with the length of the text."""

from collections.abc import Sequence
from itertools import compress

from tokenizers import Tokenizer

INCOMPLETE = "\ufffd"  # what the first bytes of a character decode to
LONGEST_WAIT = 16  # tokens


class Detokenizer:
    """The pieces add up to what decoding all the tokens at once gives.

    `tokenizers.DecodeStream` does the same for clean text, but it cannot flush its last bytes, raises on some invalid
    ones, and decodes a run of them again for each token.
    """

    def __init__(self, tokenizer: Tokenizer, skipped: set[int], prompt: Sequence[int] = ()) -> None:
        """With `prompt`, the text continues it: SentencePiece drops the space that starts a text of its own."""
        self._decode = tokenizer.decode
        self.skipped = skipped
        self._pending: list[int] = []
        self._context: list[int] = []
        self._context_text = ""
        tail = [token for token in prompt[-8:] if token not in skipped]
        for count in range(1, len(tail) + 1):  # the shortest end of the prompt that is whole characters
            text = self._decode(tail[-count:], False)
            if text and not text.endswith(INCOMPLETE):
                self._context, self._context_text = tail[-count:], text
                break

    def push(self, token: int) -> str:
        if token in self.skipped:
            return ""
        self._pending.append(token)
        text = self._pending_text(self._pending)
        if not text.endswith(INCOMPLETE):
            self._advance(len(self._pending))
            return text
        if len(self._pending) > LONGEST_WAIT:
            # Bytes that make no character. Let go of them up to a point that no character straddles.
            for count in range(len(self._pending) - 3, len(self._pending) - 7, -1):
                head = self._pending_text(self._pending[:count])
                if head + self._decode(self._pending[count:], False) == text:
                    self._advance(count)
                    return head
        return ""

    def flush(self) -> str:
        return self._pending_text(self._pending) if self._pending else ""

    def drain(self) -> str:
        """As `flush`, but later bytes no longer complete these."""
        text = self.flush()
        self._advance(len(self._pending))
        return text

    def _pending_text(self, tokens: list[int]) -> str:
        text: str = self._decode(self._context + tokens, False)
        if text.startswith(self._context_text):
            return text[len(self._context_text) :]
        return str(self._decode(tokens, False))  # byte fallback spoils a whole run of bytes if one is invalid

    def _advance(self, count: int) -> None:
        done, self._pending = self._pending[:count], self._pending[count:]
        if text := self._decode(done, False):
            self._context, self._context_text = done, text
        elif not self._context_text:  # a lone space or an unassigned id, which must not pass for the start of a text
            self._context = self._context[-4:] + done
            self._context_text = self._decode(self._context, False)


class StopStrings:
    """Passes text on up to the first stop string, holding back whatever may turn out to start one.

    Hidden text, which is that of skipped special tokens, is searched like any other and never passed on.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self.matched: str | None = None
        self.matched_text = ""  # what was not hidden of it
        self.held = ""
        self._shown = b""  # for each held character: 0 if it is hidden
        self._stops = stops

    def push(self, piece: str, armed: bool = True, hidden: bool = False) -> str:
        """Return the text that is now certain. A stop string that ends in this piece counts only if `armed`."""
        text, shown = self.held + piece, self._shown + bytes([not hidden]) * len(piece)
        if armed:
            starts = [(text.find(stop, max(0, len(self.held) - len(stop) + 1)), stop) for stop in self._stops]
            if found := [(start, stop) for start, stop in starts if start >= 0]:
                start, self.matched = min(found)
                self.matched_text = "".join(compress(self.matched, shown[start:]))
                self.held = ""
                return "".join(compress(text[:start], shown))
        certain = 0
        while certain < len(text) and not any(stop.startswith(text[certain:]) for stop in self._stops):
            certain += 1
        self.held, self._shown = text[certain:], shown[certain:]
        return "".join(compress(text[:certain], shown))

    def flush(self) -> str:
        return "".join(compress(self.held, self._shown))
