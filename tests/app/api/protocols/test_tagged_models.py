"""ID@TAG, and a split's `user`, in every protocol."""

import anthropic
import openai
import pytest

from loramux.app.registry.splits import choose_version
from tests.support.server.routes import CHAT, on_every_route
from tests.support.server.shared import API_KEY, key_of

ID, WEIGHTS = "acme/tagged", {1: 2, 2: 1}
SPLIT = f"{ID}@split"
USERS = {choose_version(ID, WEIGHTS, str(user)): user for user in range(20)}  # one for each version


@pytest.fixture(scope="module", autouse=True)
def tagged(server, world):
    """Versions 1 and 2 are the adapters a and b. The third has a tokenizer of its own."""
    assert [server.add(ID, world.root / name)["version"] for name in ("a", "b", "tokens")] == [1, 2, 3]
    tags = {"prod": 1, "split": WEIGHTS, "words": {1: 1, 3: 1}}
    server.http.put(f"/admin/adapters/{ID}", json={"tags": tags}).raise_for_status()
    yield
    server.http.delete(f"/admin/adapters/{ID}").raise_for_status()


def test_a_tag_generates_what_its_version_does(server):
    assert on_every_route(server, f"{ID}@prod", 3) == on_every_route(server, "a", 3)


@pytest.mark.parametrize("version", WEIGHTS)
def test_a_user_keeps_a_version_in_every_protocol_and_in_a_mix(server, client, version):
    user, name = str(USERS[version]), " ab"[version]
    for options in {"user": user}, {"safety_identifier": user}, {"extra_body": {"user": int(user)}}:
        reply = client.chat.completions.create(model=SPLIT, messages=CHAT, max_tokens=1, **options)
        assert (reply.system_fingerprint, reply.adapter) == (f"{ID}@{version}", {"id": ID, "version": version})
    reply = client.completions.create(model=SPLIT, prompt=["x", "y"], max_tokens=1, user=user)
    assert reply.system_fingerprint == f"{ID}@{version}"
    assert client.embeddings.create(model=SPLIT, input="x", user=user).adapter["version"] == version

    reply = client.responses.create(model=SPLIT, input="x", max_output_tokens=16, user=user)
    assert reply.adapter["version"] == version
    with anthropic.Anthropic(base_url=server.url, api_key=API_KEY, max_retries=0) as other:
        reply = other.messages.create(model=SPLIT, messages=CHAT, max_tokens=1, metadata={"user_id": user})
    assert reply.adapter["version"] == version

    def encoded(**body):
        return server.http.post("/encode", json={"text": "x"} | body).json()["embedding"]

    def scores(**body):
        params = {"temperature": 0, "max_new_tokens": 1}
        reply = server.generate(text="x", sampling_params=params, return_logprob=True, **body)
        return reply["meta_info"]["output_token_logprobs"][0][:2]

    for sglang in encoded, scores:
        assert sglang(lora_path=SPLIT, routing_key=user) == pytest.approx(sglang(lora_path=name), abs=1e-4)

    def mixed(*ids):
        adapters = [{"id": id, "weight": 0.5} for id in ids]
        return server.generate(prompt="x", adapters=adapters, user=user, max_new_tokens=2, temperature=0, logprobs=True)

    reply = mixed(SPLIT, f"{ID}@prod")
    assert [part["version"] for part in reply["adapters"]] == [version, 1]
    assert reply["output_logprobs"] == pytest.approx(mixed(name, "a")["output_logprobs"], abs=1e-4)


def test_a_user_is_counted_with_the_tokenizer_that_will_serve_it(server):
    for user in "abcdefgh":
        reply = server.http.post("/tokenize", json={"model": f"{ID}@words", "prompt": "<|turn|>", "user": user}).json()
        assert (reply["count"] <= 2) == (choose_version(ID, {1: 1, 3: 1}, user) == 3)


def test_tags_are_models(client):
    listed = {model.id: model.root for model in client.models.list() if model.id.startswith(ID)}
    assert listed == {ID: f"{ID}@3"} | {f"{ID}@{tag}": f"{ID}@1" for tag in ("prod", "split", "words")}
    card = client.models.retrieve(f"{ID}@prod")
    assert (card.id, card.root, card.version) == (f"{ID}@prod", f"{ID}@1", 1)
    with pytest.raises(openai.NotFoundError, match="has no tag 'absent'") as caught:
        client.completions.create(model=f"{ID}@absent", prompt="x")
    assert caught.value.code == "model_not_found"


def test_keys(server):
    def status(key, method, path, body=None):
        return server.http.request(method, path, json=body, headers={"Authorization": f"Bearer {key}"}).status_code

    calls = [
        ("POST", "/generate", {"prompt": "x", "max_new_tokens": 1, "adapter_id": f"{ID}@prod"}),
        ("PUT", f"/admin/adapters/{ID}", {"tags": {"prod": 1}}),
        ("GET", f"/admin/adapters/{ID}@prod?format=tar"),
        ("GET", f"/admin/splits?id={ID}"),
    ]
    for key, statuses in (key_of("acme"), [200] * 4), (key_of("globex"), [404] * 4), (API_KEY, [200, 403, 403, 403]):
        assert [status(key, *call) for call in calls] == statuses
