"""How a model is divided among ranks, as each layer's spec is told. Needs no torch."""

from dataclasses import dataclass


class Indivisible(Exception):
    """The number of ranks does not divide one of a layer's sizes, which the message names."""


@dataclass(frozen=True)
class Split:
    """The tensor-parallel size, and whether experts (EP) and attention (DP) are divided in another way.

    Each method gives one rank's share of a size, or raises Indivisible.
    """

    ranks: int
    unit: int = 1  # of a rank's part of an MLP's width
    whole_experts: bool = False  # a rank holds some of the experts, rather than some of each one's width
    whole_attention: bool = False  # a rank has all heads, for some of the sequences

    def heads(self, count: int, name: str = "attention heads") -> int:
        if count % self.ranks:
            raise Indivisible(f"{count} {name}")
        return count // self.ranks

    def kv_heads(self, count: int, name: str = "KV heads") -> int:
        """Where there are fewer than ranks, neighbours hold the same one."""
        return self.heads(count, name) if self.ranks % count else 1

    def width(self, width: int, name: str = "MLP") -> int:
        if width % (self.ranks * self.unit):
            raise Indivisible(f"{name} width of {width}" + f" into multiples of {self.unit}" * (self.unit > 1))
        return width // self.ranks

    def expert_width(self, width: int, experts: int) -> int:
        if not self.whole_experts:
            return self.width(width, "experts'")
        self.heads(experts, "experts")
        return width
