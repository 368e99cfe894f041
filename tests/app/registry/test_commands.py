"""`loramux adapters` and `loramux generate`, against a real server."""

import json
import shutil

import pytest
from typer.testing import CliRunner

from loramux.app.cli.importer import find_adapters
from loramux.app.cli.main import app
from loramux.app.registry.store.ids import encode_id
from tests.support.server.services import free_ports
from tests.support.server.serving import ADMIN_KEY


@pytest.fixture
def run(replicas):
    def run(*arguments, status=0, input=None, **env):
        env = {"LORAMUX_URL": replicas[0].url, "LORAMUX_ADMIN_KEY": ADMIN_KEY, "LORAMUX_API_KEY": None} | env
        result = CliRunner().invoke(app, list(map(str, arguments)), env=env, input=input, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return json.loads(result.stdout) if "--json" in arguments else result.output

    return run


def test_add_list_show_rollback_generate_remove(run, replicas, adapters):
    assert "cli/a@1: rank 8" in run("adapters", "add", "cli/a", adapters[0])
    assert "keeps no earlier version" in run("adapters", "rollback", "cli/a", status=1)
    assert run("adapters", "add", "cli/a", adapters[1], "--no-upload", "--pin", "--json")["pinned"]
    assert "is at version 2" in run("adapters", "add", "cli/a", adapters[2], "--if-match", 1, status=1)
    assert "cli/a@3" in run("adapters", "rollback", "cli/a")
    assert run("adapters", "list", "--prefix", "cli/").splitlines()[1].split()[:3] == ["cli/a", "3", "8"]
    shown = run("adapters", "show", "cli/a")
    assert "version 1" in shown and "(device)" in shown and str(adapters[1]) in shown

    options = "-a", "cli/a", "-n", 30, "--temperature", 0
    reply = replicas[0].generate(prompt="Hi", adapter_id="cli/a@1", max_new_tokens=30, temperature=0)
    assert run("generate", "-", *options, "--json", input="Hi")["output_ids"] == reply["output_ids"]
    assert run("generate", "Hi", *options) == reply["text"].replace("\r\n", "\n") + "\n"
    assert run("generate", "Hi", *options, "--chat", "--json")["usage"]["prompt_tokens"] > 10

    run("adapters", "remove", "cli/a")
    assert run("adapters", "list", "--prefix", "cli/", "--json") == []
    assert "No adapter 'cli/a'" in run("generate", "Hi", *options, status=1)


def test_each_rollback_goes_further_back(run, adapters):
    def roll_back():
        return digests.index(run("adapters", "rollback", "cli/steps", "--json")["digest"])

    digests = [run("adapters", "add", "cli/steps", adapters[n], "--json")["digest"] for n in range(3)]
    assert [roll_back(), roll_back()] == [1, 0]
    assert "keeps no earlier version" in run("adapters", "rollback", "cli/steps", status=1)
    run("adapters", "add", "cli/steps", adapters[3])
    assert roll_back() == 0
    assert "keeps no earlier version" in run("adapters", "rollback", "cli/steps", status=1)
    run("adapters", "remove", "cli/steps")


def test_a_damaged_id_is_named_beside_the_others_and_can_be_removed(run, replicas, adapters):
    server = replicas[0]
    log = replicas.store / "ids" / encode_id("torn/b")
    log.mkdir()
    (log / "1").write_bytes(b"{")
    loaded = server.http.post("/load_lora_adapter", json={"lora_name": "torn/a", "lora_path": str(adapters[0])})
    assert "torn/a" in loaded.json()["loaded_adapters"]
    assert "torn/a" in [model["id"] for model in server.http.get("/v1/models").json()["data"]]
    listed = run("adapters", "list", "--prefix", "torn/")
    assert "torn/a " in listed and "torn/b is damaged" in listed
    assert f"{log.name}/1 cannot be read" in run("adapters", "show", "torn/b", status=1)
    run("adapters", "remove", "torn/b")
    assert "torn/b" not in run("adapters", "list", "--prefix", "torn/")


def test_failures_are_one_line_that_names_the_remedy(run, tmp_path):
    assert "refuses this key" in run("adapters", "list", status=1, LORAMUX_ADMIN_KEY="wrong")
    assert "--api-key" in run("generate", "Hi", status=1, LORAMUX_ADMIN_KEY=None)
    assert "secret" not in run("adapters", "list", status=1, LORAMUX_ADMIN_KEY="secret\nkey")
    assert "No id starts" in run("adapters", "list", "--prefix", "none/", LORAMUX_ADMIN_KEY=f"{ADMIN_KEY}\r\n")
    assert "is a file" in run("adapters", "add", "a", __file__, status=1)
    assert "not an adapter id" in run("adapters", "add", "./out", "acme/a", status=1)
    assert "--url" in run("adapters", "list", status=1, LORAMUX_URL=f"http://127.0.0.1:{free_ports(1)[0]}")
    assert "hf://" in run("adapters", "add", "a", "org/repo", status=1)
    assert "adapter_config.json" in run("adapters", "add", "a", tmp_path, status=1)
    assert "not an adapter id" in run("adapters", "remove", "../x", status=1)


def test_a_prompt_file_reads_alike_however_it_was_saved(run):
    def tokens(saved):
        return run("generate", "-", "-n", 0, "--json", input=saved)["usage"]["prompt_tokens"]

    assert tokens("é\r\n".encode("utf-8-sig")) == tokens("é\n".encode()) == 4
    for encoding in "latin-1", "utf-16":
        assert "UTF-8" in run("generate", "-", input="é".encode(encoding), status=2)


def test_import_is_resumable_and_says_what_it_refused(run, adapters, tmp_path):
    for n, name in enumerate(["a", "team/b", "team/b/checkpoint-5", "run/checkpoint-9", "[bold] id", "cut", ".git/x"]):
        shutil.copytree(adapters[n], tmp_path / name)
    (tmp_path / "cut/adapter_model.safetensors").write_bytes(b"version https://git-lfs")
    (tmp_path / "team/loop").symlink_to(tmp_path)
    command = "adapters", "import", tmp_path, "--prefix", "tree/"

    def statuses(*options):
        return {
            item["id"].removeprefix("tree/"): item["status"] for item in run(*command, *options, "--json", status=1)
        }

    assert "1 refused, 4 to import" in run(*command, "--dry-run", status=1)
    assert run("adapters", "list", "--prefix", "tree/", "--json") == []
    run("adapters", "add", "tree/a", adapters[7])
    good, bad = ["team/b", "run/checkpoint-9"], dict.fromkeys(["[bold] id", "cut"], "refused")
    assert statuses() == {"a": "skipped"} | dict.fromkeys(good, "imported") | bad
    assert statuses("--update") == {"a": "imported"} | dict.fromkeys(good, "unchanged") | bad
    table = run(*command, status=1)
    assert "tree/[bold] id" in table and "Git LFS" in table and "2 refused, 3 skipped" in table


def test_import_finds_adapters_under_a_bucket_prefix(s3, bucket):
    for name in "x/a/adapter_config.json", "x/a/adapter_model.bin", "x/b/adapter_config.json", "xy/adapter_model.bin":
        s3.client().put(f"{bucket.rpartition('/')[2]}/{name}", b"{}")
    found = [(item.id, item.source, item.status) for item in find_adapters(f"{bucket}/x/", "")]
    assert found == [("a", f"{bucket}/x/a", "to_import"), ("b", f"{bucket}/x/b", "refused")]
