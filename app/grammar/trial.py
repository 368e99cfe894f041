"""A new grammar's first compilation, in a process that can be lost.

A few kilobytes of schema can keep llguidance busy for hours or overflow its stack, and a thread survives neither.
"""

import os
import resource
import signal

from llguidance import LLTokenizer

from loramux.app.errors import Problem
from loramux.app.grammar.matcher import Matcher
from loramux.app.grammar.protocol import Start

CPU_SECONDS = 2.0
WALL_SECONDS = 60  # in case the fork has copied a lock that another thread held


def try_out(vocabulary: LLTokenizer, start: Start) -> None:
    """Raises Problem unless compiling ends in time, whether in a matcher or in an error."""
    if not (child := os.fork()):
        try:
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
            signal.alarm(WALL_SECONDS)
            Matcher(vocabulary, start).mask()
        finally:
            os._exit(0)
    if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
        slow = -status in (signal.SIGPROF, signal.SIGALRM)
        cause = f"takes more than {CPU_SECONDS:g} s to compile" if slow else "is too deep or too large to compile"
        raise Problem(400, "invalid_grammar", f"The {start.grammar.name} {cause}. Simplify it.")
