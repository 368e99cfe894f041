"""A server with --speculate beside one without: its protocols, its memories and what it reports."""

import string
from itertools import count

import openai
import pytest
from huggingface_hub import InferenceClient
from playwright.sync_api import expect

from tests.support.engine.speculation import FEW, LETTERS, assert_distributed_as
from tests.support.models.tiny import VOCAB
from tests.support.server.browser import chromium, tab
from tests.support.server.serving import ADMIN_KEY, scrape, serve
from tests.support.server.shared import key_of

pytestmark = pytest.mark.soak

REGEX = "(ab c){12}xyz"
ASKED = {"prompt": "ab cab c", "adapter_id": "a", "max_new_tokens": 60, "logprobs": True}
NOISE = {"prompt": "x", "max_new_tokens": 40, "temperature": 50.0, "ignore_eos": True}  # only a memory can guess it
MEMORIES = 6  # for each of the three tenants
GENERATED, GUESSED, ACCEPTED = (f"loramux_{name}_tokens_total" for name in ("generated", "guessed", "accepted"))
SALTS = map(str, count())


@pytest.fixture(scope="module")
def guessing(world):
    keys = world.root / "guessing.toml"
    tenants = {"acme": "acme", "acme-app": "acme", "globex": "globex"}
    table = '[{}]\nkey = "{}"\ntenant = "{}"\nprefixes = [""]\n'
    keys.write_text("".join(table.format(name, key_of(name), tenant) for name, tenant in tenants.items()))
    flags = "--speculate", 6, "--speculate-memory", f"{3 * MEMORIES}MiB", "--keys", keys, "--max-adapter-labels", 8
    with serve(world.model, *flags, "--adapter", f"a={world.root / 'a'}") as server:
        yield server


def guessed(server, key=None, seed=0, **body):
    """How many tokens of some noise were guessed."""
    headers = {"Authorization": f"Bearer {key_of(key)}"} if key else {}
    reply = server.http.post("/generate", json=NOISE | {"seed": seed} | body, headers=headers)
    return reply.raise_for_status().json()["usage"]["accepted_tokens"]


def knows(server, **body):
    found = guessed(server, **body)
    assert found > 15 or found < 4
    return found > 15


def accepted(server):
    return scrape(server)(ACCEPTED, adapter="a")


@pytest.mark.parametrize(
    "more",
    [
        {"logit_bias": {LETTERS[0]: 50}, "max_new_tokens": 23},
        {"logit_bias": {LETTERS[0]: 50}, "stop": ["a" * 17]},
        {"logit_bias": {LETTERS[0]: 12, LETTERS[1]: 7}, "temperature": 1.0, "seed": 3, "frequency_penalty": 0.05},
        {"regex": REGEX, "temperature": 1.0, "seed": 1},
    ],
    ids=["length", "stop string", "sampled", "regex"],
)
def test_replies_and_streams_are_the_same(server, guessing, more):
    expected, before = server.generate(**ASKED | more), accepted(guessing)
    whole, events = guessing.generate(**ASKED | more), guessing.stream(**ASKED | more)
    for field in "text", "output_ids", "finish_reason":
        assert whole[field] == expected[field]
    assert "".join(event["text"] for event in events) == expected["text"]
    streamed = [logprob for event in events for logprob in event["output_logprobs"]]
    assert whole["output_logprobs"] == pytest.approx(expected["output_logprobs"], abs=1e-3) == streamed
    counts = [reply["usage"]["accepted_tokens"] for reply in (whole, events[-1])]
    assert 0 == expected["usage"]["accepted_tokens"] < sum(counts) == accepted(guessing) - before
    assert max(counts) < len(expected["output_ids"])
    assert scrape(guessing)(GUESSED) >= accepted(guessing)


def test_other_protocols_stream_several_tokens_a_step(guessing):
    bias, text = {LETTERS[0]: 50}, "a" * 30
    with openai.OpenAI(base_url=f"{guessing.url}/v1", api_key=ADMIN_KEY, max_retries=0) as client:
        asked = {"model": "a", "max_tokens": 30, "logit_bias": bias, "stream_options": {"include_usage": True}}
        messages = [{"role": "user", "content": "x"}]
        *chunks, last = client.chat.completions.create(messages=messages, logprobs=True, stream=True, **asked)
        choices = [chunk.choices[0] for chunk in chunks]
        assert "".join(each.delta.content or "" for each in choices) == text
        assert [entry.token for each in choices if each.logprobs for entry in each.logprobs.content] == list(text)
        assert last.usage.completion_tokens == 30 > last.usage.accepted_tokens > 15

        *chunks, last = client.completions.create(prompt="x", logprobs=1, stream=True, **asked)
        assert "".join(chunk.choices[0].text for chunk in chunks) == text
        assert [offset for chunk in chunks for offset in chunk.choices[0].logprobs.text_offset] == list(range(30))
        assert last.usage.accepted_tokens > 15

    before, params = accepted(guessing), {"max_new_tokens": 30, "logit_bias": bias}
    last = guessing.stream(text="x", lora_path="a", sampling_params=params, return_logprob=True)[-1]
    assert (last["text"], len(last["meta_info"]["output_token_logprobs"])) == (text, 30)
    assert accepted(guessing) > before

    before, regex = accepted(guessing), {"type": "regex", "value": REGEX}
    with InferenceClient(base_url=guessing.url, api_key=ADMIN_KEY) as hub:
        asked = {"adapter_id": "a", "grammar": regex, "stop": ["cx"], "max_new_tokens": 60}
        events = list(hub.text_generation("ab cab c", details=True, stream=True, **asked))
    assert [event.token.text for event in events] == list(events[-1].generated_text) == list("ab c" * 12 + "x")
    assert accepted(guessing) > before


def test_a_memory_outlasts_versions_and_tags_but_no_delete_or_unload(guessing, world):
    http = guessing.http
    guessing.add("kept", world.root / "a")
    assert [knows(guessing, adapter_id="kept") for _ in range(2)] == [False, True]
    guessing.add("kept", world.root / "b")
    http.put("/admin/adapters/kept", json={"tags": {"old": 1}}).raise_for_status()
    assert all(knows(guessing, adapter_id=name) for name in ("kept", "kept@1", "kept@old"))

    mixes = [[{"id": "kept", "weight": weight}, {"id": "a", "weight": 0.5}] for weight in (0.5, 0.4)]
    assert [knows(guessing, adapters=mix) for mix in mixes] == [False, True]
    assert [knows(guessing) for _ in range(2)] == [False, True]

    http.post("/v1/unload_lora_adapter", json={"lora_name": "kept"}).raise_for_status()
    guessing.add("kept", world.root / "b")
    assert [knows(guessing, adapter_id="kept") for _ in range(2)] == [False, True]
    http.delete("/admin/adapters/kept").raise_for_status()
    guessing.add("kept", world.root / "b")
    assert [knows(guessing, adapter_id="kept"), knows(guessing, adapters=mixes[0]), knows(guessing)] == [0, 0, 1]


def test_a_version_is_never_given_a_draft_token_that_only_another_has(guessing, world):
    guessing.add("grown", world.root / "tokens")
    asked = {"adapter_id": "grown", "prompt": "x", "max_new_tokens": 30, "temperature": 1.0, "seed": 0}
    added = guessing.generate(**asked, logit_bias={VOCAB + 2: 100, LETTERS[0]: 100}, frequency_penalty=2)
    assert {*added["output_ids"]} == {VOCAB + 2, LETTERS[0]}
    guessing.add("grown", world.root / "a")
    before = scrape(guessing)(GUESSED)
    reply = guessing.generate(**asked, logit_bias={LETTERS[0]: 100})
    assert reply["usage"]["accepted_tokens"] == scrape(guessing)(GUESSED) - before > 15


def test_no_other_tenant_or_salt_changes_accepted_tokens(guessing):
    def counts(meanwhile):
        salt, found = next(SALTS), []
        for seed in 1, 1, 2, 1:
            meanwhile(salt, seed)
            found.append(guessed(guessing, "acme", seed, adapter_id="a", cache_salt=salt))
        return found

    def strangers(salt, seed):
        """They get the very reply first, and the other tenant uses up its memories."""
        guessed(guessing, "globex", seed, adapter_id="a", cache_salt=salt)
        guessed(guessing, "acme", seed, adapter_id="a", cache_salt=f"{salt}+")
        guessed(guessing, "acme", seed, adapter_id="a")
        for _ in range(3 * MEMORIES if seed == 2 else 0):
            guessed(guessing, "globex", cache_salt=next(SALTS), max_new_tokens=1)

    alone = counts(lambda salt, seed: None)
    assert max(alone[0], alone[2]) < 4 and min(alone[1], alone[3]) > 15
    assert counts(strangers) == alone
    colleague = counts(lambda salt, seed: guessed(guessing, "acme-app", seed, adapter_id="a", cache_salt=salt))
    assert min(colleague) > 15


def test_replies_that_are_drafted_from_a_memory_follow_the_distribution_of_peft(guessing, world):
    ids, temperature, replies, salt = LETTERS * 3, 0.7, [], next(SALTS)
    asked = {"model": "a", "prompt": ids, "max_tokens": 4, "n": 2, "temperature": temperature, "logit_bias": FEW}
    before = scrape(guessing)
    for seed in range(0, 800, 2):
        body = asked | {"seed": seed, "cache_salt": salt, "return_token_ids": True}
        replies += [each["token_ids"] for each in guessing.http.post("/v1/completions", json=body).json()["choices"]]
    after = scrape(guessing)
    right, run = (after(name) - before(name) for name in (ACCEPTED, GUESSED))
    assert 200 < right < run - 200
    assert_distributed_as(world.oracle("a"), ids, temperature, replies, tells_one_in=10)


def test_a_prediction_is_drafted_counted_and_changes_no_text(client, guessing, world):
    letters = world.tokenizer.encode(string.ascii_lowercase + string.ascii_uppercase[10:], add_special_tokens=False)
    asked = {"model": "a", "messages": [{"role": "user", "content": "x"}], "max_tokens": 60, "seed": 5}
    asked |= {"temperature": 2.0, "logit_bias": dict.fromkeys(letters, 100), "frequency_penalty": 1.0}
    plain = client.chat.completions.create(**asked, prediction={"type": "content", "content": "unused"})
    text, details = plain.choices[0].message.content, plain.usage.completion_tokens_details
    assert (len(text), details.accepted_prediction_tokens, details.rejected_prediction_tokens) == (60, 0, 0)

    with openai.OpenAI(base_url=f"{guessing.url}/v1", api_key=ADMIN_KEY, max_retries=0) as own:

        def predict(content, expected=text, **more):
            more |= {"prediction": {"type": "content", "content": content}, "extra_body": {"cache_salt": next(SALTS)}}
            *chunks, last = own.chat.completions.create(
                **asked, **more, stream=True, stream_options={"include_usage": True}
            )
            assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
            details = last.usage.completion_tokens_details
            assert details.accepted_prediction_tokens <= last.usage.accepted_tokens
            return details.accepted_prediction_tokens, details.rejected_prediction_tokens

        right, wrong = predict(text)
        assert right > 45 and wrong == 0
        assert predict([{"type": "text", "text": part} for part in (text[:9], text[9:])]) == (right, 0)
        right, wrong = predict(f"{text[:25]}123{text[30:]}")
        assert right > 30 and 0 < wrong < 15
        assert predict("0123456789" * 10_000)[0] == 0 and predict("") == (0, 0)
        assert predict(text, text[:15], stop=text[15:18])[0] < 18
        assert own.chat.completions.create(**asked).usage.completion_tokens_details is None
        with pytest.raises(openai.BadRequestError, match="prediction"):
            predict(7)


def test_tokens_a_step_are_reported_within_the_bound_on_labels(server, guessing, world):
    right = sum(guessed(guessing, "globex", adapter_id="a", cache_salt="counted") for _ in range(2))
    metrics = scrape(guessing)
    tokens, gained = (
        metrics(f"loramux_{name}_tokens_total", caller="globex", adapter="a") for name in ("generated", "accepted")
    )
    assert gained >= right > 15
    assert metrics("loramux_tokens_per_step", caller="globex", adapter="a") == tokens / (tokens - gained)
    own = guessing.http.get("/status", headers={"Authorization": f"Bearer {key_of('globex')}"}).json()["speculation"]
    assert own["a"] == {"tokens": tokens, "steps": tokens - gained} and own.keys() <= {"a", "(base)"}

    for n in range(9):
        guessing.add(f"many-{n}", world.root / "a")
        guessed(guessing, adapter_id=f"many-{n}", max_new_tokens=1)
    metrics = scrape(guessing)
    labels = [sample.labels["adapter"] for sample in metrics.samples if sample.name == "loramux_tokens_per_step"]
    assert "(other)" in labels and sum("(" not in label for label in labels) == 8
    every = guessing.http.get("/status").json()["speculation"]
    assert every["a"]["tokens"] == metrics(GENERATED, adapter="a")
    assert "speculation" not in server.http.get("/status").json() and not scrape(server)("loramux_tokens_per_step")


def test_the_console_shows_tokens_a_step_only_with_the_flag(server, guessing):
    with chromium() as browser:
        with tab(browser, guessing.url, key=ADMIN_KEY) as page:
            expect(page.get_by_role("columnheader", name="Tokens a step")).to_be_visible()
            guessed(guessing, adapter_id="a", logit_bias={LETTERS[0]: 100}, temperature=0)
            own = guessing.http.get("/status").json()["speculation"]["a"]
            figure = page.evaluate("each => (each.tokens / each.steps).toFixed(2)", own)
            expect(page.locator("td.speculation[data-id=a]")).to_have_text(figure)
            assert float(figure) > 1
        with tab(browser, server.url, key=ADMIN_KEY) as page:
            expect(page.get_by_role("columnheader", name="Rank")).to_be_visible()
            expect(page.get_by_role("columnheader", name="Tokens a step")).to_have_count(0)
