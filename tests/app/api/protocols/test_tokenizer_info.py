"""GET /tokenizer_info, and lm-eval with the remote tokenizer that reads it: LM_EVAL_PYTHON=... pytest -m clients"""

import json
import os
import subprocess

import pytest

from tests.support.engine.constraints import TOKENIZER
from tests.support.models.tiny import EOS, TEMPLATE, oracle_logprobs
from tests.support.server.shared import API_KEY, OWN_TEMPLATE, key_of

QUESTIONS = [
    {"question": "The sky is", "choices": ["blue", "a café", "green and wide"], "answer": 0},
    {"question": "Two and two make", "choices": ["5", "four"], "answer": 1},
]
TASKS = {
    "choose": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "answer"},
    "perplex": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "{{question}}"},
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "{{answer}}",
        "generation_kwargs": {"until": ["never"], "max_gen_toks": 4, "do_sample": False},
    },
}


def test_it_gives_the_special_tokens_and_the_template_of_the_model_that_is_named(server):
    assert server.http.get("/tokenizer_info").json() == {
        "bos_token": "<s>",
        "eos_token": "</s>",
        "pad_token": "[PAD]",
        "unk_token": None,
        "chat_template": TEMPLATE,
        "model_max_length": 512,
        "truncation_side": "right",
    }
    own = server.http.get("/tokenizer_info?model=tokens").json()
    assert (own["eos_token"], own["chat_template"]) == ("<|end|>", OWN_TEMPLATE)
    assert server.http.get("/tokenizer_info?model=nobody").status_code == 404
    tenant = {"Authorization": f"Bearer {key_of('acme-app')}"}
    assert server.http.get("/tokenizer_info?model=tokens", headers=tenant).status_code == 404


@pytest.mark.clients
def test_lm_eval_gets_the_loglikelihoods_of_peft(server, world, tmp_path):
    (tmp_path / "questions.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(tmp_path / "questions.jsonl")}}}
    for name, task in TASKS.items():
        shared = {"task": name, "test_split": "test", "doc_to_text": "{{question}}"}
        (tmp_path / f"{name}.yaml").write_text(json.dumps(data | shared | task))
    arguments = f"model=a,base_url={server.url}/v1/completions,tokenizer_backend=remote,auth_token={API_KEY}"
    command = [os.environ["LM_EVAL_PYTHON"], "-m", "lm_eval", "--model", "local-completions", "--model_args", arguments]
    command += ["--include_path", tmp_path, "--tasks", ",".join(TASKS), "--batch_size", "2"]
    command += ["--log_samples", "--output_path", tmp_path / "out"]
    offline = dict.fromkeys(("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"), "1")
    own = {"HF_HOME": str(tmp_path / "hf"), "OPENAI_API_KEY": API_KEY, "PYTHONPATH": "", "NO_PROXY": "127.0.0.1"}
    subprocess.run(command, cwd=tmp_path, env=os.environ | offline | own, check=True)

    def samples(task):
        [file] = (tmp_path / "out").rglob(f"samples_{task}_*.jsonl")
        found = sorted(map(json.loads, file.read_text().splitlines()), key=lambda sample: sample["doc_id"])
        return zip(QUESTIONS, (sample["filtered_resps"] for sample in found), strict=True)

    def ids_of(text):
        return TOKENIZER.encode(text, add_special_tokens=False)

    def loglikelihood(context, ids):
        rows = oracle_logprobs(world.oracle("a"), context + ids)[len(context) - 1 : -1]
        return pytest.approx(rows[range(len(ids)), ids].sum().item(), abs=1e-3)

    for asked, replies in samples("choose"):
        expected = [loglikelihood(ids_of(asked["question"]), ids_of(f" {each}")) for each in asked["choices"]]
        assert [float(logprob) for logprob, _ in replies] == expected
    for asked, [logprob] in samples("perplex"):
        assert float(logprob) == loglikelihood([EOS], ids_of(asked["question"]))
    for asked, [text] in samples("write"):
        assert text == TOKENIZER.decode(world.greedy("a", ids_of(asked["question"]), 4), skip_special_tokens=True)
