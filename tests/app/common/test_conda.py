"""Conda builds Python against an old C library, so its `os` and `fcntl` lack Linux's newer names."""

import asyncio
import fcntl
import os

from loramux.app.common.host_arena import create_arena, map_arena
from loramux.app.registry.store.hashes import BLOCK
from loramux.app.registry.store.staging import StagedUpload


def test_the_arena_is_made_and_a_large_file_is_staged(monkeypatch, tmp_path):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    monkeypatch.delattr(fcntl, "F_GET_SEALS", raising=False)
    content = os.urandom(BLOCK + 1)
    with open(create_arena(len(content)), "rb") as arena, map_arena(arena.fileno()) as mapped:
        assert not os.get_inheritable(arena.fileno())
        mapped[:] = content
        asyncio.run(StagedUpload(tmp_path).copy("weights", arena.fileno(), len(content)))
    assert (tmp_path / "weights").read_bytes() == content
