"""The console's comparison of adapters that score, in Chromium."""

import json

import pytest
from playwright.sync_api import expect

from tests.support.adapters.heads import logits_of, make_classifier
from tests.support.server.browser import add_column, chromium, run, tab
from tests.support.server.serving import ADMIN_KEY
from tests.support.server.shared import API_KEY

pytestmark = pytest.mark.soak
LABELS = ["billing", "<img src=x onerror=alert(1)>", "other"]


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def models(server, world):
    root = world.root / "columns"
    kinds = {"topics": ("SEQ_CLS", 3), "reward": ("SEQ_CLS", 1), "tags": ("TOKEN_CLS", 3)}
    models = {name: make_classifier(world.model, root / name, *kind) for name, kind in kinds.items()}
    (root / "topics" / "config.json").write_text(json.dumps({"id2label": dict(enumerate(LABELS))}))
    for name in models:
        server.add(f"columns/{name}", root / name)
    yield models
    for name in (*models, "uploaded"):
        server.http.delete(f"/admin/adapters/columns/{name}")


def rows(page, name):
    table = page.get_by_role("article", name=f"columns/{name}").locator("tr").all()
    return [(row.locator("th").text_content(), float(row.locator(".score").text_content())) for row in table]


def shown(labels, scores):
    ranked = sorted(zip(labels, scores.tolist(), strict=True), key=lambda pair: -pair[1])
    return [(label, pytest.approx(score, abs=2e-3)) for label, score in ranked]


def test_a_key_that_only_generates_compares_labels_and_scores(browser, server, world, models):
    with tab(browser, server.url, key=API_KEY) as page:
        for reference in "a", *(f"columns/{name}" for name in models):
            add_column(page, reference)
        assert run(page, "Hello", 2)["a"]
        ids = world.tokenizer.apply_chat_template([{"role": "user", "content": "Hello"}], return_dict=False)
        assert rows(page, "topics") == shown(LABELS, logits_of(models["topics"], ids).softmax(0))
        assert rows(page, "reward") == shown(["LABEL_0"], logits_of(models["reward"], ids).sigmoid())
        body = {"inputs": "Hello", "parameters": {"adapter_id": "columns/tags"}}
        entities = server.http.post("/classify", json=body).json()
        assert [name for name, _ in rows(page, "tags")] == [each["word"] + each["entity_group"] for each in entities]

        page.get_by_label("Rerank").check()
        page.get_by_label("Document to score").fill("A document")
        run(page, "Hello", 2)
        pair = world.tokenizer("Hello", "A document")["input_ids"]
        assert rows(page, "reward") == shown(["LABEL_0"], logits_of(models["reward"], pair).sigmoid())
        expect(page.get_by_role("article", name="Base model")).to_contain_text("does not rank")

        page.get_by_label("Document to score").fill("x" * 600)
        run(page, "Hello", 2)
        expect(page.get_by_role("article", name="columns/reward").get_by_role("alert")).to_contain_text("too long")


def test_an_upload_brings_its_labels(browser, server, world, models):
    with tab(browser, server.url, key=ADMIN_KEY) as page:
        page.get_by_role("button", name="Upload", exact=True).click()
        page.get_by_label("Id", exact=True).fill("columns/uploaded")
        page.get_by_label("Folder that PEFT saved").set_input_files(world.root / "columns" / "topics")
        page.get_by_role("button", name="Register", exact=True).click()
        expect(page.locator("#detail")).to_contain_text(f"sequence: {', '.join(LABELS)}")
