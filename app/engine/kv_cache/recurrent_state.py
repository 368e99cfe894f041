"""Slots for recurrent states: those that sequences advance, and the snapshots from which others resume."""

from loramux.app.engine.kv_cache.page_pool import PagePool
from loramux.app.engine.sequence import Sequence
from loramux.app.engine.span import NO_STATE, PAGE_SIZE, SpanState
from loramux.kernels.attention.metadata import FORK_STRIDE


class RecurrentStateManager:
    """Gives sequences the slots of their recurrent states, and keeps snapshots of those for the prefix cache.

    A snapshot is an idle slot, under the key of the page that it follows. None is ever copied.

    Either a chunk forks one part of the way through, or a sequence leaves its slot behind and writes to a new one.
    A sequence with a grammar may miss its mask, and its last token then runs again. Such a sequence therefore
    has two slots, and runs that token alone, so that the state before it is still there.
    """

    def __init__(self, count: int) -> None:
        self.pool = PagePool(count + 1)
        self._pending: dict[Sequence, bytes] = {}  # those that resume or fork in this step, with the fork's key

    def resumable(self, keys: list[bytes], count: int) -> int:
        """The most pages, up to `count`, that a snapshot follows."""
        while count and keys[count - 1] not in self.pool:
            count -= 1
        return count

    def fits(self, sequence: Sequence, keys: list[bytes]) -> bool:
        return (
            1 + bool(sequence.prompt.grammar) + self.pool.count_idle(self.pool.match(keys[-1:])) <= self.pool.available
        )

    def admit(self, sequence: Sequence, keys: list[bytes]) -> None:
        resume = self.pool.claim(keys[-1:])
        even = self.pool.take()
        sequence.state = SpanState(even, self.pool.take() if sequence.prompt.grammar else even, *resume)
        if sequence.marks[-1] < sequence.marks[0] + FORK_STRIDE:  # too close to be worth a slot
            del sequence.marks[1:]

    def chunk(self, sequence: Sequence, end: int) -> int:
        """Leave a snapshot at each mark in the chunk or shortly before it. Seldom does that take a step more."""
        start = sequence.computed
        if sequence.state.resume:
            self._pending[sequence] = b""
        if end < sequence.length and end - end % PAGE_SIZE > start:
            end -= end % PAGE_SIZE  # so that the next chunk can fork
        elif sequence.prompt.grammar and end == sequence.length > start + 1:
            end -= 1
        due = [mark for mark in sequence.marks if start <= mark < end]
        if start % PAGE_SIZE:
            return due[0] if due else end
        far = [mark for mark in due if mark >= start + FORK_STRIDE]
        if len(far) < len(due):
            self._leave(sequence)
        if len(far) == 1:
            self._fork(sequence, (far[0] - start) // FORK_STRIDE * FORK_STRIDE)
        return far[0] if len(far) > 1 else end

    def follow_reply(self, sequence: Sequence) -> None:
        """Keep one snapshot near the end of a reply, while there are more slots to spare than in use."""
        if sequence.computed % FORK_STRIDE or sequence.prompt.grammar or self.pool.available <= self.pool.used:
            return
        if sequence.computed in sequence.accepted:  # its state has yet to take in those draft tokens
            return
        if (before := sequence.computed - FORK_STRIDE) >= sequence.prompt_length:
            self.pool.demote(_key(sequence, before))
        self._leave(sequence)

    def end_step(self) -> None:
        for sequence, key in self._pending.items():
            even, odd, resume, fork, _ = sequence.state
            if fork:
                self.pool.publish(fork, key)
            self.pool.release(slot for slot in (resume, fork) if slot)
            sequence.state = SpanState(even, odd)
        self._pending.clear()

    def release(self, sequence: Sequence) -> None:
        self.pool.release({sequence.state.even, sequence.state.odd, sequence.state.resume} - {0})
        sequence.state = NO_STATE

    def _leave(self, sequence: Sequence) -> None:
        """Make a snapshot of the slot that holds its state now. Before its first chunk, none of its own does."""
        has_run = sequence.computed and not sequence.state.resume
        if has_run and self._worth_a_slot(key := _key(sequence, sequence.computed)):
            left, odd = sequence.state[:2]
            even = self.pool.take()
            self.pool.publish(left, key)
            sequence.state = SpanState(even, odd if sequence.prompt.grammar else even, left)
            self._pending[sequence] = b""

    def _fork(self, sequence: Sequence, tokens: int) -> None:
        if self._worth_a_slot(key := _key(sequence, sequence.computed + tokens)):
            sequence.state = sequence.state._replace(fork=self.pool.take(), fork_tokens=tokens)
            self._pending[sequence] = key

    def _worth_a_slot(self, key: bytes) -> bool:
        return key not in self.pool and self.pool.available > 0


def _key(sequence: Sequence, position: int) -> bytes:
    return sequence.page_keys(position // PAGE_SIZE)[-1]
