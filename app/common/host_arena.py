"""The host tier's memory: one nameless file that the API, the packer and the engine all map.

Having no name, it cannot outlive those processes. Children get the descriptor through `pass_fds`.
"""

import ctypes
import mmap
import os
import sys
import tempfile

MFD_CLOEXEC = 1


def create_arena(size: int) -> int:
    """Return the descriptor of a new arena. Its pages take memory once they are written or pinned."""
    if sys.platform == "linux":
        # Unlike /dev/shm, containers do not cap it. Conda's Python has no `os.memfd_create`.
        descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"loramux-adapters", MFD_CLOEXEC)
        if descriptor < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, size)
    return descriptor


def map_arena(descriptor: int) -> mmap.mmap:
    return mmap.mmap(descriptor, 0)
