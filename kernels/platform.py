"""What the kernels need to know of the device that they run on."""

from functools import cache
from typing import Any, NamedTuple

import torch

LARGE_SHARED_MEMORY = 227 << 10  # a Hopper's, which all tiles are chosen to fit


class Platform(NamedTuple):
    """One card's properties. The defaults are a CPU's."""

    name: str = ""
    capability: tuple[int, int] = (0, 0)
    sm_count: int = 0
    shared_memory: int = 0  # bytes for one thread block

    @staticmethod
    @cache
    def of(device: torch.device) -> "Platform":
        if device.type != "cuda":
            return Platform()
        card: Any = torch.cuda.get_device_properties(device)  # its stub lacks the last field
        return Platform(
            card.name, (card.major, card.minor), card.multi_processor_count, card.shared_memory_per_block_optin
        )

    @property
    def architecture(self) -> str:
        """As NVIDIA's compilers name it, such as sm_90. The tuning tables are keyed by it."""
        return "sm_{}{}".format(*self.capability)

    @property
    def is_hopper(self) -> bool:
        return self.capability[0] == 9

    @property
    def has_pdl(self) -> bool:
        return self.capability >= (9, 0)

    @property
    def has_fp8(self) -> bool:
        """Whether it multiplies in FP8. A CPU imitates that."""
        return not self.sm_count or self.capability >= (8, 9)

    @property
    def has_tensor_memory(self) -> bool:
        """Whether its tensor cores keep their sums in a memory of their own, of 512 columns, as a B200's do."""
        return self.capability[0] in (10, 11)

    @property
    def has_large_shared_memory(self) -> bool:
        return self.shared_memory >= LARGE_SHARED_MEMORY
