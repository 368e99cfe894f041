"""Images on Qwen3-VL, Qwen2.5-VL, Gemma 3 and 4 and Mistral 3, against transformers with PEFT."""

import json
import re
import shutil
import threading

import pytest
import torch

from loramux.app.common.messages import EngineSettings
from loramux.app.engine.runner import multimodal
from loramux.base_model.config import ModelRejected
from loramux.base_model.loader.checkpoint import Checkpoint
from loramux.base_model.loader.hf_config import read_config
from loramux.base_model.vision.pausing import in_pieces
from tests.support.adapters.kinds import edit_tensors, misscaled
from tests.support.engine.harness import Harness
from tests.support.engine.parity import preempt_youngest
from tests.support.engine.scored_runs import SCORED, TOLERANCE, error
from tests.support.models.experts import edit_weights
from tests.support.models.model_files import edit_config
from tests.support.models.towers import MODELS, Seeing, TowerHarness, make_tower_model, tower_kinds


def settings(model, **overrides):
    sizes = {"adapter_memory": 8 << 20, "kv_memory": 8 << 20, "max_running": 6, "max_step_tokens": 90}
    return EngineSettings(model_folder=str(model), **sizes | overrides)


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return make_tower_model(tmp_path_factory.mktemp("gemma") / "model", "gemma3")


@pytest.mark.parametrize("name", [pytest.param(x, marks=[] if x == "gemma3" else pytest.mark.soak) for x in MODELS])
def test_adapters_and_base_rows_in_one_batch(tmp_path, name):
    """Through cut prompts and beside text, and then from a cached prefix with a preemption."""
    model, kinds = make_tower_model(tmp_path / "model", name), tower_kinds(name)
    folders = {each: kind.write(model, tmp_path / each, n) for n, (each, kind) in enumerate(kinds.items())}
    folders["wrong"] = misscaled(folders["tower only"], tmp_path / "wrong")
    harness = TowerHarness(settings(model), folders, overlap=True)
    texts = {each: Seeing().prompt(model, 40 + n, n) for n, each in enumerate([*folders, None])}
    requests = [harness.request(ids, each, max_new_tokens=3, **SCORED) for each, ids in texts.items()]
    *results, text = harness.run([*requests, Harness.request(harness, range(20, 50), max_new_tokens=1, **SCORED)])
    again = harness.submit(harness.request(texts["plain"], "plain", logprobs=True))
    while len(again.tokens) < 3:
        harness.step()
    preempt_youngest(harness.engine.scheduler)
    harness.run()
    oracles = {each: kind.oracle(model, folders[each]) for each, kind in kinds.items()}
    oracles |= {None: Seeing().base(model, torch.float32, "cpu"), "wrong": oracles["tower only"]}
    errors = {each: error(own, oracles[each]) for each, own in zip(texts, results, strict=True)}
    assert errors.pop("wrong") > 5 * TOLERANCE and max(errors.values()) < TOLERANCE, errors
    assert again.cached_tokens > again.request.images[-1].start and error(again, oracles["plain"]) < TOLERANCE
    assert error(text, oracles[None]) < TOLERANCE


@pytest.mark.parametrize(
    "name", ["gemma3", *(pytest.param(x, marks=pytest.mark.soak) for x in ("qwen2_5_vl", "qwen3_vl", "ministral"))]
)
def test_images_in_pieces_while_their_adapters_move(tmp_path, monkeypatch, name):
    monkeypatch.setitem(multimodal.STEP_FLOPS, "cpu", 1e6)
    model, kinds = make_tower_model(tmp_path / "model", name), tower_kinds(name)
    folders = {each: kind.write(model, tmp_path / each, n) for n, (each, kind) in enumerate(kinds.items())}
    harness, names = TowerHarness(settings(model), folders, overlap=True), ["whole", "tower only"]
    cache, pool = harness.engine.scheduler.adapters, harness.engine.runner.pool
    cache.hold("plain", harness.adapters["plain"].offset, harness.adapters["plain"].size)
    results = [harness.submit(harness.request(Seeing().prompt(model, 30), each, **SCORED)) for each in names]
    text = harness.submit(Harness.request(harness, range(20, 50), max_new_tokens=2))
    while not text.finish:
        harness.step()
    assert not any(result.tokens for result in results) and harness.engine.runner.multimodal._under_way
    before = pool["whole"].offset
    cache.release("plain")
    cache.evict("plain")
    cache._move(cache._extents.compact(cache._extents.size - cache.used))
    harness.run()
    assert pool["whole"].offset < before
    for each, result in zip(names, results, strict=True):
        assert error(result, kinds[each].oracle(model, folders[each])) < TOLERANCE


def test_a_two_way_image_is_never_cut_however_little_room_there_is(gemma):
    """The window's pages hold one image at a time. A prefix that is cached up to the middle of one is still of use."""
    harness = TowerHarness(settings(gemma, max_step_tokens=39, max_running=4, kv_memory=160 << 10, max_context=200))
    oracle, text = Seeing().base(gemma, torch.float32, "cpu"), list(range(30, 60))
    assert harness.engine.runner.budget.window_pages < 12
    for result in harness.run([harness.request([n, *text], **SCORED) for n in range(20, 24)]):
        assert error(result, oracle) < TOLERANCE
    harness = TowerHarness(settings(gemma))
    first, again = (harness.request(text, logprobs=True) for _ in range(2))
    again.input_ids[again.images[-1].end + 1] += 1
    _, [result] = harness.run([first]), harness.run([again])
    assert (
        again.images[-1].start < result.cached_tokens < again.images[-1].end - 1 and error(result, oracle) < TOLERANCE
    )


def test_what_cannot_be_served(gemma):
    harness = TowerHarness(settings(gemma, max_step_tokens=38))
    [result] = harness.run([harness.request(range(30, 60))])
    assert "Raise --max-step-tokens to 41" in result.failure.detail
    assert Harness(settings(gemma, deterministic=True)).engine.ready().mm_config is None
    with pytest.raises(ModelRejected, match="takes 36 tokens"):
        Harness(settings(gemma, max_image_tokens=35))


def test_a_paused_function_fails_in_its_caller_and_ends_when_it_is_dropped():
    ended = threading.Event()

    def work(pause):
        try:
            pause()
            raise KeyError("deep inside")
        finally:
            ended.set()

    pieces = in_pieces(work)
    assert next(pieces) and not ended.is_set()
    del pieces
    assert ended.wait(60)
    with pytest.raises(KeyError, match="deep inside"):
        list(in_pieces(work))


@pytest.mark.soak
def test_checkpoints_as_they_were_published(tmp_path):
    """Mistral Small's config does not say that its head is its own, and Qwen3-VL's experts are stored transposed."""
    model = make_tower_model(tmp_path / "mistral", "mistral small")
    config = json.loads((model / "config.json").read_text())
    del config["tie_word_embeddings"]
    (model / "config.json").write_text(json.dumps(config))
    assert not read_config(model).tied
    with pytest.raises(ModelRejected, match="text model 'llama'"):
        read_config(edit_config(model, text_config={"model_type": "llama"}))

    model, expert = make_tower_model(tmp_path / "qwen", "qwen3_vl_moe"), "model.layers.0.mlp.experts.1.up_proj"
    before = Checkpoint(model).weight(expert)
    edit_weights(model, lambda tensors: {key: x.mT if ".experts." in key else x for key, x in tensors.items()})
    assert Checkpoint(model).weight(expert).equal(before)


@pytest.mark.soak
def test_gemma_3s_tower_as_transformers_4_nests_it(tmp_path):
    def nested(tensors):
        return {
            re.sub(r"vision_tower\.(vision_model\.)?", "vision_tower.vision_model.", k): x for k, x in tensors.items()
        }

    model, kind = make_tower_model(tmp_path / "model", "gemma3"), tower_kinds("gemma3")["plain"]
    oracle = kind.oracle(model, folder := kind.write(model, tmp_path / "adapter"))
    shutil.copytree(model, old := tmp_path / "old")
    edit_tensors(folder, nested)
    harness = TowerHarness(settings(edit_weights(old, nested)), {"a": folder})
    assert error(harness.run([harness.request(range(30, 60), "a", **SCORED)])[0], oracle) < TOLERANCE


@pytest.mark.soak
def test_the_12b_refuses_an_image_that_is_longer_than_its_window(tmp_path):
    harness = TowerHarness(settings(make_tower_model(tmp_path, "gemma4 12B", sliding_window=9)))
    assert "reproduced for 9" in harness.run([harness.request(range(30, 60))])[0].failure.detail
