"""The last release's own server, out of this repository's history, on one store with today's."""

import io
import json
import subprocess
import tarfile

import pytest

from loramux.app.registry.metadata import Edits
from loramux.app.registry.store.check import check_store
from tests.support.paths import ROOT
from tests.support.server.registry_rig import ask, stored_folders, sweep_all, versions
from tests.support.server.serving import serve

pytestmark = [pytest.mark.anyio, pytest.mark.release]
LAST_RELEASE = "e659302"


@pytest.fixture
def old_server(model_folder, tmp_path):
    archive = subprocess.run(["git", "archive", LAST_RELEASE], cwd=ROOT, capture_output=True, check=True).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as opened:
        opened.extractall(tmp_path / "old", filter="data")
    flags = "--store", tmp_path / "store", "--keep-versions", 3, "--sweep-after", 1
    return lambda: serve(model_folder, *flags, env={"PYTHONPATH": str(tmp_path / "old/src")})


async def test_it_shares_a_store_until_it_would_misread_it(old_server, rig, adapters, scores, tmp_path):
    store = tmp_path / "store"
    with old_server() as old:
        for id in "tagged", "gap", "plain":
            for version in 1, 2:
                assert "etag" not in old.add(id, adapters[version])
        async with rig.registry(store, keep_versions=3) as new:
            assert [await rig.score(new, name) for name in ("tagged@1", "tagged")] == scores[1:3]
            await new.put("plain", str(adapters[3]))
            await new.put("gap", str(adapters[3]), origin="load")
            assert (ask(old, "plain"), versions(old, "gap")) == (scores[3], [1, 2, 3])
            assert json.loads((store / "store.json").read_bytes())["format"] == 1

            await new.unload("gap")
            await new.put("gap", str(adapters[4]))
            await new.amend("tagged", edits=Edits({"prod": 1}))
            for version in 3, 4, 5:
                await new.put("tagged", str(adapters[version]))
            for id in "tagged", "gap":
                assert ask(old, id) == "store_damaged"
                refusal = old.http.put(f"/admin/adapters/{id}", json={"source": str(adapters[7])})
                assert refusal.status_code == 503 and "upgrade this server" in refusal.json()["detail"]
                old.wait_for_log(f"Cannot sweep an adapter.*Adapter .?'{id}")
            assert old.add("plain", adapters[4])["version"] == 4 and ask(old, "plain") == scores[4]

            await sweep_all(new)
            report = await check_store(new.store)
            assert (report.versions, report.damaged, len(await stored_folders(new))) == (10, [], 10)
            assert await rig.score(new, "tagged@prod") == scores[1]
    with pytest.raises(AssertionError, match="has format 2, and this loramux reads 1"), old_server():
        pass
