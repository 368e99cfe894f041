"""A sequence's guessed tokens in one step."""

from dataclasses import dataclass, field

from loramux.app.common.messages import Logprob, Output
from loramux.app.engine.sequence import Sequence


@dataclass(slots=True)
class DraftTokens:
    """Each guessed token is a row, which draws what would follow it.

    A draw's noise depends only on the seed and the position. So while each guess equals the draw before it, these are
    the very tokens that one step after another would have drawn.
    """

    sequence: Sequence
    tokens: list[int]  # none of them stops the sequence
    row: int  # of the first one's draw
    gained: list[int] = field(default_factory=list)  # the draws of the right ones

    def confirm(self, output: Output, drawn: list[int], scores: dict[int, Logprob]) -> int:
        """Add the draws of the right guesses to the sequence and to its output. Returns its last token.

        The KV of a wrong guess stays past `computed`, where nothing reads or publishes it.
        """
        sequence = self.sequence
        for row, guessed in enumerate(self.tokens, self.row):
            if guessed != output.tokens[-1] or drawn[row] < 0:
                break
            output.tokens.append(drawn[row])
            if output.scores:
                output.scores.append(scores[row])
        self.gained = output.tokens[1:]
        sequence.tokens.extend(self.gained)
        sequence.computed += len(self.gained)
        sequence.length += len(self.gained)
        return output.tokens[-1]
