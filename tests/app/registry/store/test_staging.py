"""Files of several blocks, on a disk and in memory, which are written in different ways."""

import hashlib
import os
import random
import tempfile
from pathlib import Path

import pytest

from loramux.app.registry.store.hashes import BLOCK, describe_file
from loramux.app.registry.store.records import File
from loramux.app.registry.store.staging import StagedUpload

pytestmark = pytest.mark.anyio
MEMORY = "/dev/shm"


@pytest.fixture(params=["disk", "memory"])
def staged(request, tmp_path):
    if request.param == "memory" and not os.path.isdir(MEMORY):
        pytest.skip("needs a tmpfs")
    with tempfile.TemporaryDirectory(dir=MEMORY if request.param == "memory" else tmp_path) as folder:
        yield StagedUpload(Path(folder))


@pytest.mark.parametrize("size", [0, BLOCK, BLOCK + 1, 3 * BLOCK + 4097])
async def test_a_copy_has_the_bytes_and_the_hash_that_the_format_gives(staged, tmp_path, size):
    data = random.Random(size).randbytes(size)
    (tmp_path / "source").write_bytes(data)
    await staged.copy_path("copy", tmp_path / "source")
    blocks = b"".join(hashlib.sha256(data[start : start + BLOCK]).digest() for start in range(0, size, BLOCK))
    assert staged.files == {"copy": File(size, hashlib.sha256(blocks).hexdigest())}
    with (staged.path / "copy").open("rb") as copy:
        assert copy.read() == data and await describe_file(copy.fileno(), size) == staged.files["copy"]


async def test_a_source_that_ends_early_is_not_described_as_whole(staged, tmp_path):
    (tmp_path / "source").write_bytes(bytes(BLOCK + 5))
    with (tmp_path / "source").open("rb") as source:
        await staged.copy("copy", source.fileno(), 3 * BLOCK)
    assert staged.files["copy"].size == BLOCK + 5
