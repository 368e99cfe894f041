"""The multimodal runner, which puts images into a step: their rows of the embedding, and their M-RoPE.

An image's tokens turn by three positions: that of its start, and that plus their row and plus their column. The
kernels read one row of a table for each token, so those angles are written to spare rows of it, step by step.
Text after an image goes on from the image's longer side, which is a fixed shift.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import structlog
import torch
from numpy.typing import NDArray
from torch import Tensor

from loramux.app.common.messages import EngineSettings, ForgetPixels, MultimodalConfig, Pixels
from loramux.app.engine.scheduler.encoder_cache import ImageKey, ImageLimits, ImageWork
from loramux.app.engine.span import Span
from loramux.app.engine.transfer import upload
from loramux.base_model.config import ModelConfig, ModelRejected
from loramux.base_model.layers.base import ForwardBatch
from loramux.base_model.specs.vision import CHANNELS
from loramux.base_model.vision.tower import Image, ModuleUpdate, ModuleUpdates, Tower
from loramux.base_model.vision.weights import TowerWeights
from loramux.lora.memory.packed import unpack_extras
from loramux.lora.memory.pool import AdapterPool
from loramux.lora.peft.tower import tower_updates

log = structlog.get_logger()
# The tower's work in a step, for whole images and again for a large one's piece.
STEP_FLOPS = {"cuda": 2e13, "cpu": 2e10}
MOST_PART_TOKENS = 4096  # which bounds the memory for a GEMM's result
PROCESSOR_FILES = "processor_config.json", "preprocessor_config.json"


class _UnderWay(NamedTuple):
    """A large image, between two of its pieces."""

    parts: Iterator[float]
    updates: dict[str, ModuleUpdate]  # renewed for each piece, as the pool may move its adapter
    encoded: Tensor


class _ImageRows(NamedTuple):
    """The step's rows from `row` on are these of an image's tokens."""

    row: int
    tokens: range


class MultimodalRunner:
    """Runs the vision tower, and keeps its results for as long as the scheduler's `EncoderCache` says."""

    def __init__(
        self, tower: Tower, processor: Any, settings: EngineSettings, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.pixels: dict[bytes, memoryview] = {}  # by digest, for as long as the API process says
        self._tower, self._dtype, self._device = tower, dtype, device
        self._encoded: dict[ImageKey, Tensor] = {}
        self._under_way: dict[ImageKey, _UnderWay] = {}
        self._step_flops = STEP_FLOPS[device.type]

        vision, size = tower.vision, processor.size
        side = vision.patch * vision.merge
        most = min(size.longest_edge, (settings.max_image_tokens or size.longest_edge) * side**2)
        self.mm_config = MultimodalConfig(
            vision.token, side, min(size.shortest_edge, most), most, int(processor.resample)
        )
        largest = -(-most // side**2)  # with a bound of under 200 tokens, a narrow image can pass it
        largest = min(largest, settings.max_context or largest)
        whole = bisect_right(range(1, MOST_PART_TOKENS + 1), self._step_flops, key=tower.flops)
        self.limits = ImageLimits(largest, whole)
        part = max(whole, min(largest, MOST_PART_TOKENS))
        self.working_memory = tower.working_memory(self.limits.kept, largest, part, settings.max_rank)
        mean, deviation = (processor.image_mean, processor.image_std) if processor.do_normalize else (0.0, 1.0)
        self._mean, self._deviation = torch.tensor(mean, device=device), torch.tensor(deviation, device=device)
        self._rescale = processor.rescale_factor if processor.do_rescale else 1.0

    def warm(self) -> None:
        """Load the tower's kernels."""
        blank = np.zeros((8 * self.mm_config.side, 8 * self.mm_config.side, CHANNELS), np.uint8)
        for part in 128, 40:
            list(self._tower.encode([Image(self._normalized(blank), {})] * 2, self._room(128), part))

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
        """Put images into the embedded rows, and shift the positions. Each span comes with the row after its last."""
        shifts: NDArray[np.int32] | None = None
        shown: dict[ImageKey, list[_ImageRows]] = defaultdict(list)
        places: list[NDArray[np.int64]] = []
        spare = min(map(len, batch.cos_sin_caches.values())) - len(batch.embedded)
        for end_row, span in spans:
            if not span.images:
                continue
            if shifts is None:
                shifts = np.zeros(len(batch.embedded), np.int32)
            end, shift = span.start + span.length, 0
            own = shifts[end_row - span.length : end_row]
            tower = span.adapter if span.adapter and pool[span.adapter].layout.has_tower else None
            for image in span.images:
                if image.start >= end:
                    break
                first, after = max(image.start, span.start), image.start + image.tokens
                if tokens := range(first - image.start, min(after, end) - image.start):
                    shown[ImageKey.of(image, tower)].append(_ImageRows(end_row - (end - first), tokens))
                    down, across = np.divmod(np.array(tokens), image.columns)
                    own[first - span.start :] = spare + sum(map(len, places)) - first
                    places.append(image.start + shift + np.stack([0 * down, down, across], 1))
                shift += max(image.rows, image.columns) - image.tokens
                own[max(after - span.start, 0) :] = shift
        if shifts is not None:
            batch.positions.add_(upload(shifts, self._device))
        if places:
            self._write_cos_sin(np.concatenate(places), batch, spare)
            for key, rows in shown.items():
                for row, tokens in rows:
                    batch.embedded[row : row + len(tokens)] = self._encoded[key][tokens.start : tokens.stop]

    def _write_cos_sin(self, places: NDArray[np.int64], batch: ForwardBatch, spare: int) -> None:
        """places [tokens, 3]. The rotary pairs take the three in turn, while each one's section lasts."""
        sections = np.array(self._tower.vision.sections)
        for table in batch.cos_sin_caches.values():
            pair = np.arange(table.shape[1]) % (table.shape[1] // 2)  # cosines, then sines
            axis = np.where(pair // 3 < sections[pair % 3], pair % 3, 0)
            index = upload(places, self._device).index_select(1, upload(axis, self._device))
            table[spare : spare + len(places)] = table.gather(0, index)

    def _encode_whole(self, keys: list[ImageKey], pool: AdapterPool) -> None:
        updates = {adapter: _updates(pool, adapter) for adapter in {key.adapter for key in keys}}
        images = [Image(self._normalized(self._array(key)), updates[key.adapter]) for key in keys]
        sizes = [key.tokens for key in keys]
        list(self._tower.encode(images, encoded := self._room(sum(sizes)), sum(sizes)))
        for key, own in zip(keys, encoded.split_with_sizes(sizes), strict=True):
            self._encoded[key] = own.clone()  # a slice would keep the whole pass

    def _encode_piece(self, key: ImageKey, pool: AdapterPool) -> bool:
        if key not in self._under_way:
            updates: dict[str, ModuleUpdate] = {}
            image, encoded = Image(self._normalized(self._array(key)), updates), self._room(key.tokens)
            part = min(max(int(self._step_flops / self._tower.layer_flops(key.tokens)), 1), MOST_PART_TOKENS)
            self._under_way[key] = _UnderWay(self._tower.encode([image], encoded, part), updates, encoded)
        parts, updates, encoded = self._under_way[key]
        updates.update(_updates(pool, key.adapter))
        if any(spent >= self._step_flops for spent in accumulate(parts)):
            return False
        self._encoded[key] = encoded
        del self._under_way[key]
        return True

    def _room(self, tokens: int) -> Tensor:
        return torch.empty(tokens, self._tower.vision.outputs, dtype=self._dtype, device=self._device)

    def _array(self, key: ImageKey) -> NDArray[np.uint8]:
        side = self.mm_config.side
        return np.frombuffer(self.pixels[key.digest], np.uint8).reshape(key.rows * side, key.columns * side, -1)

    def _normalized(self, pixels: NDArray[np.uint8]) -> Tensor:
        values = upload(pixels, self._device).float().mul_(self._rescale)
        return values.sub_(self._mean).div_(self._deviation).to(self._dtype)


def _updates(pool: AdapterPool, adapter: str | None) -> ModuleUpdates:
    return {} if adapter is None else tower_updates(unpack_extras(pool[adapter].layout, pool[adapter].data))


def load_multimodal_runner(
    settings: EngineSettings, config: ModelConfig, dtype: torch.dtype, device: torch.device
) -> MultimodalRunner | None:
    """None if only text is served."""
    if not (config.vision and settings.max_images):
        return None
    folder, vision = Path(settings.model_folder), config.vision
    weights = TowerWeights(folder, config, settings.quantize)
    if not (weights.present and any((folder / name).exists() for name in PROCESSOR_FILES)):
        log.warning(f"Only text is served: the model's folder lacks its vision tower or its {PROCESSOR_FILES[1]}")
        return None
    from transformers import Qwen2VLImageProcessorPil  # slow to import

    cure = "Copy the original model's, or serve text with --max-images 0."
    try:
        processor: Any = Qwen2VLImageProcessorPil.from_pretrained(folder, local_files_only=True)
    except (OSError, ValueError, TypeError) as error:
        raise ModelRejected(f"Cannot read the image processor's config in {folder}: {error} {cure}") from error
    stated = processor.patch_size, processor.merge_size, processor.temporal_patch_size
    sized = processor.size.shortest_edge and processor.size.longest_edge
    if stated != (vision.patch, vision.merge, vision.frames) or not sized:
        raise ModelRejected(f"The image processor's config in {folder} does not fit the vision tower. {cure}")
    if config.short_context:
        raise ModelRejected("Images do not work with LongRoPE. Serve text with --max-images 0.")
    return MultimodalRunner(Tower(weights, dtype, device), processor, settings, dtype, device)
