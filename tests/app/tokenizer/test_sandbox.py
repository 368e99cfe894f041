import json

import psutil
import pytest

from loramux.app.tokenizer import sandbox, templates
from loramux.app.tokenizer.group import TokenizerGroup
from tests.support.server.serving import wait_until


def test_an_idle_process_ends_and_the_next_job_starts_another(monkeypatch):
    def running():
        return set(psutil.Process().children()) - others

    monkeypatch.setattr(sandbox, "IDLE_SECONDS", 0.2)
    box, others = sandbox.Sandbox(), set(psutil.Process().children())
    for _ in range(2):
        with box.lock:
            with pytest.raises(ValueError, match="line 1"):
                box.call(templates.LIMITS, templates.check_syntax, {"default": "{% if %}"})
            assert len(running()) == 1
        wait_until(lambda: not running())


def test_settings_with_an_empty_special_token_come_back_from_the_process(model_folder):
    settings = json.loads((model_folder / "tokenizer_config.json").read_text()) | {"pad_token": ""}
    group = TokenizerGroup(model_folder, None)
    own = group.load({"tokenizer_config.json": json.dumps(settings).encode()}, sandbox.Sandbox())
    assert own.special_ids == group.base.special_ids
