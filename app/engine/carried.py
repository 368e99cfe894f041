"""What one step leaves on the device for the next, which is launched before the host has seen it."""

from typing import NamedTuple

from torch import Tensor


class Carried(NamedTuple):
    """One int64 buffer, with a column for each request slot."""

    whole: Tensor  # [2 + most draft tokens, request slots]

    @property
    def tokens(self) -> Tensor:
        """Its sequence's last token, and then the draft that follows."""
        return self.whole[:-1]

    @property
    def wrong(self) -> Tensor:
        """How many draft rows its last step with some had in vain."""
        return self.whole[-1]
