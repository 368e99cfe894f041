"""Outputs on their way to the API process."""

from collections.abc import Container, Iterable

from loramux.app.common.messages import Failure, Milestone, Output
from loramux.app.engine.prompt import SharedPrompt


class Outbox:
    """The outputs that have not been reported yet."""

    def __init__(self) -> None:
        self.outputs: list[Output] = []
        self.last: list[tuple[Output, str | None]] = []  # those that end something, each with its adapter's key

    def __bool__(self) -> bool:
        return bool(self.outputs or self.last)

    def abort(self, id: int, failure: Failure | None, adapter: str | None = None) -> None:
        """End something that has not run. Without a failure, it was cancelled."""
        self.last.append((Output(id, finish="error" if failure else "cancelled", failure=failure), adapter))

    def reached(self, prompts: Iterable[SharedPrompt], milestone: Milestone, now: float) -> None:
        """Report it for those that are traced. Nothing is reported after a prompt's start."""
        for prompt in prompts:
            if prompt.traced:
                self.outputs.append(Output(prompt.id, milestone=(milestone, now)))
                prompt.traced = milestone != "started"

    def take(self, reading: Container[str | None]) -> list[Output]:
        """A last Output lets the API reuse the adapter's host memory, so it is kept while a copy is `reading` that."""
        outputs = self.outputs + [output for output, adapter in self.last if adapter not in reading]
        self.outputs, self.last = [], [each for each in self.last if each[1] in reading]
        return outputs
