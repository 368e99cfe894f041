"""The console in Chromium, against the routes' server."""

import json
import os
import re
import shutil
import signal
import time
from contextlib import contextmanager
from urllib.parse import urlencode

import httpx
import psutil
import pytest
import torch
from peft import LoraConfig, get_peft_model
from playwright.sync_api import expect

from loramux.app.registry.store.ids import encode_id
from tests.support.adapters.actors import ACTORS, make_actor
from tests.support.models.tiny import EOS, load_oracle
from tests.support.server.browser import add_column, button, chromium, give_key, press_on, run, start, tab
from tests.support.server.serving import ADMIN_KEY, engine_paused, wait_until
from tests.support.server.shared import API_KEY, key_of

LONG_WINDED = "The"  # the base model fills its context after this
API_WORDS = re.compile(r"`|If-Match|/admin/|\b(GET|PUT|DELETE)\b")
MARKUP = "\"'><img src=x onerror=alert(1)>&lt;"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(autouse=True)
def leave_no_adapter(server):
    def ids():
        return {record["id"] for record in server.http.get("/admin/adapters?limit=1000").json()["adapters"]}

    before = ids()
    yield
    for id in ids() - before:
        server.http.delete(f"/admin/adapters/{id}").raise_for_status()


@pytest.fixture
def page(browser, server):
    with tab(browser, server.url, key=ADMIN_KEY) as page:
        yield page


def listed(page):
    return page.locator("#adapters .link")


def upload(page, folder):
    page.get_by_label("Folder that PEFT saved").set_input_files(folder)
    button(page, "Register").click()


def record(server, id):
    return server.http.get(f"/admin/adapters/{id}").json()


def chat(prompt):
    return [{"role": "user", "content": prompt}]


def written(server, **body):
    return server.generate(**body, skip_special_tokens=False)


def test_upload_compare_roll_back_and_delete(page, server, world, tmp_path):
    out = shutil.copytree(world.root / "a", tmp_path / "out")
    shutil.copytree(world.root / "b", out / "checkpoint-10")
    button(page, "Upload").click()
    page.get_by_label("Id", exact=True).fill("shop/../b")
    upload(page, out)
    expect(page.locator("#upload .problem")).to_contain_text("shop/../b")
    page.get_by_label("Id", exact=True).fill("shop/support")
    upload(page, tmp_path)
    expect(page.locator("#upload .problem")).to_contain_text("not a PEFT adapter")
    upload(page, out)
    expect(page.locator("#detail tr")).to_have_text([re.compile("v1current(host|device)")])
    assert record(server, "shop/support")["digest"] == record(server, "a")["digest"]

    button(page, "New version").click()
    upload(page, world.root / "b")
    button(page, "Compare: version 2").click()
    button(page, "Compare: version 1").click()
    replies = run(page, "Hello", 8)
    for column, name in ("Base model", None), ("shop/support@1", "a"), ("shop/support@2", "b"):
        assert replies[column] == written(server, messages=chat("Hello"), adapter_id=name, max_new_tokens=8)["text"]
    assert len(set(replies.values())) == 3
    expect(page.locator("article .tag")).to_have_text(["", "v2", "v1"])

    button(page, "Roll back: version 1").click()
    button(page, "Roll back").click()
    expect(page.locator("#detail tr")).to_contain_text(["v3currentdevice", "v2device", "v1device"])
    expect(page.locator("#adapters tr", has_text="shop/support")).to_contain_text("device")
    assert record(server, "shop/support")["digest"] == record(server, "a")["digest"]
    expect(button(page, "Roll back: version 1")).to_have_count(0)  # it would change nothing

    button(page, "Pin").click()
    expect(button(page, "Unpin")).to_be_visible()
    assert record(server, "shop/support")["pinned"]

    button(page, "Delete").click()
    server.add("shop/support", world.root / "b")  # while the question is open
    button(page.locator("#confirm"), "Delete").click()
    expect(page.locator("#detail-problem")).to_contain_text("Someone else changed this adapter")
    expect(page.locator("#detail tr").first).to_contain_text("v4current")
    button(page, "Delete").click()
    button(page.locator("#confirm"), "Delete").click()
    expect(page.locator("#detail")).to_be_hidden()
    expect(button(page, "shop/support")).to_have_count(0)
    assert record(server, "shop/support")["code"] == "adapter_not_found"


def train_to_say(world, text, folder):
    """An adapter whose greedy reply to the prompt `text` is `text`."""
    torch.manual_seed(0)
    config = LoraConfig(r=16, target_modules="all-linear", modules_to_save=["lm_head"], task_type="CAUSAL_LM")
    model = get_peft_model(load_oracle(world.model), config)
    prompt = world.tokenizer.apply_chat_template(chat(text), add_generation_prompt=True)["input_ids"]
    reply = [*world.tokenizer.encode(text, add_special_tokens=False), EOS]
    ids, labels = torch.tensor([prompt + reply]), torch.tensor([[-100] * len(prompt) + reply])
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], 0.02)
    for _ in range(40):
        model(input_ids=ids, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder, save_embedding_layers=False)


@pytest.mark.soak
def test_hostile_text_stays_text_even_without_the_content_policy(browser, server, world):
    folder = world.root / MARKUP
    train_to_say(world, MARKUP, folder)
    config = json.loads((folder / "adapter_config.json").read_text())
    (folder / "adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": MARKUP}))
    warnings = server.add("hostile", folder)["warnings"]
    query = urlencode([("compare", "hostile"), ("compare", MARKUP)])
    with tab(browser, f"{server.url}/?{query}", key=ADMIN_KEY, bypass_csp=True) as page:
        assert run(page, MARKUP, 64)["hostile"] == MARKUP
        expect(page.locator("article h3")).to_have_text(["Base model", "hostile", MARKUP])
        expect(page.locator("article .problem").last).to_contain_text("<img src=x")
        button(page, "hostile").click()
        expect(page.locator("#detail dd")).to_contain_text([MARKUP, str(folder)])
        expect(page.locator("#detail .warning")).to_have_text(warnings)
        assert "<img" in warnings[0]
        page.get_by_label("Filter by").fill(MARKUP)
        expect(page.locator("#adapters-note")).to_contain_text(MARKUP)
        button(page, "New version").click()
        page.get_by_label("Or a source").fill(str(folder / "absent"))
        button(page, "Register").click()
        expect(page.locator("#upload .problem")).to_contain_text("<img src=x")
        expect(page.locator("img")).to_have_count(1)  # the logo


@pytest.mark.soak
def test_the_marks_around_reasoning_show(page, server, world):
    template, turn = ACTORS["gemma"]
    server.add("reasoner", make_actor(world.model, world.root / "reasoner", template, turn))
    add_column(page, "reasoner")
    assert run(page, "Hello", 16)["reasoner"] == "".join(turn)


@pytest.mark.soak
def test_a_damaged_adapter_is_listed_and_can_be_deleted(page, server):
    log = server.log_path.parent / "store" / "ids" / encode_id("torn")
    log.mkdir()
    (log / "1").write_bytes(b"{")
    expect(page.locator("#adapters tr", has_text="torn")).to_have_text("torndamaged")
    expect(button(page, "a")).to_be_visible()
    button(page, "torn").click()
    expect(page.locator("#detail-problem")).to_contain_text("damaged")
    expect(page.locator("#detail")).not_to_contain_text(API_WORDS)
    button(page, "Delete").click()
    button(page.locator("#confirm"), "Delete").click()
    expect(button(page, "torn")).to_have_count(0)
    assert record(server, "torn")["code"] == "adapter_not_found"


@pytest.mark.soak
def test_an_unloaded_adapter_is_listed_and_can_be_served_again(page, server, world):
    for name in "a", "b":
        server.add("resting", world.root / name)
    server.http.post("/v1/unload_lora_adapter", json={"lora_name": "resting"}).raise_for_status()
    expect(page.locator("#adapters tr", has_text="resting")).to_have_text("restingunloaded")
    add_column(page, "resting")
    run(page, "Hello", 1)
    expect(page.locator("article .problem").last).to_contain_text("unloaded")
    expect(page.locator("article .problem").last).not_to_contain_text(API_WORDS)

    button(page, "Upload").click()
    page.get_by_label("Id", exact=True).fill("resting")
    upload(page, world.root / "a")
    expect(page.locator("#confirm")).to_contain_text("is unloaded")
    button(page.locator("#confirm"), "Cancel").click()
    button(page.locator("#upload"), "Cancel").click()

    button(page, "resting").click()
    button(page, "Serve: version 1").click()
    promised = re.search(r"become version (\d+)", page.locator("#confirm p").text_content())[1]
    button(page, "Serve").click()
    expect(page.locator("#detail tr").first).to_contain_text(f"v{promised}current")
    assert record(server, "resting")["digest"] == record(server, "a")["digest"]


@pytest.mark.soak
def test_an_upload_asks_before_it_replaces_and_says_what_it_did(page, server, world, tmp_path):
    first, second = (shutil.copytree(world.root / name, tmp_path / name / "out") for name in "ab")
    question, notice = page.locator("#confirm"), page.locator("#detail-notice")
    button(page, "Upload").click()
    upload(page, first)
    expect(notice).to_contain_text("Registered as version 1")

    button(page, "Upload").click()
    upload(page, second)
    expect(question).to_contain_text("out is already at version 1")
    button(question, "Cancel").click()
    expect(page.locator("#upload progress")).to_be_hidden()
    assert record(server, "out")["version"] == 1
    button(page, "Register").click()
    button(question, "Register version 2").click()
    expect(notice).to_contain_text("Registered as version 2")

    expect(page.locator("#detail tr")).to_have_count(2)
    button(page, "New version").click()
    upload(page, second)
    expect(notice).to_have_text("No new version was made: version 2 already has these files.")

    expect(page.locator("#detail tr")).to_have_count(2)
    button(page, "New version").click()
    server.add("out", world.root / "a")  # while the dialog is open
    upload(page, first)
    expect(question).to_contain_text("out is already at version 3")
    server.add("out", world.root / "b")  # and while the question is
    button(question, "Register version 4").click()
    expect(page.locator("#upload .problem")).to_contain_text("Someone else changed this adapter")
    button(page, "Register").click()
    button(question, "Register version 5").click()
    expect(notice).to_contain_text("Registered as version 5")
    assert record(server, "out")["digest"] == record(server, "a")["digest"]

    expect(page.locator("#detail tr")).to_have_count(5)
    assert page.locator(".versions").evaluate("box => box.scrollHeight === box.clientHeight")  # none is hidden


@pytest.mark.soak
def test_an_id_that_is_taken_during_an_upload_is_not_replaced(page, server, world):
    def take_it_first(route):
        if route.request.method == "PUT":
            server.add("raced", world.root / "a")
        route.continue_()

    page.route("**/admin/adapters/raced", take_it_first)
    button(page, "Upload").click()
    page.get_by_label("Id", exact=True).fill("raced")
    page.get_by_label("Or a source").fill(str(world.root / "b"))
    button(page, "Register").click()
    expect(page.locator("#upload .problem")).to_contain_text("Someone else changed this adapter")
    assert record(server, "raced")["digest"] == record(server, "a")["digest"]


@contextmanager
def packer_paused(server):
    """An upload then arrives whole, and waits to be checked."""
    children = psutil.Process(server.process.pid).children()
    [packer] = [each for each in children if "loramux.app.registry.packer" in each.cmdline()]
    packer.suspend()
    try:
        yield
    finally:
        packer.resume()


@pytest.mark.soak
def test_cancel_stops_an_upload_or_says_that_it_is_too_late(page, server, world):
    network, dialog = page.context.new_cdp_session(page), page.locator("#upload")

    def send(id, folder, bytes_a_second=-1):
        conditions = {"offline": False, "latency": 0, "downloadThroughput": -1, "uploadThroughput": bytes_a_second}
        network.send("Network.emulateNetworkConditions", conditions)
        button(page, "Upload").click()
        page.get_by_label("Id", exact=True).fill(id)
        with page.expect_request(lambda request: request.method == "PUT"):
            upload(page, folder)

    network.send("Network.enable")
    send("stopped", world.root / "a", bytes_a_second=1000)
    with page.expect_event("requestfailed"):
        button(dialog, "Cancel").click()
    expect(dialog).to_be_hidden()

    with packer_paused(server):
        send("late", world.root / "a")
        wait_until(lambda: any(server.log_path.parent.glob("store/staging/**/adapter_model.safetensors")))
        page.keyboard.press("Escape")
        expect(dialog.locator(".notice")).to_contain_text("too late to cancel")
    expect(page.locator("#detail-notice")).to_contain_text("It was too late to cancel. Registered as version 1")
    assert record(server, "stopped")["code"] == "adapter_not_found"

    broken = shutil.copytree(world.root / "a", world.root / "broken-weights")
    (broken / "adapter_model.safetensors").write_bytes(b"not weights")
    with packer_paused(server):
        button(page, "Upload").click()
        page.get_by_label("Id", exact=True).fill("refused")
        page.get_by_label("Or a source").fill(str(broken))
        with page.expect_request(lambda request: request.method == "PUT"):
            button(page, "Register").click()
        button(dialog, "Cancel").click()
        button(dialog, "Close").click()
        expect(dialog).to_be_hidden()
    expect(dialog.locator(".problem")).to_contain_text("adapter_model.safetensors")  # it opens again to say so


@pytest.mark.soak
def test_errors_are_in_the_words_of_the_page(browser, server, world):
    server.add("acme/words", world.root / "a")
    with tab(browser, f"{server.url}/?compare=acme/absent&compare=acme/words@9", key=key_of("acme")) as page:
        problems = page.locator("article .problem")
        run(page, "Hello", 10_000)
        expect(problems).to_contain_text(["Max tokens", "acme/absent", "acme/words"])
        expect(page.locator("#answers")).not_to_contain_text(API_WORDS)
        button(page, "acme/words").click()
        expect(page.locator("#detail tr")).to_have_count(1)
        button(page, "Pin").click()
        expect(page.locator("#detail-problem")).to_contain_text("may not pin")
        expect(page.locator("#detail-problem")).not_to_contain_text(API_WORDS)


@pytest.mark.soak
def test_the_content_policy_refuses_markup_and_other_origins(browser, server):
    other_origin = server.url.replace("127.0.0.1", "localhost")
    with browser.new_page() as page:
        page.goto(server.url)
        violate = """(url) => new Promise((resolve) => {
            const seen = [];
            document.onsecuritypolicyviolation = (event) => seen.push(event.violatedDirective) === 2 && resolve(seen);
            setTimeout(() => resolve(seen), 60000);
            fetch(url).catch(() => {});
            try { document.body.innerHTML = "<b>"; } catch {}
        })"""
        assert sorted(page.evaluate(violate, f"{other_origin}/health")) == ["connect-src", "require-trusted-types-for"]
    for name in "..%2Froutes.py", "routes.py":
        assert httpx.get(f"{server.url}/console/{name}", trust_env=False).status_code == 404


@pytest.mark.soak
def test_it_works_under_a_proxys_prefix(browser, server):
    def proxy(route):
        before, prefix, path = route.request.url.partition("/llm/")
        return route.continue_(url=f"{before}/{path}") if prefix else route.abort()

    with browser.new_page() as page:
        page.route("**/*", proxy)
        page.goto(f"{server.url}/llm/?compare=a")
        give_key(page, ADMIN_KEY)
        button(page, "a").click()
        expect(page.locator("#detail tr")).to_have_count(1)
        shown = run(page, "Hello", 4)["a"]
    assert shown == written(server, messages=chat("Hello"), adapter_id="a", max_new_tokens=4)["text"]


@pytest.mark.soak
def test_each_key_sees_what_it_may(browser, server, world):
    with tab(browser, server.url) as page:
        page.get_by_label("Key", exact=True).fill("wrong")
        page.keyboard.press("Enter")
        expect(page.locator("#key .problem")).to_contain_text("not one of this server's")
        expect(page.locator("#tiles")).to_be_hidden()

        give_key(page, API_KEY)
        expect(page.locator("#adapters-note")).to_contain_text("can only generate")
        expect(button(page, "Upload")).to_be_hidden()
        add_column(page, "a")
        run(page, "Hello", 2)
        expect(page.locator("article .tag")).to_have_text(["", "v1"])

        button(page, "Key").click()
        give_key(page, key_of("acme"))
        button(page, "Upload").click()
        upload(page, world.root / "b")
        expect(listed(page)).to_have_text(["acme/b"])
        expect(page.locator("#detail tr")).to_have_count(1)
        expect(page.locator(".tile:visible h2")).to_have_text(["Throughput", "Requests"])
        expect(page.locator("td .dot:visible")).to_have_count(0)
        run(page, "Hello", 2)
        expect(page.locator("article .problem").last).to_contain_text("No adapter 'a'")
        assert key_of("acme") not in page.url + page.content()

        button(page, "Key").click()
        button(page, "Forget the key").click()
        expect(page.get_by_role("status")).to_have_text("Locked")
        assert page.evaluate("sessionStorage.length + localStorage.length") == 0


@pytest.mark.soak
def test_tiles_follow_the_server(page, server):
    add_column(page, "a")
    run(page, "Hello", 8)
    status = server.http.get("/status").json()
    expect(page.locator("#throughput small")).to_contain_text(f"{status['generated_tokens']:,} generated")
    peak = re.compile(r",(0|[-\d.]+e-1\d)( |$)")  # at a height of 0, but for rounding
    expect(page.locator("#throughput polyline")).to_have_attribute("points", peak)
    expect(page.locator("#device small")).to_contain_text(f"of 32 MiB, {status['device_adapters']} adapter")
    assert page.locator("#device progress").evaluate("bar => bar.value") == status["device_adapter_bytes"] / 2**25

    page.context.set_offline(True)
    expect(page.get_by_role("status")).to_have_text("No answer")
    page.context.set_offline(False)
    expect(page.get_by_role("status")).to_have_text("Serving")


@pytest.mark.soak
def test_a_reply_shows_as_it_comes_and_stop_cancels_it(page, server):
    request = {"prompt": LONG_WINDED, "max_new_tokens": 490}
    whole = written(server, **request)
    assert whole["finish_reason"] == "length"
    page.get_by_label("Chat template").uncheck()
    reply = page.locator(".reply")

    def text_after_a_few_steps():
        os.kill(server.engine_pid, signal.SIGCONT)
        time.sleep(0.005)
        os.kill(server.engine_pid, signal.SIGSTOP)
        return reply.text_content()

    def generated():
        return server.http.get("/status").json()["generated_tokens"]

    before = generated()
    with engine_paused(server):
        start(page, *request.values())
        expect(page.locator("#requests strong")).to_have_text("1")
        wait_until(text_after_a_few_steps)
        button(page, "Stop").click()
        expect(page.locator("article small")).to_contain_text("Stopped after")
    expect(page.locator("#requests strong")).to_have_text("0")
    assert generated() - before < len(whole["output_ids"])
    assert whole["text"].startswith(reply.text_content())


@pytest.mark.soak
def test_many_adapters_by_keyboard_on_a_narrow_screen(browser, server, world):
    ids = [f"many/{n:02}" for n in range(11)] + ["many/" + "w" * 123]
    for id in ids:
        server.add(id, world.root / "b")
    server.add(ids[-1], world.root / "a")

    with tab(browser, server.url, key=ADMIN_KEY, viewport={"width": 320, "height": 640}) as page:
        page.get_by_label("Adapter to compare").fill("many/1")
        expect(page.locator("#suggestions option")).to_have_count(1)
        expect(page.locator("#suggestions option")).to_have_attribute("value", "many/10")
        page.get_by_label("Filter by").fill("many/")
        expect(listed(page)).to_have_text(ids[:10])
        press_on(page, "Next")
        expect(listed(page)).to_have_text(ids[10:])
        page.get_by_label("Filter by").focus()
        press_on(page, f"Compare {ids[-1]}")
        page.keyboard.press("Shift+Tab")
        page.keyboard.press("Enter")
        expect(page.locator("#detail tr")).to_have_count(2)
        expect(page.locator("article h3")).to_have_text(["Base model", ids[-1]])
        assert page.locator(".versions").evaluate("box => box.scrollWidth === box.clientWidth")
        assert page.evaluate("document.documentElement.scrollWidth") == 320
        press_on(page, "Delete")
        page.keyboard.press("Enter")  # Cancel has the keyboard first
        expect(button(page, "Delete")).to_be_focused()
        assert record(server, ids[-1])["version"]
        page.keyboard.press("Enter")
        expect(page.locator("#confirm")).to_be_visible()
        # Cancelled and asked again, before the browser has told of the first closing.
        page.evaluate("document.querySelector('#confirm').close(); document.querySelector('#detail-delete').click()")
        press_on(page, "Delete")
        expect(listed(page)).to_have_text(ids[10:11])
        expect(page.get_by_label("Filter by")).to_be_focused()
