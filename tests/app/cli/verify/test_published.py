"""`loramux verify` on the demo's own model and adapters. The demo trains them at its first run, and keeps them."""

import shutil
import sys

import pytest
from platformdirs import user_cache_path

from loramux.app.cli.demo import MODEL
from loramux.app.cli.demo_data import EDITION, STYLES
from loramux.base_model.loader.download import fetch_model
from tests.support.adapters.kinds import misscaled
from tests.support.models.tiny import load_oracle
from tests.support.server.serving import serve
from tests.support.server.verifying import verdict_of

pytestmark = pytest.mark.published
DEMO = [sys.executable, "-m", "loramux", "demo"]
TRAINED = user_cache_path("loramux") / f"demo-{EDITION}"
FLAGS = "--max-context", 512, "--kv-memory", "128MiB"


def causes(server, *arguments):
    return verdict_of(server, *arguments)["causes"]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_demos_adapters_pass_and_a_scale_that_is_a_tenth_off_fails(tmp_path, dtype):
    with serve(tmp_path / "unused", "--dtype", dtype, *FLAGS, command=DEMO) as server:
        assert [verdict_of(server, style)["passed"] for style in STYLES] == [True, True]
        server.add("off", shutil.copytree(misscaled(TRAINED / "pirate", tmp_path / "linked"), tmp_path / "off"))
        assert causes(server, "off", "--adapter", TRAINED / "pirate") == ["scale"]


def test_a_server_on_a_merged_fine_tune_fails(tmp_path):
    merged = shutil.copytree(fetch_model(MODEL), tmp_path / "merged")
    load_oracle(MODEL, TRAINED / "json").merge_and_unload().save_pretrained(merged)
    with serve(merged, "--adapter", f"pirate={TRAINED / 'pirate'}", *FLAGS) as server:
        assert causes(server, "pirate") == ["base"]
