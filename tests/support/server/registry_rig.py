"""Registries in the test's own process, on a real engine and a real packer that they all share."""

import asyncio
import json
import os
import shutil
import zlib
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import pytest
from safetensors.numpy import load_file, save_file
from typer.testing import CliRunner

from loramux.app.api.http.errors import status_of
from loramux.app.cli.main import app
from loramux.app.common.errors import Problem
from loramux.app.common.host_arena import create_arena
from loramux.app.common.messages import EngineRequest
from loramux.app.common.sampling_params import SamplingParams
from loramux.app.common.settings import Settings
from loramux.app.registry.registry import Registry
from loramux.app.registry.store.sweeper import sweep

ARENA = 8 << 20
PROMPT = [0, 17, 99, 4, 201]
KEEP = 14  # versions, on the real servers
TENANT_KEY = "the-key-of-a-tenant"


class Replicas(tuple):
    """Real servers, and what they share."""

    def __new__(cls, servers, store, redis_url):
        self = super().__new__(cls, servers)
        self.store, self.redis_url = store, redis_url
        return self


def ask(server, id):
    """What `Rig.score` gives, from a real server; or its error's code."""
    body = {"input_ids": PROMPT, "adapter_id": id, "max_new_tokens": 1, "temperature": 0, "logprobs": True}
    reply = server.http.post("/generate", json=body).json()
    return reply.get("code") or reply["output_logprobs"][0]


def upload(server, id, folder, **headers):
    files = [("files", (name, (folder / name).read_bytes())) for name in tree(folder) if (folder / name).is_file()]
    return server.http.put(f"/admin/adapters/{id}", files=files, headers=headers)


def versions(server, id):
    return [version["version"] for version in server.http.get(f"/admin/adapters/{id}").json()["versions"]]


def unique(adapter, folder, mark):
    """A copy with the same weights, and a digest that no cache has met unless with that mark."""
    shutil.copytree(adapter, folder, dirs_exist_ok=True)
    with (folder / "adapter_config.json").open("a") as config:
        config.write("".join(" \t"[int(bit)] for bit in f"{zlib.crc32(str(mark).encode()):b}"))
    return folder


def command(*arguments, status=0):
    """The output of `loramux` with these arguments."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.output


def variant(adapter, folder, number):
    """A copy with other weights: its B matrices times a factor that `number` sets."""
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copy(adapter / "adapter_config.json", folder)
    tensors = load_file(adapter / "adapter_model.safetensors")
    scaled = {name: value * (1 + number / 8) if "lora_B" in name else value for name, value in tensors.items()}
    save_file(scaled, folder / "adapter_model.safetensors", {"format": "pt"})
    return folder


@contextmanager
def refused(status, code, naming=""):
    with pytest.raises(Problem) as caught:
        yield
    assert (status_of(caught.value), caught.value.code) == (status, code), caught.value.detail
    assert naming in caught.value.detail


async def until(check):
    """The limit only ends a hang."""
    async with asyncio.timeout(60):
        while not (await result if asyncio.iscoroutine(result := check()) else result):  # noqa: ASYNC110
            await asyncio.sleep(0.01)


async def stored_folders(registry):
    """The folders that hold a file. A bucket that is built on a file system may list empty ones for a while."""
    objects = registry.store.objects
    names = await objects.names("files")
    return {name for name in names if "://" not in objects.location or await objects.folders(f"files/{name}", "")}


async def sweep_all(registry):
    """As if a long time had passed: once to fence off dead writers, and once to clear up."""
    for _ in range(2):
        await sweep(registry.store, grace=-1)
    assert await registry.store.objects.names("pending") == []


class Lent:
    """The shared packer, which no one registry may start or close."""

    def __init__(self, packer):
        self.inspect, self.measure, self.pack = packer.inspect, packer.measure, packer.pack
        self.forget, self.sample_base = packer.forget, packer.sample_base

    async def start(self):
        pass

    close = start


class Rig:
    def __init__(self, settings, engine, packer, root):
        self.settings, self.engine, self.packer, self.root = settings, engine, packer, root

    @asynccontextmanager
    async def registry(self, store, host=ARENA, **settings):
        """Registries that are open together write over each other's packed bytes: generate with only one."""
        settings = {"engine": self.settings, "adapter_roots": (str(self.root),), "store": str(store)} | settings
        budget = create_arena(host)  # read only for its size
        try:
            with patch("loramux.app.registry.registry.Packer", lambda *_: Lent(self.packer)):
                registry = Registry(Settings(model="tiny", served_model_name="tiny", **settings), budget, self.engine)
        finally:
            os.close(budget)
        try:
            await registry.start()
            yield registry
        finally:
            await registry.close()
            for key in registry.residents.host.entries:  # as a restart of the engine would
                self.engine.unpin(key)
                self.engine.drop(key)

    def submit(self, lease, tokens=1):
        """Returns the sequence's id, and a future of its logprobs."""
        done, logprobs = asyncio.get_running_loop().create_future(), []

        def listen(output):
            logprobs.extend(score.logprob for score in output.scores or ())
            if output.finish:
                lease.release()
                if output.failure:
                    done.set_exception(AssertionError(output.failure))
                else:
                    done.set_result(logprobs)

        id, sampling = next(self.engine.ids), SamplingParams(max_new_tokens=tokens, logprobs=True)
        adapter, vocab_size = lease.adapter, lease.vocab_size
        self.engine.submit(
            EngineRequest(id=id, input_ids=PROMPT, sampling=sampling, vocab_size=vocab_size, adapter=adapter), listen
        )
        return id, done

    async def score(self, registry, *references):
        """The logprob of the likeliest token after PROMPT."""
        lease = await registry.lease([ref if isinstance(ref, tuple) else (ref, 1.0) for ref in references])
        return (await self.submit(lease)[1])[0]


class Relay:
    """A loopback TCP relay that can be cut, or made to swallow replies."""

    def __init__(self, port):
        self._target, self._connections = port, set()
        self.cut = False
        self.swallow = None  # the reply to the next request that starts so is lost
        self.cut_after = False  # and the relay is then cut

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.endpoint = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *error):
        self._server.close()
        for writer in self._connections:
            writer.close()

    async def _serve(self, from_client, to_client):
        from_server, to_server = await asyncio.open_connection("127.0.0.1", self._target)
        self._connections |= {to_client, to_server}
        doomed = False

        async def pump(reader, writer):
            nonlocal doomed
            with suppress(ConnectionError):
                while (data := await reader.read(1 << 16)) and not self.cut:
                    if doomed and writer is to_client:
                        self.cut = self.cut_after
                        break
                    if self.swallow and self.swallow.match(data):
                        self.swallow, doomed = None, True
                    writer.write(data)
            to_client.close()
            to_server.close()

        await asyncio.gather(pump(from_client, to_server), pump(from_server, to_client))


def tree(folder):
    return sorted(str(path.relative_to(folder)) for path in Path(folder).rglob("*"))
