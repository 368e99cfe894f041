"""Checks a published checkpoint's config.json and tensor names against what loading reads, with none of its weights.

tensors = {"model.norm.weight": [2048]} | each("model.layers.{}.", range(24), {"mlp.up_proj.weight": [8192, 2048]})
check_maps(tmp_path, config, tensors)
"""

import json

import torch

from loramux.base_model.decoder import Decoder
from loramux.base_model.loader.checkpoint import CPU, Checkpoint
from loramux.base_model.loader.tensor_files import TensorFiles

ROWS = 8  # that are converted of each weight. Its whole shape is checked


def each(prefix, numbers, tensors):
    return {prefix.format(n) + name: shape for n in numbers for name, shape in tensors.items()}


class _Listed(TensorFiles):
    """One file, whose tensors are all ones and take no memory."""

    def __init__(self, folder, tensors):
        super().__init__(folder)
        self.keys, self._tensors = tensors.keys, tensors

    def _open(self, name):
        return self

    def get_tensor(self, key):
        listed = self._tensors[key]
        dtype, shape = listed if isinstance(listed, tuple) else (torch.bfloat16, listed)
        return torch.ones((), dtype=dtype).expand(shape)


class _Outline(Checkpoint):
    held_experts = range(1)

    def __init__(self, folder, tensors):
        super().__init__(folder)
        self._files = _Listed(folder, tensors)

    def blocks(self, module, device, values=None):
        return self._blocks(module, slice(0, min(ROWS, self._shapes[module][0])), device, values)


def check_maps(folder, config, tensors):
    """Raises ModelRejected if a tensor is missing, misshapen or left over. Returns a decoder that cannot run.

    `tensors` maps stored names to [shape] in bfloat16, or to (dtype, [shape]). Of experts that are stored one by
    one, it lists only expert 0.
    """
    (folder / "config.json").write_text(json.dumps(config))
    return Decoder(_Outline(folder, tensors), torch.bfloat16, CPU)
