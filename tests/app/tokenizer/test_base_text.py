"""A base with named templates and sentence-transformers' modules, served with --chat-template."""

import shutil

import pytest
from sentence_transformers.sentence_transformer.modules import Dense, Pooling

from tests.support.adapters.sentences import TEXTS, encoded, save_sentence_model
from tests.support.models.templates import NAMED, assert_each_template_is_used, chat_ids, save_templates
from tests.support.server.serving import serve

pytestmark = pytest.mark.soak


@pytest.fixture(scope="module")
def base(world, tmp_path_factory):
    return tmp_path_factory.mktemp("text") / "base"


@pytest.fixture(scope="module")
def oracle(world, base):
    """Of the adapter `plain`, whose modules are moved to the base."""
    saved = base.parent / "saved"
    oracle = save_sentence_model(world.model, saved, lambda: [Pooling(64, "mean"), Dense(64, 16)])
    shutil.copytree(saved, base.parent / "plain", ignore=lambda _, names: [n for n in names if "adapter_" not in n])
    shutil.copytree(saved, base, ignore=shutil.ignore_patterns("adapter_*"))
    shutil.copytree(world.model, base, dirs_exist_ok=True)
    save_templates(base, NAMED)
    return oracle


@pytest.fixture(scope="module")
def flagged(base, oracle):
    with serve(base, "--chat-template", "{{ 'the flag' }}") as server:
        yield server


def test_an_adapter_saved_with_the_bases_templates_gets_them_and_not_the_flags(flagged, world, base):
    flags = world.tokenizer.encode("the flag", add_special_tokens=False)
    flagged.add("own", folder := shutil.copytree(world.root / "a", base.parent / "own"))
    assert chat_ids(flagged, "own") == chat_ids(flagged, None) == flags
    save_templates(folder, NAMED, save_jinja_files=False)
    assert flagged.add("own", folder)["version"] == 2
    assert_each_template_is_used(flagged, "own", base)
    assert chat_ids(flagged, "own@1") == flags
    for version in 1, 2:
        assert flagged.http.put("/admin/adapters/own", json={"version": version}).json()["version"] == version + 2
    assert_each_template_is_used(flagged, "own", base)


def test_the_bases_modules_are_its_defaults_and_its_adapters(flagged, base, oracle):
    def embed(model):
        reply = flagged.http.post("/v1/embeddings", json={"model": model, "input": TEXTS})
        return [item["embedding"] for item in reply.json()["data"]]

    flagged.add("plain", base.parent / "plain")
    assert embed("plain") == encoded(oracle)
    oracle.disable_adapters()
    assert embed(None) == encoded(oracle)
