import asyncio
import os
import secrets
from unittest.mock import patch

import pytest

from loramux.app.common.host_arena import create_arena
from loramux.app.common.messages import EngineSettings, Failure
from loramux.app.engine.client import EngineClient
from loramux.app.registry.packer.client import Packer
from tests.support.models.tiny import load_oracle, make_adapter, oracle_logprobs
from tests.support.server.registry_rig import ARENA, KEEP, PROMPT, TENANT_KEY, Replicas, Rig, variant
from tests.support.server.services import redis_server, s3_server, without_cloud_settings
from tests.support.server.serving import serve


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio", {"use_uvloop": True}


@pytest.fixture(scope="session")
def adapters(model_folder, tmp_path_factory):
    """Eight folders of one size and different weights."""
    root = tmp_path_factory.mktemp("sources")
    first = make_adapter(model_folder, root / "0")
    return [first, *(variant(first, root / str(n), n) for n in range(1, 8))]


@pytest.fixture(scope="session")
def scores(model_folder, adapters):
    """What `Rig.score` must give for each of `adapters`, according to PEFT."""
    values = [oracle_logprobs(load_oracle(model_folder, folder), PROMPT)[-1].max().item() for folder in adapters]
    assert min(abs(a - b) for n, a in enumerate(values) for b in values[:n]) > 1e-3
    return [pytest.approx(value, abs=3e-4) for value in values]


@pytest.fixture(scope="session")
async def rig(anyio_backend, model_folder, tmp_path_factory):
    settings = EngineSettings(model_folder=str(model_folder), adapter_memory=1 << 20, kv_memory=4 << 20)
    arena = create_arena(ARENA)
    with patch.dict(os.environ, OMP_NUM_THREADS="1"):
        engine, packer = EngineClient(settings, arena), Packer(settings, "tiny", arena)
    running = asyncio.create_task(engine.run(timeout=3600))
    try:
        await asyncio.gather(packer.start(), engine.ready())
        yield Rig(settings, engine, packer, tmp_path_factory.getbasetemp())
    finally:
        engine.stop(Failure("stopped", "The tests are over."))
        await running
        await packer.close()
        engine.close()
        os.close(arena)


@pytest.fixture(scope="session")
def s3_service(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as service:
        yield service


@pytest.fixture
def s3(s3_service, monkeypatch, tmp_path):
    without_cloud_settings(monkeypatch)
    for name, value in s3_service.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return s3_service


@pytest.fixture
def bucket(s3):
    return f"{s3.url}/{secrets.token_hex(4)}"


@pytest.fixture(params=["folder", "bucket"])
def store(request, tmp_path):
    return request.getfixturevalue("bucket") if request.param == "bucket" else str(tmp_path / "store")


@pytest.fixture(scope="session")
def replicas(model_folder, tmp_path_factory):
    """Two real servers that share a folder store and a Redis. Only the first is told how many versions to keep."""
    folder = tmp_path_factory.mktemp("fleet")
    (folder / "keys.toml").write_text(
        f'[tenant]\nkey = "{TENANT_KEY}"\nrole = "admin"\nprefixes = ["tenant/"]\nmax_store_bytes = 300_000\n'
    )
    with redis_server(folder) as redis:
        flags = (
            "--store",
            folder / "store",
            "--redis-url",
            redis.url,
            "--sweep-after",
            1,
            "--keys",
            folder / "keys.toml",
        )
        with (
            serve(model_folder, *flags, "--keep-versions", KEEP, wait=False) as one,
            serve(model_folder, *flags) as two,
        ):
            one.wait_for_log("Ready")
            yield Replicas((one, two), folder / "store", redis.url)
