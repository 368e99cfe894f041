import re
import subprocess
import sys

import pytest
import typer

from loramux.app.cli.foreign_flags import BY_FLAG
from loramux.app.cli.main import app
from tests.support.paths import ROOT

FLAG = r"--[a-z][a-z0-9-]+"
SERVE = typer.main.get_command(app).commands["serve"]
OURS = {name for parameter in SERVE.params for name in parameter.opts}


def test_each_flag_of_the_table_is_answered_as_its_row_says():
    page = (ROOT / "docs/moving.md").read_text()
    rows = [line.strip("|").rpartition("|") for line in page.split("## Flags")[1].split("\n## ")[0].splitlines()]
    table = {flag: ours for theirs, _, ours in rows for flag in re.findall(FLAG, theirs) if flag not in OURS}
    assert table.keys() == BY_FLAG.keys()
    for flag, ours in table.items():
        with pytest.raises(typer.TyperException, match=f"{flag} is not a flag") as refusal:
            SERVE.make_context("serve", ["model", flag, "1"])
        advised = set(re.findall(FLAG, str(refusal.value))) - {flag}
        assert advised <= set(re.findall(FLAG, ours)) <= OURS
        assert advised or "--" not in ours


@pytest.mark.parametrize("command", [["serve", "model"], ["demo"]])
def test_a_whole_command_line_is_answered_at_once(command):
    flags = "--enable-lora", "--max_model_len=4096", "--port", "0", "--tp-size", "2"
    ended = subprocess.run([sys.executable, "-m", "loramux", *command, *flags], capture_output=True, text=True)
    assert ended.returncode == 2
    for advice in "Leave it out", "Use --max-context.", "Use --tensor-parallel.":
        assert advice in ended.stderr
