"""One server for the routes' tests, on a model that has two EOS ids and a tokenizer saved in mid-training."""

import json
from functools import cache
from types import SimpleNamespace

import openai
import pytest
import torch
from peft import PeftModel

from tests.support.models.tiny import (
    EOS,
    VOCAB,
    load_oracle,
    make_adapter,
    make_model,
    make_tokenizer,
)
from tests.support.server.collector import collect
from tests.support.server.serving import serve
from tests.support.server.shared import (
    API_KEY,
    INVOCATION,
    KEYS,
    SECOND_EOS,
    key_of,
    make_adapter_with_tokens,
)


@pytest.fixture(scope="session")
def world(tmp_path_factory):
    root = tmp_path_factory.mktemp("api")
    model = make_model(root / "model")
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": [EOS, SECOND_EOS]}))
    trained_with = make_tokenizer().backend_tokenizer
    trained_with.enable_truncation(4)
    trained_with.enable_padding(length=64)
    trained_with.save(str(model / "tokenizer.json"))
    tokenizer = make_tokenizer()
    make_adapter(model, root / "a", seed=1)
    make_adapter(model, root / "b", seed=2, r=3, use_rslora=True)
    invocation = tokenizer.encode(INVOCATION, add_special_tokens=False)
    make_adapter(model, root / "alora", seed=3, alora_invocation_tokens=invocation)
    make_adapter_with_tokens(model, root / "tokens")

    @cache
    def oracle(name=None):
        if name != "tokens":
            return load_oracle(model, name and root / name)
        base = load_oracle(model)
        base.resize_token_embeddings(VOCAB + 3, mean_resizing=False)
        return PeftModel.from_pretrained(base, root / name).eval()

    def greedy(name, ids, count):
        """What transformers generates if nothing stops it."""
        prompt = {"input_ids": torch.tensor([ids]), "attention_mask": torch.ones(1, len(ids), dtype=torch.long)}
        output = oracle(name).generate(**prompt, max_new_tokens=count, do_sample=False, eos_token_id=None)
        return output[0, len(ids) :].tolist()

    return SimpleNamespace(root=root, model=model, tokenizer=tokenizer, oracle=oracle, greedy=greedy)


@pytest.fixture(scope="session")
def collector():
    with collect() as collector:
        yield collector


@pytest.fixture(scope="session")
def server(world, collector):
    adapters = [flag for name in ("a", "b", "alora", "tokens") for flag in ("--adapter", f"{name}={world.root / name}")]
    limits = {"LORAMUX_MAX_BODY_BYTES": "4MiB", "LORAMUX_MAX_QUEUE": "100", "LORAMUX_MAX_RUNNING": "16"}
    tables = (f'[{name}]\nkey = "{key_of(name)}"\n{fields.format(root=world.root)}\n' for name, fields in KEYS.items())
    (world.root / "keys.toml").write_text("".join(tables))
    (world.root / "fallback").mkdir()
    keys = "--api-key", f"{API_KEY}\n", "--keys", world.root / "keys.toml"
    fallback = "--adapter-fallback", world.root / "fallback"
    env = limits | collector.environment | {"HF_HUB_OFFLINE": "1"}
    with serve(world.model, *keys, *fallback, *adapters, env=env) as server:
        yield server


@pytest.fixture(scope="session")
def client(server):
    """The real `openai` package."""
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=API_KEY, max_retries=0) as client:
        yield client
