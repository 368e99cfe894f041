"""Real servers, one after another, on a store that the first release wrote.

first_release_store.json is what that release left after these steps. A number there stands for those `weights`.
Users have such stores, so it must never need an edit.

    serve --keep-versions 50 --adapter flagged=WEIGHTS_1 --adapter dropped=WEIGHTS_1
    PUT flagged, with weights 2. DELETE dropped
    PUT acme/long, with weights 1 to 12, and pinned after the third
    POST /v1/load_lora_adapter for `loaded`, with weights 13 and a template
"""

import asyncio
import json
import shutil
from functools import cache
from pathlib import Path

import pytest
from msgspec.structs import replace

from loramux.app.registry.store.base_identity import identify_base
from tests.support.adapters.handmade import CONFIG, PAIR, safetensors, write
from tests.support.models.checkpoints import FORMATS, write_quantized
from tests.support.models.tiny import load_oracle, make_model, oracle_logprobs
from tests.support.server.registry_rig import PROMPT, ask, command, refused, versions
from tests.support.server.serving import serve


def weights(number):
    return safetensors(PAIR, 128, number)


@pytest.fixture
def old_store(model_folder, tmp_path):
    saved = json.loads(Path(__file__).with_name("first_release_store.json").read_text())
    marker = json.loads(saved["store.json"])
    marker["base"]["fingerprint"] = identify_base(model_folder, "tiny").fingerprint  # torch draws the tiny model
    saved["store.json"] = json.dumps(marker)
    files = {key: weights(value) if isinstance(value, int) else value.encode() for key, value in saved.items()}
    return write(tmp_path / "store", files)


@pytest.fixture
def source(tmp_path):
    return lambda n: write(tmp_path / str(n), {"adapter_config.json": CONFIG, "adapter_model.safetensors": weights(n)})


@pytest.fixture
def score(model_folder, source):
    @cache
    def score(n):
        return pytest.approx(oracle_logprobs(load_oracle(model_folder, source(n)), PROMPT)[-1].max().item(), abs=1e-4)

    return score


@pytest.mark.soak
def test_an_old_store_opens_whole_and_no_restart_undoes_a_change(old_store, model_folder, source, score, tmp_path):
    def start(store, **changed):
        named = dict.fromkeys(["flagged", "dropped", "a", "b", "c"], 1) | changed
        flags = [flag for id, n in named.items() for flag in ("--adapter", f"{id}={source(n)}")]
        return serve(model_folder, "--store", store, *flags)

    def check_the_old(server):
        assert [ask(server, f"acme/long@{n}") for n in range(1, 13)] == list(map(score, range(1, 13)))
        assert [ask(server, id) for id in ("flagged", "dropped")] == [score(2), "adapter_not_found"]
        assert server.http.get("/admin/adapters/acme/long").json()["pinned"]

    assert "Checked 3 adapters: 15 versions whole" in command("store", "check", "--store", old_store)
    with start(old_store) as server:
        check_the_old(server)
        assert ask(server, "loaded") == score(13)
        server.add("acme/long", source(13))
        assert versions(server, "acme/long") == list(range(1, 14)), "the number that it had is not known"
        server.add("a", source(2))
        server.http.delete("/admin/adapters/b")
        assert server.http.post("/v1/unload_lora_adapter", json={"lora_name": "loaded"}).is_success
        assert "0 damaged" in command("store", "backup", tmp_path / "backup", "--store", old_store)
    with start(tmp_path / "backup", c=3) as server:
        check_the_old(server)
        assert [ask(server, id) for id in "abc"] == [score(2), "adapter_not_found", score(3)]
        assert server.http.put("/admin/adapters/loaded", json={"version": 1}).is_success
        assert ask(server, "loaded") == score(13)


@pytest.mark.anyio
async def test_a_side_file_that_was_not_stored_then_does_not_undo_a_change(rig, old_store, source, score):
    folder = write(source(1), {"generation_config.json": b'{"suppress_tokens": [5]}'})
    async with rig.registry(old_store, adapters=(("flagged", str(folder)), ("dropped", str(folder)))) as registry:
        assert await rig.score(registry, "flagged") == score(2)
        assert (await registry.store.head("dropped")).content is None


def test_a_check_finds_a_log_that_is_gone_without_a_witness(old_store):
    shutil.rmtree(old_store / "ids/dhnm2p35cg")
    assert "ids/dhnm2p35cg/1 is missing" in command("store", "check", "--store", old_store, status=1)


@pytest.mark.anyio
async def test_a_gap_in_an_old_log_is_not_its_end(rig, old_store, score):
    for number in 2, 3, 4, 8:
        (old_store / f"ids/c5hmqp9fdhnmspo/{number}").unlink()
    async with rig.registry(old_store) as registry:
        assert [await rig.score(registry, f"acme/long{at}") for at in ("", "@4")] == [score(12), score(4)]


@pytest.mark.soak
@pytest.mark.anyio
async def test_a_fine_tune_is_refused_until_it_adopts_the_store(rig, model_folder, adapters, tmp_path):
    store, tuned = tmp_path / "store", tmp_path / "tuned"
    shutil.copytree(model_folder, tuned)
    load_oracle(model_folder, adapters[0]).merge_and_unload().save_pretrained(tuned)
    assert identify_base(tuned, "tiny") == identify_base(model_folder, "tiny")
    async with rig.registry(store) as registry:
        await registry.put("a", str(adapters[1]))
    remedy = f"loramux store adopt {tuned} --store {store}"
    with pytest.raises(AssertionError, match=f"(?s)exited with 1.*{remedy}"), serve(tuned, "--store", store):
        pass

    assert "no store at" in command("store", "adopt", tuned, "--store", tmp_path / "typo", status=1)
    assert not (tmp_path / "typo").exists()
    await asyncio.to_thread(command, "store", "adopt", tuned, "--store", store)
    async with rig.registry(store, engine=replace(rig.settings, model_folder=str(tuned))) as registry:
        assert (await registry.describe("a")).version == 1
    for _ in "with its marker", "without":
        with refused(409, "store_of_another_base", "differs in model.layers.0"):
            async with rig.registry(store):
                pass
        (store / "store.json").unlink(missing_ok=True)


@pytest.mark.soak
@pytest.mark.anyio
async def test_a_quantized_base_opens_its_store_unless_it_may_be_a_fine_tune(rig, tmp_path):
    store, base = tmp_path / "store", make_model(tmp_path / "base", hidden_size=128, intermediate_size=256)
    rounded, calibrated = (write_quantized(base, tmp_path / n, FORMATS[n])[0] for n in ("gptq", "gptq_desc_act"))

    async def open_with(*models):
        for model in models:
            async with rig.registry(store, engine=replace(rig.settings, model_folder=str(model))):
                pass

    await open_with(base, rounded)
    with pytest.raises(AssertionError, match=r"(?s)exited with 1.*--also"), serve(calibrated, "--store", store):
        pass
    await asyncio.to_thread(command, "store", "adopt", calibrated, "--also", "--store", store)
    await open_with(calibrated, base, rounded)
