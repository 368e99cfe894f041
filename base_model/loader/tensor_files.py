"""The tensors of a checkpoint's safetensors files, by name."""

from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from loramux.base_model.config import ModelRejected
from loramux.base_model.loader.names import INDEX, TOWERS, decoder_name, read_index


class TensorFiles:
    """A checkpoint's safetensors files. It opens none until a tensor is asked for, and remembers which were read."""

    def __init__(self, folder: Path, towers: bool = False) -> None:
        """With `towers`, it has only the tensors that it otherwise leaves out."""
        self.folder, self._towers = folder, towers
        self.read: set[str] = set()

    @cached_property
    def _located(self) -> dict[str, tuple[Any, str]]:
        """Each tensor's file, and its name there."""
        names = {"model.safetensors"}
        if (self.folder / INDEX).exists():
            try:
                names = set(read_index(self.folder).values())
            except ValueError as error:
                raise ModelRejected(f"Cannot read {self.folder / INDEX}: {error}. Download the model again.") from error
        files = [self._open(name) for name in sorted(names)]
        stored = [(file, key) for file in files for key in file.keys()]  # noqa: SIM118 (not a dict)
        wanted = [(file, key) for file, key in stored if bool(TOWERS.match(key)) == self._towers]
        return dict(zip(self.our_names([key for _, key in wanted]), wanted, strict=True))

    def our_names(self, stored: list[str]) -> list[str]:
        return [decoder_name(key) for key in stored]

    def _open(self, name: str) -> Any:
        try:
            return safe_open(self.folder / name, "pt")
        except (OSError, SafetensorError) as error:
            raise ModelRejected(
                f"Cannot read the weights in {self.folder / name}: {error}. "
                "The model must be whole, and saved as safetensors."
            ) from error

    def __contains__(self, name: str) -> bool:
        return name in self._located

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._located:
            raise ModelRejected(f"The checkpoint in {self.folder} lacks the tensor {name}. Download the model again.")
        self.read.add(name)
        file, key = self._located[name]
        tensor: Tensor = file.get_tensor(key)
        return tensor

    def fitting(self, name: str, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
        """The tensor that was read for that name, unless the config gives it another shape."""
        if tensor.shape != shape:
            raise ModelRejected(
                f"{name} in {self.folder} is {list(tensor.shape)}, but config.json makes it {list(shape)}. "
                "The two must come from the same model."
            )
        return tensor

    def stored_name(self, name: str) -> str:
        """As the files have it."""
        return self._located[name][1] if name in self._located else name

    def unread(self) -> list[str]:
        return sorted(self._located.keys() - self.read)
