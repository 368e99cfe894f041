import pytest
import typer
from typer import rich_utils
from typer.testing import CliRunner

from loramux.app.cli.main import app


def commands(command, path=()):
    yield pytest.param(path, command, id=" ".join(("loramux", *path)))
    for name, child in getattr(command, "commands", {}).items():
        yield from commands(child, (*path, name))


@pytest.mark.parametrize(("path", "command"), list(commands(typer.main.get_command(app))))
def test_help_shows_every_text_whole(monkeypatch, path, command):
    monkeypatch.setattr(rich_utils, "MAX_WIDTH", 1000)  # so that no cell wraps
    monkeypatch.setattr(rich_utils, "FORCE_TERMINAL", False)
    result = CliRunner().invoke(app, [*path, "--help"], catch_exceptions=False)
    shown = " ".join(result.output.split())
    texts = [" ".join(each.help.replace("`", "").split()) for each in (command, *command.params) if each.help]
    assert result.exit_code == 0 and command.help
    assert [text for text in texts if text not in shown] == []
