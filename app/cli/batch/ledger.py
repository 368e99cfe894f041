"""A run's index of its input and its results. It is a temporary database on disk, so memory does not grow with them."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager

import msgspec
from msgspec.json import encode

from loramux.app.cli.batch.lines import BadLine, CustomId, Job, LineError, OutputLine
from loramux.app.common.errors import Problem

SCHEMA = """
PRAGMA temp_store = FILE;
PRAGMA journal_mode = OFF;
-- A bad line has no url, and its body is its result. custom_id is JSON.
CREATE TABLE input (line INTEGER PRIMARY KEY, id TEXT UNIQUE, custom_id BLOB, place BLOB, url TEXT, body BLOB);
CREATE INDEX by_custom_id ON input (custom_id);
CREATE TABLE results (line INTEGER PRIMARY KEY, start INTEGER, size INTEGER);
"""
OPEN = "FROM input WHERE line NOT IN (SELECT line FROM results)"


@contextmanager
def open_ledger() -> Iterator["Ledger"]:
    """SQLite's file has no name, so that nothing is left of it however the process ends."""
    try:
        with closing(sqlite3.connect("")) as database:
            yield Ledger(database)
    except sqlite3.OperationalError as error:
        detail = f"Cannot keep a copy of the input in a temporary file: {error}. Set TMPDIR to a folder with room."
        raise Problem("temporary_files_failed", detail) from error


class Ledger:
    """The input's lines, and where in the output each one's result is."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._sql = database.executescript(SCHEMA).connection.execute
        self.total = self.completed = self.failed = 0
        self.first_error: LineError | None = None  # of the results

    def load(self, lines: Iterable[tuple[Job, bytes] | BadLine]) -> None:
        """Refuses a file in which no line is a request, as it is not a batch at all."""
        first: BadLine | None = None
        jobs = 0
        for each in lines:
            self.total += 1
            if bad := each if isinstance(each, BadLine) else self._add_job(*each):
                first, result = first or bad, bad.result()
                self._sql("INSERT INTO input VALUES (?, ?, NULL, NULL, NULL, ?)", (bad.line, result.id, encode(result)))
            else:
                jobs += 1
        if not jobs:
            cause = f"Line {first.line}: {first.message}" if first else "It is empty."
            raise Problem("no_requests", f"The input has no request. {cause}")

    def line_of(self, id: str) -> int | None:
        return next((int(line) for (line,) in self._sql("SELECT line FROM input WHERE id = ?", (id,))), None)

    def line_named(self, custom_id: CustomId | None) -> int | None:
        found = self._sql("SELECT line FROM input WHERE custom_id = ?", (encode(custom_id),))
        return next((int(line) for (line,) in found), None)

    def note(self, line: int, start: int, size: int, error: LineError | None) -> bool:
        """Its result is at these bytes of the output. False, and without effect, if it has one already."""
        if not self._sql("INSERT OR IGNORE INTO results VALUES (?, ?, ?)", (line, start, size)).rowcount:
            return False
        self.completed += error is None
        self.failed += error is not None
        if error and (self.first_error is None or error.line < self.first_error.line):
            self.first_error = error
        return True

    def forget_results(self) -> None:
        self._sql("DELETE FROM results")
        self.completed, self.failed, self.first_error = 0, 0, None

    def results(self) -> Iterator[tuple[int, int]]:
        """Their starts and sizes, in the order of the input."""
        return self._sql("SELECT start, size FROM results ORDER BY line")

    def open_bad_lines(self) -> Iterator[tuple[int, OutputLine]]:
        for line, body in self._sql(f"SELECT line, body {OPEN} AND url IS NULL"):
            yield line, msgspec.json.decode(body, type=OutputLine)

    def open_jobs(self) -> Iterator[Job]:
        """Those without a result, in the order in which to send them."""
        for (line,) in self._sql(f"SELECT line {OPEN} AND url IS NOT NULL ORDER BY place, line"):
            found = self._sql("SELECT id, custom_id, url, body FROM input WHERE line = ?", (line,))
            id, custom_id, url, body = found.fetchone()
            yield Job(line, id, msgspec.json.decode(custom_id), url, body)

    def _add_job(self, job: Job, place: bytes) -> BadLine | None:
        if earlier := self.line_named(job.custom_id):
            message = f"Line {earlier} has this `custom_id` too. Give each line its own."
            return BadLine(job.line, job.custom_id, "duplicate_custom_id", message)
        row = job.line, job.id, encode(job.custom_id), place, job.url, job.body
        self._sql("INSERT INTO input VALUES (?, ?, ?, ?, ?, ?)", row)
        return None
