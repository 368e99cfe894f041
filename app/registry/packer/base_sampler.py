"""Takes the samples by which a store knows its base, through the loader, so that every format gives plain values."""

import re
from pathlib import Path

from torch import Tensor

from loramux.app.registry.store.base_identity import reading_base
from loramux.app.registry.store.base_samples import GROUP, Sample, Samples
from loramux.base_model.config import ModelImpl
from loramux.base_model.implementations import open_checkpoint
from loramux.base_model.loader.tensor_files import TensorFiles
from loramux.base_model.specs.linear import EMBEDDING, HEAD, of_expert

VALUES = 2048
_LATER_EXPERT = re.compile(r"\.experts\.[1-9]")


def sample_base(folder: Path, impl: ModelImpl = "auto") -> Samples:
    with reading_base(folder):
        checkpoint, towers = open_checkpoint(folder, impl=impl), TensorFiles(folder, towers=True)
        slices = ((spec, module) for spec in checkpoint.linear_specs for module, _ in spec.slices)
        samples = {}
        for module in EMBEDDING, HEAD, *(of_expert(module, 0) if spec.experts else module for spec, module in slices):
            rows = checkpoint.middle_rows(module, VALUES)
            if not checkpoint.scales_cross_rows(module, GROUP):
                samples[module] = _sample(rows[:, : rows.shape[1] // GROUP * GROUP], checkpoint.is_quantized(module))
        others = {name: checkpoint.tensor(name) for name in checkpoint.unread() if not _LATER_EXPERT.search(name)}
        others |= {name: towers[name] for name in towers.unread()}
        packed = tuple(name.partition(".quant_state.")[0] for name in others if ".quant_state." in name)  # as any type
        plain = {
            name: each for name, each in others.items() if each.is_floating_point() and not name.startswith(packed)
        }
        samples |= {name: _sample(tensor, False) for name, tensor in plain.items()}
        return Samples(samples)


def _sample(tensor: Tensor, quantized: bool) -> Sample:
    values = tensor.flatten()
    start = max(len(values) - VALUES, 0) // (2 * GROUP) * GROUP
    return Sample(values[start : start + VALUES].float().numpy().astype("<f4").tobytes(), quantized)
