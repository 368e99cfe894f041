"""Adapters' own templates and tokenizers, against what transformers loads from the same folder."""

import io
import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import sentencepiece
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import AutoTokenizer

from tests.support.models.templates import NAMED, assert_each_template_is_used, chat_ids, expected_ids, save_templates
from tests.support.models.tiny import TEMPLATE, make_tokenizer
from tests.support.server.shared import key_of


@pytest.fixture
def folder(world, request):
    return shutil.copytree(world.root / "a", world.root / re.sub(r"\W", "-", request.node.name))


@pytest.fixture
def register(server, folder):
    """Registers the folder as acme/text, and returns the reply."""
    yield lambda: server.http.put("/admin/adapters/acme/text", json={"source": str(folder)})
    server.http.delete("/admin/adapters/acme/text")


@pytest.mark.parametrize("as_files", [True, False], ids=["files", "settings"])
def test_each_named_template_is_used(server, folder, register, as_files):
    save_templates(folder, NAMED, save_jinja_files=as_files)
    assert register().is_success
    assert_each_template_is_used(server, "acme/text", folder)


@pytest.mark.parametrize("tokenizers_too", [False, True])
def test_a_processors_template_is_used(server, folder, register, tokenizers_too):
    if tokenizers_too:
        save_templates(folder, TEMPLATE, save_jinja_files=False)
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": NAMED["rag"]}), "utf-8-sig")
    assert register().is_success
    save_templates(folder, NAMED["rag"])
    assert chat_ids(server, "acme/text") == expected_ids(folder)


def save_bpe(folder):
    """As transformers 4 saved a tokenizer that was not "fast"."""
    pieces = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet(), reverse=True)[:-1], "he"]
    (folder / "vocab.json").write_text(json.dumps({piece: n for n, piece in enumerate(pieces)}))
    (folder / "merges.txt").write_text("#version: 0.2\nh e\n")
    specials = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "GPT2Tokenizer"} | specials))


def save_sentencepiece(folder):
    model, lines = io.BytesIO(), iter(["the cat, hello there", "then he said hello"] * 9)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_writer=model, vocab_size=30, model_type="bpe", minloglevel=2
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer"}))


def save_versioned(folder):
    tokenizer = make_tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizers.Replace("h", "H")
    tokenizer.init_kwargs["fast_tokenizer_files"] = ["tokenizer.4.0.0.json"]
    tokenizer.save_pretrained(folder)
    (folder / "tokenizer.json").rename(folder / "tokenizer.4.0.0.json")


@pytest.mark.parametrize("save", [save_bpe, save_sentencepiece, save_versioned])
def test_a_tokenizer_without_tokenizer_json_is_the_adapters_own(server, world, folder, register, save):
    save(folder)
    assert (reply := register()).is_success, reply.text
    oracle, text = AutoTokenizer.from_pretrained(folder), "hello there"
    ids = oracle.encode(text)
    assert ids != world.tokenizer.encode(text)
    assert server.http.post("/tokenize", json={"model": "acme/text", "prompt": text}).json()["tokens"] == ids
    decoded = server.http.post("/detokenize", json={"model": "acme/text", "tokens": [*ids, 1]}).json()
    assert decoded == {"prompt": oracle.decode([*ids, 1]), "text": oracle.decode([*ids, 1], skip_special_tokens=True)}
    reply = server.generate(adapter_id="acme/text", prompt=text, max_new_tokens=4, ignore_eos=True)
    assert reply["output_ids"] == world.greedy("a", ids, 4)


def test_half_of_a_vocabulary_is_refused(folder, register):
    save_bpe(folder)
    (folder / "merges.txt").unlink()
    assert "vocab.json needs merges.txt" in register().json()["detail"]


@pytest.mark.parametrize(
    ("name", "content", "named"),
    [
        ("chat_template.jinja", "", "chat_template.jinja is empty"),
        ("additional_chat_templates/tool_use.jinja", "\ufeff\r\n", "tool_use.jinja is empty"),
        ("chat_template.jinja", "\n{% for m in messages %}", "error on line 2"),
    ],
)
def test_a_template_that_could_serve_no_chat_is_refused(folder, register, name, content, named):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text(content)
    assert (reply := register()).status_code == 422 and named in reply.json()["detail"]


def save_with(folder, **steps):
    tokenizer = make_tokenizer()
    tokenizer.save_pretrained(folder)
    pipeline = Tokenizer.from_file(str(folder / "tokenizer.json"))
    for name, step in steps.items():
        setattr(pipeline, name, step)
    pipeline.save(str(folder / "tokenizer.json"))


SLOW_ON_Z = normalizers.Sequence(
    [normalizers.Replace("z", "z" * 6), *[normalizers.Replace(Regex("(z|z)+(?<!z)"), "")] * 2000]
)


@pytest.mark.soak
def test_a_slow_tokenizer_is_stopped_and_holds_up_no_other_key(server, folder, register):
    save_with(folder, normalizer=SLOW_ON_Z)
    assert register().is_success

    def post(path, key="acme", **body):
        return server.http.post(path, json=body, headers={"Authorization": f"Bearer {key_of(key)}"})

    def count(key):
        return post("/tokenize", key, model="acme/text", prompt="abc").json()["count"]

    assert count("acme") == count("acme-app") == 4
    slow = [
        ("/generate", {"adapter_id": "acme/text", "prompt": "zzz"}),
        ("/v1/chat/completions", {"model": "acme/text", "messages": [{"role": "user", "content": "zzz"}]}),
        ("/v1/embeddings", {"model": "acme/text", "input": "zzz", "truncate_prompt_tokens": 9}),
    ]
    with ThreadPoolExecutor() as clients:
        replies = [clients.submit(post, path, **body) for path, body in slow]
        for _ in range(20):
            assert server.http.get("/health").is_success and count("acme-app") == 4
        assert not all(reply.done() for reply in replies)
        assert all("tokenizer_too_costly" in reply.result().text for reply in replies)
    assert count("acme") == 4
    forced = server.generate(adapter_id="acme/text", prompt="a", regex="zzz[ab]", max_new_tokens=9)
    assert forced["text"] in ("zzza", "zzzb")
    schema = {"type": "object", "properties": {"zzz": {"enum": [1, 2]}}, "required": ["zzz"]}
    schema |= {"additionalProperties": False}
    forced = server.generate(adapter_id="acme/text", prompt="a", json_schema=schema, max_new_tokens=250)
    assert json.loads(forced["text"]) in ({"zzz": 1}, {"zzz": 2})


@pytest.mark.parametrize(
    ("steps", "named"),
    [
        ({"decoder": decoders.Replace(Regex("(z+)+y"), "")}, "Replace step"),
        ({"decoder": decoders.Replace("z", "zz")}, "Replace step"),
        ({"decoder": decoders.Sequence([decoders.Fuse()] * 9)}, "9 steps"),
        ({"model": models.BPE({"<s>": 0, "</s>": 1, "z" * 257: 2}, [])}, "257 characters"),
    ],
)
def test_a_tokenizer_that_could_be_slow_to_decode_is_refused(folder, register, steps, named):
    save_with(folder, **steps)
    assert (reply := register()).status_code == 422 and named in reply.json()["detail"]


def test_a_tokenizer_that_fills_memory_as_it_loads_is_refused(folder, register):
    save_with(folder, normalizer=normalizers.Sequence([normalizers.Replace("z", "z" * 20_000)] * 3))
    saved = json.loads((folder / "tokenizer.json").read_text())
    saved["added_tokens"].append(saved["added_tokens"][0] | {"id": 258, "content": "zz", "normalized": True})
    (folder / "tokenizer.json").write_text(json.dumps(saved))
    assert (reply := register()).status_code == 422 and "2 GiB to load" in reply.json()["detail"]
