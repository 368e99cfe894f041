"""The image processor that an adapter was saved with. Trainers often change how far it scales an image."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from loramux.app.common.files import read_model_config, read_side_files
from loramux.app.common.messages import MultimodalConfig
from loramux.base_model.models.towers import TOWER_TYPES
from loramux.base_model.vision.processor import PROCESSOR_FILES, ImageScaling, read_processor


def with_scaling(mm_config: MultimodalConfig, scaling: ImageScaling) -> MultimodalConfig:
    """The server's own limit still holds."""
    most = min(scaling.most_pixels, mm_config.ceiling or mm_config.most_pixels)
    return replace(mm_config, least_pixels=min(scaling.least_pixels, most), most_pixels=most, resample=scaling.resample)


def read_image_scaling(files: Mapping[str, bytes], base_folder: Path) -> ImageScaling | None:
    """None unless it differs from the base's. Raises ValueError if anything else about the processor differs."""
    if files.keys().isdisjoint(PROCESSOR_FILES):
        return None
    if not (tower := TOWER_TYPES.get(str(read_model_config(base_folder, dict[str, Any]).get("model_type")))):
        return None
    fit = tower.fit
    if not (own := read_processor(files, fit)) or not (base := read_processor(read_side_files(base_folder), fit)):
        return None
    for name, ours, bases in zip(base.format._fields, own.format, base.format, strict=True):
        if ours != bases:
            raise ValueError(f"the image processor's {name} must be the base's")
    least = base.ceiling if fit == "square" else 1
    if not least <= own.scaling.most_pixels <= base.ceiling:
        raise ValueError(f"the image processor's max_pixels or size must give {least:,} to {base.ceiling:,} pixels")
    return None if own.scaling == base.scaling else own.scaling
