"""/tokenize and /detokenize."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.models.tiny import BOS, VOCAB
from tests.support.server.shared import key_of


def post(server, path, **body):
    reply = server.http.post(path, json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def test_a_text_comes_back_from_its_ids(server, world):
    ids = world.tokenizer.encode("a é")
    reply = post(server, "/tokenize", prompt="a é", return_token_strs=True)
    assert reply == {"count": 5, "max_model_len": 512, "tokens": ids, "token_strs": ["<s>", "a", "Ġ", "Ã", "©"]}
    assert post(server, "/detokenize", tokens=ids) == {"prompt": "<s>a é", "text": "a é"}
    assert post(server, "/detokenize", tokens=[]) == {"prompt": "", "text": ""}
    reply = post(server, "/v1/tokenize", prompt=["a é", ""], add_special_tokens=False)
    assert (reply["count"], reply["tokens"]) == ([4, 0], [ids[1:], []])
    assert post(server, "/v1/detokenize", tokens=[ids, [BOS]], skip_special_tokens=False)["text"] == ["<s>a é", "<s>"]


COSTLY = """{% set asked = messages[0].content %}
{% if asked == 'loop' %}{% for _ in range(99999) %}{% for _ in range(99999) %}{% endfor %}{% endfor %}
{% elif asked == 'fill' %}{{ (asked * 10**9) | length }}
{% elif asked == 'write' %}{{ asked * 10**7 }}
{% elif asked == 'hi' %}{{ bos_token }}{% else %}{{ raise_exception('Say hi') }}{% endif %}"""


@pytest.mark.soak
def test_an_adapters_template_is_held_to_limits(server, world):
    folder = shutil.copytree(world.root / "a", world.root / "costly")
    (folder / "chat_template.jinja").write_text(COSTLY)
    server.add("acme/costly", folder)

    def ask(content, key="acme"):
        body = {"model": "acme/costly", "messages": [{"role": "user", "content": content}]}
        reply = server.http.post("/tokenize", json=body, headers={"Authorization": f"Bearer {key_of(key)}"}).json()
        return reply.get("tokens") or reply["error"]["code"]

    with ThreadPoolExecutor() as clients:
        costly = clients.map(ask, ["loop", "fill", "write"])
        assert ask("hi", "acme-app") == [BOS]
        assert list(costly) == ["template_too_costly"] * 3
    assert (ask("hi"), ask("bye")) == ([BOS], "invalid_messages")
    server.http.delete("/admin/adapters/acme/costly")


def test_a_chat_gets_the_ids_that_its_adapter_would_run(server):
    chat = {"model": "tokens", "messages": [{"role": "user", "content": "Hi"}]}
    ids = post(server, "/tokenize", **chat)["tokens"]
    assert ids == post(server, "/v1/chat/completions", **chat, max_tokens=1, return_token_ids=True)["prompt_token_ids"]
    assert post(server, "/detokenize", model="tokens", tokens=ids)["text"] == "<|turn|>Hi<|turn|>"


def test_tgi_gets_each_tokens_place(server):
    placed = post(server, "/tokenize", inputs="é<|turn|>", parameters={"adapter_id": "tokens"})
    assert [(token["start"], token["stop"]) for token in placed] == [(0, 0), (0, 1), (0, 1), (1, 9)]
    assert (placed[-1]["id"], placed[-1]["text"]) == (VOCAB, "<|turn|>")


def test_a_text_past_the_context_is_still_counted(server):
    assert post(server, "/tokenize", prompt="x" * 2047)["count"] == 2048


@pytest.mark.parametrize(
    ("path", "body", "status", "named"),
    [
        ("/tokenize", {}, 400, "exactly one"),
        ("/tokenize", {"prompt": "x", "model": "nobody"}, 404, "nobody"),
        ("/tokenize", {"prompt": "x" * 3_000_000}, 400, "2,048"),
        ("/tokenize", {"inputs": "x" * 3_000_000}, 422, "2,048"),
        ("/detokenize", {"tokens": [999]}, 400, "999"),
        ("/detokenize", {"tokens": [[-1]]}, 400, "-1"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_refusal_names_its_cause(server, path, body, status, named):
    reply = server.http.post(path, json=body)
    error = reply.json()["error"]
    assert (reply.status_code, named in (error if "inputs" in body else error["message"])) == (status, True)
