"""All the memories of replies, and the tokens that they have yet to learn."""

from collections import deque
from collections.abc import Callable
from weakref import WeakKeyDictionary

from loramux.app.common.messages import ForgetMemory, OpenMemory
from loramux.app.engine.sequence import Sequence
from loramux.app.engine.spec_decode.reply_memory import ReplyMemory

BACKLOG = 256  # steps. A host that has no time to spare for so long loses the ends of some replies
HABIT_FADING = 1 / 64  # how far each of its sequences' steps moves a memory's rate


class Memories:
    """Learning a token takes the host some microseconds, so a step only leaves a note, and `learn` fills idle time."""

    def __init__(self, new: Callable[[], ReplyMemory] = ReplyMemory) -> None:
        self.tables: dict[int, ReplyMemory] = {}  # by number. Each is made when it has something to learn
        self.rates: dict[int, float] = {}  # of all that are open: the share of right guesses for their sequences
        self._new = new
        self._steps: deque[list[Sequence]] = deque(maxlen=BACKLOG)
        self._due: list[Sequence] = []  # what is left of the step that is being learned
        self._learned: WeakKeyDictionary[Sequence, int] = WeakKeyDictionary()  # up to which position

    @property
    def behind(self) -> bool:
        return bool(self._due or self._steps)

    def handle(self, command: OpenMemory | ForgetMemory) -> None:
        if isinstance(command, OpenMemory):
            self.rates[command.number] = 0.0
        else:
            del self.rates[command.number]
            self.tables.pop(command.number, None)

    def note(self, sequences: list[Sequence]) -> None:
        """These have new tokens."""
        if self.rates:
            self._steps.append(sequences)

    def note_rate(self, number: int | None, rate: float) -> None:
        if number in self.rates:
            self.rates[number] += HABIT_FADING * (rate - self.rates[number])

    def learn(self, most: int) -> None:
        """Take in up to so many tokens. A sequence that has none counts as one."""
        while most > 0 and self.behind:
            if not (due := self._due):
                due += reversed(self._steps.popleft())
                continue
            sequence = due[-1]
            number, start = sequence.prompt.memory, self._learned.get(sequence, sequence.prompt_length)
            end = self._learned[sequence] = min(len(sequence.tokens), start + most)
            if number in self.rates and start < end:
                if number not in self.tables:
                    self.tables[number] = self._new()
                self.tables[number].learn(sequence.tokens, start, end)
            if end == len(sequence.tokens):
                due.pop()
            most -= max(end - start, 1)
