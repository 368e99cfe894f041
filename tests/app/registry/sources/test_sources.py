"""Where adapters may come from, and what is refused."""

import asyncio
import hashlib
import json
import os
import shutil
import threading
import tracemalloc
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import httpx
import huggingface_hub.constants
import pytest
from msgspec.structs import replace
from structlog.testing import capture_logs

from loramux.app.registry.store.staging import StagedUpload
from tests.support.adapters.handmade import write
from tests.support.adapters.heads import make_value_model
from tests.support.server.registry_rig import refused, stored_folders, sweep_all, tree

pytestmark = pytest.mark.anyio
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


@pytest.fixture
async def registry(rig, tmp_path):
    """Its root is tmp_path/root. Whatever a test does, staging ends empty."""
    (tmp_path / "root").mkdir()
    roots = str(tmp_path / "root"), "s3://adapters/allowed"
    async with rig.registry(tmp_path / "store", adapter_roots=roots, max_adapter_bytes=64 << 20) as registry:
        yield registry
        assert len(tree(tmp_path / "store/staging")) == 2


async def test_a_root_that_is_no_folder_is_logged(rig, tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    roots = str(tmp_path), str(tmp_path / "loop"), "~no-such-user/out"
    with capture_logs() as logs:
        async with rig.registry(tmp_path / "store", adapter_roots=roots):
            assert tuple(line["path"] for line in logs if "path" in line) == roots[1:]


async def test_a_name_that_is_nearly_an_id_is_explained(registry):
    with refused(404, "adapter_not_found", "name no adapter"):
        await registry.lease([("tiny", 1.0)])
    with refused(400, "invalid_adapter_id", "no @VERSION"):
        await registry.delete("a@1")


async def test_paths_and_links_that_leave_the_root_are_refused(registry, adapters, tmp_path):
    root, outside = tmp_path / "root", shutil.copytree(adapters[0], tmp_path / "root-sibling")
    (root / "link").symlink_to(outside)
    for name in CONFIG, WEIGHTS:
        folder = shutil.copytree(adapters[0], root / f"linked-{name}")
        (folder / name).unlink()
        (folder / name).symlink_to(outside / name)
    for source in (
        outside,
        tmp_path / "absent",
        root / "../root-sibling",
        "../root-sibling",
        root / "link",
        "link",
        root / f"linked-{CONFIG}",
        root / f"linked-{WEIGHTS}",
        "s3://adapters/allowed-not/a",
        "s3://other/allowed/a",
    ):
        with refused(422, "source_outside_roots", "--adapter-root"):
            await registry.put("a", str(source))
    for source in "", "a\0b", "a" * 5000, f"file://{outside}", "s3://adapters/allowed/../x", "hf://a/b/../c", "hf://a":
        with refused(400, "invalid_source"):
            await registry.put("a", source)
    assert await stored_folders(registry) == set()


async def test_links_within_the_root_and_relative_paths_are_followed(registry, adapters, tmp_path):
    blobs, snapshot = shutil.copytree(adapters[0], tmp_path / "root/blobs"), tmp_path / "root/my snapshot"
    snapshot.mkdir()
    for name in CONFIG, WEIGHTS:
        (snapshot / name).symlink_to(f"../blobs/{name}")
    for source in blobs, "my snapshot/", "./blobs/../my snapshot":
        assert (await registry.put("a", str(source)))[0].version == 1


async def test_odd_folders_are_refused_by_name(registry, adapters, tmp_path, monkeypatch):
    folder = shutil.copytree(adapters[0], tmp_path / "root/a")
    with refused(422, "source_not_found"):
        await registry.put("a", "absent")
    with refused(422, "adapter_refused", "is a file"):
        await registry.put("a", str(folder / WEIGHTS))
    with refused(422, "adapter_refused", CONFIG):
        await registry.put("a", str(tmp_path / "root"))
    with refused(422, "source_unreadable"):
        await registry.put("a", "x" * 300)

    copy = StagedUpload.copy

    async def overwritten(staged, name, source, size):
        await copy(staged, name, source, size)
        os.utime(folder / WEIGHTS, (1, 1))

    with monkeypatch.context() as patch, refused(409, "source_changed", WEIGHTS):
        patch.setattr(StagedUpload, "copy", overwritten)
        await registry.put("a", str(folder))
    os.truncate(folder / WEIGHTS, 1 << 40)  # sparse: refused by its size, or this would take an hour
    with refused(413, "adapter_too_large", "--max-adapter-bytes"):
        await registry.put("a", str(folder))
    (folder / WEIGHTS).unlink()
    os.mkfifo(folder / WEIGHTS)
    with refused(422, "adapter_refused", "not a plain file"):
        await registry.put("a", str(folder))
    (folder / WEIGHTS).unlink()
    (folder / WEIGHTS).symlink_to(WEIGHTS)
    with refused(422, "source_unreadable"):
        await registry.put("a", str(folder))


@pytest.mark.parametrize(
    "id", ["", "..", "a/../b", "/a", "a/", "a//b", ".a", "a b", "a\n", "é", "a@1", "a" * 129, "tiny"]
)
async def test_bad_ids_are_refused(registry, adapters, id):
    with refused(400, "invalid_adapter_id"):
        await registry.put(id, str(adapters[0]))


def upload(registry, files, cut=0, **fields):
    """httpx writes the body."""
    request = httpx.Request("PUT", "/", files=[("files", file) for file in files], data=fields)
    body = request.read()[: -cut or None]

    async def chunks():
        for start in range(0, len(body), 1000):
            yield body[start : start + 1000]

    return registry.upload("a", chunks(), request.headers["content-type"].partition("boundary=")[2])


async def test_uploads(rig, registry, adapters, scores):
    files = [(name, (adapters[1] / name).read_bytes()) for name in (WEIGHTS, CONFIG)]
    for name in "../x", "/etc/x", "a/../../x", "a\\..\\x", ".", CONFIG:
        with refused(400, "invalid_upload"):
            await upload(registry, [*files, (name, b"x")])
    for options in {"cut": 10}, {"cut": 5000}, {"pinned": "perhaps"}, {"source": "x"}:
        with refused(400, "invalid_upload"):
            await upload(registry, files, **options)
    with refused(413, "adapter_too_large", "256 files"):
        await upload(registry, [(f"f{n}", b"") for n in range(300)])
    with refused(422, "adapter_refused", CONFIG):
        await upload(registry, files[:1])

    record, created = await upload(registry, files, pinned="true")
    assert created and record.pinned and await rig.score(registry, "a") == scores[1]
    whole_folder = [
        (f"out/{name}", data) for name, data in [*files, ("README.md", b""), (f"checkpoint-1/{WEIGHTS}", b"")]
    ]
    assert await upload(registry, whole_folder) == (replace(record, unchanged=True), False)


async def test_an_endless_upload_is_refused_in_bounded_memory(registry):
    async def endless():
        yield b'--b\r\nContent-Disposition: form-data; name="files"; filename="adapter_model.safetensors"\r\n\r\n'
        while True:
            yield bytes(1 << 16)

    tracemalloc.start()
    with refused(413, "adapter_too_large"):
        await registry.upload("a", endless(), "b")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 48 << 20


async def test_a_bucket_as_source_and_as_fallback(rig, s3, registry, adapters, scores, tmp_path):
    for name in CONFIG, WEIGHTS:
        s3.client().put(f"allowed/acme/a/{name}", adapters[2] / name)
    await registry.put("a", "s3://adapters/allowed/acme/a/")
    assert await rig.score(registry, "a") == scores[2]
    with refused(422, "source_not_found"):
        await registry.put("a", "s3://adapters/allowed/absent")
    async with rig.registry(tmp_path / "second", adapter_fallback="s3://adapters/allowed") as second:
        assert await rig.score(second, "acme/a") == scores[2]


async def test_fallback_registers_once_and_never_revives(rig, adapters, scores, tmp_path):
    prefix = tmp_path / "prefix"
    shutil.copytree(adapters[3], prefix / "acme/a")
    (prefix / "out").symlink_to(adapters[0])
    async with rig.registry(tmp_path / "store", adapter_fallback=str(prefix), adapter_roots=()) as registry:
        assert await asyncio.gather(*(rig.score(registry, "acme/a") for _ in range(8))) == [scores[3]] * 8
        assert len(await stored_folders(registry)) == 1
        with refused(422, "source_outside_roots"):
            await registry.lease([("out", 1.0)])
        await registry.delete("acme/a")
        for id in "absent", "acme", "acme/a":
            with refused(404, "adapter_not_found"):
                await registry.lease([(id, 1.0)])


async def test_adapters_named_at_start_make_a_version_only_when_they_change(rig, adapters, tmp_path):
    for n, version in (0, 1), (0, 1), (1, 2):
        async with rig.registry(tmp_path, adapters=(("a", str(adapters[n])),), adapter_roots=()) as registry:
            assert (await registry.describe("a")).version == version
    with refused(422, "source_not_found", "--adapter b="):
        async with rig.registry(tmp_path, adapters=(("b", str(tmp_path / "absent")),)):
            pass


@pytest.fixture
def hub(adapters, monkeypatch):
    """The two routes that huggingface_hub needs, on loopback, for the one repository org/repo."""
    commits = {"main": "a" * 40, "refs/pr/1": "b" * 40}
    folders = {"a" * 40: {"": adapters[0], "deep/er/": adapters[1]}, "b" * 40: {"": adapters[2]}}

    def files(commit):
        return {
            at + path.name: path.read_bytes() for at, folder in folders[commit].items() for path in folder.iterdir()
        }

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path, status, headers, body = unquote(urlsplit(self.path).path), 200, {}, b""
            if path.startswith("/org/repo/resolve/"):
                commit, _, name = path.removeprefix("/org/repo/resolve/").partition("/")
                body = files(commit)[name]
                headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(body).hexdigest()}"'}
            elif not path.startswith("/api/models/org/repo"):
                status, headers = 404, {"X-Error-Code": "RepoNotFound"}
            elif commit := commits.get(path.partition("/revision/")[2] or "main"):
                siblings = [{"rfilename": name, "size": len(data)} for name, data in files(commit).items()]
                body = json.dumps({"id": "org/repo", "sha": commit, "siblings": siblings}).encode()
            else:
                status, headers = 404, {"X-Error-Code": "RevisionNotFound"}
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"  # HF_ENDPOINT sets both of these, but only at import
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", endpoint)
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        assert huggingface_hub.hf_hub_url("org/repo", CONFIG).startswith(endpoint)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield server
        server.shutdown()


async def test_the_hub_as_source(rig, registry, hub, scores):
    for n, source in enumerate(["hf://org/repo", "hf://org/repo@main/deep/er", "hf://org/repo@refs/pr/1"]):
        await registry.put("a", source)
        assert await rig.score(registry, "a") == scores[n]
    for source in "hf://org/absent", "hf://org/repo@absent", "hf://org/repo/absent":
        with refused(422, "source_not_found", source):
            await registry.put("a", source)


async def test_a_value_head_arrives_from_every_source_and_a_whole_model_from_none(
    rig, store, s3, bucket, model_folder, tmp_path
):
    make_value_model(model_folder, folder := tmp_path / "out")
    async with rig.registry(store, adapter_roots=(str(tmp_path), bucket), max_adapter_bytes=1 << 20) as registry:
        for kind in "value", None:
            files = {name: (folder / name).read_bytes() for name in (CONFIG, WEIGHTS, "pytorch_model.bin")}
            for file, data in files.items():
                await s3.client().put_async(f"{bucket.rpartition('/')[2]}/out/{file}", data)
            record, _ = await registry.put("a", str(folder))
            assert (record.head and record.head.kind) == kind
            assert (await registry.store.head("a")).format == (2 if kind else 1)  # the first release would drop it
            assert (await registry.put("a", f"{bucket}/out"))[0].unchanged
            assert (await upload(registry, list(files.items())))[0].unchanged
            write(folder, {"pytorch_model.bin": bytes((1 << 20) + 1)})


async def test_side_files_in_subfolders_arrive_alike_from_every_source(rig, store, s3, bucket, adapters, tmp_path):
    folder, name = shutil.copytree(adapters[0], tmp_path / "out"), "additional_chat_templates/tool_use.jinja"
    files = {"chat_template.jinja": b"{{ messages[0].content }}", name: b"{{ tools }}"}
    files = {name: (write(folder, files) / name).read_bytes() for name in (CONFIG, WEIGHTS, *files)}
    for file, data in files.items():
        await s3.client().put_async(f"{bucket.rpartition('/')[2]}/out/{file}", data)
    async with rig.registry(store, adapter_roots=(str(tmp_path), bucket)) as registry:
        await registry.put("a", str(folder))
        assert (await registry.put("a", f"{bucket}/out"))[0].unchanged
        assert (await upload(registry, [(f"out/{file}", data) for file, data in files.items()]))[0].unchanged
        await registry.put("a", str(shutil.copytree(adapters[1], tmp_path / "next")))
        await registry.roll_back("a", 1)
        assert (await registry.lease([("a", 1.0)])).text.files[name] == files[name]
        await registry.delete("a")
        await sweep_all(registry)
        assert await stored_folders(registry) == set()
        shutil.rmtree((folder / name).parent)
        (folder / name).parent.symlink_to(adapters[0])
        with refused(422, "source_outside_roots"):
            await registry.put("a", str(folder))
