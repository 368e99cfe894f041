"""The operands of the Gated DeltaNet (GDN) kernels and of their reference."""

from typing import NamedTuple

from torch import Tensor


class GDNShape(NamedTuple):
    """A GDN layer's sizes.

    A token's projections lie side by side: queries, keys, values, the output's gates, and b and a for each head.
    """

    key_heads: int
    heads: int  # of values. Consecutive ones share a query and a key
    key_width: int
    width: int
    taps: int  # of the convolution

    @property
    def channels(self) -> int:
        """Those that are convolved: queries, keys and values."""
        return 2 * self.key_heads * self.key_width + self.heads * self.width

    @property
    def rates_at(self) -> int:
        """The column at which b starts."""
        return self.channels + self.heads * self.width


class GDNTensors(NamedTuple):
    """A GDN layer's weights, other than its linear layers', and its recurrent state."""

    filters: Tensor  # [taps, channels] float32. The last tap is the token's own
    decay: Tensor  # [2, heads] float32: a token's log decay is decay[0] · softplus(a + decay[1])
    windows: Tensor  # [slots, taps - 1, channels]: the convolution's last inputs
    memories: Tensor  # [slots, heads, width, key width] float32
    drafted: Tensor | None = None  # with --speculate, [slots, most, all projections]: the draft rows after that state
