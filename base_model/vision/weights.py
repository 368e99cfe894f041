"""The tower's tensors in a checkpoint."""

from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from loramux.base_model.config import ModelConfig, ModelRejected
from loramux.base_model.loader.checkpoint import CPU, UNUSED
from loramux.base_model.loader.names import tower_name
from loramux.base_model.loader.tensor_files import TensorFiles
from loramux.base_model.quantization.config import NF4_FORMS, read_quant_config
from loramux.base_model.quantization.nf4 import round_to_nf4
from loramux.base_model.quantization.reader import read_module
from loramux.base_model.quantization.stored import StoredModule
from loramux.base_model.specs.vision import TOWER, TowerModule
from loramux.base_model.vision.modules import tower_modules


class _TowerFiles(TensorFiles):
    def our_names(self, stored: list[str]) -> list[str]:
        return [tower_name(key) for key in stored]


class TowerWeights:
    """Reads the vision tower's weights, each in float32 with no quantization left."""

    def __init__(self, folder: Path, config: ModelConfig, quantize: str | None = None) -> None:
        """Of the forms of `--quantize`, only NF4 rounds a tower, as transformers does."""
        assert config.vision
        self.vision = config.vision
        self._nf4 = quantize if quantize in NF4_FORMS else None
        self._files = _TowerFiles(folder, towers=True)
        self._quant_config = read_quant_config(folder, config.quantization)

    @cached_property
    def modules(self) -> dict[str, TowerModule]:
        return tower_modules(self.vision)

    @cached_property
    def present(self) -> bool:
        """Some copies of a model leave its tower out."""
        return any(name.startswith(TOWER) for name in (*self._files.read, *self._files.unread()))

    def weight(self, name: str) -> Tensor:
        """That of a convolution is [outputs, inputs], as a linear layer's is."""
        kind, shape, _ = self.modules[name]
        if kind != "linear":
            tensor = self._tensor(name if kind == "bare" else f"{name}.weight", shape)
            return tensor.flatten(1) if kind == "convolution" else tensor
        stored = StoredModule(self._files, name, shape[0], shape[1], CPU)
        rows = round_to_nf4(stored, self._nf4) if self._nf4 else read_module(stored, self._quant_config)
        return rows(slice(0, shape[0])).dequantized()

    def bias(self, name: str) -> Tensor:
        """Zeros where it has none."""
        _, shape, has_bias = self.modules[name]
        return self._tensor(f"{name}.bias", shape[:1]) if has_bias else torch.zeros(shape[0])

    def load(self, dtype: torch.dtype, device: torch.device) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Every module's weight, and every bias."""
        weights = {name: self.weight(name).to(dtype).to(device, copy=True) for name in self.modules}
        biases = {name: self.bias(name).to(device, dtype) for name, each in self.modules.items() if each.has_bias}
        if unread := [name for name in self._files.unread() if name.startswith(TOWER) and not name.endswith(UNUSED)]:
            raise ModelRejected(
                f"The vision tower in {self._files.folder} has tensors that its config.json has no place for, such as "
                f"{unread[0]}. The two must come from the same model. Or serve text with --max-images 0."
            )
        return weights, biases

    def _tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return self._files.fitting(name, self._files[name], shape).to(torch.float32, copy=True)
