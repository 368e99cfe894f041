"""The image's entry script, outside any image."""

import os
import subprocess
import sys
from pathlib import Path

import httpx

from tests.support.paths import ROOT
from tests.support.server.serving import ADMIN_KEY


def test_a_command_finds_the_server_on_its_port_with_the_key_that_was_kept(server, tmp_path):
    (tmp_path / "admin-key").write_text(f"{ADMIN_KEY}\n")
    env = {name: value for name, value in os.environ.items() if not name.startswith("LORAMUX_")}
    env |= {"LORAMUX_PORT": str(httpx.URL(server.url).port), "XDG_DATA_HOME": str(tmp_path)}
    env["PATH"] = f"{Path(sys.executable).parent}:{os.defpath}"
    command = ["sh", ROOT / "docker/entry.sh", "adapters", "list"]
    assert "alora" in subprocess.run(command, env=env, check=True, capture_output=True, text=True).stdout
