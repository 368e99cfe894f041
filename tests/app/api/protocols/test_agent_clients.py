"""Agents that need environments of their own, each through a tool loop. On request only:

AGENTS_PYTHON=... LITELLM_PYTHON=... CLAUDE_CODE=... CODEX=... pytest -m clients

Each gets an empty home and environment, with its tracing, telemetry and updates off.
"""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.support.adapters.actors import CUE
from tests.support.server.agents import ANSWER, ANSWER_CUE, FUNCTION, chat_loop, make_agent, registered
from tests.support.server.shared import API_KEY

pytestmark = pytest.mark.clients


def run(command, folder, **variables):
    env = {"HOME": str(folder), "PATH": os.defpath, **variables}
    done = subprocess.run(command, env=env, cwd=folder, input="", capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("name", "function", "loops"), [("agents", FUNCTION | {"strict": False}, 2), ("litellm", FUNCTION, 4)]
)
def test_a_tool_loop_agrees_with_chat(server, client, agent, tmp_path, name, function, loops):
    command = [os.environ[f"{name.upper()}_PYTHON"], Path(__file__).with_name("run_agents.py"), name]
    offline = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True"}
    offline |= {"OPENAI_AGENTS_DISABLE_TRACING": "1", "HF_HUB_OFFLINE": "1"}
    seen = json.loads(run([*command, server.url, API_KEY, agent, json.dumps(function)], tmp_path, **offline))
    expected = [turn[1:] for turn in chat_loop(client, agent, function)]
    assert len(seen) == loops and seen == dict.fromkeys(seen, expected)


def coder(server, world, id, call, awaited):
    """It makes the call until a result has the `awaited` text. Its template shortens the long prompt."""
    template = (
        "{# tools <think> <tool_call> #}{% set ns = namespace(done=false) %}{% for m in messages %}"
        f"{{% if m.role == 'tool' and '{awaited}' in m.content %}}{{% set ns.done = true %}}{{% endif %}}"
        "{{ m.role }}{{ m.content[:40] }}{% for c in m.tool_calls or [] %}{{ (c.function | tojson)[:80] }}{% endfor %}"
        f"{{% endfor %}}{{{{ '{ANSWER_CUE}' if ns.done else '{CUE}' }}}}"
    )
    calling = ["<think>", "Look.", "</think>", "<tool_call>", json.dumps(call), "</tool_call>"]
    folder = make_agent(world, world.root / id, calling, template)
    (folder / "generation_config.json").write_text('{"do_sample": true, "top_k": 1}')
    return registered(server, id, folder)


def test_claude_code_reads_a_file_and_answers(server, world, tmp_path):
    (tmp_path / "note").write_text("drizzle")
    call = {"name": "Read", "arguments": {"file_path": str(tmp_path / "note")}}
    variables = {"ANTHROPIC_BASE_URL": server.url, "ANTHROPIC_API_KEY": API_KEY, "DISABLE_TELEMETRY": "1"}
    variables |= {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}
    with coder(server, world, "reader", call, "drizzle") as id:
        command = [os.environ["CLAUDE_CODE"], "-p", "Rain?", "--model", id, "--max-turns", "3"]
        assert run(command, tmp_path, **variables).strip() == ANSWER


def test_codex_calls_a_tool_of_a_namespace_and_answers(server, world, tmp_path):
    (tmp_path / ".codex").mkdir()
    (tmp_path / ".codex/config.toml").write_text(
        'model_provider = "loramux"\nweb_search = "disabled"\ncheck_for_update_on_startup = false\n'
        "analytics.enabled = false\nfeatures.plugins = false\n"
        f'[model_providers.loramux]\nname = "loramux"\nbase_url = "{server.url}/v1"\nenv_key = "KEY"\n'
    )
    with coder(server, world, "planner", {"name": "goals.get_goal", "arguments": {}}, '"goal"') as id:
        command = [os.environ["CODEX"], "exec", "--skip-git-repo-check", "--model", id, "Rain?"]
        assert run(command, tmp_path, KEY=API_KEY).strip() == ANSWER
