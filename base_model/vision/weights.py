"""The tower's tensors in a checkpoint."""

from pathlib import Path

import torch
from torch import Tensor

from loramux.base_model.config import ModelConfig, ModelRejected
from loramux.base_model.loader.checkpoint import CPU, UNUSED
from loramux.base_model.loader.tensor_files import TensorFiles
from loramux.base_model.quantization.config import NF4_FORMS, read_quant_config
from loramux.base_model.quantization.nf4 import round_to_nf4
from loramux.base_model.quantization.reader import read_module
from loramux.base_model.quantization.stored import StoredModule
from loramux.base_model.specs.vision import CHANNELS, PATCHES, POSITIONS


class TowerWeights:
    """Reads the vision tower's weights, each in float32 with no quantization left."""

    def __init__(self, folder: Path, config: ModelConfig, quantize: str | None = None) -> None:
        """Of the forms of `--quantize`, only NF4 rounds a tower, as transformers does."""
        assert config.vision
        self.vision = config.vision
        self._nf4 = quantize if quantize in NF4_FORMS else None
        self._files = TensorFiles(folder, towers=True)
        self._quant_config = read_quant_config(folder, config.quantization)

    @property
    def present(self) -> bool:
        """Some copies of a model leave its tower out."""
        return f"{PATCHES}.weight" in self._files

    def weight(self, module: str) -> Tensor:
        """[outputs, inputs] of a GEMM."""
        vision, (outputs, inputs) = self.vision, self.vision.linears[module]
        if module == PATCHES:
            window = CHANNELS, vision.frames, vision.patch, vision.patch
            return self._tensor(f"{module}.weight", outputs, *window).flatten(1)
        stored = StoredModule(self._files, module, outputs, inputs, CPU)
        rows = round_to_nf4(stored, self._nf4) if self._nf4 else read_module(stored, self._quant_config)
        return rows(slice(0, outputs)).dequantized()

    def bias(self, module: str) -> Tensor:
        return self._tensor(f"{module}.bias", self.vision.linears.get(module, (self.vision.hidden,))[0])

    def load(self, dtype: torch.dtype, device: torch.device) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Every module's weight, and every bias."""
        vision = self.vision
        weights = {module: self.weight(module).to(dtype).to(device, copy=True) for module in vision.linears}
        shapes = {name: [vision.hidden] for name in vision.norms} | {POSITIONS: [vision.positions, vision.hidden]}
        weights |= {name: self._tensor(f"{name}.weight", *shape).to(device, dtype) for name, shape in shapes.items()}
        biases = {module: self.bias(module).to(device, dtype) for module in (*vision.linears, *vision.norms)}
        if unread := [name for name in self._files.unread() if not name.endswith(UNUSED)]:
            raise ModelRejected(
                f"The vision tower in {self._files.folder} has tensors that its config.json has no place for, such as "
                f"{unread[0]}. The two must come from the same model. Or serve text with --max-images 0."
            )
        return weights, biases

    def _tensor(self, name: str, *shape: int) -> Tensor:
        return self._files.fitting(name, self._files[name], shape).to(torch.float32, copy=True)
