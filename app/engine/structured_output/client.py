"""The engine's end of the grammar process. Nothing here waits, unless it is told to."""

import weakref
from contextlib import suppress

from loramux.app.common.child_process import Child, python_module
from loramux.app.engine.structured_output.protocol import Answer, Orders

COMMAND = python_module("loramux.app.engine.structured_output")
ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "RUST_BACKTRACE": "0"}
ANSWERS_A_TURN = 1024


class GrammarProcess:
    """The process that compiles grammars and makes their token masks."""

    def __init__(self) -> None:
        self._child: Child[Answer, Orders] = Child(COMMAND, None, Answer, environment=ENVIRONMENT)
        self.process, self.send = self._child.process, self._child.send
        self.close = weakref.finalize(self, self._child.close)

    def receive(self, wait_ms: int) -> list[Answer]:
        answers: list[Answer] = []
        if self._child.wait(wait_ms / 1000):
            with suppress(EOFError):  # the caller watches `process`
                answers.extend(self._child.arrived(ANSWERS_A_TURN))
        return answers
