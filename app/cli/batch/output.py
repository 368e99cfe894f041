"""The output file, which is also the only record of a batch's progress.

A result is appended as soon as it has come. A later run reads the file, and sends only what it does not answer. Once
every line has its result, a copy in the order of the input takes the file's place.
"""

import codecs
import fcntl
import os
import stat
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import pairwise
from pathlib import Path

import msgspec

from loramux.app.cli.batch.ledger import Ledger
from loramux.app.cli.batch.lines import ID_PREFIX, OutputLine
from loramux.app.common.errors import Problem

START = b'{"id":"%b' % ID_PREFIX.encode()  # of every line that we write
SYNC = 5.0  # seconds of results that a crash of the whole machine may lose. They are then asked for again


@contextmanager
def open_output(path: Path, ledger: Ledger) -> Iterator["OutputFile"]:
    try:
        with closing(OutputFile(path, ledger)) as output:
            yield output
    except OSError as error:
        detail = f"Cannot write {path}: {error.strerror}. Mend that, and run the command again to go on."
        raise Problem("output_unwritable", detail) from error


class OutputFile:
    """The results so far, locked against other runs. It tells the ledger where each is."""

    def __init__(self, path: Path, ledger: Ledger) -> None:
        self._name, self._path, self._ledger = path, Path(os.path.realpath(path)), ledger
        if path.exists() and not path.is_file():
            raise Problem("output_unfit", f"{path} is not a plain file. Name one for the results.")
        self._file = self._lock(self._path)
        self._size, self._synced = 0, time.monotonic()

    def close(self) -> None:
        os.close(self._file)

    def resume(self, retry_failed: bool) -> None:
        """Take in the results of earlier runs. Nothing is changed unless the whole file belongs to this input."""
        if self._scan(retry_failed):
            self._rewrite()
            self._ledger.forget_results()
            self._scan(retry_failed)
        os.ftruncate(self._file, self._size)  # a line that was torn by a kill
        if self._size and os.pread(self._file, 1, self._size - 1) != b"\n":
            self._write(b"\n")

    def append(self, line: int, result: OutputLine) -> None:
        start, content = self._size, msgspec.json.encode(result)
        self._write(content + b"\n")
        self._ledger.note(line, start, len(content), result.error)
        if time.monotonic() > self._synced + SYNC:
            os.fsync(self._file)
            self._synced = time.monotonic()

    def finish(self) -> None:
        os.fsync(self._file)
        if any(later < earlier for earlier, later in pairwise(self._ledger.results())):
            self._rewrite()

    def _lock(self, path: Path) -> int:
        file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(file), path.stat()):  # or another run has just put its copy there
                return file
        except BlockingIOError:
            pass
        os.close(file)
        raise Problem("output_in_use", f"Another run is writing {self._name}. Wait for it, or name another file.")

    def _write(self, content: bytes) -> None:
        """All of it, or none."""
        try:
            rest = memoryview(content)
            while rest:
                rest = rest[os.write(self._file, rest) :]
        except OSError:
            os.ftruncate(self._file, self._size)
            raise
        self._size += len(content)

    def _scan(self, retry_failed: bool) -> bool:
        """Note the results that stand, and where the last whole line ends. Returns whether any must be left out."""
        self._size, dropped, answered, related = 0, False, False, False
        with open(self._file, "rb", closefd=False) as file:
            file.seek(0)
            for number, text in enumerate(file, 1):
                if content := text.removeprefix(codecs.BOM_UTF8).strip():
                    try:
                        result = msgspec.json.decode(content, type=OutputLine)
                    except (ValueError, RecursionError):
                        if is_torn(text):
                            break
                        raise self._foreign(f"Its line {number} is not one that this command writes") from None
                    line, error = self._ledger.line_of(result.id), result.error
                    if line is None and error is None:
                        raise self._foreign(self._mismatch(number, result))
                    answered = answered or result.response is not None  # a bad line's error is worth nothing
                    related = related or bool(line or self._ledger.line_named(result.custom_id))
                    if line is None or (error and (retry_failed or error.line != line)):
                        dropped = True  # the error of a line that has been mended or moved, or is to be sent again
                    elif not self._ledger.note(line, self._size + text.index(content), len(content), error):
                        raise self._foreign(f"Its line {number} answers line {line} of the input a second time")
                self._size += len(text)
        if answered and not related:
            raise self._foreign("None of its lines is for this input")
        return dropped

    def _mismatch(self, number: int, result: OutputLine) -> str:
        if line := self._ledger.line_named(result.custom_id):
            return f"Its line {number} answers what line {line} of the input asked before it was changed"
        return f"Its line {number} answers the `custom_id` {result.custom_id!r:.100}, which no request of the input has"

    def _foreign(self, cause: str) -> Problem:
        detail = f"{self._name} holds other results, and is left as it is. {cause}. Name another file, or remove that."
        return Problem("output_of_another_input", detail)

    def _rewrite(self) -> None:
        """Replace the file with the ledger's results in their order, at once. The lock passes to the new file."""
        path = self._path.with_name(f".{self._path.name}.sorting")
        copy = self._lock(path)
        try:
            os.ftruncate(copy, 0)
            os.fchmod(copy, stat.S_IMODE(os.fstat(self._file).st_mode))
            with open(copy, "wb", closefd=False) as file:
                file.writelines(os.pread(self._file, size, start) + b"\n" for start, size in self._ledger.results())
            os.fsync(copy)
            path.replace(self._path)
        except BaseException:
            path.unlink(missing_ok=True)
            os.close(copy)
            raise
        self.close()
        self._file = copy


def is_torn(text: bytes) -> bool:
    """Whether it is the start of a line of ours, at the file's end. After a machine's crash, zeros may follow."""
    return not text.endswith(b"\n") and START.startswith(text.rstrip(b"\0")[: len(START)])
