"""Clients that need environments of their own. On request only:

LORAX_PYTHON=... GUIDELLM_PYTHON=... LITELLM_PYTHON=... LANGCHAIN_PYTHON=... pytest -m clients
"""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.support.server.shared import API_KEY

pytestmark = pytest.mark.clients


def test_lorax_client(server, world):
    command = [os.environ["LORAX_PYTHON"], Path(__file__).with_name("run_lorax.py"), server.url, API_KEY]
    seen = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    ids = world.tokenizer.encode("Hello")
    expected, details = world.greedy("a", ids, 12), seen["whole"]["details"]
    text = world.tokenizer.decode(expected, skip_special_tokens=True)
    assert [token["id"] for token in details["prefill"] + details["tokens"]] == ids + expected
    assert [token["alternative_tokens"][0]["id"] for token in details["tokens"]] == expected
    assert (seen["whole"]["generated_text"], details["prompt_tokens"]) == (text, len(ids))
    assert "".join(event["token"]["text"] for event in seen["events"]) == seen["events"][-1]["generated_text"] == text
    assert seen["async"] == [text, text]
    assert (seen["others"], json.loads(seen["json"]), len(seen["embedding"])) == (2, {"ok": 1}, 64)
    assert [name for name, _ in seen["errors"]] == [
        "NotFoundError",
        "ValidationError",
        "UnknownError",
        "ValidationError",
    ]
    for (_, message), named in zip(seen["errors"], ("nobody", "max_new_tokens", "key", "merged_adapters"), strict=True):
        assert named in message


@pytest.mark.parametrize(
    ("name", "exception", "calls"),
    [("litellm", "ContextWindowExceededError", 24), ("langchain", "ContextOverflowError", 6)],
)
def test_a_context_overflow_raises_the_clients_own_exception(server, name, exception, calls):
    script = Path(__file__).with_name("run_overflow.py")
    offline = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LANGSMITH_TRACING": "false", "HF_HUB_OFFLINE": "1"}
    command = [os.environ[f"{name.upper()}_PYTHON"], script, name, server.url, API_KEY]
    seen = json.loads(subprocess.run(command, env=os.environ | offline, stdout=subprocess.PIPE, check=True).stdout)
    assert [exception if exception in kinds else kinds for kinds in seen] == [exception] * calls


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/completions"])
def test_guidellm_completes_a_run(server, world, tmp_path, route):
    options = {
        "backend": f"kind=openai_http,target={server.url},model=a,api_key={API_KEY},request_format={route}",
        "tokenizer": f"kind=huggingface_auto,model={world.root / 'tokenizer'}",
        "data": "kind=synthetic_text,prompt_tokens=32,output_tokens=8",
        "profile": "kind=concurrent,streams=2",
        "constraint": "kind=max_requests,count=10",
        "output": f"kind=json,path={tmp_path / 'report.json'}",
    }
    world.tokenizer.save_pretrained(world.root / "tokenizer")
    command = [Path(os.environ["GUIDELLM_PYTHON"]).with_name("guidellm"), "run", "--disable-progress"]
    command += [f"--{name}={value}" for name, value in options.items()]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"HF_HUB_OFFLINE": "1"}, check=True)
    (benchmark,) = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    totals = benchmark["metrics"]["request_totals"]
    assert (totals["successful"], totals["errored"]) == (10, 0)
    assert benchmark["metrics"]["output_token_count"]["successful"]["mean"] == 8
