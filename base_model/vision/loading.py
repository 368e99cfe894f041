"""Loads a model's vision tower with its image processor, and refuses a pair that does not fit."""

from pathlib import Path

import structlog
import torch

from loramux.base_model.config import ModelConfig, ModelRejected
from loramux.base_model.models.towers import TOWER_TYPES
from loramux.base_model.vision.interface import Tower
from loramux.base_model.vision.processor import ALONE, PROCESSOR_FILES, ImageProcessor, read_processor
from loramux.base_model.vision.qwen_tower import QwenTower
from loramux.base_model.vision.weights import TowerWeights

log = structlog.get_logger()
CURE = "Copy the original model's, or serve text with --max-images 0."


def load_tower(
    folder: Path, config: ModelConfig, quantize: str | None, dtype: torch.dtype, device: torch.device
) -> tuple[Tower, ImageProcessor] | None:
    """None if the folder lacks either."""
    weights, tower_type = TowerWeights(folder, config, quantize), TOWER_TYPES[config.model_type]
    try:
        files = {name: (folder / name).read_bytes() for name in PROCESSOR_FILES if (folder / name).exists()}
        processor = read_processor(files, tower_type.fit) if weights.present else None
    except (OSError, ValueError) as error:
        raise ModelRejected(f"Cannot read the image processor in {folder}: {error}. {CURE}") from error
    if not processor:
        log.warning(f"Only text is served: the model's folder lacks its vision tower or its {ALONE}")
        return None
    vision = weights.vision
    fits = processor.format[3:] in ((None, 1), (vision.side, vision.frames)) and processor.scaling.most_pixels > 0
    if not fits or (tower_type.fit == "square" and processor.ceiling != vision.stated.vision_config.image_size**2):
        raise ModelRejected(f"The image processor's config in {folder} does not fit the vision tower. {CURE}")
    if vision.axes and config.short_context:
        raise ModelRejected("Images do not work with LongRoPE. Serve text with --max-images 0.")
    if tower_type.native:
        return QwenTower(weights, dtype, device), processor
    from loramux.base_model.vision.transformers_tower import TransformersTower  # needs transformers with torch

    return TransformersTower(weights, dtype, device), processor
