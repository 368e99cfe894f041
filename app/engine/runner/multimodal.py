"""The multimodal runner, which runs the vision tower between steps and puts its results into them."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from loramux.app.common.messages import EngineSettings, ForgetPixels, MultimodalConfig, Pixels, PlacedImage
from loramux.app.engine.runner.image_rows import ImageRows
from loramux.app.engine.scheduler.encoder_cache import ImageKey, ImageLimits, ImageWork
from loramux.app.engine.span import Span
from loramux.app.engine.transfer import upload
from loramux.base_model.config import ModelConfig, ModelRejected
from loramux.base_model.layers.base import ForwardBatch
from loramux.base_model.models.towers import TOWER_TYPES
from loramux.base_model.specs.vision import CHANNELS, VisionSpec
from loramux.base_model.vision.interface import Image, ModuleUpdate, ModuleUpdates, Tower
from loramux.base_model.vision.loading import load_tower
from loramux.base_model.vision.processor import ImageProcessor
from loramux.lora.memory.packed import unpack_extras
from loramux.lora.memory.pool import AdapterPool
from loramux.lora.peft.tower import tower_updates

# The tower's work in a step, for whole images and again for a large one's piece.
STEP_FLOPS = {"cuda": 2e13, "cpu": 2e10}
MOST_WHOLE_TOKENS = 4096  # of a step's whole images, which bounds the memory for their pass


class _UnderWay(NamedTuple):
    """A large image, between two of its pieces."""

    pieces: Iterator[bool]
    updates: dict[str, ModuleUpdate]  # renewed for each piece, as the pool may move its adapter
    encoded: Tensor


class MultimodalRunner:
    """Runs the vision tower, and keeps its results for as long as the scheduler's `EncoderCache` says."""

    def __init__(
        self, tower: Tower, processor: ImageProcessor, settings: EngineSettings, dtype: torch.dtype,
        device: torch.device,
    ) -> None:  # fmt: skip
        self.pixels: dict[bytes, memoryview] = {}  # by digest, for as long as the API process says
        self._tower, self._dtype, self._device = tower, dtype, device
        self._encoded: dict[ImageKey, Tensor] = {}
        self._under_way: dict[ImageKey, _UnderWay] = {}
        self._step_flops, self._rows = STEP_FLOPS[device.type], ImageRows(tower.vision)

        self.mm_config = mm_config = _mm_config(tower.vision, processor, settings.max_image_tokens)
        largest = -(-mm_config.ceiling // mm_config.side**2)  # with a bound of under 200, a narrow image can pass it
        if mm_config.fit == "edge":
            largest = math.ceil(math.isqrt(mm_config.ceiling) / mm_config.side) ** 2
        largest = min(largest, settings.max_context or largest)
        whole = bisect_right(range(1, MOST_WHOLE_TOKENS + 1), self._step_flops, key=tower.vision.flops)
        self.limits = ImageLimits(largest, whole, tower.at_once)
        self.working_memory = tower.working_memory(self.limits.kept, largest, whole, settings.max_rank)
        mean, deviation, self._rescale, *_ = processor.format
        self._mean, self._deviation = torch.tensor(mean, device=device), torch.tensor(deviation, device=device)

    def warm(self) -> None:
        """Load the tower's kernels."""
        side, across = self.mm_config.side, math.isqrt(self.mm_config.most_pixels) // self.mm_config.side
        across = across if self.mm_config.fit == "square" else max(min(across, 8), 1)
        blank = Image(self._normalized(np.zeros((across * side, across * side, CHANNELS), np.uint8)), {})
        self._tower.encode([blank] * 2, self._room(2 * across**2))
        list(self._tower.encode_in_pieces(blank, self._room(across**2), self._step_flops))

    def handle(self, command: Pixels | ForgetPixels) -> None:
        if isinstance(command, Pixels):
            self.pixels[command.digest] = command.values
        else:
            del self.pixels[command.digest]

    def encode(self, work: ImageWork, pool: AdapterPool) -> ImageKey | None:
        """Run the tower's part of a step. Returns the image of `work.piece` if that was its last."""
        for key in work.evicted:
            self._encoded.pop(key, None)
            self._under_way.pop(key, None)
        if work.whole:
            self._encode_whole(sorted(work.whole, key=lambda each: each.adapter or ""), pool)
        return work.piece if work.piece and self._encode_piece(work.piece, pool) else None

    def merge(self, spans: Iterable[tuple[int, Span]], batch: ForwardBatch, pool: AdapterPool) -> None:
        """Put images into the embedded rows. Each span comes with the row after its last."""

        def encoded(span: Span, image: PlacedImage) -> Tensor:
            adapter = span.adapter if span.adapter and pool[span.adapter].layout.has_tower else None
            return self._encoded[ImageKey.of(image, adapter)]

        self._rows.fill([(end - span.length, span) for end, span in spans if span.images], batch, encoded)

    def _encode_whole(self, keys: list[ImageKey], pool: AdapterPool) -> None:
        updates = {adapter: _updates(pool, adapter) for adapter in {key.adapter for key in keys}}
        images = [Image(self._normalized(self._array(key)), updates[key.adapter]) for key in keys]
        sizes = [key.tokens for key in keys]
        self._tower.encode(images, encoded := self._room(sum(sizes)))
        for key, own in zip(keys, encoded.split_with_sizes(sizes), strict=True):
            self._encoded[key] = own.clone()  # a slice would keep the whole pass

    def _encode_piece(self, key: ImageKey, pool: AdapterPool) -> bool:
        if key not in self._under_way:
            updates: dict[str, ModuleUpdate] = {}
            image, encoded = Image(self._normalized(self._array(key)), updates), self._room(key.tokens)
            pieces = self._tower.encode_in_pieces(image, encoded, self._step_flops)
            self._under_way[key] = _UnderWay(pieces, updates, encoded)
        under_way = self._under_way[key]
        under_way.updates.update(_updates(pool, key.adapter))
        if next(under_way.pieces, False):
            return False
        self._encoded[key] = self._under_way.pop(key).encoded
        return True

    def _room(self, tokens: int) -> Tensor:
        vision = self._tower.vision
        return torch.empty(tokens, 1 + len(vision.deepstack), vision.outputs, dtype=self._dtype, device=self._device)

    def _array(self, key: ImageKey) -> NDArray[np.uint8]:
        side = self.mm_config.side
        return np.frombuffer(self.pixels[key.digest], np.uint8).reshape(key.rows * side, key.columns * side, -1)

    def _normalized(self, pixels: NDArray[np.uint8]) -> Tensor:
        values = upload(pixels, self._device).float().mul_(self._rescale)
        return values.sub_(self._mean).div_(self._deviation).to(self._tower.pixel_dtype)


def _updates(pool: AdapterPool, adapter: str | None) -> ModuleUpdates:
    return {} if adapter is None else tower_updates(unpack_extras(pool[adapter].layout, pool[adapter].data))


def _mm_config(vision: VisionSpec, processor: ImageProcessor, most_tokens: int | None) -> MultimodalConfig:
    (least, most, resample), ceiling, fit = processor.scaling, processor.ceiling, TOWER_TYPES[vision.model_type].fit
    if most_tokens and most_tokens * vision.side**2 < ceiling:
        if fit == "square":
            tokens = ceiling // vision.side**2
            raise ModelRejected(f"Each image takes {tokens} tokens of this model. Raise --max-image-tokens to that.")
        ceiling = (math.isqrt(most_tokens) ** 2 if fit == "edge" else most_tokens) * vision.side**2
    return MultimodalConfig(
        vision.token, vision.side, min(least, most, ceiling), min(most, ceiling), resample, ceiling, fit, vision.marks,
        processor.row_ends, bool(vision.two_way),
    )  # fmt: skip


def load_multimodal_runner(
    settings: EngineSettings, config: ModelConfig, dtype: torch.dtype, device: torch.device
) -> MultimodalRunner | None:
    """None if only text is served."""
    if not (config.vision and settings.takes_images):
        return None
    loaded = load_tower(Path(settings.model_folder), config, settings.quantize, dtype, device)
    return MultimodalRunner(*loaded, settings, dtype, device) if loaded else None
