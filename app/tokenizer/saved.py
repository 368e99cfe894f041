"""Tokenizers as files, which is how the grammar process gets them."""

import hashlib
import os
import tempfile
import threading
import weakref
from pathlib import Path


class SavedTokenizer:
    """A temporary tokenizer.json, which lasts as long as this object."""

    def __init__(self, content: bytes) -> None:
        descriptor, name = tempfile.mkstemp(".json", "loramux-tokenizer-")
        self.path = Path(name)
        weakref.finalize(self, self.path.unlink, missing_ok=True)
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)


_saved: weakref.WeakValueDictionary[bytes, SavedTokenizer] = weakref.WeakValueDictionary()
_saving = threading.Lock()


def save_tokenizer(content: bytes) -> SavedTokenizer:
    """Equal tokenizers share a file, so that the grammar process loads them once."""
    digest = hashlib.sha256(content).digest()
    with _saving:
        saved = _saved.get(digest)
        if saved is None or not saved.path.exists():  # systems clear old temporary files
            saved = _saved[digest] = SavedTokenizer(content)
        return saved
