"""The image processor that an adapter was saved with. Trainers often lower its `max_pixels`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace
from PIL.Image import Resampling

from loramux.app.common.files import decode_file, read_side_files
from loramux.app.common.messages import MultimodalConfig

WHOLE, ALONE = "processor_config.json", "preprocessor_config.json"  # transformers looks in this order
SCALING = ("size", "min_pixels", "max_pixels", "resample")
FIXED = (  # the engine applies the base's
    *("patch_size", "merge_size", "temporal_patch_size", "image_mean", "image_std", "rescale_factor"),
    *("do_resize", "do_rescale", "do_normalize"),
)


class ImageScaling(NamedTuple):
    least_pixels: int
    most_pixels: int
    resample: int

    def within(self, mm_config: MultimodalConfig) -> MultimodalConfig:
        """The server's own limit still holds."""
        most = min(self.most_pixels, mm_config.most_pixels)
        return replace(mm_config, least_pixels=min(self.least_pixels, most), most_pixels=most, resample=self.resample)


class _Whole(Struct):
    image_processor: dict[str, Any] | None = None


def read_image_scaling(files: Mapping[str, bytes], base_folder: Path) -> ImageScaling | None:
    """None unless it differs from the base's. Raises ValueError if anything else about the processor differs."""
    if (own := _read(files)) is None or (base := _read(read_side_files(base_folder))) is None:
        return None
    (scaling, fixed), (bases, bases_fixed) = own, base
    if differing := [name for name in FIXED if fixed[name] != bases_fixed[name]]:
        raise ValueError(f"the image processor's {differing[0]} must be the base's, {bases_fixed[differing[0]]}")
    if not 0 < scaling.most_pixels <= bases.most_pixels:
        raise ValueError(f"the image processor's max_pixels must be from 1 to the base's {bases.most_pixels:,}")
    return None if scaling == bases else scaling


def _read(files: Mapping[str, bytes]) -> tuple[ImageScaling, dict[str, Any]] | None:
    config = decode_file(WHOLE, files.get(WHOLE, b"{}"), _Whole).image_processor
    if not (config := config or decode_file(ALONE, files.get(ALONE, b"{}"), dict[str, Any])):
        return None
    from transformers import Qwen2VLImageProcessorPil  # slow to import

    try:
        processor: Any = Qwen2VLImageProcessorPil(**{name: config[name] for name in SCALING + FIXED if name in config})
        size = processor.size
        scaling = ImageScaling(int(size.shortest_edge), int(size.longest_edge), int(Resampling(processor.resample)))
    except Exception as error:  # transformers checks the settings in several ways
        raise ValueError(f"the image processor's config cannot be used ({str(error)[:300]})") from error
    return scaling, {name: getattr(processor, name) for name in FIXED}
