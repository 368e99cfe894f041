"""A bounded buffer between a server's processes and stderr, so that none of them waits for whoever reads the log."""

import atexit
import faulthandler
import os
import select
import threading
from contextlib import suppress

import structlog
from prometheus_client.core import CounterMetricFamily, Metric

log = structlog.get_logger()

STDERR = 2
BACKLOG = 16 << 20  # bytes that may wait. Lines that come while as many do are dropped
CHUNK = 1 << 16
EXIT_WAIT = 5.0  # seconds for the backlog to be read when the process ends


class LogRelay:
    """A pipe in the place of descriptor 2, so it also covers native code and every process started afterwards.

    One thread empties the pipe into the backlog, and never waits for the reader. Another writes the backlog out.
    """

    def __init__(self) -> None:
        self.lost_lines = 0
        self._changed = threading.Condition()
        self._unfinished = bytearray()  # the start of a line
        self._backlog = bytearray()  # whole lines, those that are being written included

    def start(self) -> None:
        self._stderr = os.dup(STDERR)
        self._pipe, writing = os.pipe()
        os.set_blocking(self._pipe, False)
        os.dup2(writing, STDERR)
        os.close(writing)
        faulthandler.enable(self._stderr)  # a crash of this process takes the threads with it
        for work in self._collect, self._deliver:
            threading.Thread(target=work, name="log", daemon=True).start()
        atexit.register(self._flush)

    def metric(self) -> Metric:
        return CounterMetricFamily("loramux_log_lines_lost", "Lines that stderr did not take.", self.lost_lines)

    def _collect(self) -> None:
        while True:
            select.select([self._pipe], [], [])
            with self._changed, suppress(BlockingIOError):
                self._take(os.read(self._pipe, CHUNK))

    def _take(self, chunk: bytes) -> None:
        head, newline, tail = chunk.rpartition(b"\n")
        if newline:
            if len(self._backlog) < BACKLOG:
                self._backlog += self._unfinished + head + newline
                self._changed.notify_all()
            else:
                self.lost_lines += chunk.count(newline)
            self._unfinished.clear()
        self._unfinished += tail

    def _deliver(self) -> None:
        reported = 0
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._backlog)
                lines = self._backlog[: self._backlog.find(b"\n", CHUNK) + 1 or None]
            refused = self._write(lines)
            with self._changed:
                del self._backlog[: len(lines)]
                self.lost_lines += refused
                recovered = not refused and len(self._backlog) < BACKLOG // 2
                lost = self.lost_lines
                self._changed.notify_all()
            if recovered and lost > reported:
                log.warning("Lines of the log were lost, as stderr did not take them", lines=lost - reported)
                reported = lost

    def _write(self, lines: bytearray) -> int:
        """Returns how many were refused, as by a full disk or a reader that has gone."""
        written = 0
        with suppress(OSError):
            while written < len(lines):
                select.select([], [self._stderr], [])  # whoever shares it may have made it non-blocking
                written += os.write(self._stderr, memoryview(lines)[written:])
        return lines.count(b"\n", written)

    def _flush(self) -> None:
        with self._changed:
            with suppress(BlockingIOError):
                while True:
                    self._take(os.read(self._pipe, CHUNK))
            if self._unfinished:
                self._take(b"\n")
            self._changed.wait_for(lambda: not self._backlog, EXIT_WAIT)


relay = LogRelay()  # a process has one stderr
