"""One server for the routes' tests, on a model that has two EOS ids and a tokenizer saved in mid-training."""

import json
from functools import cache
from types import SimpleNamespace

import openai
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model

from tests.serving import serve
from tests.tiny import EOS, PROJECTIONS, VOCAB, load_oracle, make_adapter, make_model, make_tokenizer, perturb

API_KEY = "test-api-key"
KEYS = {
    "acme": 'role = "admin"\nprefixes = ["acme/"]\nroots = ["{root}/fallback/acme", "hf://acme"]',
    "acme-app": 'prefixes = ["acme/"]\ntenant = "acme"',
    "globex": 'role = "admin"\nprefixes = ["shared-", "globex/"]',
    "prometheus": 'role = "metrics"',
    "one-request": 'role = "admin"\nprefixes = []\nrequests_per_minute = 1',
    "one-token": "prefixes = []\ntokens_per_minute = 1",
    "two-sequences": "prefixes = []\nmax_sequences = 2",
}
SECOND_EOS = 40
INVOCATION = "<go>"
OWN_TEMPLATE = "{% for m in messages %}<|turn|>{{ m.content }}{% endfor %}<|turn|>"


def key_of(name):
    return f"the-key-of-{name}"


def make_adapter_with_tokens(model_folder, folder):
    """Adds <|turn|>, <|end|> (its EOS) and the word purr, and has a template of its own."""
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["<|turn|>"])
    tokenizer.add_special_tokens({"eos_token": "<|end|>"})
    tokenizer.add_tokens(["purr"])
    tokenizer.chat_template = OWN_TEMPLATE
    model = load_oracle(model_folder)
    model.resize_token_embeddings(VOCAB + 3, mean_resizing=False)
    config = LoraConfig(target_modules=PROJECTIONS, modules_to_save=["embed_tokens", "lm_head"], task_type="CAUSAL_LM")
    model = get_peft_model(model, config)
    perturb(model, 5)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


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
def server(world):
    adapters = [flag for name in ("a", "b", "alora", "tokens") for flag in ("--adapter", f"{name}={world.root / name}")]
    limits = {"LORAMUX_MAX_BODY_BYTES": "4MiB", "LORAMUX_MAX_QUEUE": "100", "LORAMUX_MAX_RUNNING": "16"}
    tables = (f'[{name}]\nkey = "{key_of(name)}"\n{fields.format(root=world.root)}\n' for name, fields in KEYS.items())
    (world.root / "keys.toml").write_text("".join(tables))
    (world.root / "fallback").mkdir()
    keys = "--api-key", f"{API_KEY}\n", "--keys", world.root / "keys.toml"
    fallback = "--adapter-fallback", world.root / "fallback"
    with serve(world.model, *keys, *fallback, *adapters, env=limits | {"HF_HUB_OFFLINE": "1"}) as server:
        yield server


@pytest.fixture(scope="session")
def client(server):
    """The real `openai` package."""
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=API_KEY, max_retries=0) as client:
        yield client
