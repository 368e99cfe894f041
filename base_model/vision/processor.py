"""The settings of a model's image processor, as transformers reads them from its files. Needs no torch."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec
from PIL.Image import Resampling

from loramux.base_model.specs.vision import CHANNELS, Fit
from loramux.base_model.utf8 import decode_utf8

WHOLE, ALONE = PROCESSOR_FILES = "processor_config.json", "preprocessor_config.json"  # transformers looks in this order
CLASSES: dict[Fit, str] = {
    "area": "Qwen2VLImageProcessorPil",
    "square": "Gemma3ImageProcessorPil",
    "budget": "Gemma4ImageProcessorPil",
    "edge": "PixtralImageProcessorPil",
}
FIELDS = (
    *("size", "min_pixels", "max_pixels", "max_soft_tokens", "resample"),
    *("patch_size", "merge_size", "temporal_patch_size", "pooling_kernel_size"),
    *("image_mean", "image_std", "rescale_factor", "do_rescale", "do_normalize"),
)
LARGEST_BUDGET = 1120  # of those that Gemma 4's processor takes, in tokens


class ImageScaling(NamedTuple):
    """The settings that an adapter may have its own of. `Fit` says how the bounds are used."""

    least_pixels: int
    most_pixels: int
    resample: int


class PixelFormat(NamedTuple):
    """The settings that the engine applies, and so takes from the base."""

    image_mean: tuple[float, ...]
    image_std: tuple[float, ...]
    rescale_factor: float
    patch_size: int | None  # of a token, where the processor cuts the image itself
    temporal_patch_size: int


class ImageProcessor(NamedTuple):
    scaling: ImageScaling
    format: PixelFormat
    ceiling: int  # that an adapter's `most_pixels` may reach
    row_ends: tuple[str, str] | None  # the tokens after a row of an image's own, and after its last


def read_processor(files: Mapping[str, bytes], fit: Fit) -> ImageProcessor | None:
    """None if the files have no image processor. Raises ValueError."""
    whole = _decode(files, WHOLE)
    if not (stated := whole.get("image_processor") or _decode(files, ALONE)):
        return None
    import transformers  # slow to import

    try:
        processor = getattr(transformers, CLASSES[fit])(**{name: stated[name] for name in FIELDS if name in stated})
        format = _format(processor, fit)
        scaling = ImageScaling(*_bounds(processor, fit, format), int(Resampling(processor.resample)))
        ends = str(whole.get("image_break_token", "[IMG_BREAK]")), str(whole.get("image_end_token", "[IMG_END]"))
    except Exception as error:  # transformers checks the settings in several ways
        raise ValueError(f"the image processor's config cannot be used ({str(error)[:300]})") from error
    ceiling = scaling.most_pixels // processor.max_soft_tokens * LARGEST_BUDGET if fit == "budget" else None
    return ImageProcessor(scaling, format, ceiling or scaling.most_pixels, ends if fit == "edge" else None)


def _decode(files: Mapping[str, bytes], name: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(decode_utf8(files.get(name, b"{}")), type=dict[str, Any])
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} cannot be read ({error})") from error


def _format(processor: Any, fit: Fit) -> PixelFormat:
    stated = (processor.image_mean, processor.image_std) if processor.do_normalize else (0.0, 1.0)
    mean, deviation = (tuple(map(float, [x] * CHANNELS if isinstance(x, int | float) else x)) for x in stated)
    if len(mean) != CHANNELS or len(deviation) != CHANNELS or not all(deviation):
        raise ValueError(f"image_mean and image_std must each be {CHANNELS} numbers, and no deviation zero")
    side, frames = None, 1
    if fit == "area":
        side, frames = processor.patch_size * processor.merge_size, processor.temporal_patch_size
    elif fit == "budget":
        side = processor.patch_size * processor.pooling_kernel_size
    return PixelFormat(mean, deviation, float(processor.rescale_factor) if processor.do_rescale else 1.0, side, frames)


def _bounds(processor: Any, fit: Fit, format: PixelFormat) -> tuple[int, int]:
    size = processor.size
    if fit == "area":
        return int(size.shortest_edge), int(size.longest_edge)
    if fit == "edge":
        return 0, int(size.longest_edge) ** 2
    if fit == "budget":
        assert format.patch_size
        return 0, processor.max_soft_tokens * format.patch_size**2
    if size.height != size.width:
        raise ValueError("its size must be a square")
    return int(size.height) ** 2, int(size.height) ** 2
