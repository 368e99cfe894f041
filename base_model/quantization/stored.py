"""One module's tensors, checked against the shape that the model's config gives it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn, Protocol

import torch
from torch import Tensor

from loramux.base_model.config import ModelRejected
from loramux.base_model.quantization.config import SMALLEST_GROUP
from loramux.base_model.quantization.weights import Weight, whole_row

CHUNK_BYTES = 16 << 20
RowReader = Callable[[slice], Weight]  # converts some of a module's outputs, so that the whole is never held unpacked


class TensorSource(Protocol):
    """A checkpoint's tensors by name, as the loader's `TensorFiles` gives them."""

    folder: Path

    def __contains__(self, name: str) -> bool: ...
    def __getitem__(self, name: str) -> Tensor: ...
    def stored_name(self, name: str) -> str: ...


@dataclass(frozen=True)
class StoredModule:
    """One linear module as the checkpoint stores it, for a format's reader."""

    files: TensorSource
    module: str
    outputs: int
    inputs: int
    device: torch.device
    expert: int = 0
    experts: int = 0  # if the module's tensors stack those of so many
    transposed: bool = False  # if a weight that is not quantized is [inputs, outputs]

    def has(self, name: str) -> bool:
        return f"{self.module}.{name}" in self.files

    def peek(self, name: str) -> Tensor:
        """A view of the file."""
        found = self.files[f"{self.module}.{name}"]
        return found[self.expert] if self.experts and found.shape[:1] == (self.experts,) else found

    @property
    def stored_module(self) -> str:
        """What the config's targets name. For experts, and inside a multimodal model, that need not be our name."""
        return self.files.stored_name(f"{self.module}.weight").removesuffix(".weight")

    def load(self, name: str, shape: tuple[int, ...], *dtypes: torch.dtype) -> Tensor:
        return to_device(self._checked(name, shape, dtypes), self.device)

    def by_rows(self, name: str, shape: tuple[int, ...], *dtypes: torch.dtype) -> Callable[[slice], Tensor]:
        """As `load`, but only the rows that are asked for go to the device."""
        found = self._checked(name, shape, dtypes)
        return lambda rows: to_device(found[rows], self.device)

    def _checked(self, name: str, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...]) -> Tensor:
        found = self.peek(name)
        if found.shape != shape:
            self.refuse(name, f"is {list(found.shape)}, but config.json makes it {list(shape)}")
        if dtypes and found.dtype not in dtypes:
            self.refuse(name, f"holds {found.dtype}, but config.json makes it {' or '.join(map(str, dtypes))}")
        return found

    def bits(self, name: str, dim: int) -> int:
        """Of the codes in a tensor whose int32 words run along the inputs in that dimension."""
        found = self.peek(name)
        return 8 if found.ndim == 2 and found.shape[dim] == -(-self.inputs // 4) else 4

    def group(self, name: str, dim: int) -> tuple[int, int]:
        """The size and the number of the groups of inputs, from a tensor of scales. The last may be short."""
        found = self.peek(name)
        count = found.shape[dim] if found.ndim == 2 else 1
        size = whole_row(self.inputs) if count == 1 else self.block(name, self.inputs, count)
        if size < SMALLEST_GROUP:
            self.refuse(name, f"has a scale for every {size} inputs")
        return size, count

    def block(self, name: str, length: int, count: int) -> int:
        """The power of two that cuts a length into so many blocks."""
        size = 1 << (-(-length // max(count, 1)) - 1).bit_length()
        if -(-length // size) != count:
            self.refuse(name, f"cuts {length} weights into {count} groups")
        return size

    def order(self, name: str, group: int) -> Tensor | None:
        """The order of the inputs that brings each group together, if the tensor of each one's group mixes them."""
        if not self.has(name):
            return None
        groups = self.load(name, (self.inputs,))
        ordered, order = groups.sort(stable=True)
        if not ordered.equal((torch.arange(self.inputs, device=self.device) // group).to(groups.dtype)):
            self.refuse(name, f"does not put {min(group, self.inputs)} inputs in each group")
        return None if ordered.equal(groups) else order.int()

    def refuse(self, name: str, fault: str) -> NoReturn:
        raise ModelRejected(
            f"{self.files.stored_name(f'{self.module}.{name}')} in {self.files.folder} {fault}. "
            "The weights and the config must come from the same model."
        )


def unpack_bits(words: Tensor, bits: int, count: int) -> Tensor:
    """[rows, count] uint8: the codes in each row of words, lowest bits first."""
    codes = words.flatten().contiguous().view(torch.uint8).view(len(words), -1)
    return (torch.stack([codes & 15, codes >> 4], 2).flatten(1) if bits == 4 else codes)[:, :count]


def to_device(stored: Tensor, device: torch.device) -> Tensor:
    """To a GPU through pinned memory, so that several threads can read the file at once."""
    if device.type == "cpu":
        return stored
    loaded = torch.empty_like(stored, device=device)
    step = CHUNK_BYTES // stored.itemsize
    for into, chunk in zip(loaded.view(-1).split(step), stored.view(-1).split(step), strict=True):
        into.copy_(chunk.pin_memory())
    return loaded
