"""The host tier's memory: one nameless file that the API, the packer and the engine all map.

Having no name, it cannot outlive those processes. Children get the descriptor through `pass_fds`.
"""

import mmap
import os
import sys
import tempfile


def create_arena(size: int) -> int:
    """Return the descriptor of a new arena. Its pages take memory once they are written or pinned."""
    if sys.platform == "linux":
        descriptor = os.memfd_create("loramux-adapters")  # unlike /dev/shm, containers do not cap it
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, size)
    return descriptor


def map_arena(descriptor: int) -> mmap.mmap:
    return mmap.mmap(descriptor, 0)
