"""The hash of a stored file: that of its blocks' hashes, so that threads can share the work."""

import asyncio
import hashlib
import os
import threading
from concurrent.futures import ThreadPoolExecutor

from loramux.app.registry.store.records import File
from loramux.kernels.host import loading_threads

BLOCK = 4 << 20  # part of the store's format
HASHERS = loading_threads()
Block = tuple[int, bytes]  # its size and its SHA-256
_HASHERS = ThreadPoolExecutor(HASHERS, "hasher")
_thread = threading.local()


class Altered(Exception):
    """A stored file is missing, or is not what was written. The message is its name."""


def describe_blocks(blocks: list[Block]) -> File:
    return File(sum(size for size, _ in blocks), hashlib.sha256(b"".join(hash for _, hash in blocks)).hexdigest())


def describe_bytes(data: bytes) -> File:
    blocks = (memoryview(data)[start : start + BLOCK] for start in range(0, len(data), BLOCK))
    return describe_blocks([(len(block), hashlib.sha256(block).digest()) for block in blocks])


async def describe_file(source: int, size: int) -> File:
    """Of an open file. It takes threads a block at a time, so that a large file holds up no small one."""
    starts, blocks = iter(range(0, size, BLOCK)), {}

    def hash_block(start: int) -> Block:
        block = read_block(source, min(BLOCK, size - start), start)
        return len(block), hashlib.sha256(block).digest()

    async def hasher() -> None:
        for start in starts:
            blocks[start] = await asyncio.get_running_loop().run_in_executor(_HASHERS, hash_block, start)

    for failure in await asyncio.gather(*(hasher() for _ in range(HASHERS)), return_exceptions=True):
        if failure:  # only now, as the others were still using the descriptor
            raise failure
    return describe_blocks([blocks[start] for start in sorted(blocks)])


def read_block(source: int, size: int, start: int) -> memoryview:
    """Into the thread's own buffer, as fresh memory for each block would have to be faulted in."""
    if not hasattr(_thread, "buffer"):
        _thread.buffer = bytearray(BLOCK)
    block = memoryview(_thread.buffer)[:size]
    return block[: read_into(block, source, start)]


def read_into(block: memoryview, source: int, start: int) -> int:
    """Returns how many bytes were read, which is fewer than the block has if the file ends."""
    done = 0
    while done < len(block):
        with block[done:] as rest:
            if not (count := os.preadv(source, [rest], start + done)):
                break
        done += count
    return done
