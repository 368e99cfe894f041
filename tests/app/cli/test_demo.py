"""The demo's training and its show, on the routes' tiny model in place of the one that it downloads."""

import asyncio
import json
import shlex
import shutil

from loramux.app.cli import demo_training
from loramux.app.cli.demo import show_answers
from loramux.app.cli.demo_data import STYLES
from tests.support.server.serving import ADMIN_KEY
from tests.support.server.verifying import verdict_of


def test_it_trains_and_prints_commands_that_work(server, world, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(demo_training, "STEPS", 3)
    for style in STYLES:
        demo_training.train(world.model, style, tmp_path / style)
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted(STYLES)
    for style in STYLES:
        server.add(style, shutil.move(tmp_path / style, world.root))
    asyncio.run(show_answers(server.url, ADMIN_KEY))
    commands = [shlex.split(line) for line in capsys.readouterr().out.splitlines() if line.startswith("curl")]
    for style, (_, _, header, url, _, body) in zip(STYLES, commands[:-1], strict=True):
        assert (header, url) == (f"Authorization: Bearer {ADMIN_KEY}", f"{server.url}/generate")
        assert server.generate(**json.loads(body))["adapter"] == {"id": style, "version": 1}
        assert verdict_of(server, style, "--base", world.model, "--adapter", world.root / style)["passed"]
        server.http.delete(f"/admin/adapters/{style}").raise_for_status()
    asyncio.run(show_answers(server.url, ADMIN_KEY))  # as the next run does, after they were deleted
    assert "Still serving" in capsys.readouterr().out
