"""Checks that an installed copy has the GPU's tuning tables, and its demo and console against PEFT.

    python -m tests.support.server.installed PATH/TO/loramux FOLDER

A tiny model lies in the hub's cache under the name of the one that the demo downloads. FOLDER keeps it and the
adapters, so only a first run trains.
"""

import contextlib
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect

from loramux.app.cli.demo import MODEL, QUESTION
from loramux.app.cli.demo_data import EDITION, STYLES
from tests.support.models.tiny import load_oracle, make_model, make_tokenizer, oracle_logprobs
from tests.support.paths import ROOT
from tests.support.server.browser import chromium, run, tab
from tests.support.server.serving import ADMIN_KEY, serve, wait_until

COMMIT = "0" * 40
TOKENS = 8
CHAT = [{"role": "user", "content": QUESTION}]


def check_tables(command):
    """A CPU reads none of them, so the demo would not miss them."""
    where = "from loramux.kernels.tuning.tables import FOLDER; print(FOLDER)"
    installed = Path(subprocess.check_output([Path(command).with_name("python"), "-Ic", where], text=True).strip())
    folders = installed, ROOT / "kernels" / "tuning"
    found, expected = ({path.relative_to(each) for path in each.rglob("*.json")} for each in folders)
    assert expected and found == expected, f"{installed} lacks {expected - found}"


def cache_model(hub):
    repository = hub / f"models--{MODEL.replace('/', '--')}"
    (repository / "refs").mkdir(parents=True, exist_ok=True)
    (repository / "refs" / "main").write_text(COMMIT)
    return make_model(repository / "snapshots" / COMMIT)


def check_against_peft(reply, model, adapter):
    prompt = make_tokenizer().apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    best = oracle_logprobs(load_oracle(model, adapter), prompt + reply["output_ids"])[len(prompt) - 1 : -1].max(-1)
    assert reply["output_ids"] == best.indices.tolist()
    assert reply["output_logprobs"] == pytest.approx(best.values.tolist(), abs=1e-3)


def main(command, folder):
    check_tables(command)
    model = cache_model(folder / "hub")
    env = {"PYTHONPATH": "", "HF_HUB_CACHE": str(folder / "hub"), "HF_HUB_OFFLINE": "1", "XDG_CACHE_HOME": str(folder)}
    with contextlib.chdir(folder), serve(model, command=[command, "demo"], env=env, wait=False) as server:
        wait_until(lambda: server.http.get("/ready").is_success, 300, server.log)
        assert [record["id"] for record in server.http.get("/admin/adapters").json()["adapters"]] == sorted(STYLES)
        console = server.wait_for_log(r"The console is at (\S+)\n")[1]
        with chromium() as browser, tab(browser, console, key=ADMIN_KEY) as page:
            expect(page.locator("#adapters .link")).to_have_text(sorted(STYLES))
            columns = run(page, QUESTION, TOKENS)
        for style in None, *STYLES:
            options = {"max_new_tokens": TOKENS, "logprobs": True, "skip_special_tokens": False}
            reply = server.generate(messages=CHAT, adapter_id=style, **options)
            check_against_peft(reply, model, style and folder / "loramux" / f"demo-{EDITION}" / style)
            assert columns[style or "Base model"] == reply["text"]
    assert len(set(columns.values())) == 1 + len(STYLES)
    print(f"The console of {command} showed {columns}, which is what PEFT generates.")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]).resolve())
