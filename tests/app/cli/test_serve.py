import inspect

import msgspec
import pytest
import typer
from msgspec import NODEFAULT
from msgspec.structs import fields

from loramux.app.cli.main import app
from loramux.app.cli.serve import serve
from loramux.app.common.messages import EngineSettings
from loramux.app.common.settings import Settings
from tests.support.paths import ROOT

FLAGS = {name: flag.default for name, flag in inspect.signature(serve).parameters.items() if name != "context"}


def test_every_setting_has_a_flag_with_its_default():
    derived = {"engine", "model_folder", "adapters", "adapter_roots", "cors_origins", "device", "dtype", "sharers"}
    derived |= {"scalable"}
    for field in (*fields(Settings), *fields(EngineSettings)):
        if field.name not in derived:
            assert field.default is NODEFAULT or FLAGS[field.name] in (None, field.default), field.name


@pytest.mark.parametrize("text", ["17", "-1", "many", "1.5"])
def test_speculate_takes_only_auto_or_a_small_number(text):
    command = typer.main.get_command(app).commands["serve"]
    assert command.make_context("serve", ["model", "--speculate", "auto"]).params["speculate"] == "auto"
    with pytest.raises(typer.BadParameter, match="neither auto nor a number from 0 to 16"):
        command.make_context("serve", ["model", f"--speculate={text}"])


def test_every_flag_is_documented():
    page = (ROOT / "docs/deploy.md").read_text()
    assert [name for name in FLAGS if name != "model" and f"`--{name.replace('_', '-')}" not in page] == []


@pytest.mark.parametrize("name", ["sweep_after", "client_timeout", "drain_timeout", "max_queue_wait", "engine_timeout"])
def test_any_seconds_that_are_taken_can_travel_to_other_processes(name):
    def parse(text):
        command = typer.main.get_command(app).commands["serve"]
        return command.make_context("serve", ["model", f"--{name.replace('_', '-')}", text]).params[name]

    assert parse("2.5") == 2.5
    assert msgspec.json.decode(msgspec.json.encode(parse("inf")), type=float) > 1e8
    with pytest.raises(typer.BadParameter):
        parse("nan")
