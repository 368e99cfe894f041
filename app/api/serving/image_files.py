"""From a data URL to the pixels that the tower takes, as transformers' load_image and Pillow processor give them."""

import binascii
import hashlib
import io
import math
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile

from loramux.app.common.errors import Problem
from loramux.app.common.messages import MultimodalConfig, Pixels
from loramux.app.common.settings import Settings

FORMATS = "PNG", "JPEG", "WEBP", "GIF"  # of Pillow's many decoders, only these ever see a request's bytes
DATA_URL = re.compile(r"data:[^,]{0,256};base64,", re.IGNORECASE)  # the bytes say what the type is
URL_SAFE = bytes.maketrans(b"-_", b"+/")
QUARTER_TURNS = 5, 6, 7, 8  # of EXIF's orientations
MAX_ASPECT = 200  # the processor's
# A small file can be laid out to take minutes: in countless chunks, say, or scans that each pass over every pixel.
SECONDS, SECONDS_A_PIXEL = 0.25, 250e-9  # of CPU time, which is several times what real files take
SCAN, SCANS, BYTES_A_SCAN = b"\xff\xda", 500, 1 << 14  # encoders write about ten, and metadata spells it by chance
TOO_SLOW = "is laid out so that it takes far longer to read than others of its size. Save it again."

Image.init()  # else the first file's time would include these imports


class ImageFile(NamedTuple):
    """One whose header has been read, and is within the limits."""

    path: str  # where it is in the request
    content: bytes
    grid: tuple[int, int]  # its rows and columns of tokens. EXIF may yet exchange them, unless the prompt marks rows
    mm_config: MultimodalConfig  # how it is to be scaled

    @property
    def tokens(self) -> int:
        return math.prod(self.grid)


def open_image(path: str, url: str, mm_config: MultimodalConfig, settings: Settings) -> ImageFile:
    """Decodes no pixel."""
    content = _read_url(path, url, settings.max_image_bytes)
    with _opened(path, content) as image:
        width, height = image.size
        # PNG's own method would decode the pixels, to look behind them too.
        turned = mm_config.row_ends and Image.Image.getexif(image).get(ExifTags.Base.Orientation) in QUARTER_TURNS
    if isinstance(image, JpegImageFile) and content.count(SCAN) > SCANS + len(content) // BYTES_A_SCAN:
        raise _invalid(path, TOO_SLOW)  # thousands would run between two looks at the time
    if width * height > settings.max_image_pixels:
        found = f"{width:,} by {height:,} pixels, and the limit is {settings.max_image_pixels:,} in all"
        raise _too_many_pixels(path, found)
    if max(width, height) > MAX_ASPECT * min(width, height):
        detail = f"is {width:,} by {height:,} pixels, and one side may be at most {MAX_ASPECT} times the other"
        raise _invalid(path, f"{detail}. Crop or pad it.")
    grid = token_grid(width, height, mm_config) if turned else token_grid(height, width, mm_config)
    return ImageFile(path, content, grid, mm_config)


def decode_image(file: ImageFile, salt: str) -> tuple[Pixels, int, int]:
    """With its rows and columns of tokens. Pillow and hashlib release the GIL."""
    mm_config = file.mm_config
    with _opened(file.path, file.content) as stored:
        stored.load()
        ImageOps.exif_transpose(stored, in_place=True)
        image = stored if stored.mode == "RGB" else stored.convert("RGB")
    rows, columns = token_grid(image.height, image.width, mm_config)
    if rows * columns != file.tokens or (mm_config.row_ends and (rows, columns) != file.grid):
        raise _invalid(file.path, "is damaged: its header and its pixels disagree on its size. Save it again.")
    image = image.resize((columns * mm_config.side, rows * mm_config.side), mm_config.resample)
    values = np.empty((rows, mm_config.side, image.width, len("RGB")), np.uint8)
    for row in range(rows):  # one copy of the whole would keep the GIL from the event loop
        values[row] = np.asarray(image.crop((0, row * mm_config.side, image.width, (row + 1) * mm_config.side)))
    digest = hashlib.sha256(hashlib.sha256(f"{rows}:{columns}:{salt}".encode()).digest())
    digest.update(flat := values.reshape(-1).data)
    return Pixels(digest.digest(), flat), rows, columns


def token_grid(height: int, width: int, mm_config: MultimodalConfig) -> tuple[int, int]:
    """The rows and columns of tokens that the model's processor scales an image to."""
    side, edge = mm_config.side, math.isqrt(mm_config.most_pixels)
    match mm_config.fit:
        case "area":
            return _within_area(height, width, mm_config)
        case "budget":
            return _filling_budget(height, width, mm_config)
        case "square":
            return edge // side, edge // side
        case "edge":
            shrink = max(height / edge, width / edge, 1)
            rows, columns = (max(-(-math.floor(length / shrink) // side), 1) for length in (height, width))
            return rows, columns


def _filling_budget(height: int, width: int, mm_config: MultimodalConfig) -> tuple[int, int]:
    """The most whole tokens of its shape. One that would have no row or column gets one."""
    side, factor = mm_config.side, math.sqrt(mm_config.most_pixels / (height * width))
    rows, columns = math.floor(factor * height / side), math.floor(factor * width / side)
    if rows and columns:
        return rows, columns
    longer = min(max(height, width) // min(height, width), mm_config.most_pixels // side**2)
    return (1, longer) if height < width else (longer, 1)


def _within_area(height: int, width: int, mm_config: MultimodalConfig) -> tuple[int, int]:
    """The nearest whole tokens, unless the image has to shrink or grow to the processor's bounds."""
    side, area = mm_config.side, height * width
    rows, columns = round(height / side), round(width / side)
    if rows * columns * side**2 > mm_config.most_pixels:
        shrink = math.sqrt(area / mm_config.most_pixels)
        return max(1, math.floor(height / shrink / side)), max(1, math.floor(width / shrink / side))
    if rows * columns * side**2 < mm_config.least_pixels:
        grow = math.sqrt(mm_config.least_pixels / area)
        return math.ceil(height * grow / side), math.ceil(width * grow / side)
    return rows, columns


def _read_url(path: str, url: str, limit: int) -> bytes:
    if not (start := DATA_URL.match(url)):
        detail = "is not a data URL, and this server fetches no address. Send it as data:image/png;base64,…"
        raise _invalid(path, detail)
    digits = url[start.end() :].encode().translate(URL_SAFE, b" \t\r\n").rstrip(b"=")
    if (size := len(digits) * 3 // 4) > limit:
        detail = f"The image in `{path}` has {size:,} bytes, and the limit is {limit:,}."
        raise Problem("image_too_large", f"{detail} Compress it, or raise --max-image-bytes.")
    try:
        return binascii.a2b_base64(digits + b"=" * (-len(digits) % 4), strict_mode=True)
    except binascii.Error as error:
        raise _invalid(path, f"is not valid base64 ({error}). Encode the file's bytes again.") from None


class _TimedFile(io.BytesIO):
    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        self.deadline = time.thread_time() + SECONDS

    def read(self, size: int | None = -1, /) -> bytes:
        if time.thread_time() > self.deadline:
            raise TimeoutError
        return super().read(size)


@contextmanager
def _opened(path: str, content: bytes) -> Iterator[Image.Image]:
    file = _TimedFile(content)
    try:
        with Image.open(file, formats=FORMATS) as image:
            file.deadline += SECONDS_A_PIXEL * image.width * image.height
            yield image
    except TimeoutError:
        raise _invalid(path, TOO_SLOW) from None
    except Image.DecompressionBombError:
        raise _too_many_pixels(path, "over twice the pixels that an image may have") from None
    except UnidentifiedImageError:
        detail = "is not a PNG, JPEG, WebP or GIF file, or its header is damaged. Save it as one of those."
        raise _invalid(path, detail) from None
    except Exception as error:  # a decoder fails in any way on a damaged file
        raise _invalid(path, f"is damaged or cut short ({str(error)[:200]}). Save it again.") from None


def _invalid(path: str, detail: str) -> Problem:
    return Problem("invalid_image", f"The image in `{path}` {detail}")


def _too_many_pixels(path: str, found: str) -> Problem:
    detail = f"The image in `{path}` has {found}. Scale it down, or raise --max-image-pixels."
    return Problem("image_too_large", detail)
