"""A version's files, back out of the store."""

import io
import subprocess
import tarfile

import httpx
import pytest
from safetensors.numpy import load_file, save_file

from loramux.app.cli.client import ServerClient
from loramux.app.cli.releases import download_version
from loramux.app.common.errors import Problem
from loramux.app.registry.export import PARALLEL_EXPORTS
from loramux.app.registry.scope import EVERYTHING
from loramux.app.registry.store.hashes import BLOCK
from loramux.app.registry.store.ids import encode_id
from tests.support.models.tiny import make_tokenizer
from tests.support.server.registry_rig import TENANT_KEY, command, refused, sweep_all, tree, unique, upload
from tests.support.server.serving import ADMIN_KEY

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


@pytest.fixture
def server(replicas):
    yield replicas[0]
    for record in replicas[0].http.get("/admin/adapters?prefix=export/").json()["adapters"]:
        replicas[0].http.delete(f"/admin/adapters/{record['id']}").raise_for_status()


def export(server, *arguments, status=0):
    return command("adapters", "export", *arguments, "--url", server.url, "--admin-key", ADMIN_KEY, status=status)


def contents(archive):
    with tarfile.open(fileobj=io.BytesIO(archive)) as opened:
        return {member.name: opened.extractfile(member).read() for member in opened}


def padded(adapter, folder, size):
    """A copy whose file of weights is larger by so many bytes."""
    save_file(load_file(unique(adapter, folder, 0) / WEIGHTS), folder / WEIGHTS, {"padding": " " * size})
    return folder


def test_an_export_registers_again_as_the_same_version(server, replicas, adapters, tmp_path):
    plain, templates, saved = (unique(adapters[n], tmp_path / str(n), n) for n in range(3))
    (templates / "additional_chat_templates").mkdir()
    for name in "chat_template.jinja", f"additional_chat_templates/{'ü' * 100}.jinja":
        (templates / name).write_text("{{ messages[0].content }}")
    make_tokenizer().save_pretrained(saved)  # the base's own, which is not stored
    for version, folder in enumerate((plain, templates, saved), 1):
        record, out = server.add("export/a", folder), tmp_path / "out" / str(version)
        assert export(replicas[1], "export/a", out, "--json")["version"] == version
        again = upload(server, "export/a", out).json()
        assert (again["digest"], again["unchanged"]) == (record["digest"], True)
        own = {name for name in tree(out) if (folder / name).is_file()}
        assert {CONFIG, WEIGHTS} <= own and all((out / n).read_bytes() == (folder / n).read_bytes() for n in own)
    assert len(tree(tmp_path / "out/2")) == 5 and "chat_template.json" in tree(tmp_path / "out/3")

    server.http.put("/admin/adapters/export/a", json={"tags": {"prod": 1, "both": {1: 1, 2: 1}}}).raise_for_status()
    reply = server.http.get("/admin/adapters/export/a@prod?format=tar")
    assert reply.headers["content-disposition"] == 'attachment; filename="export_a@1.tar"'
    listed = subprocess.run(["tar", "tf", "-"], input=reply.content, capture_output=True, check=True)
    assert (listed.stdout.decode().split(), listed.stderr) == ([CONFIG, WEIGHTS], b"")
    assert "is split among versions 1 to 2" in export(server, "export/a@both", tmp_path / "none", status=1)
    assert "is not empty" in export(server, "export/a@1", plain, status=1)
    assert "Cannot write" in export(server, "export/a@1", plain / CONFIG, status=1)
    assert not (tmp_path / "none").exists()


def test_an_export_obeys_keys_and_gives_no_damaged_file(server, replicas, adapters, tmp_path):
    def get(reference, key=ADMIN_KEY, format="tar"):
        headers = {"Authorization": f"Bearer {key}"}
        reply = server.http.get(f"/admin/adapters/{reference}", params={"format": format}, headers=headers)
        return reply.status_code, reply.json()["code"]

    server.add("export/b", adapters[0])
    assert get("export/b", TENANT_KEY) == get("export/absent") == (404, "adapter_not_found")
    assert get("export/b", "wrong") == (401, "unauthorized")
    assert get("export/b@2") == (404, "version_not_found") and get("export/b@prod") == (404, "tag_not_found")
    assert get("export/b", format="zip") == (400, "invalid_request")
    [weights] = replicas.store.glob(f"files/{encode_id('export/b')}.*/{WEIGHTS}")
    weights.write_bytes(weights.read_bytes()[:-1] + b"?")
    assert get("export/b@1") == (503, "store_damaged")
    assert WEIGHTS in export(server, "export/b", tmp_path / "out", status=1) and tree(tmp_path) == []


@pytest.mark.soak
def test_exports_that_are_left_or_cut_short_leave_nothing_behind(server, replicas, adapters, tmp_path):
    """No socket holds 64 MiB, so the server is far from the file's end until the client reads on."""
    server.add("export/large", padded(adapters[0], tmp_path / "large", 16 * BLOCK))
    for _ in range(PARALLEL_EXPORTS + 1):
        with server.http.stream("GET", "/admin/adapters/export/large?format=tar") as left:
            assert left.status_code == 200

    def alter(response):
        [weights] = replicas.store.glob(f"files/{encode_id('export/large')}.*/{WEIGHTS}")
        with weights.open("r+b") as file:
            file.seek(-4, io.SEEK_END)
            file.write(b"????")

    options = {"base_url": server.url, "headers": server.http.headers, "timeout": 120, "trust_env": False}
    with httpx.Client(**options, event_hooks={"response": [alter]}) as http, pytest.raises(Problem, match="cut short"):
        download_version(ServerClient(http), "export/large", tmp_path / "out")
    assert not (tmp_path / "out").exists()
    server.wait_for_log("Cut an export short")
    server.wait_for_log("outcome=store_damaged.*status=200|status=200.*outcome=store_damaged")
    assert "Traceback" not in server.log()


@pytest.mark.anyio
async def test_an_export_comes_in_blocks_and_outlasts_a_delete(rig, store, adapters, tmp_path):
    folder = padded(adapters[0], tmp_path / "large", BLOCK)
    async with rig.registry(store) as registry:
        await registry.put("a", str(folder))
        await registry.unload("a")
        async with registry.export("a@1", EVERYTHING, {}) as archive:
            await registry.delete("a")
            await sweep_all(registry)
            chunks = [chunk async for chunk in archive.chunks()]
    assert max(map(len, chunks)) == BLOCK and sum(map(len, chunks)) == archive.size
    assert contents(b"".join(chunks)) == {name: (folder / name).read_bytes() for name in (CONFIG, WEIGHTS)}


@pytest.mark.anyio
async def test_a_file_that_is_altered_while_it_is_sent_never_arrives_whole(rig, adapters, tmp_path):
    async with rig.registry(tmp_path) as registry:
        await registry.put("a", str(adapters[0]))
        async with registry.export("a", EVERYTHING, {}) as archive:
            [weights], sent = tmp_path.glob(f"files/*/{WEIGHTS}"), b""
            weights.write_bytes(weights.read_bytes()[:-1] + b"?")
            with refused(503, "store_damaged", WEIGHTS):
                async for chunk in archive.chunks():
                    sent += chunk
    with pytest.raises(tarfile.ReadError):
        contents(sent)
