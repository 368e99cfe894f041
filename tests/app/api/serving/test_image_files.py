"""Image files, against transformers' load_image and its processor."""

import asyncio
import base64
import itertools
import random
import struct
import zlib
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec.structs import replace
from PIL import Image, ImageFile
from transformers import Qwen2VLImageProcessorPil
from transformers.image_utils import load_image
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from loramux.app.api.auth.callers import caller_of
from loramux.app.api.http.errors import status_of
from loramux.app.api.serving.buffers import Buffers
from loramux.app.api.serving.context import RequestContext, current_context
from loramux.app.api.serving.image_files import decode_image, open_image, token_grid
from loramux.app.api.serving.images import Images
from loramux.app.common.errors import Problem
from loramux.app.common.keys import Key
from loramux.app.common.messages import ForgetPixels, MultimodalConfig, Pixels
from tests.support.models.images import LIMITS, data_url, picture, saved

MM_CONFIG = MultimodalConfig(0, 8, 128, 4096, Image.Resampling.BICUBIC)
PHOTO, OTHER = picture(90, 37), picture(90, 37, 1)


def turned(format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return saved(PHOTO, format, exif=exif)


FILES = {
    **{format: saved(PHOTO, format) for format in ("PNG", "JPEG", "WEBP", "GIF")},
    **{f"turned {n}": turned("JPEG", n) for n in range(2, 9)},
    **{f"turned {format}": turned(format, 6) for format in ("PNG", "WEBP")},
    **{f"animated {f}": saved(PHOTO, f, save_all=True, append_images=[OTHER]) for f in ("PNG", "WEBP", "GIF", "MPO")},
    **{mode: saved(PHOTO.convert(mode)) for mode in ("1", "L", "LA", "P")},
    "alpha": saved(Image.merge("RGBA", [*PHOTO.split(), OTHER.convert("L")])),
    "palette with transparency": saved(PHOTO.convert("P"), transparency=100),
    "CMYK": saved(PHOTO.convert("CMYK"), "JPEG"),
    "progressive": saved(PHOTO, "JPEG", progressive=True),
    "16-bit": saved(Image.fromarray(np.asarray(PHOTO.convert("L")).astype(np.uint16) * 2)),
    "bytes after the end": saved(PHOTO, "JPEG") + b"a phone's short video",
    "speck": saved(picture(1, 1)),
    "large": saved(picture(333, 500)),
}


def read(url, limits=LIMITS, salt=""):
    return decode_image(open_image("here", url, MM_CONFIG, limits), salt)


def test_files_as_they_are_saved():
    size = {"shortest_edge": MM_CONFIG.least_pixels, "longest_edge": MM_CONFIG.most_pixels}
    plain = {"do_rescale": False, "do_normalize": False}
    processor = Qwen2VLImageProcessorPil(size=size, patch_size=8, merge_size=1, temporal_patch_size=1, **plain)
    for name, content in FILES.items():
        pixels, rows, columns = read(data_url(content))
        expected = processor(load_image(data_url(content)))
        assert expected["image_grid_thw"].tolist() == [[1, rows, columns]], name
        patches = np.frombuffer(pixels.values, np.uint8).reshape(rows, 8, columns, 8, 3).transpose(0, 2, 4, 1, 3)
        assert (patches.reshape(rows * columns, -1) == expected["pixel_values"]).all(), name


def test_the_grid_is_the_processors():
    sizes, mm_config = random.Random(0), MultimodalConfig(0, 32, 65536, 16777216, 3)
    for _ in range(3000):
        height, width = (int(2 ** sizes.uniform(0, 13.5)) for _ in range(2))
        if max(height, width) <= 200 * min(height, width):
            rows, columns = token_grid(height, width, mm_config)
            assert (32 * rows, 32 * columns) == smart_resize(height, width, 32, 65536, 16777216)
            assert token_grid(width, height, mm_config) == (columns, rows)


def test_a_digest_covers_the_pixels_their_shape_and_the_salt_but_not_the_spelling():
    png = FILES["PNG"]
    same = [
        data_url(png),
        data_url(saved(PHOTO, "WEBP", lossless=True)),
        "DATA:image/jpeg;charset=utf-8;base64," + base64.encodebytes(png).decode(),
        "data:;base64," + base64.urlsafe_b64encode(png + b"-" * ((1 - len(png)) % 3)).decode().rstrip("="),
    ]
    digests = {read(url)[0].digest for url in same}
    assert len(digests) == 1
    blanks = [data_url(saved(Image.new("RGB", size))) for size in ((16, 32), (32, 16))]
    digests |= {read(url)[0].digest for url in (data_url(saved(OTHER)), *blanks)} | {read(same[0], salt="s")[0].digest}
    assert len(digests) == 5


def claiming(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + FILES["PNG"][24:29]
    return FILES["PNG"][:12] + header + struct.pack(">I", zlib.crc32(header)) + FILES["PNG"][33:]


@pytest.mark.parametrize(
    ("url", "status", "cause"),
    [
        ("cat.png", 400, "fetches no address"),
        ("data:image/svg+xml,%3Csvg%3E", 400, "not a data URL"),
        ("data:image/png;base64,b'é'", 400, "not valid base64"),
        ("data:image/png;base64,", 400, "not a PNG"),
        (data_url(saved(PHOTO, "TIFF")), 400, "not a PNG"),
        (data_url(saved(picture(402, 2))), 400, "402 by 2 pixels"),
        (data_url(claiming(8001, 8000)), 413, "8,001 by 8,000 pixels"),
        (data_url(claiming(2**31 - 1, 2**31 - 1)), 413, "--max-image-pixels"),
        (data_url(bytes(20_001)), 413, "20,001 bytes"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_limits_come_before_any_decoding(monkeypatch, url, status, cause):
    monkeypatch.delattr(ImageFile.ImageFile, "load")
    with pytest.raises(Problem) as refused:
        open_image("here", url, MM_CONFIG, replace(LIMITS, max_image_bytes=20_000))
    assert status_of(refused.value) == status and cause in refused.value.detail and "`here`" in refused.value.detail


def test_files_that_are_laid_out_to_be_slow(monkeypatch):
    jpeg, png = saved(PHOTO, "JPEG", progressive=True), FILES["PNG"]
    scan = jpeg[jpeg.rindex(b"\xff\xda") :][:10]
    with pytest.raises(Problem, match="far longer"):
        open_image("", data_url(jpeg[:-2] + scan * 600 + jpeg[-2:]), MM_CONFIG, LIMITS)

    looks = itertools.count()  # each takes a millisecond
    monkeypatch.setattr(
        "loramux.app.api.serving.image_files.time", SimpleNamespace(thread_time=lambda: next(looks) / 1000)
    )
    read(data_url(jpeg)), read(data_url(png))
    chunks = (bytes(4) + b"aBCd" + struct.pack(">I", zlib.crc32(b"aBCd"))) * 300
    for content in (png[:33] + chunks + png[33:], png[:-12] + chunks + png[-12:], jpeg[:2] + b"\xff" * 300 + jpeg[2:]):
        with pytest.raises(Problem, match="far longer"):
            read(data_url(content))


@pytest.mark.filterwarnings("ignore")
def test_damaged_files_are_read_or_refused():
    damage, limits = random.Random(0), replace(LIMITS, max_image_pixels=100_000)
    for format in ("PNG", "JPEG", "WEBP", "GIF"):
        with pytest.raises(Problem, match="damaged"):
            read(data_url(FILES[format][: len(FILES[format]) // 2]))
    for content in [bytearray(content) for content in FILES.values()] * 8:
        for _ in range(3):
            content[min(int(damage.expovariate(0.01)), len(content) - 1)] = damage.randrange(256)
        try:
            pixels, rows, columns = read(data_url(content), limits)
        except Problem as problem:
            assert status_of(problem) in (400, 413)
        else:
            assert len(pixels.values) == rows * columns * 8 * 8 * 3


def test_the_engine_has_one_copy_of_an_image_for_as_long_as_a_request_shows_it(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS)  # to be restored
    sent, buffers = [], Buffers(LIMITS)
    images = Images(LIMITS, SimpleNamespace(send=lambda command: sent.append(type(command))))
    images.mm_config = MM_CONFIG
    good, cut = (open_image("", data_url(content), MM_CONFIG, LIMITS) for content in (FILES["PNG"], FILES["PNG"][:200]))

    async def requests():
        current_context.set(RequestContext("", buffers, None, caller=caller_of("", Key(key="k"))))
        with ExitStack() as first:
            await images.send({0: good, 100: good}, "", first)
            assert buffers.total == 2 * good.tokens * 8 * 8 * 3
            with pytest.raises(Problem, match="damaged"), ExitStack() as second:
                await images.send({0: good, 100: cut}, "", second)
            assert sent == [Pixels]

    asyncio.run(requests())
    assert sent == [Pixels, ForgetPixels]
