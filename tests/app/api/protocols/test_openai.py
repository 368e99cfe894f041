"""OpenAI's chat, completions and models, through the real `openai` package."""

import json
import random

import openai
import pytest
from pydantic import BaseModel

from tests.support.models.tiny import EOS, oracle_logprobs
from tests.support.server.serving import wait_until

MESSAGES = [{"role": "user", "content": "Hello"}]
GREEDY = {"temperature": 0, "max_tokens": 20}
FULL = {"ignore_eos": True, "return_token_ids": True}


def chat_ids(world, messages):
    return world.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def decode(world, ids):
    return world.tokenizer.decode(ids, skip_special_tokens=True)


@pytest.fixture(scope="module")
def base(server):
    return server.http.get("/status").json()["model"]


@pytest.mark.parametrize(("model", "name"), [("{}", None), ("a", "a"), ("{}:b", "b"), ("a@1", "a"), ("tgi", None)])
def test_a_chat_runs_the_model_that_it_names(client, world, base, model, name):
    reply = client.chat.completions.create(model=model.format(base), messages=MESSAGES, **GREEDY, extra_body=FULL)
    ids, (choice,) = chat_ids(world, MESSAGES), reply.choices
    expected = world.greedy(name, ids, 20)
    assert (reply.prompt_token_ids, choice.token_ids, choice.finish_reason) == (ids, expected, "length")
    assert (choice.message.role, choice.message.content) == ("assistant", decode(world, expected))
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (len(ids), len(ids) + 20)
    assert reply.adapter == (name and {"id": name, "version": 1})
    assert reply.system_fingerprint == (f"{name}@1" if name else base)


def test_an_adapter_with_a_placeholders_name_is_not_passed_over(client, server, world):
    server.add("dummy", world.root / "a")
    assert client.completions.create(model="dummy", prompt="x", max_tokens=1).adapter["id"] == "dummy"
    server.http.delete("/admin/adapters/dummy")


def test_messages_of_every_shape_reach_the_template_as_text(client, world):
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    sent = [
        {"role": "developer", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
        {"role": "assistant", "content": None, "tool_calls": [call], "refusal": None},
        {"role": "tool", "content": None, "tool_call_id": "c"},
    ]
    reply = client.chat.completions.create(model="a", messages=sent, max_completion_tokens=1, extra_body=FULL)
    called = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'  # this template has no place for calls
    assert decode(world, reply.prompt_token_ids) == f"[system]a\nb\n[assistant]{called}\n[tool]\n[assistant]"


def test_a_final_message_is_continued_and_echoed(client, world):
    messages = [*MESSAGES, {"role": "assistant", "content": "Well"}]
    extra = FULL | {"continue_final_message": True, "echo": True}
    reply = client.chat.completions.create(model="a", messages=messages, **GREEDY, extra_body=extra)
    assert decode(world, reply.prompt_token_ids).endswith("[assistant]Well")
    assert reply.choices[0].message.content == "Well" + decode(world, reply.choices[0].token_ids)


@pytest.mark.parametrize("seed", range(4))
def test_a_streamed_chat_adds_up_to_the_whole(client, seed):
    rng = random.Random(seed)
    stop = rng.sample([chr(code) for code in range(33, 127)], 6)
    extra = {"return_token_ids": True, "include_stop_str_in_output": bool(seed % 2)}
    request = {"model": "a", "messages": MESSAGES, "n": 2, "seed": seed, "max_tokens": 40, "stop": stop}
    request |= {"logprobs": True, "top_logprobs": 2, "extra_body": extra}
    whole = client.chat.completions.create(**request)
    *chunks, last = client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
    assert whole.choices[0].token_ids != whole.choices[1].token_ids  # it samples unless told otherwise
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert whole.usage.completion_tokens == sum(len(choice.token_ids) for choice in whole.choices)
    for choice in whole.choices:
        opening, *parts = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert "".join(part.delta.content or "" for part in parts) == choice.message.content
        assert [id for part in parts for id in part.token_ids] == choice.token_ids
        assert [e.bytes for part in parts for e in part.logprobs.content] == [e.bytes for e in choice.logprobs.content]
        assert (opening, opening.delta.role) == (chunks[choice.index].choices[0], "assistant")
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
        if isinstance(choice.stop_reason, str):
            assert choice.message.content.endswith(choice.stop_reason) == bool(seed % 2)


@pytest.mark.parametrize("seed", range(3))
def test_streamed_completions_add_up_to_the_whole(client, seed):
    request = {"model": "b", "prompt": ["Hé", "x"], "n": 2, "seed": seed, "echo": True, "logprobs": 1, "stop": "e"}
    whole, chunks = client.completions.create(**request), list(client.completions.create(**request, stream=True))
    assert whole.usage.prompt_tokens == 6
    for choice in whole.choices:
        parts = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert choice.text.startswith(request["prompt"][choice.index // 2])
        assert [at for part in parts for at in part.logprobs.text_offset] == choice.logprobs.text_offset


def test_a_chats_logprobs_are_pefts_and_their_bytes_spell_the_text(client, world):
    reply = client.chat.completions.create(
        model="b", messages=MESSAGES, **GREEDY, logprobs=True, top_logprobs=3, extra_body=FULL
    )
    (choice,), prompt = reply.choices, reply.prompt_token_ids
    table = oracle_logprobs(world.oracle("b"), prompt + choice.token_ids)[len(prompt) - 1 : -1]
    for entry, row in zip(choice.logprobs.content, table, strict=True):
        assert [top.logprob for top in entry.top_logprobs] == pytest.approx(row.topk(3).values.tolist(), abs=1e-3)
        assert (entry.token, entry.logprob) == (entry.top_logprobs[0].token, entry.top_logprobs[0].logprob)
    spelt = bytes(byte for entry in choice.logprobs.content for byte in entry.bytes)
    assert spelt.decode(errors="replace") == world.tokenizer.decode(choice.token_ids)


def test_echo_scores_a_prompt_of_ids(client, world):
    ids = world.tokenizer.encode("a é!")
    extra = {"prompt_logprobs": 1}
    (choice,) = client.completions.create(
        model="a", prompt=ids, max_tokens=0, echo=True, logprobs=1, extra_body=extra
    ).choices
    table = oracle_logprobs(world.oracle("a"), ids)
    expected = [pytest.approx(table[n, id].item(), abs=1e-3) for n, id in enumerate(ids[1:])]
    assert (choice.text, choice.logprobs.token_logprobs) == ("a é!", [None, *expected])
    assert choice.logprobs.tokens == ["<s>", "a", " ", "bytes:\\xc3", "bytes:\\xa9", "!"]
    assert choice.logprobs.text_offset == [0, 0, 1, 2, 2, 3]
    assert [row[str(id)]["logprob"] for row, id in zip(choice.prompt_logprobs[1:], ids[1:], strict=True)] == expected


def test_completions_default_to_16_tokens_and_stop_at_eos(client, world):
    (choice,) = client.completions.create(model="a", prompt=[[5, 6]], temperature=0, extra_body=FULL).choices
    assert choice.token_ids == world.greedy("a", [5, 6], 16)
    (choice,) = client.completions.create(model="a", prompt="x", logit_bias={str(EOS): 100}).choices
    assert (choice.text, choice.finish_reason, choice.stop_reason) == ("", "stop", None)


@pytest.mark.parametrize(
    ("extra", "kept"),
    [
        ({"truncate_prompt_tokens": 3}, "<s>yz"),
        ({"truncate_prompt_tokens": 3, "truncation_side": "right"}, "<s>ab"),
        ({"truncate_prompt_tokens": 3, "add_special_tokens": False}, "-yz"),
        ({"truncate_prompt_tokens": -1}, "<s>" + "-" * 508 + "yz"),
    ],
    ids=["left", "right", "bare", "to fit"],
)
def test_a_prompt_is_cut_on_request(client, world, extra, kept):
    reply = client.completions.create(model="a", prompt=f"ab{'-' * 99_999}yz", max_tokens=1, extra_body=FULL | extra)
    assert world.tokenizer.decode(reply.choices[0].prompt_token_ids) == kept


def test_only_the_same_salt_finds_a_cached_prefix(client):
    def cached(salt):
        reply = client.completions.create(model="a", prompt=[9] * 40, max_tokens=1, extra_body={"cache_salt": salt})
        return reply.usage.prompt_tokens_details.cached_tokens

    assert [cached("one"), cached("one"), cached("two")] == [0, 32, 0]


class Verdict(BaseModel):
    guilty: bool


def test_a_response_format_is_kept_to(client):
    for choice in client.chat.completions.parse(
        model="a", messages=MESSAGES, response_format=Verdict, n=3, seed=0
    ).choices:
        assert isinstance(choice.message.parsed, Verdict)
    schema = Verdict.model_json_schema() | {"additionalProperties": False}
    text = client.completions.create(model="a", prompt="x", max_tokens=200, extra_body={"guided_json": schema})
    assert set(json.loads(text.choices[0].text)) == {"guilty"}


@pytest.mark.parametrize(
    "extra", [{"structured_outputs": {"choice": ["a/b.", "(c)"]}}, {"guided_regex": r"a/b\.|\(c\)"}], ids=str
)
def test_a_choice_or_a_regex_is_kept_to(client, extra):
    chat = client.chat.completions.create(model="a", messages=MESSAGES, n=4, extra_body=extra)
    text = client.completions.create(model="a", prompt="x", n=4, extra_body=extra)
    assert {c.message.content for c in chat.choices} | {c.text for c in text.choices} <= {"a/b.", "(c)"}


def test_models_are_the_base_and_then_its_adapters(client, base):
    first, *adapters = client.models.list()
    assert (first.id, first.parent, first.max_model_len) == (base, None, 512)
    assert {"a", "b"} <= {model.id for model in adapters}
    assert {model.parent for model in adapters} == {base}
    assert (client.models.retrieve("a").root, client.models.retrieve(base).id) == ("a@1", base)
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("acme/nobody")


TOOLS = [{"type": "function", "function": {"name": "f"}}]
IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]


@pytest.mark.parametrize(
    ("body", "status", "code", "named"),
    [
        ({"model": "nobody"}, 404, "model_not_found", "nobody"),
        ({"model": "nobody", "stream": True}, 404, "model_not_found", "/v1/models"),
        ({"model": "a@9"}, 404, "model_not_found", "9"),
        ({"max_tokens": 600}, 400, "context_length_exceeded", "`max_tokens`"),
        ({"temperature": -1}, 400, "invalid_request", "temperature"),
        ({"adapter_id": "b"}, 400, "invalid_request", "adapter_id"),
        ({"lora_path": "b"}, 400, "invalid_request", "different adapters"),
        ({"top_logprobs": 2}, 400, "invalid_request", "`logprobs`"),
        ({"messages": IMAGE}, 400, "images_not_supported", "only text"),
        ({"use_beam_search": True}, 400, "not_supported", "use_beam_search"),
        ({"web_search_options": {}}, 400, "invalid_request", "web_search_options"),
        ({"chat_template": "{{ 1 }}"}, 400, "not_supported", "chat_template"),
        ({"reasoning_effort": "high"}, 400, "not_supported", "reasoning"),
        ({"regex": "a", "response_format": {"type": "json_object"}}, 400, "invalid_request", "Give one"),
        ({"guided_json": {"not": {}}}, 400, "invalid_grammar", "JSON schema"),
        ({"tools": [{"function": {"name": 1}}]}, 400, "invalid_request", "$.tools[0].function.name"),
        ({"tools": TOOLS * 2}, 400, "invalid_request", "two named"),
        ({"tool_choice": "required"}, 400, "invalid_request", "no `tools`"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "g"}}}, 400, "invalid_request", "'g'"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_errors_are_the_clients_own(client, body, status, code, named):
    with pytest.raises({400: openai.BadRequestError, 404: openai.NotFoundError}[status]) as raised:
        client.chat.completions.create(model="a", messages=MESSAGES, extra_body=body)
    assert (raised.value.code, raised.value.type) == (code, "invalid_request_error")
    assert named in raised.value.body["message"]


def test_a_wrong_key_is_an_authentication_error(client):
    with pytest.raises(openai.AuthenticationError) as raised:
        client.with_options(api_key="wrong").models.list()
    assert raised.value.type == "authentication_error"


def test_closing_a_stream_cancels_it(client, server):
    before = server.http.get("/status").json()["generated_tokens"]
    with client.completions.create(model="a", prompt="x", max_tokens=500, n=16, stream=True, extra_body=FULL) as stream:
        next(stream)
    wait_until(lambda: not server.http.get("/status").json()["sequences"])
    assert server.http.get("/status").json()["generated_tokens"] - before < 16 * 500


def test_vllms_routes_load_replace_and_unload(client, server, world):
    for version, name in enumerate("ab", 1):
        body = {"lora_name": "acme/live", "lora_path": str(world.root / name), "load_inplace": version > 1}
        reply = server.http.post("/v1/load_lora_adapter", json=body)
        assert (reply.status_code, reply.text) == (200, "Success: LoRA adapter 'acme/live' added successfully.")
        output = client.completions.create(model="acme/live", prompt=[5], **GREEDY, extra_body=FULL)
        assert (output.choices[0].token_ids, output.adapter["version"]) == (world.greedy(name, [5], 20), version)
    assert client.models.retrieve("acme/live").version == 2
    gone, again = (server.http.post("/v1/unload_lora_adapter", json={"lora_name": "acme/live"}) for _ in range(2))
    assert gone.text == "Success: LoRA adapter 'acme/live' removed successfully."
    assert (again.status_code, again.json()["error"]["type"], again.json()["error"]["code"]) == (
        404,
        "NotFoundError",
        404,
    )
