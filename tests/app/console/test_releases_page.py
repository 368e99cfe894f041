"""Tags, splits, labels and export in the console, in Chromium."""

import tarfile

import pytest
from playwright.sync_api import expect

from loramux.app.registry.splits import choose_version
from tests.support.server.browser import add_column, button, chromium, press_on, run, tab
from tests.support.server.serving import ADMIN_KEY
from tests.support.server.shared import key_of

pytestmark = pytest.mark.soak
MARKUP = "\"'><img src=x onerror=alert(1)>&lt;"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def id(server, world, request):
    """A new id with two versions."""
    id = f"acme/{request.node.name}"[:60]
    assert [server.add(id, world.root / name)["version"] for name in "ab"] == [1, 2]
    yield id
    server.http.delete(f"/admin/adapters/{id}").raise_for_status()


def put(server, id, **body):
    server.http.put(f"/admin/adapters/{id}", json=body).raise_for_status()


def stored(server, id, field):
    return server.http.get(f"/admin/adapters/{id}").json()[field]


def choose(page, id):
    page.get_by_label("Filter by").fill(id)
    expect(page.locator("#adapters .link")).to_have_text([id])
    button(page, id).click()


def test_a_canary_is_started_seen_promoted_and_undone(browser, server, id):
    users = {choose_version(id, {1: 75, 2: 25}, str(user)): user for user in range(50)}

    def row(name):
        return page.locator(".canary tr", has=page.get_by_role("rowheader", name=name)).get_by_role("cell")

    with tab(browser, server.url, key=key_of("acme")) as page:
        choose(page, id)
        button(page, "Set a tag").click()
        page.get_by_label("Tag", exact=True).fill("1st")
        page.get_by_label("Serves").select_option("1")
        page.get_by_role("combobox", name="Canary").select_option("2")
        page.get_by_label("Percent for").fill("25")
        button(page, "Set").click()
        expect(page.locator("#tag .problem")).to_contain_text("starts with a letter")
        page.get_by_label("Tag", exact=True).fill("prod")
        button(page, "Set").click()
        expect(page.locator(".canary th[scope=col]")).to_have_text(["v175%", "v225%"])
        expect(page.locator("#adapters tbody tr")).to_contain_text("split")
        expect(page.locator(".versions .tag")).to_have_text(["current", "prod", "prod"])

        for version, tokens in (1, 2), (1, 4), (1, 6), (2, 9), (2, 10**6):
            body = {"prompt": "x", "user": users[version], "max_new_tokens": tokens, "ignore_eos": True}
            server.http.post("/generate", json=body | {"adapter_id": f"{id}@prod"})
        expect(row("Requests")).to_have_text(["3", "2"])
        expect(row("Errors")).to_have_text(["0%", "50%1 prompt too long"])
        expect(row("Reply tokens")).to_have_text(["4p95 ≤ 16", "9p95 ≤ 16"])
        expect(row("Ended by")).to_have_text(["100% length"] * 2)
        expect(row("First token")).to_contain_text(["sp95"] * 2)

        button(page, "Promote: all of prod to version 2").click()
        expect(page.locator(".canary")).to_have_count(0)
        assert stored(server, id, "tags") == {"prod": 2}
        button(page, "Put it back").click()
        expect(row("Requests")).to_have_text(["3", "2"])
        assert stored(server, id, "tags") == {"prod": {"1": 75, "2": 25}}
        button(page, "Undo: all of prod to version 1").click()
        expect(page.locator("#tags li")).to_contain_text("prod v1Move")
        add_column(page, f"{id}@prod")
        run(page, "Hello", 1)
        expect(page.locator("article .tag").last).to_have_text("v1")

        button(page, "Move the tag prod").click()
        put(server, id, tags={"prod": {1: 1, 2: 1}})  # while the dialog is open
        page.get_by_label("Serves").select_option("2")
        button(page, "Set").click()
        expect(page.locator("#detail-problem")).to_contain_text("Someone else changed this adapter")
        expect(page.locator("#tags li")).to_contain_text("prod v1 (50%), v2 (50%)")
        button(page, "Delete").click()
        expect(page.locator("#confirm")).to_contain_text("even those that are tagged (prod)")


def test_labels_stay_text_and_a_version_is_exported(browser, server, world, id):
    name = MARKUP.replace("=", ":")
    put(server, id, labels={name: MARKUP, "__proto__": "x"}, tags={"constructor": {1: 1, 2: 0}})
    with tab(browser, server.url, key=ADMIN_KEY, bypass_csp=True) as page:
        page.get_by_label("with this label").fill(f"{name}={MARKUP}")
        expect(page.locator("#adapters .link")).to_have_text([id])
        button(page, id).click()
        expect(page.locator("#labels li > span:first-child")).to_have_text([f"{name} {MARKUP}", "__proto__ x"])
        expect(page.locator("img")).to_have_count(1)  # the logo
        button(page, "Remove the label __proto__").click()
        expect(page.locator("#labels li")).to_have_count(1)
        button(page, f"Edit the label {name}").click()
        expect(page.get_by_role("textbox", name="Value")).to_have_value(MARKUP)
        page.get_by_role("textbox", name="Value").fill("two\nlines")
        button(page, "Set").click()
        expect(page.locator("#adapters-note")).to_contain_text(f"has the label “{name}={MARKUP}”")
        assert stored(server, id, "labels") == {name: "two\nlines"}
    with tab(browser, server.url, key=key_of("acme")) as page:
        choose(page, id)
        with page.expect_download() as saved:
            button(page, "Export: version 1").click()
        assert saved.value.suggested_filename == f"{id.replace('/', '_')}@1.tar"
        with tarfile.open(saved.value.path()) as archive:
            weights = archive.extractfile("adapter_model.safetensors").read()
    assert weights == (world.root / "a/adapter_model.safetensors").read_bytes()


def test_a_release_by_keyboard_on_a_narrow_screen(browser, server, id):
    long = "w" * 64
    put(server, id, tags={long: 1}, labels={long * 2: long * 4})
    with tab(browser, server.url, key=ADMIN_KEY, viewport={"width": 320, "height": 640}) as page:
        page.get_by_label("Filter by").fill(id)
        expect(page.locator("#adapters .link")).to_have_text([id])
        press_on(page, id)
        expect(page.locator("#tags li")).to_have_count(1)
        press_on(page, "Set a tag")
        page.keyboard.type("prod")
        for key in "Tab", "ArrowDown", "Tab", "ArrowDown", "Tab":
            page.keyboard.press(key)
        page.keyboard.press("Enter")
        expect(page.locator(".canary th[scope=col]")).to_have_text(["v190%", "v210%"])
        expect(button(page, "Set a tag")).to_be_focused()
        for tokens in 2, 10**6:
            for user in range(10):
                body = {"prompt": "x", "user": user, "max_new_tokens": tokens, "adapter_id": f"{id}@prod"}
                server.http.post("/generate", json=body)
        shares = [choose_version(id, {1: 90, 2: 10}, str(user)) for user in range(10)]
        expect(page.locator(".canary tbody tr").first).to_have_text(
            f"Requests{2 * shares.count(1)}{2 * shares.count(2)}"
        )
        for box in ".versions", ".canary > div", "html":
            assert page.locator(box).evaluate("box => box.scrollWidth === box.clientWidth"), box

        press_on(page, "Promote: all of prod to version 2")
        expect(page.locator("#tags li").first).to_contain_text("prod v2Move")
        expect(page.locator("#detail-title")).to_be_focused()
        press_on(page, "Add a label")
        page.keyboard.type("team")
        page.keyboard.press("Tab")
        page.keyboard.type("support")
        press_on(page, "Set")
        expect(page.locator("#labels li")).to_have_count(2)
        press_on(page, "Remove the tag prod")
        press_on(page, "Remove")
        expect(page.locator("#tags li")).to_have_count(1)
    assert (stored(server, id, "tags"), stored(server, id, "labels")["team"]) == ({long: 1}, "support")
