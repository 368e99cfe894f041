"""Images through the engine and through a server, against transformers with PEFT."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import openai
import pytest
import torch
from PIL import Image
from transformers import AutoTokenizer, Qwen2VLImageProcessorPil, Qwen3VLProcessor, Qwen3VLVideoProcessor

from loramux.app.common.messages import EngineSettings
from loramux.app.engine.runner import multimodal
from loramux.base_model.loader.checkpoint import Checkpoint
from loramux.lora.adapter import AdapterRejected
from loramux.lora.mix import mix_adapters
from loramux.lora.peft.saved import open_adapter
from tests.support.adapters.kinds import INVOCATION, misscaled
from tests.support.adapters.reading import read_adapter
from tests.support.engine.harness import Harness
from tests.support.engine.parity import preempt_youngest
from tests.support.engine.scored_runs import SCORED, TOLERANCE, error
from tests.support.models.experts import edit_weights
from tests.support.models.hybrids import TARGETS
from tests.support.models.images import (
    IMAGE,
    IN_TOWER,
    KINDS,
    VISION,
    SeeingHarness,
    Whole,
    data_url,
    make_seeing,
    picture,
    saved,
)
from tests.support.server.serving import ADMIN_KEY, serve, wait_until

ALORA = Whole({"target_modules": TARGETS, "alora_invocation_tokens": INVOCATION})
MIX = {"plain": 0.5, "tower only": -1.5}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_seeing(tmp_path_factory.mktemp("images") / "model")


@pytest.fixture(scope="module")
def folders(model):
    return {name: kind.write(model, model.parent / name, n) for n, (name, kind) in enumerate(KINDS.items())}


def settings(model, **overrides):
    return EngineSettings(model_folder=str(model), adapter_memory=8 << 20, kv_memory=8 << 20, **overrides)


def test_adapters_and_base_rows_in_one_batch(tmp_path, model, folders):
    checkpoint = Checkpoint(model)
    mix = mix_adapters([(open_adapter(folders[n], checkpoint, 64), w) for n, w in MIX.items()], checkpoint, 64)
    more = {"alora": ALORA.write(model, tmp_path / "a"), "wrong": misscaled(folders["tower only"], tmp_path / "w")}
    harness = SeeingHarness(settings(model, max_step_tokens=150), folders | more | {"mix": mix}, overlap=True)
    names = [None, *folders, *more, "mix"]
    requests = [harness.request(Whole().prompt(model, 30 + n, n), name, **SCORED) for n, name in enumerate(names)]
    requests[names.index("alora")].adapter_start = ALORA.adapter_start(requests[names.index("alora")].input_ids)
    text = [Harness.request(harness, range(20, 50), name, **SCORED) for name in (None, "plain")]
    results = dict(zip(names, harness.run(requests), strict=True))
    texts = harness.run(text)  # in the seats that the images have left

    oracles = {name: kind.oracle(model, (folders | more)[name]) for name, kind in (KINDS | {"alora": ALORA}).items()}
    oracles[None] = Whole().base(model, torch.float32, "cpu")
    oracles["mix"] = mixed = Whole().oracle(model, folders["plain"])
    mixed.load_adapter(folders["tower only"], "second")
    mixed.base_model.set_adapter(["default", "second"])
    for module in mixed.modules():
        for name, weight in zip(("default", "second"), MIX.values(), strict=True):
            if isinstance(getattr(module, "scaling", None), dict) and name in module.scaling:
                module.scaling[name] *= weight
    for name, oracle in oracles.items():
        assert error(results[name], oracle) < TOLERANCE, name
    assert error(results["wrong"], oracles["tower only"]) > 5 * TOLERANCE
    assert error(texts[0], oracles[None]) < TOLERANCE and error(texts[1], oracles["plain"]) < TOLERANCE


def test_cut_prompts_the_prefix_cache_and_preemption(model, folders):
    harness = SeeingHarness(settings(model, max_step_tokens=23), {"plain": folders["plain"]})
    oracle, text = Whole().oracle(model, folders["plain"]), list(range(30, 40)) * 9

    def ask(**options):
        return harness.request(text, "plain", logprobs=True, max_new_tokens=12, **options)

    [first], [other], again = harness.run([ask()]), harness.run([ask(seed_of_pictures=1)]), harness.submit(ask())
    second_image = first.request.images[1].start
    assert other.request.input_ids == first.request.input_ids and other.cached_tokens <= second_image
    assert not torch.allclose(other.logprobs, first.logprobs, atol=5 * TOLERANCE)
    while len(again.tokens) < 3:
        harness.step()
    preempt_youngest(harness.engine.scheduler)
    harness.run()
    assert harness.load.preemptions == 1 and again.cached_tokens > first.request.images[-1].start
    assert error(first, oracle) < TOLERANCE and error(again, oracle) < TOLERANCE


@pytest.mark.parametrize("flops", [1e5, 6e6], ids=["a token a piece", "only the speck is whole"])
def test_images_in_pieces_while_their_adapters_move(model, folders, monkeypatch, flops):
    monkeypatch.setitem(multimodal.STEP_FLOPS, "cpu", flops)
    harness = SeeingHarness(settings(model), folders, overlap=True)
    cache, pool, names = harness.engine.scheduler.adapters, harness.engine.runner.pool, ["whole", "dora"]
    cache.hold("plain", harness.adapters["plain"].offset, harness.adapters["plain"].size)
    results = [harness.submit(harness.request(Whole().prompt(model, 30, 1), name, **SCORED)) for name in names]
    text = harness.submit(Harness.request(harness, range(20, 50), max_new_tokens=2))
    while not text.finish:
        harness.step()
    assert not any(result.tokens for result in results)
    before = pool["dora"].offset
    cache.release("plain")
    cache.evict("plain")
    cache._move(cache._extents.compact(cache._extents.size - cache.used))
    harness.step()
    assert pool["dora"].offset < before
    harness.run()
    for name, result in zip(names, results, strict=True):
        assert error(result, KINDS[name].oracle(model, folders[name])) < TOLERANCE


def test_what_cannot_be_served(tmp_path, model):
    folder = Whole({"target_modules": IN_TOWER, "alora_invocation_tokens": INVOCATION}).write(model, tmp_path / "a")
    with pytest.raises(AdapterRejected, match="the vision tower"):
        read_adapter(folder, Checkpoint(model))
    assert Harness(settings(model, max_images=0)).engine.ready().mm_config is None
    blind = edit_weights(
        make_seeing(tmp_path / "blind"), lambda all: {k: v for k, v in all.items() if "visual" not in k}
    )
    assert Harness(settings(blind)).engine.ready().mm_config is None


def chat(*parts):
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": part[0]}}
        for part in parts
    ]
    return [{"role": "system", "content": "Be brief, and say what you see."}, {"role": "user", "content": content}]


def for_agents(url):
    """One image, as the Responses API and Anthropic's take it."""
    source = {"type": "base64", "media_type": "image/jpeg", "data": url.partition(",")[2]}
    items = [{"role": "user", "content": [{"type": "input_image", "image_url": url, "detail": "auto"}]}]
    messages = [{"role": "user", "content": [{"type": "image", "source": source}]}]
    yield "/v1/responses", {"input": items, "max_output_tokens": 9}
    yield "/v1/messages", {"messages": messages, "max_tokens": 9}


@pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.soak), pytest.param(2, marks=pytest.mark.ranks)])
def test_over_http(model, folders, ranks):
    tokenizer, pil = AutoTokenizer.from_pretrained(model), Qwen2VLImageProcessorPil.from_pretrained(model)
    processor = Qwen3VLProcessor(pil, tokenizer, Qwen3VLVideoProcessor(), tokenizer.chat_template)
    cat, dog, large = ([data_url(saved(picture(*each), "JPEG"))] for each in ((60, 45, 1), (60, 45, 2), (200, 300)))
    question = "Which of these two pictures is the brighter one? " * 2
    flags = "--max-images", 3, "--max-body-bytes", "40kB", "--max-buffered-bytes", "40kB", "--max-context", 400
    with serve(model, *flags, "--tensor-parallel", ranks) as server:
        server.add("a", folders["plain"])
        oracle = Whole().oracle(model, folders["plain"])

        def ask(*parts):
            options = {"max_new_tokens": 3, "logprobs": True, "logit_bias": {IMAGE: -100}, "adapter_id": "a"}
            reply = server.generate(messages=chat(*parts), **options)
            inputs = processor.apply_chat_template(chat(*parts), tokenize=True, return_dict=True, return_tensors="pt")
            prompt = inputs["input_ids"][0].tolist()
            ids = torch.tensor([prompt + reply["output_ids"]])
            inputs |= {"input_ids": ids, "mm_token_type_ids": (ids == IMAGE).int(), "attention_mask": None}
            logprobs = oracle(**inputs).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
            assert reply["output_logprobs"] == pytest.approx(
                logprobs.gather(1, ids[0, len(prompt) :, None])[:, 0].tolist(), abs=TOLERANCE
            )
            assert reply["usage"]["prompt_tokens"] == len(prompt)
            assert (
                server.http.post("/tokenize", json={"model": "a", "messages": chat(*parts)}).json()["tokens"] == prompt
            )
            return reply, prompt

        (first, prompt), (other, same_ids) = ask("See ", cat, question, large), ask("See ", dog, question, large)
        again, _ = ask("See ", cat, question, large)
        assert prompt == same_ids and other["usage"]["cached_tokens"] <= prompt.index(IMAGE)
        assert again["usage"]["cached_tokens"] > prompt.index(IMAGE) + 48

        size = {"shortest_edge": pil.size.shortest_edge, "longest_edge": pil.size.longest_edge // 4}
        smaller = Qwen2VLImageProcessorPil.from_pretrained(model, size=size, resample=Image.Resampling.BILINEAR)
        processor.image_processor = smaller
        processor.save_pretrained(own := shutil.copytree(folders["plain"], model.parent / f"smaller{ranks}"))
        assert server.add("a", own)["version"] == 2
        assert len(ask("See ", cat, question, large)[1]) < len(prompt)
        smaller.image_mean = [0.1] * 3
        processor.save_pretrained(own)
        assert "image_mean" in server.http.put("/admin/adapters/a", json={"source": str(own)}).json()["detail"]
        server.add("a", folders["plain"])

        with closing(openai.OpenAI(base_url=f"{server.url}/v1", api_key=ADMIN_KEY)) as client:
            options = {"n": 3, "temperature": 0, "max_tokens": 3, "logit_bias": {str(IMAGE): -100}, "logprobs": True}
            reply = client.chat.completions.create(model="a", messages=chat("See ", cat, question, large), **options)
            assert reply.usage.prompt_tokens == len(prompt) and len(reply.choices) == 3
            for choice in reply.choices:
                found = [token.logprob for token in choice.logprobs.content]
                assert found == pytest.approx(first["output_logprobs"], abs=TOLERANCE)
            with pytest.raises(openai.BadRequestError, match="fetches no address"):
                client.chat.completions.create(model="a", messages=chat([f"{server.url}/health"]))

        greedy = {"model": "a", "temperature": 0, "logit_bias": {IMAGE: -100}, "ignore_eos": True}
        expected = server.http.post("/v1/chat/completions", json=greedy | {"messages": chat(cat)[1:], "max_tokens": 9})
        text, tokens = expected.json()["choices"][0]["message"]["content"], expected.json()["usage"]["prompt_tokens"]
        response, message = (server.http.post(path, json=greedy | body).json() for path, body in for_agents(cat[0]))
        assert response["output"][0]["content"][0]["text"] == message["content"][0]["text"] == text
        read = message["usage"]["input_tokens"] + message["usage"]["cache_read_input_tokens"]
        assert response["usage"]["input_tokens"] == read == tokens
        for (path, body), field in zip(for_agents(cat[0][:1000]), ("input", "messages"), strict=True):
            error = server.http.post(path, json=greedy | body).json()["error"]
            assert f"`{field}[0].content[0]` is damaged" in error["message"]

        blank = [data_url(saved(picture(1, 1).resize((64, 64))))]
        for messages, status, cause in [
            (chat("x", [cat[0][:1000]]), 400, "`messages[1].content[1]` is damaged"),
            (chat(cat, cat, cat, cat), 400, "--max-images"),
            (chat("<|image_pad|>", cat), 400, "The text holds <|image_pad|>"),
            (chat("<|image", "_pad|>", cat), 400, "The text holds <|image_pad|>"),
            (chat("x" * 300, large), 422, "context"),
            (chat("x" * 9000, cat), 422, "context"),
            (chat(blank, blank, [blank[0] + " " * 4000]), 413, "--max-buffered-bytes"),
            ([chat(cat)[1] | {"role": "assistant"}], 400, "a user's message"),
        ]:
            reply = server.http.post("/generate", json={"messages": messages})
            assert reply.status_code == status and cause in reply.json()["detail"], reply.text

        spelt = server.http.post("/generate", json={"input_ids": prompt})
        assert (spelt.status_code, "do not carry the image" in spelt.text) == (400, True)


@pytest.mark.soak
def test_text_is_served_while_the_tower_works_on_a_photo(tmp_path):
    model = make_seeing(
        tmp_path / "model", vision=VISION | {"depth": 32}, most_tokens=1500, max_position_embeddings=2048
    )
    photo = chat("See ", [data_url(saved(picture(403, 302), "JPEG"))])
    with serve(model) as server, ThreadPoolExecutor(1) as pool:
        reply = pool.submit(server.generate, messages=photo, max_new_tokens=1)
        wait_until(lambda: server.http.get("/status").json()["running"])
        server.generate(prompt="x", max_new_tokens=2)
        assert not reply.done()
        assert reply.result()["usage"]["prompt_tokens"] > 1400
        assert server.http.get("/status").json()["steps"] > 7
