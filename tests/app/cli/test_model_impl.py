"""The commands that need no server, on a native type whose config only transformers can serve."""

import asyncio
from contextlib import closing

import pytest

from loramux.app.registry.packer.base_sampler import sample_base
from loramux.app.registry.store.base_identity import default_store, identify_base
from loramux.app.registry.store.objects import open_objects
from loramux.app.registry.store.ownership import claim_store
from tests.support.models.tiny import make_adapter, make_model
from tests.support.server.registry_rig import command

FLAG = "--model-impl", "transformers"
REFUSED = "rotary type 'dynamic'"


@pytest.fixture(scope="module")
def dynamic(tmp_path_factory):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10000.0}
    return make_model(tmp_path_factory.mktemp("dynamic"), rope_parameters=rope)


def test_check(dynamic, tmp_path):
    adapter = make_adapter(dynamic, tmp_path)
    assert REFUSED in command("check", dynamic, adapter, status=1)
    assert command("check", dynamic, adapter, *FLAG, "--json")["loads"]


def test_store(dynamic, tmp_path, monkeypatch):
    monkeypatch.setattr("loramux.app.registry.store.base_identity.user_data_path", lambda name: tmp_path / name)
    base = identify_base(dynamic, "base", "transformers")
    with closing(open_objects(default_store(base))) as objects:
        asyncio.run(claim_store(objects, base, sample_base(dynamic, "transformers")))
    for arguments, done in (
        (("check", "--model", dynamic), "Checked 0 adapters"),
        (("backup", tmp_path / "copy", "--model", dynamic), "Copied 0 adapters"),
        (("adopt", dynamic), "was base's, and is now"),
    ):
        assert REFUSED in command("store", *arguments, status=1)
        assert done in command("store", *arguments, *FLAG)
